"""Judges the paper's claims, and CTA-pipelining on whole models, by the times that a lab has measured."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from ctaflow.calibrate.bench.key_cases import PAPER_KERNEL, paper_chain
from ctaflow.calibrate.bench.steps import ranks_of
from ctaflow.calibrate.lab.results import LabResults, TimedCase
from ctaflow.reports.paper import published
from ctaflow.sim.case import Case, Settings
from ctaflow.sim.graph.workload import Workload

Finding = Literal["holds", "smaller", "tie", "reversed"]
_LEAST_NOISE = 0.01
"""The least gain that counts. Runs on separately started machines differ by about this much."""
BASELINES: dict[str, Callable[[Settings], bool]] = {
    "direct": lambda settings: settings.strategy == "microbatch" and settings.handoff == "direct",
    "tp": lambda settings: settings.strategy == "tp",
    "best": lambda settings: settings.strategy not in ("pipeline", "hybrid"),
}
"""Which settings belong to each baseline. The paper has only the first two."""


@dataclass(frozen=True, kw_only=True)
class Duel:
    """The fastest run on tiles and the fastest of a baseline, for one workload on the same devices."""

    ours: TimedCase
    rival: TimedCase
    baseline: str
    """A key of `BASELINES`."""
    tried: int
    """How many settings of the baseline were measured."""
    published: float | None = None
    """The paper's gain. Only a duel on whole GPUs has one."""
    paper_kernel: TimedCase | None = None

    @property
    def measured(self) -> float:
        """The share of the baseline's latency that tiles saved."""
        return 1 - self.ours.measured_us / self.rival.measured_us

    @property
    def predicted(self) -> float | None:
        ours_us, rival_us = self.ours.predicted_us, self.rival.predicted_us
        return 1 - ours_us / rival_us if ours_us and rival_us else None

    @property
    def with_paper_kernel(self) -> float | None:
        """The measured gain of the kernel that follows the paper's design."""
        return 1 - self.paper_kernel.measured_us / self.rival.measured_us if self.paper_kernel else None

    @property
    def is_on_gpus(self) -> bool:
        return bool(ranks_of(self.ours.case))

    @property
    def finding(self) -> Finding | None:
        """Whether tiles gained, and as much as any published figure. Only whole GPUs can show that."""
        if not self.is_on_gpus:
            return None
        if abs(self.measured) <= max(self.ours.spread, self.rival.spread, _LEAST_NOISE):
            return "tie"
        if self.measured < 0:
            return "reversed"
        return (
            "holds" if self.measured >= (self.published or 0) - published.TARGET_POINTS / 100 else "smaller"
        )


def contestants(lab: LabResults) -> list[TimedCase]:
    """Returns the runs that may be set against one another. Where there are several GPUs, no others count."""
    return [
        run
        for run in lab.times
        if (lab.gpus == 1 or ranks_of(run.case))
        and run.case.timing.duty == "rested"
        and run.case.system.link.between_partitions != "host"
    ]


def scaling_duels(times: Sequence[TimedCase]) -> list[Duel]:
    """Returns the pipeline against each baseline, on the paper's chain of one layer for each device."""
    contests = _contests(times, lambda case: case.workload == paper_chain(case.devices))
    return [
        duel
        for name in BASELINES
        for runs in contests
        for duel in _duel(runs, "pipeline", name, claimed=True)
    ]


def token_duels(times: Sequence[TimedCase]) -> list[Duel]:
    """Returns the pipeline against TP at each length of input, for the paper's two layers on two devices."""
    contests = _contests(times, lambda case: case.devices == 2 and _is_paper_pair(case.workload))
    return [duel for runs in contests for duel in _duel(runs, "pipeline", "tp")]


def hybrid_duels(times: Sequence[TimedCase]) -> list[Duel]:
    """Returns the hybrid against TP, for the paper's two layers on more than two devices."""
    contests = _contests(times, lambda case: case.devices > 2 and _is_paper_pair(case.workload))
    return [duel for runs in contests for duel in _duel(runs, "hybrid", "tp")]


def model_duels(times: Sequence[TimedCase]) -> list[Duel]:
    """Returns the pipeline against the best baseline, for the prefill of each whole model."""
    contests = _contests(times, lambda case: case.workload.scope == "model")
    return [duel for runs in contests for duel in _duel(runs, "pipeline", "best")]


def _is_paper_pair(workload: Workload) -> bool:
    return workload == Workload(workload.tokens)


def _contests(times: Sequence[TimedCase], wanted: Callable[[Case], bool]) -> list[list[TimedCase]]:
    """Groups the wanted runs by workload and devices."""
    groups = defaultdict(list)
    for run in (run for run in times if wanted(run.case)):
        groups[run.case.workload.model or "", run.case.devices, run.case.workload.tokens].append(run)
    return [groups[key] for key in sorted(groups)]


def _duel(
    runs: Sequence[TimedCase], strategy: str, baseline: str, *, claimed: bool = False
) -> Iterator[Duel]:
    """Yields the duel, if both sides were measured. `claimed` asks for the paper's figure beside it."""
    ours = [run for run in runs if run.case.settings.strategy == strategy]
    rivals = [run for run in runs if BASELINES[baseline](run.case.settings)]
    if ours and rivals:
        case = ours[0].case
        yield Duel(
            ours=min(ours, key=lambda run: run.measured_us),
            rival=min(rivals, key=lambda run: run.measured_us),
            baseline=baseline,
            tried=len(rivals),
            published=published.GAINS.get(baseline, {}).get(case.devices)
            if claimed and not case.sms
            else None,
            paper_kernel=next((run for run in ours if run.case.settings == PAPER_KERNEL), None),
        )
