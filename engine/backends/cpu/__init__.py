"""The CPU's backend, on our C kernels."""
