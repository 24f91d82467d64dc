"""Finds CuPy, the driver and NVIDIA's libraries, and says how to get the one that is missing."""

import functools
import importlib
import os
from typing import Any

from ctaflow.sim.errors import HardwareError

OLDEST_CUDA = 13000
INSTALL_HINT = "install the gpu extra: `pip install '.[gpu]'` or `uv sync --extra gpu` in ctaflow's folder"
_WITHOUT_GPU = "`ctaflow predict` and `ctaflow compare` work without one"
_BINDINGS = {
    "cublas": "nvmath.bindings.cublas",
    "cublasLt": "nvmath.bindings.cublasLt",
    "cudnn": "cudnn",
    "nccl": "nccl.bindings.nccl",
}


def import_cuda() -> tuple[Any, Any]:
    """Imports CuPy and the driver API, initialises CUDA, and returns both modules."""
    try:
        import cupy
        from cuda.bindings import driver
    except ImportError as error:
        raise HardwareError(
            f"running needs CuPy and cuda-bindings, and {error.name or 'CuPy'} could not be imported. "
            f"To get them, {INSTALL_HINT}. Running also needs an NVIDIA GPU; {_WITHOUT_GPU}"
        ) from error
    _start(driver)
    return cupy, driver


def _start(driver: Any) -> None:
    # With CUDA's default of 8 hardware queues, the streams of many partitions wait for one another.
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")
    try:
        (status,) = driver.cuInit(0)
    except (RuntimeError, OSError) as error:
        raise HardwareError(
            "no NVIDIA driver was found (libcuda.so.1 did not load). Running needs a Hopper or Blackwell GPU "
            f"with driver 580 or newer, and in a container `--gpus all`; {_WITHOUT_GPU}"
        ) from error
    if status:
        raise HardwareError(
            f"CUDA found no usable GPU ({status.name}). Check `nvidia-smi` and CUDA_VISIBLE_DEVICES; "
            + _WITHOUT_GPU
        )
    if (version := driver.cuDriverGetVersion()[1]) < OLDEST_CUDA:
        raise HardwareError(
            f"the driver supports CUDA {cuda_version(version)}, and the runtime needs "
            f"{cuda_version(OLDEST_CUDA)}. Install driver 580 or newer"
        )


def cuda_version(number: int) -> str:
    return f"{number // 1000}.{number % 1000 // 10}"


@functools.cache
def load_library(name: str) -> Any:
    """Loads one of NVIDIA's libraries, and returns its Python bindings."""
    try:
        from cuda.pathfinder import load_nvidia_dynamic_lib

        # The bindings would report a missing library only at their first call, so load it now. cuDNN's
        # bindings load their library themselves.
        if name == "cudnn":
            importlib.import_module(name).backend_version()
        else:
            load_nvidia_dynamic_lib(name)
        return importlib.import_module(_BINDINGS[name])
    except (ImportError, RuntimeError, OSError) as error:
        raise HardwareError(
            f"NVIDIA's {name} library, or its bindings {_BINDINGS[name]}, was not found. To get both, "
            + INSTALL_HINT
        ) from error
