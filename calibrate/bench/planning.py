"""Plans and compiles a calibration's cases on all cores. On one core that takes longer than timing them."""

import os
from collections.abc import Sequence
from dataclasses import replace

from ctaflow.calibrate.results import Progress
from ctaflow.runtime.cuda.handles import GpuInfo
from ctaflow.runtime.launchers.stages.choice import build_ahead
from ctaflow.sim.case import Case, Settings
from ctaflow.sim.planner import resolve
from ctaflow.sim.processes import processes
from ctaflow.sim.strategies import make_plan

_MOST_WORKERS = 16


def prepare(cases: Sequence[Case], gpu: GpuInfo, progress: Progress) -> dict[Case, Case]:
    """Maps each case to itself with the planner's settings, and compiles its kernels into the cache."""
    planned = {}
    with processes(min(os.cpu_count() or 1, _MOST_WORKERS)) as workers:
        for case, settings in zip(cases, workers.map(_best_settings, cases), strict=True):
            planned[case] = replace(case, settings=settings)
            progress("Planning", len(planned), len(cases))
    progress("Compiling", 0, 1)
    build_ahead(map(make_plan, planned.values()), gpu)
    return planned


def _best_settings(case: Case) -> Settings:
    return resolve(case).settings
