"""The CPU backend: C kernels, built once per instruction set, run by a thread pool in one call per step."""
