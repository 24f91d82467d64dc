"""Operations that run as one piece: cuBLAS, small kernels, copies and collectives."""

from contextlib import ExitStack
from functools import partial

from ctaflow.sim.des.chip import KernelLane
from ctaflow.sim.des.critical_path import Milestone
from ctaflow.sim.des.world import Process, World
from ctaflow.sim.geometry import Span
from ctaflow.sim.hardware.link import exposed_bytes
from ctaflow.sim.ops.collective import Collective
from ctaflow.sim.ops.operation import Copy, Kernel


class KernelRunner:
    """Runs a kernel as one job. Its stores to other devices partly overlap its computation."""

    def __init__(self, world: World, op: Kernel) -> None:
        self._world, self._op, self._site = world, op, world.plan.site(op, world.system)
        linked = world.plan.linked_targets(op, world.system)
        self._flows = world.fabric.flows(op.device, [target.device for target in linked], "sm")
        self._lanes = world.kernel_lanes[world.plan.likeness[op.name], op.device, op.stream, self._site[3:]]

    def run(self, cause: Milestone, rows: Span) -> Process:
        world, op, site, env = self._world, self._op, self._site, self._world.env
        if (key := op.cost_key(site.batch, rows)) not in self._lanes:
            cost = partial(op.work, site, rows)
            self._lanes[key] = KernelLane(world.chips[op.device], op.device, op.stream, site.device.sms, cost)
        lane = self._lanes[key]
        work, sent_bytes, exposed = lane.work(1.0), 0, 0.0
        fixed_us = float(work.fixed_us)
        if self._flows:
            sent_bytes = rows.size * op.sent_row_bytes
            exposed = float(exposed_bytes(sent_bytes, work, world.system.link.store_buffer_kb))
        yield env.timeout(fixed_us)
        computed = lane.serve(1.0)
        compute_us, clocked_us = lane.compute_us - fixed_us, lane.clocked_us - fixed_us
        hidden = [flow.lane.serve(sent_bytes - exposed) for flow in self._flows]
        yield computed
        milestone: Milestone = (
            env.now,
            (op.name, lane.compute_us - compute_us, lane.clocked_us - clocked_us),
            cause,
        )
        world.occupy(op.name, cause[0], env.now - cause[0])
        if not self._flows:
            return milestone

        yield env.all_of(hidden)
        yield env.all_of([flow.lane.serve(exposed) for flow in self._flows])
        if world.recorder:
            start_us = cause[0] if exposed < sent_bytes else milestone[0]
            for flow in self._flows:
                world.recorder.transfer(op, op.device, flow.targets, start_us, env.now, sent_bytes)
        yield env.timeout(2 * max(flow.latency_us for flow in self._flows))
        return env.now, "io" if op.for_io else "link", milestone


class CopyRunner:
    """Runs a copy to each of its targets in turn.

    A stream's copies of one tensor to several GPUs take each receiving port first come, first served. If they
    shared a port evenly, two that met once would end together and meet again at every later port.
    """

    def __init__(self, world: World, op: Copy) -> None:
        self._world, self._op = world, op
        byte = op.byte_work(world.plan.site(op, world.system))
        self._local = KernelLane(world.chips[op.device], op.device, op.stream, 0, lambda _: byte)
        self._takes_turns = op.name in world.scattering and not world.plan.devices[op.device].partition

    def run(self, cause: Milestone, rows: Span) -> Process:
        world, op, env = self._world, self._op, self._world.env
        for target in op.targets:
            if not (size := op.sent_rows(target, rows, world.plan.workload.rows).size * target.row_bytes):
                continue
            yield env.timeout(world.system.launch.copy_us)
            flows = world.fabric.flows(op.device, [target.device] * (target.device != op.device), "copy")
            with ExitStack() as held:
                if flows and self._takes_turns:
                    yield held.enter_context(world.fabric.turns[flows[0].lane.ports[-1]].request())
                start_us = env.now
                yield (flows[0].lane if flows else self._local).serve(size)
            if world.recorder:
                world.recorder.transfer(op, op.device, [target.device], start_us, env.now, size)
            if flows:
                yield env.timeout(flows[0].latency_us)
        return env.now, "io" if op.for_io else "link", cause


class CollectiveRunner:
    """Runs a collective, which starts on all its ranks once the last of them has arrived."""

    def __init__(self, world: World, op: Collective) -> None:
        self._world, self._op = world, op
        self._lanes: dict[int, list[KernelLane]] = {}
        """The lane of each rank, by the number of rows."""

    def _make_lanes(self, rows: int) -> list[KernelLane]:
        world, op = self._world, self._op
        work = op.work(world.plan.site(op, world.system), Span(0, rows))
        return [KernelLane(world.chips[d], d, "collective", 0, lambda _: work) for d in op.devices]

    def run(self, cause: Milestone, rows: Span) -> Process:
        world, op, env = self._world, self._op, self._world.env
        if rows.size not in self._lanes:
            self._lanes[rows.size] = self._make_lanes(rows.size)
        lanes = self._lanes[rows.size]
        work = lanes[0].work(1.0)
        for device in op.devices:
            world.chips[device].reserve(device, float(work.sms))
        yield env.timeout(float(work.fixed_us))
        parts = [lane.serve(1.0) for lane in lanes]
        if work.link_us > 0:
            parts.append(world.fabric.among(op.members).serve(float(work.link_us)))
        yield env.all_of(parts)
        for device, peer in zip(op.devices, op.devices[1:] + op.devices[:1], strict=True):
            world.chips[device].release(device, float(work.sms))
            if world.recorder and work.link_bytes > 0:
                world.recorder.transfer(op, device, [peer], cause[0], env.now, float(work.link_bytes))
        return env.now, "io" if op.for_io else "link", cause
