"""What CTA-pipelining gains on the best baseline that can be deployed today, in a study of decoders."""

from collections.abc import Mapping
from dataclasses import dataclass

from ctaflow.reports.studies.findings import Contest
from ctaflow.reports.studies.study import Point
from ctaflow.sim.planner.intervals import Ratio


@dataclass(frozen=True, kw_only=True)
class Gain:
    """CTA-pipelining against the best deployed baseline, at one place of a study.

    Every share is a share of the baseline's time, and a negative share is a loss.
    """

    strategy: str
    latency_us: float
    baseline: str
    baseline_us: float
    microbatch_us: float | None
    """Micro-batching's latency. It is a pipeline with neither our kernels nor tiles."""
    microbatch_interleaves: bool
    half_width: float
    """Half the width of the 90% interval of the two latencies' ratio, in its logarithm."""

    @property
    def saved(self) -> float:
        return 1 - self.latency_us / self.baseline_us

    @property
    def ratio(self) -> Ratio:
        """CTA-pipelining's latency over the baseline's."""
        return Ratio(self.latency_us / self.baseline_us, self.half_width)

    @property
    def by_interleaving(self) -> float | None:
        """The share that micro-batching with interleaved layers already saves on the baseline."""
        return (
            self.saved - self.by_kernels_and_tiles
            if self.microbatch_interleaves and self.by_kernels_and_tiles is not None
            else None
        )

    @property
    def by_kernels_and_tiles(self) -> float | None:
        """The share that CTA-pipelining saves beyond micro-batching."""
        return (
            None if self.microbatch_us is None else (self.microbatch_us - self.latency_us) / self.baseline_us
        )


def gains(contests: Mapping[Point, Contest]) -> dict[Point, Gain]:
    """Returns the gain at each place that has both a CTA-pipelined strategy and a deployed one."""
    return {place: gain for place, contest in contests.items() if (gain := _gain(contest))}


def _gain(contest: Contest) -> Gain | None:
    outcomes = contest.outcomes
    deployed_us = {name: each.deployed_us for name, each in outcomes.items() if each.deployed_us}
    if (tiled := contest.best_tiled) is None or not deployed_us:
        return None
    baseline, chunked = min(deployed_us, key=deployed_us.__getitem__), outcomes.get("microbatch")
    return Gain(
        strategy=tiled,
        latency_us=outcomes[tiled].latency_us,
        baseline=baseline,
        baseline_us=deployed_us[baseline],
        microbatch_us=chunked.latency_us if chunked else None,
        microbatch_interleaves=chunked is not None and chunked.settings["split"] != "contiguous",
        half_width=outcomes[tiled].uncertainty.half_width(
            outcomes[baseline].deployed_uncertainty or outcomes[baseline].uncertainty
        ),
    )
