"""Quantized safetensors: FP8, int8, 4-bit groups, MXFP4 and NVFP4, as their makers store them."""
