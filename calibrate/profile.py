"""From measurements to a System that is fitted to some of them and carries its errors on the others."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from ctaflow.calibrate.checking import accuracy_records, check_rows
from ctaflow.calibrate.fitting import fit
from ctaflow.calibrate.groups import report_groups
from ctaflow.calibrate.holdout import is_held_out, shape_of
from ctaflow.calibrate.measurements import MeasuredCase, Measurements
from ctaflow.calibrate.results import DEFAULT_TOLERANCE, Calibration, Progress, Validation
from ctaflow.calibrate.wiring import on_system
from ctaflow.sim.hardware.records import Machine, MeasuredRange
from ctaflow.sim.hardware.system import System
from ctaflow.sim.inputs.files import located
from ctaflow.sim.planner import resolve

_FEWEST_FITTED_SHAPES = 2
_SUSPECT_FACTOR = 4.0


def fit_system(base: System, rows: Measurements, keys: Collection[str], progress: Progress) -> Calibration:
    """Fits `keys` to all rows but the held-out shapes. It doesn't validate."""
    notes = list(rows.notes)
    training = [row for row in rows.cases if not is_held_out(row.case.workload)]
    if len(training) < len(rows.cases) and len(_shapes(training)) < _FEWEST_FITTED_SHAPES:
        training = rows.cases
        notes.append("The cases have too few shapes to hold any out, so their errors are those of the fit.")
    found = fit(
        base, replace(rows, cases=[_resolved(row) for row in on_system(base, training)]), keys, progress
    )
    notes += [
        f"{each.key} went from {each.before:g} to {each.value:g}: check that the rows are of this hardware."
        for each in found.parameters
        if not 1 / _SUSPECT_FACTOR < each.value / each.before < _SUSPECT_FACTOR
    ]
    system = replace(
        found.system,
        machines=tuple(dict.fromkeys(rows.of_kind(Machine))),
        measured=_range(rows.cases, training, base.measured),
    )
    return Calibration(
        system=system,
        parameters=found.parameters,
        undetermined=found.undetermined,
        validation=None,
        notes=tuple(notes),
    )


def validated(fitted: Calibration, cases: Sequence[MeasuredCase], progress: Progress) -> Calibration:
    """With the errors on `cases`, which replace those that the system had on this model of GPU."""
    system, validation = fitted.system, None
    rows = tuple(check_rows(on_system(system, cases), "des", progress))
    if rows:
        groups = tuple(report_groups(rows, DEFAULT_TOLERANCE))
        validation = Validation(engine="des", origin="the calibration's rows", rows=rows, groups=groups)
    held_out = [MeasuredCase(row.case, row.measured_us) for row in rows if row.held_out]
    if records := accuracy_records(rows, tuple(check_rows(held_out, "analytic", progress))):
        # Rows on several GPUs of another model are the nearest evidence for links that weren't measured.
        linked = [
            record
            for record in system.validation
            if record.gpu != system.gpu.model and record.link in ("switch", "direct")
        ]
        system = replace(system, validation=(*records, *linked), overrides={})
    else:
        changes = {parameter.key: parameter.value for parameter in fitted.parameters}
        system = replace(system, overrides={**system.overrides, **changes})
    return replace(fitted, system=system, validation=validation)


def _resolved(row: MeasuredCase) -> MeasuredCase:
    with located(row.where):
        return replace(row, case=resolve(row.case, "analytic"))


def _shapes(rows: Sequence[MeasuredCase]) -> set[str]:
    return {shape_of(row.case.workload) for row in rows}


def _range(
    rows: Sequence[MeasuredCase], training: Sequence[MeasuredCase], inherited: MeasuredRange | None
) -> MeasuredRange | None:
    if not rows:
        return inherited
    tokens = [row.case.workload.tokens for row in rows]
    widths = [width for row in rows for width in row.case.workload.dims]
    # The base's values are where this fit starts, so what they saw is no longer unseen.
    shapes = _shapes(training) | set(inherited.fitted_shapes if inherited else ())
    return MeasuredRange(
        tokens=(min(tokens), max(tokens)),
        widths=(min(widths), max(widths)),
        fitted_shapes=tuple(sorted(shapes)),
    )
