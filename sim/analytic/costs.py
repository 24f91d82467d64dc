"""The time and the energy of one launch: a roofline, and the bytes that its links must carry."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ctaflow.sim.analytic.energy import Energy
from ctaflow.sim.analytic.links import Sending, sending_in
from ctaflow.sim.analytic.neighbours import Neighbours
from ctaflow.sim.analytic.sharing import shared_row_us, twin_row_us
from ctaflow.sim.analytic.terms import Levels
from ctaflow.sim.arrays import Floats, Quantity, as_key, larger
from ctaflow.sim.geometry import Span
from ctaflow.sim.graph.batch import Batch
from ctaflow.sim.hardware.link import exposed_bytes
from ctaflow.sim.hardware.roofline import elapsed
from ctaflow.sim.hardware.system import System
from ctaflow.sim.hardware.work import Work
from ctaflow.sim.ops.collective import Collective
from ctaflow.sim.ops.operation import Copy, Kernel, Operation, Site
from ctaflow.sim.plan.launches import Overlap, overlaps_in
from ctaflow.sim.plan.plan import Phase, Plan

OpT = TypeVar("OpT", bound=Operation)
Made = TypeVar("Made")


class Cost(NamedTuple):
    """The cost of one launch. `time` has a value for each level of `terms.LEVELS`."""

    time: Floats
    work: Quantity = 0.0
    """The part of `time` in which the launch keeps SMs at work."""
    energy: Energy = Energy()
    """The energy that the launch uses on each of its devices."""
    sm_us: Quantity = 0.0
    """The launch's SMs multiplied by their busy time, on each of its devices."""
    blocks: Quantity = 0.0
    """The time by which the launch delays kernels on other streams of its devices."""
    slack: Quantity = 0.0
    """The part of `time` that later chunks win back, on the SMs that the launch leaves idle."""
    leads: tuple[Quantity, Quantity] = (0.0, 0.0)
    """How long before its end a band's launch has signalled its first wave, and its last but one."""


