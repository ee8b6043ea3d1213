"""The CUDA backend: kernels compiled by NVRTC through CuPy, and one CUDA graph per step."""
