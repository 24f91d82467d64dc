"""Fixtures for the runtime's tests."""

from types import SimpleNamespace

import pytest

from ctaflow.runtime import Model
from ctaflow.runtime.cuda import tensors
from ctaflow.runtime.cuda.handles import Matrix
from ctaflow.runtime.execution.loading import load

from .stand_in import StandIn


@pytest.fixture
def model_on_stand_in(monkeypatch):
    """Prepares a case's Model. NumPy arrays over the stand-in's memory take the place of CuPy's."""
    driver, held = StandIn(3), {}

    def empty(_, gpu, shape, like):
        matrix = Matrix.over(driver.allocate(gpu, 2 * shape[0] * shape[1]), *shape)
        held[matrix.address] = matrix
        return driver.view(matrix)

    monkeypatch.setattr(tensors, "empty", empty)
    monkeypatch.setattr(tensors, "as_matrix", lambda _, what, array, gpu, width: held[array.ctypes.data])
    monkeypatch.setattr(tensors, "current_stream", lambda *_: SimpleNamespace(ptr=driver.stream(0).handle))
    return lambda case, weights: Model(*load(driver, case, weights))
