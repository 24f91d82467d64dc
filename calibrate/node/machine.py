"""What the acceptance test asks of a machine. Tests answer with a mock that has faults put in."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol, runtime_checkable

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
class GpuLoad:
    """Work that keeps one part busy and checks every bit of its result."""

    kind: LoadKind
    gpus: tuple[NodeGpu, ...]
    """One GPU, or a link's sender and then its receiver."""

    @property
    def subject(self) -> str:
        return " to ".join(gpu.label for gpu in self.gpus)


@dataclass(frozen=True, kw_only=True)
class PcieLink:
    """A GPU's link to the host under load, beside the most that both its ends can do."""

    generation: int
    width: int
    max_generation: int
    max_width: int

    @property
    def is_downtrained(self) -> bool:
        return self.generation < self.max_generation or self.width < self.max_width

    @property
    def payload_gb_s(self) -> float:
        """The most that it can carry one way. A lane of Gen3 signals 1 GB/s, and packets take a tenth."""
        return 0.9 * self.width * 2.0 ** (self.generation - 3)

    def __str__(self) -> str:
        most = f", of Gen{self.max_generation} x{self.max_width}" if self.is_downtrained else ""
        return f"PCIe Gen{self.generation} x{self.width}{most}"


@dataclass(frozen=True, kw_only=True)
class Reading:
    """What came of a load."""

    rate: float = 0.0
    """Once settled: TFLOP/s for compute, else GB/s."""
    wrong_words: int = 0
    condition: str = ""
    """Clock, power and temperature as a compute load ended."""
    pcie: PcieLink | None = None
    """As a load on the host link ended."""
    fault: str | None = None
    """The error or the hang that ended it early."""
    skipped: str | None = None
    """Why it couldn't be tried, through no fault of the hardware."""


class NvlinkCounter(NamedTuple):
    """Identifies one of a GPU's counters of NVLink errors."""

    kind: str
    """The kind of error, such as `CRC` or `failed recovery`."""
    link: int | None
    """The link's number, or None for a counter that sums over all of the GPU's links."""


class RowRemapping(NamedTuple):
    """Counts the rows of memory that spare rows have replaced. The fields are in NVML's order."""

    correctable: int
    uncorrectable: int
    pending: bool
    failed: bool


@dataclass(frozen=True, kw_only=True)
class Health:
    """What a GPU has recorded of its own faults. Whatever NVML doesn't report is None, or left out."""

    errors: Mapping[str, int] = field(default_factory=dict)
    """The counts of `corrected ECC`, `uncorrected ECC` and `PCIe replay` errors since the driver loaded."""
    pcie: PcieLink | None = None
    nvlinks_up: frozenset[int] | None = None
    nvlink_errors: Mapping[NvlinkCounter, int] = field(default_factory=dict)
    """The counts since the counters were last reset."""
    fabric_faults: tuple[str, ...] | None = None
    """A phrase for each fault in the GPU's connection to the NVSwitch fabric."""
    remapping: RowRemapping | None = None
    unrepairable_memory: bool | None = None
    recovery_action: int | None = None
    """NVML's code for what the driver needs before the GPU can work again. Zero means nothing."""
    xids: tuple[int, ...] | None = None
    """The codes of the Xid errors that the driver raised while the loads ran."""
    lost: str | None = None
    """NVML's error, if the GPU has fallen off the bus or needs a reset."""


class NodeUnderTest(Protocol):
    def gpus(self) -> list[NodeGpu]:
        """Every GPU that the driver knows of."""

    def preset(self) -> str:
        """The name of the preset that comes nearest to it."""

    def busy(self, gpu: NodeGpu) -> str | None:
        """Why its timings can't be trusted just now, such as another process on it."""

    def reaches(self, sender: NodeGpu, receiver: NodeGpu) -> bool:
        """Whether one may write to the other's memory."""

    def sustain(self, loads: Sequence[GpuLoad], seconds: float) -> list[Reading]:
        """Runs all the loads at once for that long."""


@runtime_checkable
class Diagnostics(Protocol):
    """What a node may offer beside its loads. One that doesn't is judged by the loads alone."""

    def cuda_error(self) -> str | None:
        """Why CUDA did not start, if it didn't."""

    def health(self, gpu: NodeGpu) -> Health:
        """Returns the GPU's links, error counters and other records of faults, as they are now."""

    def watching_xids(
        self, gpus: Sequence[NodeGpu]
    ) -> AbstractContextManager[Mapping[NodeGpu, tuple[int, ...]]]:
        """Yields a mapping that, after the block, holds the Xid errors that each GPU raised during it."""

    def all_reduce(self, gpus: Sequence[NodeGpu]) -> Reading:
        """Starts NCCL on them and checks one sum. The reading has no rate."""
