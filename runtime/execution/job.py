"""All that a process needs to know to load a case, and the memory that it then shares with the others."""

from dataclasses import dataclass
from typing import NamedTuple

from ctaflow.runtime.cuda.driver import WAIT_S
from ctaflow.runtime.launchers.buffers import Buffers
from ctaflow.runtime.launchers.control import Control
from ctaflow.runtime.launchers.packing import Packing
from ctaflow.runtime.launchers.stages import StageOptions, tile_deadline_s
from ctaflow.runtime.ranks.world import World
from ctaflow.sim.plan.plan import Plan


class StepLimits(NamedTuple):
    """The most that a step may have, if the requests change from run to run."""

    requests: int
    past_rows: int
    sizes: list[list[int]]
    """For each plan, the numbers of rows of the steps that it runs."""


@dataclass(frozen=True)
class Job:
    plans: tuple[Plan, ...]
    """Plans that share whichever weights and buffers they have in common. The first has the most rows."""
    options: StageOptions = StageOptions()
    limits: StepLimits | None = None
    """Without limits, every run has the requests of the workload, or one shorter prompt."""

    @property
    def deadline_s(self) -> float:
        """How long the host waits for a run: longer than any CTA does, so that a stall names its tile."""
        return WAIT_S + 2 * tile_deadline_s(self.plans[0], self.options)

    @property
    def packing(self) -> Packing:
        return Packing.of(self.plans[0].workload.batch)


class SharedMemory:
    """The memory of a Job that its ranks and their caller all map. They make it together, before all else."""

    def __init__(self, world: World, job: Job) -> None:
        past_rows = job.limits.past_rows if job.limits else job.packing.past_rows
        self.buffers = Buffers(world, job.plans, host_link=job.options.host_link, past_rows=past_rows)
        self.control = Control(world)
