"""`sweep`: runs every point of a study that its CSV doesn't have yet."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import get_args

from ctaflow.reports.report import Report
from ctaflow.reports.studies import workers
from ctaflow.reports.studies.outcome import Outcome, evaluate_point, failure
from ctaflow.reports.studies.pool_outcome import evaluate_pool
from ctaflow.reports.studies.reading import load_study
from ctaflow.reports.studies.results import StudyResults
from ctaflow.reports.studies.store import backup_path, locked_store
from ctaflow.reports.studies.study import Point, Study
from ctaflow.reports.views.pool_sweep import pool_sweep_report
from ctaflow.reports.views.sweep import sweep_report
from ctaflow.sim.errors import InputError, check_choice, check_count
from ctaflow.sim.inputs.cells import case_from_cells
from ctaflow.sim.inputs.collisions import Destination, writing
from ctaflow.sim.inputs.files import PathLike, as_path
from ctaflow.sim.inputs.pool_cells import pool_from_cells
from ctaflow.sim.limits import MAX_JOBS
from ctaflow.sim.planner.results import Engine


class Sweep(StudyResults):
    """The results of a study, with their report."""

    def report(self) -> Report:
        """Returns a report with the study's verdict, crossovers, tables and figures."""
        return pool_sweep_report(self) if self.study.is_of_capacity else sweep_report(self)

    def _repr_html_(self) -> str:
        return self.report()._repr_html_()


def sweep(
    path: PathLike,
    *,
    out: PathLike | None = None,
    engine: Engine | None = None,
    jobs: int | None = None,
    dask: str | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> Sweep:
    """Runs the study in a TOML file, and writes a row to the CSV `out` as each point ends.

    `out` defaults to the study's name, in the working folder; the rows that it has are not run again,
    and the columns and rows that its user has added are kept.
    `engine` replaces the study's. `jobs` is the number of processes, by default one a core. `dask` is a
    scheduler's address, or "local". `progress` is called with the points that are done and their total.
    """
    csv = Path(f"{as_path(path).stem}.csv") if out is None else as_path(out)
    with writing(
        Destination("the sweep's rows", csv), Destination("the backup of earlier rows", backup_path(csv))
    ):
        study = load_study(path)
    if engine is not None:
        check_choice("engine", engine, get_args(Engine))
        study = replace(study, engine=engine)
    if jobs is not None:
        check_count("jobs", jobs, MAX_JOBS)
    show_progress = progress or (lambda done, total: None)
    with locked_store(csv, study) as store:
        store.synchronise()
        resumed = len(store.outcomes)
        show_progress(resumed, study.size)
        with closing(_run(study, dict(store.outcomes), jobs, dask)) as results:
            for point, outcome in results:
                store.append(point, outcome)
                show_progress(len(store.outcomes), study.size)
        store.synchronise()
    return Sweep(study=study, outcomes=store.outcomes, csv=csv, resumed=resumed, backup=store.backup)


def _run(
    study: Study, done: Mapping[Point, Outcome], jobs: int | None, dask: str | None
) -> workers.Outcomes[Point]:
    tasks = _tasks(study, done)
    if len(done) == study.size or (jobs == 1 and dask is None):
        return workers.run_here(tasks)
    return workers.run_on_cores(tasks, jobs) if dask is None else workers.run_on_dask(tasks, dask, jobs)


def _tasks(study: Study, done: Mapping[Point, Outcome]) -> Iterator[tuple[Point, workers.Task]]:
    """Yields a task for each point that is not done.

    A task carries its whole Case, so that a cluster's workers need none of the study's files.
    """
    for point in study.points():
        if point in done:
            continue
        try:
            task = _task(study, study.cells_at(point))
        except InputError as error:
            task = partial(failure, error)
        yield point, task


def _task(study: Study, cells: Mapping[str, str]) -> workers.Task:
    if study.is_of_capacity:
        return partial(evaluate_pool, *pool_from_cells(cells), study.engine, named=study.names_strategies)
    return partial(evaluate_point, case_from_cells(cells), study.engine, named=study.names_strategies)
