"""What the acceptance test asks of a machine. Tests answer with a mock that has faults put in."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

LoadKind = Literal["compute", "memory", "host link", "link"]

GEMM_SHAPE = (8192, 8192, 16384)
"""Rows, columns and depth of the compute load: deep, so that checking a product costs little beside it."""


@dataclass(frozen=True, kw_only=True)
class NodeGpu:
    """One GPU, by the names that a technician needs to find it."""

    index: int | None
    """CUDA's number for it; None if the driver lists it and CUDA can't use it."""
    uuid: str
    pci_address: str
    name: str
    sms: int = 0
    memory_gb: float = 0.0

    @property
    def label(self) -> str:
        return "a GPU that CUDA can't use" if self.index is None else f"GPU {self.index}"

    def __str__(self) -> str:
        return f"{self.label} ({self.uuid}, PCI {self.pci_address})"


@dataclass(frozen=True)
class Load:
    """Work that keeps one part busy and checks every bit of its result."""

    kind: LoadKind
    gpus: tuple[NodeGpu, ...]
    """One GPU, or a link's sender and then its receiver."""

    @property
    def subject(self) -> str:
        return " to ".join(gpu.label for gpu in self.gpus)


@dataclass(frozen=True, kw_only=True)
class Reading:
    """What came of a load."""

    rate: float = 0.0
    """Once settled: TFLOP/s for compute, else GB/s."""
    wrong_words: int = 0
    condition: str = ""
    """Clock, power and temperature as the load ended."""
    fault: str | None = None
    """The error or the hang that ended it early."""
    skipped: str | None = None
    """Why it couldn't be tried, through no fault of the hardware."""


class NodeUnderTest(Protocol):
    def gpus(self) -> list[NodeGpu]:
        """Every GPU that the driver knows of."""

    def preset(self) -> str:
        """The name of the preset that comes nearest to it."""

    def busy(self, gpu: NodeGpu) -> str | None:
        """Why its timings can't be trusted just now, such as another process on it."""

    def reaches(self, sender: NodeGpu, receiver: NodeGpu) -> bool:
        """Whether one may write to the other's memory."""

    def sustain(self, loads: Sequence[Load], seconds: float) -> list[Reading]:
        """Runs all the loads at once for that long."""
