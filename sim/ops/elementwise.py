"""Kernels that only stream their data: activations, additions, norms, RoPE and the embedding."""

from abc import abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property

from ctaflow.sim.arrays import Quantity, larger
from ctaflow.sim.geometry import Span
from ctaflow.sim.graph.attention import HeadSquares, OutputGate, Rotary
from ctaflow.sim.graph.delta_rule import GatedNorm
from ctaflow.sim.graph.elementwise import Activation, ActivationKind, Add, Norm
from ctaflow.sim.graph.experts import SharedGate
from ctaflow.sim.graph.linear import Bias, Embedding
from ctaflow.sim.graph.quantise import Quantise
from ctaflow.sim.graph.tensors import BF16, INPUT
from ctaflow.sim.hardware.system import System
from ctaflow.sim.hardware.work import Work
from ctaflow.sim.ops.narrow import quantising_launches
from ctaflow.sim.ops.operation import Kernel, Operation, Site

_HANDED_L2_SHARE = 0.3
"""The share of L2 by which a kernel between two GEMMs has less HBM traffic.

It finds some of its input still in L2, and leaves some output there to be written back during the next GEMM.
The share comes from such kernels' times in traces of whole layers. Partitions evict one another's data, so
they get no such saving.
"""


@dataclass(frozen=True, kw_only=True)
class StreamingKernel(Kernel):
    """A kernel that reads its sources and writes its targets once."""

    @property
    @abstractmethod
    def math_passes(self) -> float:
        """The kernel's arithmetic, in passes at `gpu.math_bytes_per_cycle`. It is 0 for mere sums."""

    @property
    def engine_launches(self) -> int:
        """An eager engine fuses no quantising with the kernel before it."""
        if (quantise := self.node(Quantise)) is None:
            return self.engine_kernels
        return (len(self.nodes) > 1) * self.engine_kernels + quantising_launches(quantise.outputs[0].dtype)

    @cached_property
    def _moved_row_bytes(self) -> float:
        unread_bytes = sum(node.unread_columns for node in self.nodes) * BF16.itemsize
        return sum(region.row_bytes for region in (*self.sources, *self.targets)) - unread_bytes

    def work(self, site: Site, rows: Span, contention: Quantity = 1.0) -> Work:
        moved_bytes = rows.size * self._moved_row_bytes
        work = moving_work(site.system, moved_bytes, site.device.sms, contention=contention)
        math_cycles = self.math_passes * moved_bytes / (work.sms * site.system.gpu.math_bytes_per_cycle)
        host_cycles = site.host_read_cycles(rows.size * self.sources[0].row_bytes)
        is_handed = self.sources[0].buffer.tensor != INPUT and not site.device.partition
        handed_bytes = is_handed * _HANDED_L2_SHARE * site.system.gpu.l2_mb * 1e6 / contention
        return replace(
            work,
            cycles=larger(work.cycles, larger(math_cycles, host_cycles)),
            hbm_bytes=work.hbm_bytes * larger(1 - handed_bytes / larger(moved_bytes, 1), 0.0),
        )


@dataclass(frozen=True, kw_only=True)
class Pointwise(StreamingKernel):
    pattern = (Bias, Activation, Add, Quantise)
    required = (Bias, Activation, Add)

    @property
    def math_passes(self) -> float:
        return float(activation_of(self) not in ("none", "relu"))


@dataclass(frozen=True, kw_only=True)
class NormKernel(StreamingKernel):
    """A norm. If it is fused with a residual addition, it also writes the sum."""

    pattern = (Add, Norm, Quantise)
    required = (Norm,)

    @property
    def norm(self) -> Norm:
        return self.anchor(Norm)

    @property
    def math_passes(self) -> float:
        """A layer norm also finds each row's mean."""
        return 1.5 if self.norm.kind == "layer" else 1.0


@dataclass(frozen=True, kw_only=True)
class RotaryKernel(StreamingKernel):
    """Applies RoPE, and writes the keys and values into the KV cache."""

    pattern = (Bias, Rotary)
    required = (Rotary,)

    @property
    def engine_launches(self) -> int:
        """An engine has a kernel for RoPE, one that writes the cache, and one for each norm of the heads."""
        return 2 + len(self.anchor(Rotary).weights)

    @property
    def math_passes(self) -> float:
        return 1.0


@dataclass(frozen=True, kw_only=True)
class GateKernel(StreamingKernel):
    """Applies the gate, and any norm, to the output of attention, of the delta rule or of a shared expert."""

    required = (OutputGate, GatedNorm, SharedGate)
    pattern = (*required, Quantise)

    @property
    def math_passes(self) -> float:
        return 1.0


@dataclass(frozen=True, kw_only=True)
class SquaresKernel(StreamingKernel):
    pattern = required = (HeadSquares,)

    @property
    def math_passes(self) -> float:
        return 0.0


@dataclass(frozen=True, kw_only=True)
class SumKernel(StreamingKernel):
    """Adds the partial sums that copies have brought."""

    @property
    def math_passes(self) -> float:
        return 0.0


@dataclass(frozen=True, kw_only=True)
class EmbeddingKernel(Kernel):
    pattern = required = (Embedding,)

    def work(self, site: Site, rows: Span, contention: Quantity = 1.0) -> Work:
        moved_bytes = 2 * rows.size * self.targets[0].row_bytes
        return moving_work(site.system, moved_bytes, site.device.sms, contention=contention)


def activation_of(op: Operation) -> ActivationKind:
    activation = op.node(Activation)
    return activation.kind if activation else "none"


def moving_work(system: System, moved_bytes: Quantity, sms: int, *, contention: Quantity = 1.0) -> Work:
    """Returns the work of a kernel that reads and writes `moved_bytes` in all."""
    return Work(
        cycles=moved_bytes / (sms * system.gpu.stream_bytes_per_cycle),
        sms=sms,
        l2_bytes=moved_bytes,
        hbm_bytes=moved_bytes * system.gpu.stream_miss_share(contention * moved_bytes),
        fixed_us=system.launch.small_kernel_us,
    )
