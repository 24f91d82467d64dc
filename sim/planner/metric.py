"""What a latency is called under each scope, and the unit in which it is shown."""

from collections.abc import Iterable
from typing import NamedTuple

from ctaflow.sim.case import Case


class Metric(NamedTuple):
    name: str
    short: str
    """The name as it heads a column."""
    unit: str
    unit_us: float

    @property
    def title(self) -> str:
        return f"{self.name} ({self.unit})"

    def number(self, time_us: float, like_us: float | None = None) -> str:
        """Formats a time without its unit. `like_us` sets the decimals, so that parts line up with it."""
        size = abs(time_us if like_us is None else like_us) / self.unit_us
        steps = (100,) if self.unit == "µs" else (1000, 10, 1)
        return f"{time_us / self.unit_us:,.{sum(size < step for step in steps)}f}"

    def text(self, time_us: float, like_us: float | None = None) -> str:
        return f"{self.number(time_us, like_us)} {self.unit}"


_BY_SCOPE = {
    "mlp": Metric("latency", "latency", "µs", 1.0),
    "layer": Metric("layer time", "layer time", "ms", 1e3),
    "model": Metric("time to first token", "TTFT", "ms", 1e3),
}


def metric_of(case: Case) -> Metric:
    return _BY_SCOPE[case.workload.scope]


def common_metric(scopes: Iterable[str]) -> Metric:
    """Returns one Metric for times that are shown side by side, even if their scopes differ."""
    first, *others = {_BY_SCOPE[scope] for scope in scopes}
    return Metric("latency", "latency", "ms", 1e3) if others else first
