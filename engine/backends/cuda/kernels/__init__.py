"""The Triton kernels, each beside the function that launches it.

Triton compiles a kernel anew for each pattern of integers that are 1 or multiples of 16, and of
pointers that are aligned. So whatever changes between steps is in the grid or in device memory.
Rows and slots are int64 before they are scaled: a layer's cache can pass 2**31 elements.
"""
