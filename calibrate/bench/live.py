"""Measures the cases of `validate --measure`."""

from collections.abc import Iterable
from itertools import groupby

from ctaflow.calibrate.bench import cases, kernels
from ctaflow.calibrate.bench.detection import linked_gpus, noting_refusal
from ctaflow.calibrate.groups import PLANNED, SWEPT
from ctaflow.calibrate.measurements import MeasuredCase
from ctaflow.calibrate.results import Progress
from ctaflow.runtime import machine
from ctaflow.runtime.cuda.driver import get_driver
from ctaflow.sim.case import Case
from ctaflow.sim.errors import HardwareError
from ctaflow.sim.hardware.system import System
from ctaflow.sim.inputs.cases import read_cases
from ctaflow.sim.inputs.files import PathLike
from ctaflow.sim.inputs.profiles import load_system
from ctaflow.sim.plan.trace import Trace
from ctaflow.sim.planner.prediction import unused_settings

_ONE_IN = 4
_FEWEST = 4
"""The fewest cases to sample from a family.

The verdict is on mean errors, and one or two rows are mostly chance.
"""


def sample_cases(planned: Iterable[Case]) -> list[Case]:
    """Returns a sample of each family of cases: one GPU, partitions over each link, and several GPUs."""
    sample: list[Case] = []
    for _, members in groupby(planned, lambda c: (c.devices > 1, c.sms is None, c.system.link)):
        family = list(members)
        sample += family[:: min(_ONE_IN, max(len(family) // _FEWEST, 1))]
    return sample


def measure_live(
    table: PathLike | None, system: System | None, notes: list[str], progress: Progress
) -> tuple[str, list[MeasuredCase], tuple[Case, Trace] | None]:
    """Measures the cases in `table`, or a sample of a calibration's, and adds any notes to `notes`.

    Returns a description of this machine, the measured rows, and a traced pipeline if any row uses our
    kernels.
    """
    driver = get_driver()
    here = system or load_system(machine.preset_for(driver))
    if table is None:
        wanted = sample_cases(cases.planned_cases(here, min(linked_gpus(driver), here.node.gpus)))
    else:
        read = read_cases(table, {"system": here.profile}, system=system)
        wanted = [row.case for row in read.rows]
        notes += read.notes

    rows, traced = [], None
    for done, case in enumerate(wanted, 1):
        with noting_refusal(driver, "Some cases", notes):
            run = kernels.timed(case)
            source = PLANNED if set(case.settings.given()) <= {"strategy"} else SWEPT
            rows.append(MeasuredCase(run.case, run.latency_us, source))
            notes += run.notes
            if table is not None:
                on_row = (*unused_settings(case, run.case), *case.workload.caveats)
                notes += (f"Line {read.rows[done - 1].line}: {note}" for note in on_row)
        progress("Measuring cases", done, len(wanted))
    if not rows:
        raise HardwareError(f"nothing could be measured. {notes[-1]}")
    if any(row.case.settings.tile for row in rows):
        with noting_refusal(driver, "Tracing a pipeline", notes):
            run, trace = kernels.traced(cases.traced_case(here))
            traced = run.case, trace
    notes[:] = dict.fromkeys(notes)
    return str(machine.hardware(driver, range(len(driver.gpus())))), rows, traced
