"""Wraps CUDA: the driver, devices, memory, NVRTC and the caller's arrays.

Every CUDA call goes through one `Driver` object, so tests can run the rest of the runtime without a GPU.
"""
