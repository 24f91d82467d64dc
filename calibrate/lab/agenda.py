"""Decides which step a lab takes next, and how long it may last.

Steps go in order of value, with two exceptions. A stage that has used its share of the time gives way, so
that a short lab gets something of each. And steps like those that keep failing go last, so that a broken
strategy or a broken fabric can't use up the time in deadlines.
"""

from collections import Counter
from collections.abc import Collection, Hashable, Sequence

from ctaflow.calibrate.bench.steps import Benchmark, Stage
from ctaflow.calibrate.lab.results import Outcome

_SHARES: dict[Stage, float] = {
    "health": 0.5,
    "correctness": 0.25,
    "links": 0.2,
    "paper": 0.25,
    "models": 0.25,
    "mechanisms": 0.1,
    "sweeps": 0.25,
}
"""The share of the time for measuring that a stage may use before every later stage has had its turn."""
_STRATEGY_LOSSES, _RANK_LOSSES = 2, 4
"""After this many losses in a row, the other steps of that strategy, or on that many ranks, go last."""
_START_S, _PATIENCE = 60.0, 5
"""A step counts as hung after the time for a cold start of its ranks, and this multiple of its usual time."""
_SHORTEST_LIMIT_S = 45.0


class Agenda:
    """The steps that are left. `seconds` is the time for measuring, and `lost` names earlier runs' losses."""

    def __init__(self, steps: Sequence[Benchmark], seconds: float, lost: Collection[str] = ()) -> None:
        self.pending = list(steps)
        self._seconds, self._lost = seconds, lost
        self._spent_s = dict.fromkeys((step.stage for step in steps), 0.0)
        self._losses: Counter[Hashable] = Counter()
        self._retried: set[str] = set()

    def next_step(self, left_s: float, unready: Collection[str] = ()) -> Benchmark | None:
        """Returns the most valuable step that should end within `left_s`. Those named `unready` go last."""
        fitting = (step for step in self.pending if step.expected_s < left_s)
        return min(fitting, key=lambda step: (step.name in unready, self._turn(step)), default=None)

    def limit_s(self, step: Benchmark) -> float:
        """Returns the time after which a step counts as hung. A short lab can't wait as long."""
        longest_s = max(self._seconds / 3, _SHORTEST_LIMIT_S, 2 * step.expected_s)
        return min(_START_S + _PATIENCE * step.expected_s, longest_s)

    def spend(self, step: Benchmark, seconds: float) -> None:
        """Counts time against the share of the step's stage."""
        self._spent_s[step.stage] += seconds

    def record(self, step: Benchmark, outcome: Outcome, seconds: float) -> None:
        """Takes a step off the agenda. One that failed gets a second try, as it may have been killed."""
        self.spend(step, seconds)
        for kind in _kinds(step):
            if outcome in ("failed", "hung"):
                self._losses[kind] += 1
            elif outcome == "done":
                self._losses[kind] = 0
        if outcome == "failed" and step.name not in self._retried:
            self._retried.add(step.name)
        else:
            self.pending = [other for other in self.pending if other is not step]

    def _turn(self, step: Benchmark) -> int:
        """Returns the round in which a step is taken. Within a round, steps keep their order."""
        if step.name in self._lost or any(self._losses[kind] >= most for kind, most in _kinds(step).items()):
            return 3
        if step.stage not in _SHARES:
            return 2
        is_past_share = self._spent_s[step.stage] + step.expected_s > _SHARES[step.stage] * self._seconds
        return int(is_past_share or step.name in self._retried)


def _kinds(step: Benchmark) -> dict[Hashable, int]:
    """Returns what a step shares with others that may fail for the same cause, each with its most losses."""
    kinds: dict[Hashable, int] = {step.ranks: _RANK_LOSSES} if step.ranks else {}
    if step.case:
        kinds[step.case.settings.strategy, bool(step.ranks)] = _STRATEGY_LOSSES
    return kinds
