"""Packs a batch's requests into steps of the sizes that a model was prepared for."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from ctaflow.runtime.execution.job import StepLimits
from ctaflow.runtime.launchers.packing import Packing
from ctaflow.sim.case import Case
from ctaflow.sim.errors import HardwareError
from ctaflow.sim.geometry import ALL_ROWS
from ctaflow.sim.strategies import layout_of


class Extent(NamedTuple):
    """What a step must hold of one request."""

    new: int
    """The number of its new tokens."""
    cached: int
    group: int | None = None
    """The group that must take it under data-parallel attention, or None for the one with the fewest rows."""


class Packer:
    """Fills a step's rows in order. Under data-parallel attention, each group's rows take whole requests."""

    def __init__(self, case: Case, limits: StepLimits) -> None:
        layout, self._limits, self._sizes = layout_of(case), limits, sorted(chain(*limits.sizes))
        self._shares = [rows.own for rows in layout.rows] if layout.between == "requests" else [ALL_ROWS]
        self._room = [[share.rows(size).size for size in self._sizes] for share in self._shares]
        """The rows that each group has in a step of each size."""

    def steps(self, requests: Sequence[Extent]) -> Iterator[tuple[list[int], Packing]]:
        """Yields each step, with the numbers of its requests in the order of their rows."""
        waiting = list(range(len(requests)))
        while waiting:
            count = min(len(waiting), self._limits.requests)
            while not (packed := self._packed(requests, waiting[:count])):
                if not (count := count - 1):
                    raise HardwareError(
                        f"a past of {requests[waiting[0]].cached:,} tokens is too long: beside this model, "
                        f"the GPUs had memory for {self._limits.past_rows:,}. Prepare it for fewer tokens"
                    )
            yield packed
            del waiting[:count]

    def _packed(self, requests: Sequence[Extent], numbers: list[int]) -> tuple[list[int], Packing] | None:
        """Packs these requests into the smallest step that holds them, or returns None if none does."""
        groups, loads = [list[int]() for _ in self._shares], [0] * len(self._shares)
        for number in numbers:
            if (group := requests[number].group) is None:
                group = loads.index(min(loads))
            groups[group].append(number)
            loads[group] += requests[number].new
        if (index := max(map(bisect_left, self._room, loads))) == len(self._sizes):
            return None
        size, ordered, starts = self._sizes[index], list(chain(*groups)), []
        for share, own in zip(self._shares, groups, strict=True):
            top = share.rows(size).start
            for number in own:
                starts.append(top)
                top += requests[number].new
        counts, cached, _ = zip(*(requests[number] for number in ordered), strict=True)
        packing = Packing(size, np.array(starts), np.array(counts), np.array(cached))
        return (ordered, packing) if not any(cached) or packing.past_rows <= self._limits.past_rows else None