class Costs:
    """Works out a launch's Cost. The schedule calls `begin` and `share_gpus` for each phase."""

    def __init__(
        self, plan: Plan, system: System, levels: Levels, batch: Batch, crowding: Mapping[str, Quantity]
    ) -> None:
        """`crowding` has the factor by which other chunks lengthen an operation's transfers, if they do."""
        self.plan, self.system, self.levels, self.batch, self.rows = plan, system, levels, batch, batch.rows
        self.busy_sms: dict[int, Quantity] = {}
        """For each GPU, the mean number of SMs that its kernels keep busy during the phase."""
        self.neighbours: dict[str, Neighbours] = {}
        """The Neighbours of each kernel in a decoder's chunks on partitions, from a first pass."""
        self.sending: dict[str, Sending] = {}
        self.shared_row_us, self._twin_row_us = shared_row_us(plan, system), twin_row_us(plan, system)
        self._crowding = crowding
        self.overlaps: dict[str, Overlap] = {}
        self.streams: dict[tuple[int, str], list[str]] = {}
        """The names of the phase's operations on each stream of each device, in their order."""
        self.likeness: dict[str, int] = {}
        """For each of the phase's operations, a number that it shares with those that cost the same."""
        self._kinds: dict[Hashable, int] = {}
        self._known: dict[Hashable, Any] = {}
        self.held_sms = {
            name: plan.tiled[name].sms if name in plan.tiled else plan.devices[op.device].sms
            for name, op in plan.operations.items()
            if name in plan.tiled or isinstance(op, Kernel)
        }
        """The SMs that each kernel holds, by its name. Copies and collectives have no entry."""

    def begin(self, phase: Phase) -> None:
        """Sets the conditions under which a phase's launches run, apart from `busy_sms`."""
        self.overlaps, self.streams = overlaps_in(self.plan, phase), defaultdict(list)
        for op in phase.operations:
            self.streams[op.device, op.stream].append(op.name)
        self.sending = {
            name: Sending(
                larger(row_us * self._crowding.get(name, 1.0), self._twin_row_us.get(name, 0.0)), latency_us
            )
            for name, (row_us, latency_us) in sending_in(phase, self.plan, self.system).items()
        }

    def site(self, op: Operation) -> Site:
        return self.plan.site(op, self.system, self.batch)

    def share_gpus(self, phase: Phase, busy_sms: dict[int, Quantity]) -> None:
        """Sets how many SMs of each GPU are busy during the phase, which completes its conditions."""
        self.busy_sms = busy_sms
        self.likeness = {
            op.name: self._kinds.setdefault(self._traits(op), len(self._kinds)) for op in phase.operations
        }

    def _traits(self, op: Operation) -> Hashable:
        """Returns a key that is equal for equal shards of equal layers under equal conditions."""
        plan, name = self.plan, op.name
        gpu = plan.devices[op.device].gpu
        conditions = (
            self.system.node.speed(gpu),
            self.busy_sms.get(gpu),
            self._crowding.get(name),
            *self.neighbours.get(name, ()),
            *self.sending.get(name, ()),
        )
        return (
            plan.likeness[name],
            tuple(plan.operations[each].device == op.device for each in plan.consumers[name]),
            (op.sent_row_bytes, self.held_sms.get(name), self.overlaps.get(name)),
            op.stores_stripes and op.device,  # A sum's cost depends on the shards of the GEMMs around it.
            self.site(op)[3:],
            *map(as_key, conditions),
        )

    def once(
        self, make: Callable[["Costs", OpT, Span], Made], op: OpT, rows: Span, *, by_position: bool = False
    ) -> Made:
        """Returns `make(self, op, rows)`, which is worked out once for all launches that cost the same.

        So any operation that the result holds may be an equal one of another layer or device.
        `by_position` says that the result may differ from chunk to chunk, even if the launch's work doesn't.
        """
        if op.name not in self.likeness:  # The operation is of a later phase.
            return make(self, op, rows)
        by_position |= isinstance(rows.size, np.ndarray)
        place = (as_key(rows.start), as_key(rows.stop)) if by_position else op.cost_key(self.batch, rows)
        key = make, self.likeness[op.name], by_position, place
        if key not in self._known:
            self._known[key] = make(self, op, rows)
        made: Made = self._known[key]
        return made

    def contention(self, op: Operation, sms: int) -> Quantity:
        """Returns the busy SMs of the operation's GPU as a multiple of its own `sms`, and at least 1.

        A sum and its GEMM share a device, but do unlike work, so each counts as the whole device.
        """
        device = self.plan.devices[op.device]
        return larger(self.busy_sms.get(device.gpu, 0) / (device.sms if op.stores_stripes else sms), 1.0)

    def on_shared_ports(self, op: Operation, rows: Quantity, alone: Floats) -> Floats:
        """Returns the longer of the time `alone` and the time to send `rows` rows through shared ports."""
        if op.name not in self.shared_row_us:
            return alone
        return np.maximum(alone, self.levels.transfer(op, rows * self.shared_row_us[op.name]))

    def computing(self, op: Operation, work: Work, contention: Quantity, count: Quantity = 1) -> Cost:
        """Returns the cost of `count` copies of `work`, on a GPU with `contention` times that load."""
        gpu, power, load = self.plan.devices[op.device].gpu, self.system.power, work
        if (neighbours := self.neighbours.get(op.name)) and isinstance(op, Kernel):
            load = replace(work, hbm_bytes=work.hbm_bytes * neighbours.hbm_share(contention))
        spent = elapsed(self.system, load, copies=count * contention, gpu=gpu)
        time = self.levels(compute=spent.compute_us, lost_clock=spent.lost_clock_us, waiting=spent.waiting_us)
        cycles = work.cycles * spent.total_us / (spent.compute_us + spent.lost_clock_us)
        return Cost(
            time, time, Energy(count * power.work_nj(work), cycles, spent.total_us, count * work.hbm_bytes)
        )

    def kernel(self, op: Kernel, rows: Span) -> Cost:
        """Returns the cost of an untiled kernel, with any of its remote stores that computing can't hide."""
        site = self.site(op)
        contention = self.contention(op, site.device.sms)
        work = op.work(site, rows, contention)
        cost = self.computing(op, work, contention)
        busy = cost.time + self.levels(compute=work.fixed_us)
        time = busy + self.levels(launches=self.system.launch.gap_us)
        if sending := self.sending.get(op.name):
            sent_bytes, sent_us = rows.size * op.sent_row_bytes, rows.size * sending.row_us
            exposed = exposed_bytes(sent_bytes, work, self.system.link.store_buffer_kb) / sent_bytes
            late_us = larger(exposed * sent_us, sent_us - cost.time[-1]) + 2 * sending.latency_us
            time = time + self.levels.transfer(op, late_us)
        return Cost(time, busy, cost.energy, busy[-1] * site.device.sms, blocks=cost.time)

    def copy(self, op: Copy, rows: Span) -> Cost:
        """Returns the cost of a copy, which serves its targets one after another."""
        sending = self.sending[op.name]
        sent = [op.sent_rows(target, rows, self.rows).size for target in op.targets]
        transfers = sum(count > 0 for count in sent)
        starting_us = transfers * (self.system.launch.copy_us + sending.latency_us)
        moving_us = (transfers > 0) * rows.size * sending.row_us
        if op.is_strided and (site := self.site(op)).device.partition:
            byte_us = op.byte_work(site).cycles / self.system.power.top_clock_ghz / 1e3
            moving_us = larger(moving_us, sum(sent) * op.targets[0].row_bytes * byte_us)
        return Cost(self.levels.transfer(op, starting_us + moving_us))

    def collective(self, op: Collective, rows: Span) -> Cost:
        """Returns the cost of a collective, with the delay that it causes to kernels on other streams."""
        system, site = self.system, self.site(op)
        work, power = op.work(site, rows), system.power
        sharers = len(op.devices) if site.device.partition else 1
        moving = self.computing(op, work, sharers)
        time_us = work.fixed_us + larger(moving.time[-1], work.link_us * self._crowding.get(op.name, 1.0))
        # Other kernels lose the collective's SMs, and win some of that back through a higher clock.
        free = larger(1 - work.sms / site.device.sms, 0.0)
        load_nj = power.tensor_nj * system.gpu.sms
        blocked = 1 - free * power.clock_ghz(free * load_nj) / power.clock_ghz(load_nj)
        return Cost(
            self.levels.transfer(op, time_us) + self.levels(launches=system.launch.gap_us),
            energy=moving.energy,
            sm_us=work.sms * time_us * site.device.partition,
            blocks=self.levels.transfer(op, blocked * time_us),
        )
