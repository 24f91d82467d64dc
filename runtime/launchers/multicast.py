"""Maps the ranks' buffers through an NVSwitch, which then sums what is loaded and copies what is stored.

It has not yet been run, as it needs several GPUs.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

from ctaflow.runtime.cuda.handles import Matrix, Memory
from ctaflow.runtime.ranks.world import World
from ctaflow.sim.errors import HardwareError


class Multicast:
    """Holds a rank's multicast mappings. Where the GPUs have none, kernels reach each peer in turn."""

    def __init__(self, world: World) -> None:
        self._world, self._driver = world, world.driver
        self._mappings: weakref.WeakKeyDictionary[Memory, Memory | None] = weakref.WeakKeyDictionary()
        self.failure: str | None = None
        """Why GPUs that should have multicast lack it."""
        has_it = not world.devices[0].partition and self._driver.attribute(world.gpu, "MULTICAST_SUPPORTED")
        self._is_supported = all(world.gather(has_it))

    def connect(self, devices: Sequence[int], buffers: Sequence[Matrix]) -> None:
        """Joins these devices' buffers, each of which starts an allocation. All ranks call it together."""
        blocks = [buffer.memory.within or buffer.memory for buffer in buffers]
        if not self._is_supported or self.failure or blocks[0] in self._mappings:
            return
        driver, rank = self._driver, self._world.rank
        own = blocks[devices.index(rank)] if rank in devices else None
        self._mappings[blocks[0]] = None
        made = self._together(
            rank == devices[0], lambda: driver.create_multicast(len(devices), blocks[0].size)
        )
        shareable = self._world.gather(made)[devices[0]]
        handle = self._together(own is not None, lambda: driver.join_multicast(shareable))
        mapping = self._together(own is not None, lambda: own and driver.map_multicast(handle, own))
        if own and not self.failure:
            self._mappings[own] = mapping

    def address(self, own: Matrix | None) -> int:
        """Returns the multicast address of a view of this rank's buffer, or 0 if it has none."""
        block = own and own.memory.within
        mapping = None if self.failure else block and self._mappings.get(block)
        return mapping.address + own.address - block.address if own and block and mapping else 0

    def _together(self, takes_part: bool, step: Callable[[], Any]) -> Any:
        """Takes one step of the set-up, and tells all ranks if it failed, as the next would wait for ever."""
        result, failure = None, None
        if takes_part and not self.failure:
            try:
                result = step()
            except HardwareError as error:
                failure = str(error)
        self.failure = self.failure or next(filter(None, self._world.gather(failure)), None)
        return result
