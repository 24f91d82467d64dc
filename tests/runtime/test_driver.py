"""The real driver layer, on a mock of the driver API."""

from enum import IntEnum
from unittest.mock import MagicMock

import pytest

from ctaflow.runtime.cuda.driver import Driver, gpus
from ctaflow.runtime.cuda.handles import Stream
from ctaflow.sim.errors import StallError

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


def test_a_wait_that_runs_out_calls_each_rescue_once(cu):
    cu.cuStreamQuery.return_value = (Status.CUDA_ERROR_NOT_READY,)
    driver, rescue = Driver(), MagicMock()
    driver.rescues.append(rescue)
    for _ in range(2):
        with pytest.raises(StallError, match="GPU 1 was still at work"):
            driver.wait(Stream(1, 7), 0.001)
    rescue.assert_called_once_with()
