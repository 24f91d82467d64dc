"""What the kernels on one GPU share: its SMs, its clock and its HBM."""

from collections.abc import Callable
from functools import cache
from operator import attrgetter, mul
from typing import NamedTuple

import simpy

from ctaflow.sim.des.sharing import Arbiter, Lane
from ctaflow.sim.hardware.system import System
from ctaflow.sim.hardware.work import Work
from ctaflow.sim.plan.plan import Plan


class Demand(NamedTuple):
    """What one job asks of a GPU: its `Work` as plain floats, with its energy worked out."""

    cycles: float
    sms: float
    work_nj: float
    hbm_bytes: float


class KernelLane(Lane):
    """The running CTAs of one tiled operation, or the running launches of an untiled one.

    Progress is counted in jobs, so `serve(1.0)` runs one whole tile or launch.
    """

    def __init__(
        self, chip: "Chip", device: int, stream: str, held_sms: int, work: Callable[[float], Work]
    ) -> None:
        """`work` gives a job's Work at a contention, which is all held SMs divided by `held_sms`."""
        super().__init__(chip)
        self.device, self.stream, self.held_sms = device, stream, held_sms
        self.work = work = cache(work)
        system = chip.system
        self.demand = cache(lambda contention: _demand(system, work(contention)))
        self.compute_share = self.clocked_share = 0.0
        self.compute_us = 0.0
        """The time that the lane's progress so far would have taken at the top clock."""
        self.clocked_us = 0.0
        """The time that this progress took at the actual clock, without waits for SMs or HBM."""
        # The device matters only where several share the GPU.
        likeness = device * chip.is_partitioned, stream, held_sms, self.demand(1.0)
        self.kind = chip.known.kinds.setdefault(likeness, len(chip.known.kinds))
        """A number that is equal for lanes which load a GPU alike, as those of equal layers do."""


def _demand(system: System, work: Work) -> Demand:
    work_nj = system.power.work_nj(work)
    return Demand(max(float(work.cycles), 1e-6), float(work.sms), float(work_nj), float(work.hbm_bytes))


class Division(NamedTuple):
    """How a GPU is divided among its running lanes, and the power that it then draws."""

    power_w: float
    lanes: list[tuple[float, float, float]]
    """Each lane's rate, compute share and clocked share."""


class KnownLoads(NamedTuple):
    """A cache of the Division for each load, since waves and layers repeat. GPUs of one speed share it."""

    kinds: dict[object, int]
    demands: dict[tuple[int, ...], list[Demand]]
    divisions: dict[tuple[object, ...], Division]


