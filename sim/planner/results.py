"""What `predict` and `compare` return."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from html import escape
from typing import Literal

from ctaflow.sim.case import Case
from ctaflow.sim.plan.trace import Trace
from ctaflow.sim.planner.evidence import Evidence
from ctaflow.sim.planner.intervals import Ratio, Uncertainty
from ctaflow.sim.planner.metric import metric_of
from ctaflow.sim.strategies import Layout

Engine = Literal["des", "analytic"]


@dataclass(frozen=True, kw_only=True, eq=False)
class Prediction:
    """A model's latency for one case, with its reasons and how far it can be trusted."""

    case: Case
    """The case, with every setting that its strategy uses filled in."""
    layout: Layout
    """The Layout that those settings give. As text it reads like "TP4 × PP2"."""
    engine: Engine
    latency_us: float
    terms_us: Mapping[str, float]
    """Where the time goes along the critical path. The terms add up to `latency_us`."""
    floor_us: float
    """The latency that no strategy can beat on these devices."""
    looped_us: float
    """The latency when runs repeat without a pause, so that the sustained power limit applies."""
    peak_share: float
    """The workload's FLOP as a share of what the devices' tensor cores could do in this time at top clock."""
    attention_us: float
    """The time in attention's kernels, as a mean over the devices that compute."""
    memory_bytes: tuple[int, ...]
    """The bytes of weights, KV cache and activations on each device."""
    fits: bool
    evidence: Evidence
    uncertainty: Uncertainty = field(repr=False)
    kernel: str
    """The GEMM kernel, in words."""
    speed_vs_cublas: float
    """That kernel's predicted speed alone, on the plan's largest GEMM; 1 for cuBLAS itself."""
    at_cublas_speed_us: float | None = None
    """The latency if our kernel were as fast as cuBLAS. It is set only on GPUs where ours has never run."""
    levers: Mapping[str, float] = field(default_factory=dict)
    """The parameters that would help most: the share of the latency saved if each were twice as good."""
    binding: Mapping[str, float] = field(default_factory=dict)
    """The assumed or inherited parameters that decide the latency: the share added if each were 10% worse."""
    notes: tuple[str, ...] = ()
    trace: Trace | None = field(default=None, repr=False)

    @property
    def strategy(self) -> str:
        return str(self.case.settings.strategy)

    @property
    def deployed(self) -> bool:
        """Whether a serving engine offers this layout today."""
        return self.layout.is_deployed

    @property
    def name(self) -> str:
        """The strategy, with a word that tells its deployed row in a ranking from its best one."""
        return f"contiguous {self.strategy}" if self.deployed and self.layout.is_ring else self.strategy

    @property
    def tokens_per_s(self) -> float:
        """The new tokens per second, if each step starts as soon as the one before it has ended."""
        return self.case.workload.rows / self.looped_us * 1e6

    def over(self, other: "Prediction") -> Ratio:
        """Returns this latency over that of another strategy on the same case, with its 90% interval."""
        half_width = 0.0 if other is self else self.uncertainty.half_width(other.uncertainty)
        return Ratio(self.latency_us / other.latency_us, half_width)

    def __str__(self) -> str:
        fit = "" if self.fits else ", does not fit in memory"
        return f"{self.name}: {metric_of(self.case).text(self.latency_us)} predicted ({_band(self)}{fit})"

    def _repr_html_(self) -> str:
        return _html([self], [self.evidence.summary, *self.notes])


@dataclass(frozen=True, kw_only=True)
class Lead:
    """The time that CTA-pipelining saves on the deployed baseline, by its causes. Any may be negative."""

    kernels_us: float
    """The time that the baseline's own layout saves by running on our kernels."""
    interleaving_us: float
    """The time that the pipeline's layout then saves, while it still hands over whole chunks."""
    tiles_us: float
    """The time that handing over tile by tile saves after that."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Comparison:
    """Every strategy at its best setting."""

    case: Case
    results: tuple[Prediction, ...]
    """The rows of the ranking: fastest first, with any that doesn't fit in memory last."""
    verdict: str
    """Who wins and why, in a few sentences."""
    baseline: Prediction | None = None
    """For a decoder, the fastest result that a serving engine offers today, if any fits in memory."""
    lead: Lead | None = None
    """Why the best strategy that pipelines tiles is ahead of the baseline, if it is ahead on several
    devices.
    """
    ties: tuple[str, ...] = ()
    """The close rivals that the first may not beat, since the interval of their ratio includes 1."""
    upsets: tuple[str, ...] | None = None
    """Changes of assumed parameters under which another strategy wins; None if none was tried."""
    notes: tuple[str, ...] = ()

    def __str__(self) -> str:
        return "\n".join([self.verdict, *map(str, self.results)])

    def _repr_html_(self) -> str:
        return _html(self.results, [*self.verdict.splitlines(), *self.notes])


def _band(result: Prediction) -> str:
    return f"±{result.evidence.band:.0%}{'' if result.evidence.validated else ', unvalidated'}"


def _html(results: Sequence[Prediction], paragraphs: Sequence[str]) -> str:
    """Returns a plain HTML table for notebooks, which bring their own style."""
    terms = [term for term in results[0].terms_us if any(r.terms_us[term] >= 0.5 for r in results)]
    metric = metric_of(results[0].case)
    parts = (f"{term.replace('_', ' ')} {metric.unit}" for term in terms)
    rows = [["strategy", f"predicted {metric.title}", "band", *parts, "settings"]]
    for result in results:
        times = [metric.number(result.terms_us[term], result.latency_us) for term in terms]
        settings = [f"{name}={value}" for name, value in result.case.settings.given().items()][1:]
        name = result.name if result.fits else f"{result.name} (does not fit)"
        rows.append([name, metric.number(result.latency_us), _band(result), *times, " ".join(settings)])
    lines = [
        "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in row) + "</tr>"
        for tag, row in zip(["th", *["td"] * len(results)], rows, strict=True)
    ]
    text = "".join(f"<p>{escape(line)}</p>" for line in [*paragraphs, *results[0].case.workload.notes])
    return f"<table>{''.join(lines)}</table>{text}"
