"""The interface between the acceptance test and a machine. Tests implement it with injected faults."""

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
    """The GPU's CUDA index, or None if the driver lists the GPU but CUDA can't use it."""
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
    """The generation and width of a GPU's link to the host, and the most that both its ends support."""

    generation: int
    width: int
    max_generation: int
    max_width: int

    @property
    def is_downtrained(self) -> bool:
        return self.generation < self.max_generation or self.width < self.max_width

    @property
    def payload_gb_s(self) -> float:
        """The link's top rate one way.

        A lane of Gen3 signals 1 GB/s, of which packet headers take a tenth.
        """
        return 0.9 * self.width * 2.0 ** (self.generation - 3)

    def __str__(self) -> str:
        most = f", of Gen{self.max_generation} x{self.max_width}" if self.is_downtrained else ""
        return f"PCIe Gen{self.generation} x{self.width}{most}"


@dataclass(frozen=True, kw_only=True)
class Reading:
    """The result of running one load."""

    rate: float = 0.0
    """The rate over the load's second half: TFLOP/s for compute, and otherwise GB/s."""
    wrong_words: int = 0
    condition: str = ""
    """The GPU's clock, power and temperature near the end of a compute load."""
    pcie: PcieLink | None = None
    """The state of the PCIe link near the end of a load on it."""
    fault: str | None = None
    """The error or the hang that ended the load early."""
    skipped: str | None = None
    """Why the load couldn't run, if that is no fault of the hardware."""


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
        """Returns every GPU that the driver knows of."""

    def preset(self) -> str:
        """Returns the name of the preset that is nearest to this machine."""

    def busy(self, gpu: NodeGpu) -> str | None:
        """Returns why the GPU's timings can't be trusted now, such as another process on it, or None."""

    def reaches(self, sender: NodeGpu, receiver: NodeGpu) -> bool:
        """Whether `sender` can write to the memory of `receiver`."""

    def sustain(self, loads: Sequence[GpuLoad], seconds: float) -> list[Reading]:
        """Runs all the loads at once for `seconds`, and returns a reading for each."""


@runtime_checkable
class Diagnostics(Protocol):
    """The checks that a machine may offer beside its loads. Without them it is judged by the loads alone."""

    def cuda_error(self) -> str | None:
        """Returns why CUDA did not start, or None if it did."""

    def health(self, gpu: NodeGpu) -> Health:
        """Returns the GPU's links, error counters and other records of faults, as they are now."""

    def watching_xids(
        self, gpus: Sequence[NodeGpu]
    ) -> AbstractContextManager[Mapping[NodeGpu, tuple[int, ...]]]:
        """Yields a mapping that, after the block, holds the Xid errors that each GPU raised during it."""

    def all_reduce(self, gpus: Sequence[NodeGpu]) -> Reading:
        """Starts NCCL on the GPUs and checks one all-reduce. The reading has no rate."""
