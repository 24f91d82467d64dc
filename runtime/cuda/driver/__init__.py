"""The one layer that talks to CUDA. Tests put a recording stand-in in its place.

Every call names its GPU and leaves the thread's current device as it was.
"""

import functools
from collections.abc import Callable

from ctaflow.runtime.cuda.driver.kernels import Argument, KernelCalls
from ctaflow.runtime.cuda.driver.memory import out_of_memory
from ctaflow.runtime.cuda.driver.sharing import SharingCalls
from ctaflow.runtime.cuda.driver.streams import WAIT_S

__all__ = ["WAIT_S", "Argument", "Driver", "get_driver", "out_of_memory"]


class Driver(SharingCalls, KernelCalls):
    """Gathers all CUDA calls of this package on one object, which a test can replace."""

    def __reduce__(self) -> tuple[Callable[[], "Driver"], tuple[()]]:
        """A driver that is sent to a rank becomes that process's own."""
        return get_driver, ()


@functools.cache
def get_driver() -> Driver:
    """Returns the process's driver. Where CUDA can't start, a HardwareError says what to install."""
    return Driver()
