"""Layers that go round a ring of groups of devices, and the recurrence by which both models time them.

In its *turn*, a group works through all bands of its layers, which takes a *lap*. The last band takes a *hop*
to pass through those layers. With S groups, turn t ends at

    end(t) = max(end(t - 1) + hop(t), end(t - S) + lap(t))

Laps and hops depend on the kind of layer and hardly on S, so a few layers on a few groups are enough to find
them.
"""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple, TypeAlias

import numpy as np

from ctaflow.sim.arrays import Quantity
from ctaflow.sim.plan.plan import Plan

Turn: TypeAlias = tuple[int, ...]
"""The layers that a group takes together, each as the index of its kind in `Ring.samples`."""


class Ring(NamedTuple):
    """Stands in for the Plan of a deep decoder whose layers go round a ring."""

    samples: tuple[Plan, ...]
    """For each kind of layer, a Plan of a few such layers, with one layer in each turn."""
    turns: tuple[Turn, ...]
    groups: int
    size: int
    """The number of devices in a group."""

    @property
    def busy_gpus(self) -> int:
        """The number of GPUs that hold weights. A layer that is cut into stages may leave some idle."""
        first_group = {device for plan in self.samples for device in plan.busy_devices if device < self.size}
        working = len(first_group) * self.samples[0].fold
        return min(len(self.turns), self.groups) * working

    def kinds_on(self, group: int) -> list[int]:
        """Returns the kind of each layer that a group computes."""
        return [kind for turn in self.turns[group :: self.groups] for kind in turn]


def first_starts(turns: Sequence[Turn], groups: int, hop: Mapping[Turn, Quantity]) -> list[Quantity]:
    """Returns when each group gets its first band."""
    return list(accumulate((hop[turn] for turn in turns[: groups - 1]), initial=0.0))


def last_end(
    turns: Sequence[Turn], groups: int, hop: Mapping[Turn, Quantity], lap: Mapping[Turn, Quantity]
) -> Quantity:
    """Returns when the last turn ends."""
    free = first_starts(turns, groups, hop)
    end: Quantity = -np.inf
    for index, turn in enumerate(turns):
        group = index % groups
        end = free[group] = np.maximum(end + hop[turn], free[group] + lap[turn])
    return end
