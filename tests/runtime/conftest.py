"""Fixtures for the runtime's tests."""

import math
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from ctaflow.runtime.cuda import tensors
from ctaflow.runtime.cuda.handles import Matrix

from .stand_in import StandIn
from .support import model_of

sys.path.append(str(Path(__file__).parents[2]))  # Ranks import the stand-in and the tests' functions.


@pytest.fixture(scope="session")
def node():
    """One stand-in for all tests of ranks, so that they share the ranks' processes."""
    return StandIn(4)


@pytest.fixture
def model_on_stand_in(monkeypatch, node):
    """Prepares a case's Model. NumPy arrays over the stand-in's memory take the place of CuPy's."""
    held = {}

    def prepare(case, weights=None):
        driver = node if case.devices > 1 and case.sms is None else StandIn()

        def empty(_, gpu, shape, like):
            matrix = Matrix.over(driver.allocate(gpu, 2 * math.prod(shape)), math.prod(shape[:-1]), shape[-1])
            held[matrix.address] = matrix
            return driver.view(matrix).reshape(shape)

        def address_by_tokens(_, what, heads, gpu, shape):
            assert heads.shape == shape and heads.swapaxes(0, 1).flags.c_contiguous
            return heads.ctypes.data, heads

        stream = SimpleNamespace(ptr=driver.stream(0).handle)
        monkeypatch.setattr(tensors, "empty", empty)
        monkeypatch.setattr(tensors, "address_of", lambda array: array.ctypes.data)
        monkeypatch.setattr(tensors, "address_by_tokens", address_by_tokens)
        monkeypatch.setattr(tensors, "as_matrix", lambda _, what, array, gpu, width: held[array.ctypes.data])
        monkeypatch.setattr(tensors, "current_stream", lambda *_: stream)
        return model_of(driver, case, weights)

    return prepare
