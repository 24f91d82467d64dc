"""Turns a placement into a Plan: kernels, and whatever a change of placement needs between them."""

from collections.abc import Iterator, Sequence
from functools import reduce

from ctaflow.sim.geometry import ALL_ROWS, Span
from ctaflow.sim.graph.workload import Workload
from ctaflow.sim.hardware.device import Device
from ctaflow.sim.ops.regions import Region
from ctaflow.sim.ops.tiled import Tiled
from ctaflow.sim.plan.builder import Builder
from ctaflow.sim.plan.fusion import Group, Task, fuse, region_of
from ctaflow.sim.plan.movement import Layout, Mover
from ctaflow.sim.plan.placement import Placement, Section, Shard
from ctaflow.sim.plan.plan import Plan


def lower(workload: Workload, devices: tuple[Device, ...], placement: Placement) -> Plan:
    lowering, graph = _Lowering(devices), workload.graph
    inputs = tuple(region_of(graph.input, shard) for shard in placement.inputs)
    lowering.mover.hold(inputs)
    for section, groups in zip(placement.sections, fuse(placement.sections), strict=True):
        lowering.add_section(section, groups)
    return lowering.builder.plan(workload, devices, inputs, lowering.mover.layouts[graph.output.name])


class _Lowering:
    def __init__(self, devices: tuple[Device, ...]) -> None:
        self._devices = devices
        self.builder = Builder()
        self.mover = Mover(self.builder, len(devices))

    def add_section(self, section: Section, groups: Sequence[Group]) -> None:
        by_collective = section.transport == "collective"
        # Only copies can fetch the input chunk by chunk. All else comes first, in a phase of its own.
        fetches_ahead = by_collective or not section.chunk_rows
        self.builder.begin_phase(None if fetches_ahead else section.chunk_rows)
        for group in groups:
            tasks = group.tasks or list(self._beside_input(group))
            sources = self._fetch(tasks, by_collective, for_io=section.takes_input and group is groups[0])
            if fetches_ahead and group is groups[0]:
                self.builder.begin_phase(section.chunk_rows)
            self._add_group(section, group, tasks, sources)
            if group.result:
                needs = group.needs[group.nodes[-1].outputs[0].name]
                by_collective = by_collective and not section.chunk_rows
                self.mover.hold(self.mover.bring(needs, "output", by_collective=by_collective, for_io=True))

    def _beside_input(self, group: Group) -> Iterator[Task]:
        tensor = group.nodes[0].inputs[0]
        for region in self.mover.layouts[tensor.name]:
            yield Task(group.nodes, Shard(region.device, region.share, ((tensor.axis, region.columns),)))

    def _fetch(self, tasks: Sequence[Task], by_collective: bool, *, for_io: bool) -> list[Layout]:
        """The sources of each task. Each kind of transfer has a stream, so that it waits for no other."""
        fetched = []
        for position, name in enumerate(tasks[0].reads):
            stream = "residual" if position else "input" if for_io else "copy"
            needs = [task.reads[name] for task in tasks]
            fetched.append(self.mover.bring(needs, stream, by_collective=by_collective, for_io=for_io))
        return list(zip(*fetched, strict=True))

    def _add_group(
        self, section: Section, group: Group, tasks: Sequence[Task], sources: Sequence[Layout]
    ) -> None:
        partial = any(node.is_partial for node in tasks[0].nodes)
        written: dict[str, list[Region]] = {name: [] for name in group.needs}
        for task, read in zip(tasks, sources, strict=True):
            targets: list[Region] = []
            for name, needs in group.needs.items():
                # A collective sums whole buffers in place.
                regions = _targets(section, group, task.writes[name], () if partial else needs)
                written[name] += regions
                targets += regions
            self._add_operation(group, task, read, tuple(targets))
        for name, layout in written.items():
            if partial:
                self.mover.sum(layout, group.needs[name], "collective" if section.chunk_rows else "main")
            else:
                self.mover.hold(layout)

    def _add_operation(self, group: Group, task: Task, sources: Layout, targets: Layout) -> None:
        kind, tiling, shard = group.kind, group.placed.tiling, task.shard
        title = [node.name for node in task.nodes if isinstance(node, kind.required)][-1]
        fields = {
            "name": f"{title} on device {shard.device}",
            "device": shard.device,
            "sources": sources,
            "targets": targets,
            "nodes": task.nodes,
            "share": shard.share,
            "stream": shard.stream or group.placed.stream,
            "for_io": bool(group.result),
        }
        if tiling and issubclass(kind, Tiled):
            sms = shard.sms or self._devices[shard.device].sms
            self.builder.add(kind.configured(tiling, sms, shares_device=bool(shard.sms), **fields))
        else:
            self.builder.add(kind(**fields))  # type: ignore[arg-type]


def _targets(section: Section, group: Group, own: Region, needs: Sequence[Region]) -> list[Region]:
    """Where a task stores one result: straight with its readers if it can, and otherwise on its device."""
    needs = [need for need in needs if need.columns.meets(own.columns) and need.share.meets(own.share)]
    readers = list(dict.fromkeys((need.device, need.share) for need in needs))
    if not (issubclass(group.kind, Tiled) and readers):
        # A library's kernel writes to one place only.
        direct = section.transport == "direct" and len(readers) == 1
        readers = [(readers[0][0] if direct else own.device, own.share)]
    targets = []
    for device, share in readers:
        columns = reduce(Span.hull, (need.columns for need in needs if need.device == device), own.columns)
        buffer = own.buffer._replace(device=device, columns=columns)
        targets.append(buffer.region(own.columns, share if own.share == ALL_ROWS else own.share))
    return list(dict.fromkeys(targets))
