"""Predicts each strategy at its best, one after another or on several cores."""

from collections.abc import Sequence
from concurrent.futures import as_completed
from functools import partial
from typing import NamedTuple

from ctaflow.sim.arrays import Floats
from ctaflow.sim.case import Case
from ctaflow.sim.planner.prediction import explain
from ctaflow.sim.planner.results import Engine, Prediction
from ctaflow.sim.planner.search import Progress, best_trials, share_of
from ctaflow.sim.planner.sensitivity import doubted_us
from ctaflow.sim.processes import processes

_DEVICES_WORTH_PROCESSES = 4
"""On this many devices, a decoder's simulation is long enough to repay the workers' second of start-up."""


class Entry(NamedTuple):
    """What a comparison needs of a trial. The trial's Plans would be slow to send between processes."""

    prediction: Prediction
    doubted_us: Floats


def ranking(
    cases: Sequence[Case],
    engine: Engine,
    progress: Progress,
    jobs: int | None,
    *,
    trace: bool,
    with_deployed: bool,
) -> list[Entry]:
    """Returns each case's entries, fastest first and any that don't fit last. `jobs` changes no figure."""
    entries_of = partial(_entries, engine=engine, trace=trace, with_deployed=with_deployed)
    is_slow = cases[0].workload.decoder and engine == "des" and cases[0].devices >= _DEVICES_WORTH_PROCESSES
    if jobs == 1 or len(cases) == 1 or not is_slow:
        step = 100 / len(cases)
        found = [
            entries_of(each, share_of(progress, i * step, (i + 1) * step)) for i, each in enumerate(cases)
        ]
    else:
        import loky

        with processes(min(jobs or loky.cpu_count(), len(cases))) as workers:
            futures = [workers.submit(entries_of, each, None) for each in cases]
            for done, future in enumerate(as_completed(futures), 1):
                future.result()  # If one case raises, the other workers are stopped.
                progress(done, len(futures))
            found = [future.result() for future in futures]
    entries = (entry for own in found for entry in own)
    return sorted(entries, key=lambda entry: (not entry.prediction.fits, entry.prediction.latency_us))


def _entries(
    case: Case, progress: Progress | None, *, engine: Engine, trace: bool, with_deployed: bool
) -> list[Entry]:
    trials = best_trials(case, engine, progress, with_deployed=with_deployed)
    return [Entry(explain(trial, engine, trace), doubted_us(trial, engine)) for trial in trials]