class Chip(Arbiter[KernelLane]):
    """One GPU, which sets the rate of each running kernel and adds up the energy that they use."""

    def __init__(
        self, env: simpy.Environment, system: System, plan: Plan, gpu: int, known: dict[float, KnownLoads]
    ) -> None:
        super().__init__(env)
        self.system = system
        self.energy_uj = 0.0
        self._devices = plan.devices
        self._speed = float(system.node.speed(gpu))
        self._power_w = 0.0
        self._reserved: tuple[tuple[int, float], ...] = ()
        self._load: list[object] = []
        self._divided: list[KernelLane] = []
        """The lanes for which the rates were last set. `_load` is the load that they had then."""
        self.is_partitioned = plan.devices[0].partition
        self.known = known.setdefault(self._speed, KnownLoads({}, {}, {}))

    def energy_so_far_uj(self) -> float:
        """Returns the energy used up to now. `energy_uj` counts only up to the last change of load."""
        return self.energy_uj + self._power_w * (self.env.now - self.advanced_us)

    def reserve(self, device: int, sms: float) -> None:
        """Takes SMs from whatever else runs on a device, as a collective does."""
        self._touch()
        self._reserved += ((device, sms),)

    def release(self, device: int, sms: float) -> None:
        self._touch()
        index = self._reserved.index((device, sms))
        self._reserved = self._reserved[:index] + self._reserved[index + 1 :]

    def _touch(self) -> None:
        if not self.changed:
            self.begin_change()

    def advance(self, elapsed_us: float) -> None:
        self.energy_uj += self._power_w * elapsed_us
        for lane in self.lanes:
            lane.progress += lane.rate * elapsed_us
            lane.compute_us += lane.compute_share * elapsed_us
            lane.clocked_us += lane.clocked_share * elapsed_us

    def divide(self) -> None:
        lanes = self.lanes
        key: list[object] = [self._reserved]
        for lane in lanes:
            key += lane.kind, lane.jobs
        if key == self._load and lanes == self._divided:  # An SM has gone on to its launch's next tile.
            return
        self._load, self._divided = key, lanes.copy()
        if (division := self.known.divisions.get(load := tuple(key))) is None:
            division = self.known.divisions[load] = self._division() if lanes else Division(0.0, [])
        self._power_w = division.power_w
        for lane, shares in zip(lanes, division.lanes, strict=False):
            lane.rate, lane.compute_share, lane.clocked_share = shares

    def _division(self) -> Division:
        """Divides the SMs among the lanes, finds the clock under that load, and then divides HBM."""
        lanes, power = self.lanes, self.system.power
        if (demands := self.known.demands.get(kinds := tuple([lane.kind for lane in lanes]))) is None:
            demands = self.known.demands[kinds] = self._demands()
        shares = self._sm_shares(demands)
        load_nj, has_copies = 0.0, False
        for lane, share, (cycles, sms, work_nj, _) in zip(lanes, shares, demands, strict=True):
            if sms:
                load_nj += lane.jobs * share * work_nj / cycles
            else:
                has_copies = True
        if has_copies:
            # Copies take no cycles of an SM, and draw what it costs to keep HBM busy.
            load_nj += self.system.gpu.hbm_bytes_per_us * power.hbm_byte_pj / power.top_clock_ghz / 1e6
        cycles_per_us = float(power.clock_ghz(load_nj)) * self._speed * 1e3
        wanted = [share * cycles_per_us / d.cycles for share, d in zip(shares, demands, strict=True)]
        rates = self._within_hbm(demands, wanted)

        power_w, result = power.cycle_nj * cycles_per_us / 1e3, []
        for lane, demand, rate in zip(lanes, demands, rates, strict=True):
            power_w += lane.jobs * rate * demand.work_nj / 1e3
            done = rate * demand.cycles
            result.append((rate, done / (power.top_clock_ghz * 1e3), done / cycles_per_us))
        return Division(power_w, result)

    def _demands(self) -> list[Demand]:
        """Returns the Demand of a job of each lane, beside the SMs that the other lanes hold."""
        # The launches of one stream take turns on the SMs of the widest of them.
        widest_last = sorted(self.lanes, key=attrgetter("held_sms"))
        held_sms = sum({(lane.device, lane.stream): lane.held_sms for lane in widest_last}.values())
        return [lane.demand(max(held_sms / max(lane.held_sms, 1), 1.0)) for lane in self.lanes]

    def _sm_shares(self, demands: list[Demand]) -> list[float]:
        """Returns the share of its wanted SMs that each lane gets. A device's kernels all get the same."""
        wanted: dict[int, float] = {}
        for lane, demand in zip(self.lanes, demands, strict=True):
            if lane.held_sms:
                wanted[lane.device] = wanted.get(lane.device, 0.0) + lane.jobs * demand.sms
        shares = {}
        for device, sms in wanted.items():
            reserved = sum([count for each, count in self._reserved if each == device])
            free = max(self._devices[device].sms - reserved, 1.0)
            shares[device] = free / sms if sms > free else 1.0
        return [shares[lane.device] if lane.held_sms else 1.0 for lane in self.lanes]

    def _within_hbm(self, demands: list[Demand], wanted: list[float]) -> list[float]:
        """Lowers the lanes' `wanted` rates until they fit in HBM's bandwidth.

        Every SM has equally many loads in flight, so the SMs that ask for the most bytes are slowed first.
        """
        gpu = self.system.gpu
        sms, hunger = [], []
        for lane, demand, rate in zip(self.lanes, demands, wanted, strict=True):
            job_sms = demand.sms if demand.sms > 1 else 1.0
            sms.append(lane.jobs * job_sms)
            hunger.append(rate * demand.hbm_bytes / job_sms)
        total = sum(map(mul, sms, hunger))
        left, waiting = total / float(gpu.overlapped(1.0, total / gpu.hbm_bytes_per_us)), sum(sms)
        rates = list(wanted)
        for index in sorted(range(len(rates)), key=hunger.__getitem__):
            granted = min(hunger[index], left / waiting)
            if granted < hunger[index]:
                rates[index] *= granted / hunger[index]
            left, waiting = left - granted * sms[index], waiting - sms[index]
        return rates
