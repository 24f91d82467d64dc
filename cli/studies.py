"""`sweep` and `reproduce`: the commands that run many cases."""

from functools import partial
from typing import Annotated

import typer

from ctaflow import reports
from ctaflow.cli import options
from ctaflow.cli.exit_status import FAILED
from ctaflow.cli.options import EngineOption, JobsOption, SystemOptions, Text, option, output_option, switch
from ctaflow.cli.output import Outputs, RawOption
from ctaflow.cli.progress import showing_progress


def sweep(
    study: Annotated[str, typer.Argument(help="The study's TOML file.", show_default=False)],
    outputs: Outputs,
    output: Annotated[
        Text,
        output_option("FILE.csv", "The rows, which a second run resumes from. Default: STUDY.csv here."),
    ] = None,
    engine: Annotated[Text, option("NAME", "des or analytic, in place of the study's own.")] = None,
    jobs: JobsOption = None,
    dask: Annotated[Text, option("ADDRESS", "Run on Dask: a scheduler's address, or local.")] = None,
) -> None:
    """Run a what-if study over any workload, strategy or hardware parameters."""
    with showing_progress("Reading the study") as progress:
        result = reports.sweep(
            study,
            out=output,
            engine=None if engine is None else options.read_engine(engine),
            jobs=options.read_count("jobs", jobs),
            dask=dask,
            progress=partial(progress, "Points"),
        )
        report = result.report()
    outputs.deliver(report)
    if result.failures == len(result.rows):
        raise typer.Exit(FAILED)


def reproduce(
    system: SystemOptions,
    outputs: Outputs,
    engine: EngineOption = None,
    measure: Annotated[bool, switch("--measure", "Also run the experiments on this machine's GPUs.")] = False,
    raw: RawOption = None,
) -> None:
    """Redo the paper's experiments, beside its own numbers."""
    if not measure:
        options.refuse("needs --measure", raw=raw)
    with showing_progress("Experiments") as progress:
        result = reports.reproduce(
            engine=options.read_engine(engine),
            measure=measure,
            raw=raw,
            system=system.load() if system.system or system.set else None,
            progress=partial(progress, "Experiments"),
        )
    outputs.deliver(result.report())
