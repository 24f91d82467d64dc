"""The words in pinned host memory by which the caller, the ranks and their kernels steer a case's runs."""

import numpy as np

from ctaflow.runtime.ranks.world import Need, World

_ABORT, _GO, _FIRST_RANK = range(3)


class Control:
    """Holds the abort flag, the number of the last call that was let go, and how far each rank has come."""

    def __init__(self, world: World) -> None:
        ranks = len(world.devices)
        (self._memory,) = world.allocate([Need(None, 4 * (_FIRST_RANK + 2 * ranks))])
        words = world.driver.host_view(self._memory, np.uint32)
        words[:] = 0
        self.abort_flag = words[_ABORT:_GO].data
        """Its one word is set by a stage that has stalled, and stops all the others."""
        self.go = words[_GO:_FIRST_RANK]
        self.done, self.hosts = words[_FIRST_RANK:].reshape(2, ranks)
        """Each rank's last finished call, and how often its host has begun or ended queueing one."""
        self.abort_address, self.go_address = (self._memory.address + 4 * word for word in (_ABORT, _GO))
        self.done_addresses = [self._memory.address + 4 * (_FIRST_RANK + rank) for rank in range(ranks)]
