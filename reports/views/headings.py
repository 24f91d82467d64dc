"""What a figure's heading says of the workload, the system, and where the numbers come from."""

from collections.abc import Iterable, Iterator
from dataclasses import fields

from ctaflow.reports import words
from ctaflow.reports.blocks import Heading
from ctaflow.reports.studies.results import StudyResults
from ctaflow.reports.studies.study import Point
from ctaflow.reports.views.case import assignments, describe_devices, describe_workload
from ctaflow.reports.views.system import changes
from ctaflow.sim.case import Case
from ctaflow.sim.hardware.system import System
from ctaflow.sim.hardware.timing import Timing
from ctaflow.sim.inputs.cells import case_from_cells
from ctaflow.sim.planner.results import Engine

ENGINES = {"des": "the simulator", "analytic": "the analytical model"}
_LONGEST_NAME = 48
_MOST_LISTED = 6
_SAID_IN_WORDS = ("model", "scope", "dims", "tokens", "dtype", "system", "devices", "sms")
"""The cells of a study that `_study_subject` takes from the cases, where defaults are filled in."""
_SCOPES = {"mlp": "MLP", "layer": "decoder layers", "model": "prefill"}


def predicted_by(engine: Engine, validated: Iterable[bool]) -> str:
    """Returns the origin of some predictions, given for each whether a measured case matches it."""
    flags = set(validated)
    caveat = "" if flags == {True} else ", partly unvalidated" if True in flags else ", unvalidated"
    return f"Predicted by {ENGINES[engine]}{caveat}"


def describe_system(system: System) -> str:
    """Returns the system's name with its changed parameters, as a what-if keeps the name of its base."""
    changed = [assignments([item]) for item in changes(system).items()]
    name = words.shortened(system.name, _LONGEST_NAME)
    return f"{name} with {words.listed(_first_few(changed))}" if changed else name


def case_subject(case: Case) -> str:
    """Describes the workload and the system of one case, with any layout or timing that isn't the default."""
    model = f"{words.shortened(case.workload.model, _LONGEST_NAME)}: " if case.workload.model else ""
    workload = f"{'MLP, ' * (not case.workload.decoder)}{describe_workload(case.workload)}"
    timing = ((each.name, getattr(case.timing, each.name)) for each in fields(Timing))
    unusual = [(name, value) for name, value in timing if value != getattr(Timing(), name)]
    unusual += [("io", case.io)] if case.io else []
    system = f"{describe_system(case.system)}, {describe_devices(case)}"
    return f"{model}{workload}\n{', '.join(filter(None, (system, assignments(unusual))))}"


def study_heading(sweep: StudyResults, title: str, remark: str = "") -> Heading:
    """Returns the heading of a figure that shows many points. `remark` says what the figure leaves out."""
    outcomes = (each for contest in sweep.contests.values() for each in contest.outcomes.values())
    origin = predicted_by(sweep.study.engine, (each.validated for each in outcomes))
    return Heading(title, f"{_study_subject(sweep)}\n{remark.strip()}".strip(), origin)


def _study_subject(sweep: StudyResults) -> str:
    """Describes what a study's points share, and names what varies between them."""
    study = sweep.study
    cases = [case_from_cells(study.cells_at(place)) for place in _sample_places(sweep)]
    axes = {axis.name for axis in study.conditions if len(axis.levels) > 1}
    varied = {name for axis in study.conditions for level in axis.levels for name in level.cells}
    fixed = {name: cell for name, cell in study.cells.items() if name not in (*_SAID_IN_WORDS, *varied)}
    models = (case.workload.model or f"dims {'-'.join(map(str, case.workload.dims))}" for case in cases)
    workload = [
        f"{_any_of(models)}: {_any_of(_SCOPES[case.workload.scope] for case in cases)}",
        "" if "tokens" in axes else _any_of(words.counted(case.workload.tokens, "token") for case in cases),
        _any_of(case.workload.dtype.upper() for case in cases),
        assignments((name, cell) for name, cell in fixed.items() if "." not in name),
    ]
    changed = assignments((name, cell) for name, cell in fixed.items() if "." in name)
    parameters = sorted(name for name in varied if "." in name)
    system = [
        _any_of(case.system.name for case in cases) + f" with {changed}" * bool(changed),
        "" if axes & {"devices", "sms"} else _any_of(map(describe_devices, cases)),
        f"varying {words.listed(_first_few(parameters))}" if parameters else "",
    ]
    return "\n".join(", ".join(filter(None, parts)) for parts in (workload, system))


def _sample_places(sweep: StudyResults) -> Iterator[Point]:
    """Yields places with results that between them have every level of each axis that isn't numeric."""
    seen: set[object] = set()
    for place in sweep.contests:
        levels = {level if level.number is None else None for level in place} or {None}
        if not levels <= seen:
            seen |= levels
            yield place


def _any_of(names: Iterable[str]) -> str:
    unique = dict.fromkeys(words.shortened(name, _LONGEST_NAME) for name in names)
    return words.listed(_first_few(list(unique)), "or")


def _first_few(items: list[str]) -> list[str]:
    more = len(items) - _MOST_LISTED
    return [*items[:_MOST_LISTED], f"{more:,} more"] if more > 1 else items
