"""What a kernel must say about itself to serve as a stage."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ctaflow.runtime.cuda.build import Source
from ctaflow.runtime.cuda.driver import Argument, Driver
from ctaflow.runtime.cuda.handles import Matrix
from ctaflow.runtime.launchers.stages.packing import GemmWeights
from ctaflow.sim.arrays import Ints
from ctaflow.sim.operations import Tiled


@dataclass(frozen=True)
class Operands:
    """The memory that one launch works on, cut to the call's tokens and the operation's columns."""

    op: Tiled
    sources: tuple[Matrix, ...]
    targets: tuple[Matrix, ...]
    weights: GemmWeights | None
    ready_tiles: Ints | None
    """All its tiles in their order, if it waits for no producer."""

    @property
    def tokens(self) -> int:
        return self.sources[0].rows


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
    arguments: Callable[[Driver, Operands], Sequence[Argument]]
    """Packs the arguments that follow the first, which is the protocol's `Stage`."""
