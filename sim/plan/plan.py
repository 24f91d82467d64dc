"""A Plan: the operations of one step, where they run, and what each waits for."""

import re
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from ctaflow.sim.arrays import ceil_div
from ctaflow.sim.graph.batch import Batch
from ctaflow.sim.graph.workload import Workload
from ctaflow.sim.hardware.device import Device
from ctaflow.sim.hardware.system import System
from ctaflow.sim.ops.operation import Operation, Site
from ctaflow.sim.ops.regions import Buffer, Region
from ctaflow.sim.ops.tiled import Tiled

_IN_A_LAYER = re.compile(r"model\.layers\.(\d+)\.(.*)")


class Phase(NamedTuple):
    """Operations that the host launches in order: once, or once for each chunk of rows in turn."""

    operations: tuple[Operation, ...]
    chunk_rows: int | None = None


class Period(NamedTuple):
    """Says that a Plan holds only the first layers of a deep stack, and how the others continue them."""

    lead: int
    """The number of layers at the start that follow no pattern, such as a model's first dense layers."""
    layers: int
    """The number of layers after which the pattern repeats."""
    repeats: int
    """The number of periods that the Plan leaves out."""
    ring_layers: int | None = None
    """The number of layers until a device is used again, if each period runs on further devices."""
    tail: int = 1
    """The layers at the end that are unlike the others. The last one always is, as it hands nothing on."""


