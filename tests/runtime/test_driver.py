"""The real driver layer, on a mock of the driver API, and the errors of cuBLAS and NCCL."""

import sys
from enum import IntEnum
from unittest.mock import MagicMock

import numpy as np
import pytest

from ctaflow.runtime.cuda.driver import Driver, gpus
from ctaflow.runtime.cuda.handles import Matrix, Memory, Stream
from ctaflow.runtime.cuda.installation import load_library
from ctaflow.runtime.launchers import cublas
from ctaflow.sim.errors import HardwareError, StallError

from .stand_in import StandIn

Status = IntEnum("Status", {"CUDA_SUCCESS": 0, "CUDA_ERROR_NOT_READY": 600})
OK = Status.CUDA_SUCCESS


@pytest.fixture
def cu(monkeypatch):
    api = MagicMock()
    api.cuDeviceGetCount.return_value = OK, 0
    api.cuDevicePrimaryCtxRetain.side_effect = lambda gpu: (OK, 100 + gpu)
    api.cuCtxPushCurrent.return_value = (OK,)
    monkeypatch.setattr(gpus, "import_cuda", lambda: (MagicMock(), api))
    return api


def test_host_memory_is_pinned_and_freed_through_one_gpu_alone(cu):
    cu.cuMemHostAlloc.return_value = OK, 4096
    memory = Driver().allocate_host(64, through_gpu=2)
    assert (memory.gpu, memory.address) == (None, 4096)
    del memory
    cu.cuMemFreeHost.assert_called_once_with(4096)
    cu.cuDevicePrimaryCtxRetain.assert_called_once_with(2)
    assert cu.cuCtxPushCurrent.call_count == cu.cuCtxPopCurrent.call_count == 2


def test_a_wait_that_runs_out_is_a_stall(cu):
    cu.cuStreamQuery.return_value = (Status.CUDA_ERROR_NOT_READY,)
    with pytest.raises(StallError, match="GPU 1 was still at work"):
        Driver().wait(Stream(1, 7), 0.001)


@pytest.mark.parametrize(
    ("capability", "cuda", "rows", "columns", "cleared"),
    [
        ((10, 0), 13000, 1, 1024, True),
        ((10, 3), 13010, 16, 4088, True),
        ((10, 0), 13000, 16, 4096, False),  # Exactly 128 KiB.
        ((10, 0), 13000, 17, 8, False),  # Few values, but they span more than that.
        ((10, 0), 13020, 1, 1024, False),
        ((9, 0), 13000, 1, 1024, False),
    ],
)
def test_one_bit_of_a_small_tensors_map_is_cleared_on_blackwell(cu, capability, cuda, rows, columns, cleared):
    encoded = np.full(128, 0xFF, np.uint8)
    cu.cuTensorMapEncodeTiled.return_value = OK, MagicMock(getPtr=lambda: encoded.ctypes.data)
    cu.cuDriverGetVersion.return_value = OK, cuda
    driver = Driver()
    driver.gpus = StandIn(capability=capability).gpus
    descriptor = driver.tensor_map(Matrix(Memory(0, 4096, 2**20), 4096, rows, columns, 4096), (64, 64))
    zeros = np.flatnonzero(np.unpackbits(~descriptor, bitorder="little"))
    assert zeros.tolist() == ([64 + 21] if cleared else [])


@pytest.mark.parametrize(("name", "function"), [("cublas", "gemm_ex"), ("nccl", "comm_init_all")])
def test_a_library_needs_both_its_bindings_and_itself(monkeypatch, name, function):
    load, find = load_library.__wrapped__, MagicMock()
    monkeypatch.setattr("cuda.pathfinder.load_nvidia_dynamic_lib", find)
    bindings = load(name)
    assert callable(getattr(bindings, function))
    find.side_effect = RuntimeError("no such file")
    with pytest.raises(HardwareError, match=f"{name} library.*gpu extra"):
        load(name)
    find.side_effect = None
    monkeypatch.setitem(sys.modules, bindings.__name__, None)
    with pytest.raises(HardwareError, match=f"{bindings.__name__}.*gpu extra"):
        load(name)


def test_cublas_without_a_driver_is_a_hardware_error():
    library = StandIn().library("cublas")
    library.get_property = MagicMock(side_effect=RuntimeError("CUDA driver is not found"))
    with pytest.raises(HardwareError, match="driver is not found"):
        cublas.version(library)
