"""Uploads a small table in a stream's order, without making the host wait."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ctaflow.runtime.cuda.driver import Driver
from ctaflow.runtime.cuda.handles import Matrix, Stream


class Staging:
    """Holds `size` bytes on a GPU, and as many in pinned host memory through which they are written."""

    def __init__(self, driver: Driver, gpu: int, size: int) -> None:
        self._driver, self._pinned = driver, driver.allocate_host(size)
        self._bytes = driver.host_view(self._pinned, np.uint8)
        self.memory = driver.allocate(gpu, size)

    def upload(self, stream: Stream, array: NDArray[Any]) -> None:
        """Enqueues a copy of a contiguous array to the start of `memory`. The last one must have ended."""
        self._bytes[: array.nbytes] = array.reshape(-1).view(np.uint8)
        target, source = (Matrix.over(each, 1, array.nbytes, 1) for each in (self.memory, self._pinned))
        self._driver.copy(stream, target, source)()
