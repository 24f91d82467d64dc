"""Records a simulation's state as each layer ends, which shows whether its schedule has begun to repeat."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from operator import sub
from typing import NamedTuple

from ctaflow.sim.des.critical_path import Milestone, Occupancy, terms_us
from ctaflow.sim.des.world import World
from ctaflow.sim.ops.operation import Operation
from ctaflow.sim.plan.estimate import Estimate
from ctaflow.sim.plan.launches import Launch


class _Snapshot(NamedTuple):
    milestone: Milestone
    occupancy: dict[str, Occupancy]
    energies_uj: list[float]


class LayerEnds:
    """The end of each layer, which is when its last linear map has ended on all rows and all devices."""

    def __init__(self, world: World, launches: Sequence[Launch]) -> None:
        self._world = world
        self._layers = {op.name: layer for layer, ops in enumerate(world.plan.layer_ends) for op in ops}
        self._pending = Counter(self._layers.get(launch.operation.name) for launch in launches)
        self._snapshots: dict[int, _Snapshot] = {}
        self.by_device: list[dict[int, float]] = [{} for _ in world.plan.layer_ends]
        """For each layer, when it ended on each of its devices."""

    def launch_ended(self, op: Operation, milestone: Milestone) -> None:
        """Counts a launch that has ended, and takes a snapshot if it was the last of its layer."""
        if (layer := self._layers.get(op.name)) is None:
            return
        self.by_device[layer][op.device] = milestone[0]
        self._pending[layer] -= 1
        if not self._pending[layer]:
            energies_uj = [chip.energy_so_far_uj() for chip in self._world.chips]
            self._snapshots[layer] = _Snapshot(milestone, dict(self._world.occupancy), energies_uj)

    def time_us(self, layer: int) -> float:
        return self._snapshots[layer].milestone[0]

    def until(self, layer: int) -> Estimate:
        """Returns the Estimate of the run up to the end of a layer."""
        milestone, occupancy, energies_uj = self._snapshots[layer]
        return Estimate(terms_us(self._world.plan, milestone, occupancy), max(energies_uj))

    def between(self, earlier: int, later: int) -> Estimate:
        """Returns the time and energy that the run spends from the end of one layer to that of another."""
        energies_uj = map(sub, self._snapshots[later].energies_uj, self._snapshots[earlier].energies_uj)
        return replace(self.until(later) - self.until(earlier), energy_uj=max(energies_uj))
