"""Converts between the runtime's matrices and the caller's arrays: CuPy's, PyTorch's, or any with DLPack."""

import functools
import math
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ctaflow.runtime.cuda.driver import Driver
from ctaflow.runtime.cuda.handles import BF16_BYTES, Matrix, Memory
from ctaflow.runtime.cuda.installation import INSTALL_HINT
from ctaflow.sim.errors import HardwareError, InputError


def bfloat16() -> np.dtype[Any]:
    return float_type(BF16_BYTES)


@functools.cache
def float_type(itemsize: int) -> np.dtype[Any]:
    """Returns ml_dtypes' FP8 (E4M3) for an item size of 1, or its BF16 for 2. NumPy has neither."""
    try:
        import ml_dtypes
    except ImportError as error:
        raise HardwareError(f"BF16 arrays need ml_dtypes. To get it, {INSTALL_HINT}") from error
    dtype: np.dtype[Any] = np.dtype({1: ml_dtypes.float8_e4m3fn, 2: ml_dtypes.bfloat16}[itemsize])
    return dtype


def to_host(array: Any) -> NDArray[Any]:
    if torch := _torch_of(array):
        tensor = array.detach().cpu()
        if bits := {torch.bfloat16: torch.int16, torch.float8_e4m3fn: torch.int8}.get(tensor.dtype):
            return np.asarray(tensor.view(bits)).view(float_type(tensor.element_size()))
        return np.asarray(tensor)
    return np.asarray(array.get() if hasattr(array, "__cuda_array_interface__") else array)


def as_cupy(driver: Driver, matrix: Matrix) -> Any:
    """Returns a BF16 CuPy array that views the matrix and keeps its memory alive."""
    cuda, memory = driver.cupy.cuda, matrix.memory
    unowned = cuda.UnownedMemory(memory.address, memory.size, memory, memory.gpu or 0)
    start = cuda.MemoryPointer(unowned, matrix.address - memory.address)
    strides = (matrix.pitch * BF16_BYTES, BF16_BYTES)
    return driver.cupy.ndarray((matrix.rows, matrix.columns), bfloat16(), start, strides)


def as_matrix(driver: Driver, what: str, tensor: Any, gpu: int, width: int) -> Matrix:
    """Views a BF16 tensor as a matrix whose rows are all axes but the last. The caller must keep it alive."""
    array = _imported(driver, what, tensor)
    if array.dtype != bfloat16():
        raise InputError(
            f"{what} holds {array.dtype}, not BF16: use .to(torch.bfloat16) or .astype(ml_dtypes.bfloat16)"
        )
    if array.data.device_id != gpu:
        raise InputError(f"{what} is on GPU {array.data.device_id}, and must be on GPU {gpu}")
    if array.shape[-1:] != (width,):
        raise InputError(f"{what} has the shape {array.shape}, and its last axis must be {width} wide")
    if not array.flags.c_contiguous:
        raise InputError(f"{what} must be contiguous")
    return Matrix.over(Memory(gpu, array.data.ptr, array.nbytes), math.prod(array.shape[:-1]), width)


def contiguous(driver: Driver, what: str, tensor: Any) -> Any:
    """Returns the tensor in contiguous memory: as PyTorch's if it was, and otherwise as a CuPy array."""
    if _torch_of(tensor):
        return tensor.contiguous()
    array = _imported(driver, what, tensor)
    return array if array.flags.c_contiguous else array.copy()


def address_by_tokens(
    driver: Driver, what: str, heads: Any, gpu: int, shape: tuple[int, ...]
) -> tuple[int, Any]:
    """Returns the address of a BF16 array of (heads, tokens, head size), laid out token by token.

    It also returns the array that has this address, which is a copy if the layout was another.
    """
    torch = _torch_of(heads)
    array = heads if torch and heads.is_cuda else _imported(driver, what, heads)
    if torch:
        is_right, strides = array.dtype == torch.bfloat16 and array.get_device() == gpu, array.stride()
    else:
        is_right = array.dtype == bfloat16() and array.data.device_id == gpu
        strides = tuple(stride // BF16_BYTES for stride in array.strides)
    if not is_right or array.shape != shape:
        raise InputError(
            f"{what} must be BF16 arrays of the shape {shape} on GPU {gpu}, and one holds {array.dtype} "
            f"with the shape {tuple(array.shape)} on {array.device}"
        )
    if strides != (shape[2], shape[0] * shape[2], 1):
        array = contiguous(driver, what, array.swapaxes(0, 1))
    return address_of(array), array


def address_of(array: Any) -> int:
    return int(array.data_ptr() if _torch_of(array) else array.data.ptr)


def empty(driver: Driver, gpu: int, shape: tuple[int, ...], *, like: Any) -> Any:
    """Allocates a BF16 array: PyTorch's if `like` is, and otherwise CuPy's.

    The caller's own allocator knows not to reuse memory that a stream is still working on.
    """
    if torch := _torch_of(like):
        return torch.empty(shape, dtype=torch.bfloat16, device=f"cuda:{gpu}")
    with driver.cupy.cuda.Device(gpu):
        return driver.cupy.empty(shape, bfloat16())


def current_stream(driver: Driver, gpu: int, tensor: Any) -> Any:
    """Returns PyTorch's current stream for a PyTorch tensor, and CuPy's for any other."""
    if torch := _torch_of(tensor):
        return torch.cuda.current_stream(gpu)
    return driver.cupy.cuda.get_current_stream(gpu)


def handle_of(stream: Any) -> int:
    for attribute in ("ptr", "cuda_stream"):
        if hasattr(stream, attribute):
            return int(getattr(stream, attribute))
    raise InputError(f"stream must be a CuPy or PyTorch stream, not {stream!r}")


def _imported(driver: Driver, what: str, tensor: Any) -> Any:
    if isinstance(tensor, driver.cupy.ndarray):
        return tensor
    cuda_device_type = 2
    if not hasattr(tensor, "__dlpack_device__") or tensor.__dlpack_device__()[0] != cuda_device_type:
        raise InputError(
            f"{what} must be a CuPy array or a PyTorch tensor on a GPU, and this {type(tensor).__name__} is "
            "not: use cupy.asarray(x) or x.cuda()"
        )
    return driver.cupy.from_dlpack(tensor.detach() if _torch_of(tensor) else tensor)


def _torch_of(value: object) -> Any:
    """Returns the torch module if the value is one of its tensors, without ever importing torch."""
    torch = sys.modules.get("torch")
    return torch if torch and isinstance(value, torch.Tensor) else None
