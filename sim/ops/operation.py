"""The contract between operations and engines.

An engine knows four kinds of operation, by the hardware that they use: a `Kernel`, a `Tiled` kernel, a `Copy`
and a `Collective`. It asks each for its regions and its cost, and has no default for either.
"""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, TypeVar

from ctaflow.sim.arrays import Quantity
from ctaflow.sim.errors import InputError
from ctaflow.sim.geometry import ALL_ROWS, Share, Span
from ctaflow.sim.graph.batch import Batch
from ctaflow.sim.graph.node import Node
from ctaflow.sim.graph.tensors import Weight
from ctaflow.sim.hardware.device import Device
from ctaflow.sim.hardware.system import System
from ctaflow.sim.hardware.work import Work
from ctaflow.sim.ops.regions import Region

NodeT = TypeVar("NodeT", bound=Node)
T = TypeVar("T")


class Site(NamedTuple):
    """What an operation's cost depends on, besides itself."""

    system: System
    device: Device
    batch: Batch
    fed: bool = False
    """Whether producers write its input while it runs."""
    host_readers: int = 0
    """If its input lies in pinned host memory: the devices that share the link to there."""
    cold: bool = False
    """Whether other layers' weights have passed through L2 since its last launch."""

    def host_read_cycles(self, loaded_bytes: Quantity) -> Quantity:
        """For its device to load this much of its input. L2 keeps nothing of the host's memory."""
        system = self.system
        rate = system.link.host_one_direction_gb_s / system.power.top_clock_ghz
        return loaded_bytes * self.host_readers / rate


@dataclass(frozen=True, kw_only=True)
class Operation(ABC):
    """Work that is launched on a stream, once or once for each chunk of rows."""

    name: str
    device: int
    sources: tuple[Region, ...]
    targets: tuple[Region, ...]
    """Where its results land, on its own device or across a link. Those of one tensor get the same values."""
    nodes: tuple[Node, ...] = ()
    """The shards of the Graph's nodes that it computes, in order. They are its meaning."""
    share: Share = ALL_ROWS
    """The rows that it works on."""
    stream: str = "main"
    """Launches on one stream of one device run in order."""
    for_io: bool = False
    """Whether its transfers are only there to honour the case's `io`."""

    pattern: ClassVar[tuple[type[Node], ...]] = ()
    """The nodes that it can fuse, in their order."""
    required: ClassVar[tuple[type[Node], ...]] = ()
    """It needs one of these among them."""

    @classmethod
    def fusable(cls, nodes: tuple[Node, ...], tiling: Any) -> int:
        """How many of the first nodes it can compute in one launch. Each must read one before it."""
        count = 0
        for kind in cls.pattern:
            if count < len(nodes) and isinstance(node := nodes[count], kind):
                count += count == 0 or any(
                    node.inputs[0].name == each.outputs[0].name for each in nodes[:count]
                )
        return count if any(isinstance(node, cls.required) for node in nodes[:count]) else 0

    @property
    def devices(self) -> tuple[int, ...]:
        """The devices on whose `stream` it runs."""
        return (self.device,)

    @property
    def weights(self) -> tuple[Weight, ...]:
        return tuple(weight for node in self.nodes for weight in node.weights)

    def cost_key(self, batch: Batch, rows: Span) -> Hashable:
        """Returns a key that two of its launches share if they cost the same.

        Only attention's cost depends on which rows a launch has, and not just on how many.
        """
        return tuple(batch.segments(rows)) if self._looks_back else rows.size

    @cached_property
    def _looks_back(self) -> bool:
        return any(node.looks_back(tensor) for node in self.nodes for tensor in node.inputs)

    def node(self, kind: type[NodeT]) -> NodeT | None:
        return next((node for node in self.nodes if isinstance(node, kind)), None)

    def anchor(self, kind: type[NodeT]) -> NodeT:
        """The node that it is sure to have."""
        node = self.node(kind)
        assert node is not None
        return node

    @property
    def sent_row_bytes(self) -> int:
        """What each of its rows sends to other devices."""
        return sum(target.row_bytes for target in self.targets if target.device != self.device)


@dataclass(frozen=True, kw_only=True)
class Kernel(Operation):
    """Runs on its device's SMs as one piece, as a library's kernels do."""

    @abstractmethod
    def work(self, site: Site, rows: Span, contention: Quantity = 1.0) -> Work:
        """Of one launch. `contention` is the GPU's busy SMs over those of its device."""


@dataclass(frozen=True, kw_only=True)
class Copy(Operation):
    """A copy engine's transfer of one source to each target in turn. Its cost is that of their routes."""

    def sent_rows(self, target: Region, rows: Span, tokens: Quantity) -> Span:
        return rows.overlap(target.share.rows(tokens))

    @property
    def is_strided(self) -> bool:
        """Within one GPU, the driver makes such a copy with a kernel."""
        return any(region.columns != region.buffer.columns for region in (*self.sources, *self.targets))

    def byte_work(self, site: Site) -> Work:
        """Of reading and writing one byte within a GPU."""
        gpu, launch = site.system.gpu, site.system.launch
        bytes_per_cycle = site.device.sms * gpu.stream_bytes_per_cycle * launch.strided_copy_efficiency
        return Work(cycles=2 * self.is_strided / bytes_per_cycle, sms=0, hbm_bytes=2.0)


def for_kind(table: Mapping[type[Operation], T], op: Operation) -> T:
    """An engine's entry for the operation's class, or for the nearest of its bases."""
    for kind in type(op).__mro__:
        if kind in table:
            return table[kind]
    kinds = ", ".join(kind.__name__ for kind in table)
    raise InputError(f"operation {op.name!r} is a {type(op).__name__}, and this engine knows only: {kinds}")