@dataclass(frozen=True, eq=False)
class Plan:
    """What all three engines execute. Its structure holds for any number of rows."""

    workload: Workload
    devices: tuple[Device, ...]
    phases: tuple[Phase, ...]
    inputs: tuple[Region, ...]
    """Where the input lies when the clock starts. No operation writes there."""
    outputs: tuple[Region, ...]
    """Where the output lies when the clock stops."""
    after: Mapping[str, tuple[str, ...]]
    """For each operation, the operations whose launches on the same rows must end before it starts."""
    producers: Mapping[str, tuple[str, ...]]
    """For each operation, the operations that run beside it and feed it tile by tile."""
    cache: tuple[Region, ...] = ()
    """Where the keys and values of each layer lie when the clock stops."""
    period: Period | None = None
    """How the left-out layers continue the Plan. Only the models take such a Plan, and jump over those."""
    fold: int = 1
    """In a Plan for the models, the first rank of each TP group may stand for this many equal ranks."""

    @property
    def samples(self) -> tuple["Plan", ...]:
        """The Plan itself, for code that takes either a Plan or a Ring."""
        return (self,)

    @cached_property
    def operations(self) -> Mapping[str, Operation]:
        """The operations by name. Each comes after all that it depends on."""
        return {op.name: op for phase in self.phases for op in phase.operations}

    @cached_property
    def tiled(self) -> Mapping[str, Tiled]:
        return {name: op for name, op in self.operations.items() if isinstance(op, Tiled)}

    @cached_property
    def consumers(self) -> Mapping[str, tuple[str, ...]]:
        """For each operation, the operations that it feeds tile by tile."""
        fed: dict[str, list[str]] = {name: [] for name in self.operations}
        for consumer, producers in self.producers.items():
            for producer in producers:
                fed[producer].append(consumer)
        return {name: tuple(names) for name, names in fed.items()}

    @cached_property
    def buffers(self) -> tuple[Buffer, ...]:
        used = [region for op in self.operations.values() for region in (*op.sources, *op.targets)]
        return tuple(dict.fromkeys(region.buffer for region in (*self.inputs, *used, *self.outputs)))

    @cached_property
    def layer_ends(self) -> tuple[tuple[Operation, ...], ...]:
        """For each block of the Graph, the operations that compute the shards of its last linear layer."""
        last = [[node.name for node in block if node.contracts][-1] for block in self.workload.graph.blocks]
        found: dict[str, list[Operation]] = {name: [] for name in last}
        for op in self.operations.values():
            for node in op.nodes:
                if node.name in found:
                    found[node.name].append(op)
        return tuple(map(tuple, found.values()))

    @cached_property
    def likeness(self) -> Mapping[str, int]:
        """For each operation, a number that it shares with equal shards of the same nodes in equal layers."""
        nodes = {node.name for op in self.operations.values() for node in op.nodes}
        roles, numbers = {name: self._role(name) for name in nodes}, dict[Hashable, int]()

        def traits(op: Operation) -> Hashable:
            widths = tuple(region.row_bytes for region in (*op.sources, *op.targets))
            return tuple(roles[node.name] for node in op.nodes) or op.name, widths

        return {name: numbers.setdefault(traits(op), len(numbers)) for name, op in self.operations.items()}

    def _role(self, node: str) -> Hashable:
        """Returns a key that a node's name shares with those of the same node in all equal layers."""
        decoder, match = self.workload.decoder, _IN_A_LAYER.fullmatch(node)
        if not (decoder and match):
            return node
        return decoder.layers.index(decoder.layers[int(match[1]) % len(decoder.layers)]), match[2]

    def operations_between(self, earlier: int, later: int) -> list[Operation]:
        """Returns the operations from the end of the layer `earlier` to the end of the layer `later`."""
        operations, names = list(self.operations.values()), list(self.operations)
        start, stop = (names.index(self.layer_ends[layer][-1].name) + 1 for layer in (earlier, later))
        return operations[start:stop]

    @property
    def repeated_operations(self) -> list[Operation]:
        """The operations of the last period ahead of the tail, which the left-out periods are like."""
        assert self.period is not None
        last = -1 - self.period.tail
        return self.operations_between(last - self.period.layers, last)

    @cached_property
    def busy_devices(self) -> frozenset[int]:
        """The devices that hold weights."""
        busy: set[int] = set()
        for op in self.operations.values():
            if op.device not in busy and op.weights:
                busy.add(op.device)
        return frozenset(busy)

    @property
    def busy_gpus(self) -> int:
        """The number of GPUs that hold weights, which are the ones that wait for one another."""
        return len({self.devices[device].gpu for device in self.busy_devices}) * self.fold or 1

    @property
    def ctas(self) -> int:
        """The number of tiles in all tiled operations."""
        return sum(op.tile_count(self.workload.rows) for op in self.tiled.values())

    @property
    def launch_count(self) -> int:
        """An upper bound on the launches. An operation on a share of the rows may skip some chunks."""
        rows = self.workload.rows
        return sum(len(phase.operations) * ceil_div(rows, phase.chunk_rows or rows) for phase in self.phases)

    def signals(self, op: Tiled) -> bool:
        """Whether an operation signals its tiles. A lone stage does, so that it shows the protocol's cost."""
        return bool(self.consumers[op.name]) or not self.producers[op.name]

    def signalled(self, op: Tiled) -> Tiled:
        """Returns the first consumer of an operation's signals. A lone stage signals as if to itself."""
        return self.tiled[next(iter(self.consumers[op.name]), op.name)]

    def site(self, op: Operation, system: System, batch: Batch | None = None) -> Site:
        """Returns what an operation's cost depends on. `batch` replaces the workload's own."""
        device = self.devices[op.device]
        via_host = device.partition and system.link.between_partitions == "host"
        return Site(
            system,
            device,
            batch or self.workload.batch,
            fed=bool(self.producers[op.name]),
            host_readers=self._receivers if via_host and self._receives(op) else 0,
            cold=self.workload.decoder is not None,
            bands_abreast=op.name in self._bands_abreast,
        )

    @cached_property
    def _bands_abreast(self) -> set[str]:
        """The tiled operations that are launched band by band, with nothing between and nothing to await."""
        alone = [first for (first, *others), chunk_rows in self.phases if chunk_rows and not others]
        return {op.name for op in alone if op.name in self.tiled and not self.producers[op.name]}

    def linked_targets(self, op: Operation, system: System) -> list[Region]:
        """Returns the targets that lie across a link.

        Over the host's link, those include a tiled operation's own buffers that other devices write too.
        """
        via_host = self.devices[op.device].partition and system.link.between_partitions == "host"
        shared = self._sent if via_host and isinstance(op, Tiled) else ()
        return [target for target in op.targets if target.device != op.device or target.buffer in shared]

    @cached_property
    def _sent(self) -> set[Buffer]:
        """The buffers that another device writes."""
        return {t.buffer for op in self.operations.values() for t in op.targets if t.device != op.device}

    @cached_property
    def _receivers(self) -> int:
        """The number of devices that read what another device wrote."""
        return len({op.device for op in self.operations.values() if self._receives(op)})

    def _receives(self, op: Operation) -> bool:
        """Whether another device writes the operation's main input."""
        inputs = op.watched if isinstance(op, Tiled) else op.sources[:1]
        return any(source.buffer in self._sent for source in inputs)
