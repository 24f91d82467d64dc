"""`show` and `doctor`: the commands that describe a system, or this machine."""

from dataclasses import replace
from typing import Annotated

import typer

from ctaflow.cli.options import SystemOptions, Text, output_option, refuse
from ctaflow.cli.output import JsonOption, print_report
from ctaflow.cli.progress import showing_progress
from ctaflow.reports.views.system import system_report
from ctaflow.sim.inputs.collisions import Destination, writing
from ctaflow.sim.inputs.files import as_path
from ctaflow.sim.inputs.profiles import save_profile


def show(
    system: SystemOptions,
    name: Annotated[Text, typer.Argument(help="The same as --system.", show_default=False)] = None,
    output: Annotated[Text, output_option("FILE.toml", "Also save it as a profile, to edit.")] = None,
    json: JsonOption = False,
) -> None:
    """List a system's parameters, with their keys, units and origins, and the shipped models."""
    if name is not None:
        refuse(f"names a second system beside {name}", system=system.system)
        system = replace(system, system=name)
    with writing(*([] if output is None else [Destination("--output", as_path(output))])):
        loaded = system.load()
    if output is not None:
        save_profile(loaded, output)
    print_report(system_report(loaded), json=json)


def doctor(json: JsonOption = False) -> None:
    """Say what this machine has (driver, GPUs, links, libraries) and what can run on it."""
    from ctaflow import runtime
    from ctaflow.reports.views.doctor import doctor_report

    with showing_progress("Looking at this machine"):
        diagnosis = runtime.doctor()
    print_report(doctor_report(diagnosis), json=json)
