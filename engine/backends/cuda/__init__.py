"""Running a model on a CUDA device. Triton is imported only once a model is loaded on one."""
