"""What a kernel must say about itself to serve as a stage."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ctaflow.runtime.cuda.build import Source
from ctaflow.runtime.cuda.driver import Argument
from ctaflow.runtime.cuda.handles import Matrix
from ctaflow.runtime.launchers.launcher import Call, Context
from ctaflow.sim.arrays import Ints


class Operands(NamedTuple):
    """The memory that one launch works on: the operation's columns of all rows in its share."""

    call: Call
    sources: Sequence[Matrix]
    targets: Sequence[Matrix]
    ready_tiles: Ints | None
    """The launch's tiles in their order, if it waits for no producer."""
    waits: int = 0
    """The address of `TileDependencies.waits`, if it has those."""


PackArguments = Callable[[Operands], Sequence[Argument]]
"""Packs those that follow the first, which is the protocol's `Stage`."""


@dataclass(frozen=True, kw_only=True)
class StageKernel:
    name: str
    """In words, for results."""
    source: Source
    entry: str
    threads: int
    shared_bytes: int = 0
    cluster: int = 1
    """CTAs that start together on neighbouring SMs. Those of a GEMM also take their tiles together."""
    fallback: bool = False
    """Whether it is the slow stand-in, whose timings must not enter a verdict or a fit."""
    load: Callable[[Context], PackArguments]
    """Puts its weights on its GPU."""


class LoadedStage(NamedTuple):
    kernel: StageKernel
    arguments: PackArguments
