"""The layer over CUDA: the driver, memory, compiling, and the caller's arrays."""
