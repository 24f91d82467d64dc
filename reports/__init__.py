"""Turns results into tables, figures, HTML pages and traces, and runs studies and the paper's experiments.

A view (`views/`) describes a result once, as a Report of plain blocks. The terminal, the web page and the
figure files all lay out those same blocks, so they never disagree.
"""

from importlib import import_module
from typing import TYPE_CHECKING

_MODULES = {
    "Lab": "lab_day",
    "Report": "report",
    "Reproduction": "reproducing",
    "Sweep": "sweeping",
    "capacity_report": "views.capacity",
    "comparison_report": "views.comparison",
    "lab": "lab_day",
    "measure_capacity": "replaying",
    "prediction_report": "views.prediction",
    "read_trace": "traces",
    "reproduce": "reproducing",
    "run_report": "views.run",
    "sweep": "sweeping",
    "validation_report": "views.validation",
    "write_trace": "traces",
}

if TYPE_CHECKING:
    from ctaflow.reports.lab_day import Lab as Lab
    from ctaflow.reports.lab_day import lab as lab
    from ctaflow.reports.replaying import measure_capacity as measure_capacity
    from ctaflow.reports.report import Report as Report
    from ctaflow.reports.reproducing import Reproduction as Reproduction
    from ctaflow.reports.reproducing import reproduce as reproduce
    from ctaflow.reports.sweeping import Sweep as Sweep
    from ctaflow.reports.sweeping import sweep as sweep
    from ctaflow.reports.traces import read_trace as read_trace
    from ctaflow.reports.traces import write_trace as write_trace
    from ctaflow.reports.views.capacity import capacity_report as capacity_report
    from ctaflow.reports.views.comparison import comparison_report as comparison_report
    from ctaflow.reports.views.prediction import prediction_report as prediction_report
    from ctaflow.reports.views.run import run_report as run_report
    from ctaflow.reports.views.validation import validation_report as validation_report
else:
    __all__ = list(_MODULES)

    def __getattr__(name):
        """Imports a name on first use, so that a quick command doesn't wait for a sweep's libraries."""
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)

    def __dir__():
        return __all__
