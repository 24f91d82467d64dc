"""The commands, in the order of the help page."""

from typing import Annotated

import typer

from ctaflow.cli import calibration, capacity, cases, lab, machine, studies
from ctaflow.cli.groups import with_groups

app = typer.Typer(
    add_completion=False,
    context_settings={"help_option_names": ["-h", "--help"]},
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib import metadata

        installed = [package.version for package in metadata.distributions(name="ctaflow")]
        print("ctaflow", installed[0] if installed else "(run from source, not installed)")
        raise typer.Exit


@app.callback()
def ctaflow(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    """Simulate, model and run CTA-pipelined GPU kernels. Start with `ctaflow compare`."""


for command in (
    cases.compare,
    cases.predict,
    cases.run,
    capacity.capacity,
    lab.lab,
    calibration.calibrate,
    calibration.validate,
    studies.sweep,
    studies.reproduce,
    machine.show,
    machine.doctor,
):
    app.command()(with_groups(command))
