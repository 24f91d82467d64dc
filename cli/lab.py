"""`lab`: the one command for someone with limited time on a node."""

import time
from contextlib import suppress
from typing import Annotated

import typer

from ctaflow.cli.exit_status import FAILED
from ctaflow.cli.options import Text, option, output_option
from ctaflow.cli.output import JsonOption, print_notes, print_report
from ctaflow.sim.inputs import values
from ctaflow.sim.inputs.profiles import PRESETS


def lab(
    minutes: Annotated[Text, option("N", "The time for everything, with the fit. Default: 60.")] = None,
    output: Annotated[
        Text, output_option("FOLDER", "Where results are kept, and resumed from. Default: lab.")
    ] = None,
    system: Annotated[Text, option("NAME", "The preset to plan with. Default: the nearest.")] = None,
    json: JsonOption = False,
) -> None:
    """Measure this node in limited time, judge the paper's claims, and leave FOLDER.tar.gz to send back."""
    began_s = time.monotonic()
    from ctaflow import reports

    result = reports.lab(
        "lab" if output is None else output,
        minutes=60 if minutes is None else values.number("--minutes", minutes),
        preset=None if system is None else values.choice("preset", system, PRESETS),
        progress=_print_line,
        began_s=began_s,
    )
    print_report(result.report(), json=json)
    print_notes(f"Wrote {path}" for path in (result.profile, result.page, result.archive) if path)
    if not result.passed:
        raise typer.Exit(FAILED)


def _print_line(line: str) -> None:
    with suppress(OSError):  # The lab goes on even if its terminal is gone.
        print_notes([line])
