"""Holds the clocks of `pacing.cuh`, by which sums and their GEMMs take turns on the host's link."""

from ctaflow.runtime.ranks.world import Need, World

_STORE_SHARE = 0.97
"""The share of the link's rate that stores get. The requests for a sum's loads go the same way."""
_SUM_LEAD = 1.03
"""Sums take tiles at most this much faster than the link can carry all that is stored for those tiles.

Rows reach them a band at a time, and a burst of their loads would block the link as stores do.
"""
_CLOCK_BYTES = 128


class Pacing:
    """The clocks that all partitions of a GPU share, for a link of this rate."""

    def __init__(self, world: World, gb_s: float) -> None:
        self._world, (self._clocks,) = world, world.allocate([Need(0, 2 * _CLOCK_BYTES)])
        ns_per_byte = 1 / (_STORE_SHARE * gb_s)
        self.fields = {
            "store_pace": (self._clocks.address, ns_per_byte),
            "sum_pace": (self._clocks.address + _CLOCK_BYTES, ns_per_byte / _SUM_LEAD),
        }
        """The values for the struct `Stage`."""

    def reset(self) -> None:
        if self._world.drives(0):
            self._world.driver.fill(self._clocks)
