"""The WebGPU backend, which is called metal on macOS.

Python lowers a program to buffers and lists of dispatches. A `Gpu` replays them: `native.py` in this process, or a
browser's tab behind `worker/tab/`.
"""
