"""Replays a capacity's traffic on this machine's GPUs, beside the prediction for the same requests."""

import gc
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from ctaflow.sim.errors import CtaflowError, is_failed_run
from ctaflow.sim.planner.runnable import why_not_run
from ctaflow.sim.pool.load import IDLE_LOAD
from ctaflow.sim.pool.replay import Replay, replay
from ctaflow.sim.pool.results import Capacity, PoolResult

REPLAY_S = 60.0
"""About how long each layout is measured. Shorter traffic is played only once."""


@dataclass(frozen=True, kw_only=True, eq=False)
class MeasuredReplay:
    """One layout on the first requests of the traffic, from an idle start."""

    result: PoolResult
    requests: int
    predicted: Replay
    measured: Replay | None = None
    notes: tuple[str, ...] = ()
    """Why nothing was measured, or what a reader must know about what was."""
    failed: bool = False
    """Whether the replay started, and then stalled or faulted."""


def measure_capacity(
    capacity: Capacity, *, seconds: float = REPLAY_S, progress: Callable[[str, int, int], None] | None = None
) -> list[MeasuredReplay]:
    """Measures each strategy's best layout and the best that is deployed, each at its own rate."""
    best = {result.strategy: result for result in reversed(capacity.ranking)}
    chosen = (each for each in capacity.ranking if each in (best[each.strategy], capacity.baseline))
    return [_measured(each, capacity.traffic.requests, seconds, progress) for each in chosen]


def _measured(
    result: PoolResult, most_requests: int, seconds: float, progress: Callable[[str, int, int], None] | None
) -> MeasuredReplay:
    from ctaflow.runtime import machine  # A capacity that measures nothing never loads the runtime.
    from ctaflow.runtime.serving import measure_replay

    deployment, rate, most_rate = result.deployment, result.attainment.times.rate, result.attainment.most_rate
    served = round(seconds * min(rate, most_rate))
    stream = result.stream.first(min(max(served, 1), most_requests))
    predicted = replay(deployment, stream, rate, once=True)
    outcome = partial(MeasuredReplay, result=result, requests=len(stream.gaps), predicted=predicted)
    if not (result.rate or rate > most_rate * IDLE_LOAD):
        return outcome(notes=("It misses the objective even when idle, so it has no rate to replay.",))
    if reason := why_not_run(result.case, "It"):
        return outcome(notes=(reason,))
    try:
        note = machine.mismatch(machine.start_driver(), result.case)
        measured = measure_replay(
            deployment, stream, rate, progress and partial(progress, f"Replaying {result.name}")
        )
    except CtaflowError as error:
        return outcome(notes=(f"It could not be measured: {error}.",), failed=is_failed_run(error))
    finally:
        gc.collect()  # The next layout needs this one's memory.
    return outcome(measured=measured, notes=(f"Note that {note}.",) if note else ())
