"""`capacity`: the command that serves traffic on a pool of GPUs."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated

import typer

from ctaflow.cli import options
from ctaflow.cli.exit_status import FAILED
from ctaflow.cli.options import CaseOptions, EngineOption, JobsOption, Text, option, switch
from ctaflow.cli.output import Outputs
from ctaflow.cli.progress import showing_progress
from ctaflow.reports.replaying import measure_capacity
from ctaflow.reports.views.capacity import capacity_report
from ctaflow.sim import pool
from ctaflow.sim.inputs.columns import is_blank
from ctaflow.sim.inputs.pool_cells import pool_from_cells

_PANEL = "Traffic and pool"
_TRAFFIC = (
    "A trace of requests, replayed faster or slower. Default: Poisson arrivals of --tokens and --cached."
)
_P99 = (
    "The objective for the time to first token, such as 2s. Each layout gets the highest rate that meets it."
)


@dataclass(frozen=True)
class PoolOptions:
    traffic: Annotated[Text, option("FILE", _TRAFFIC, _PANEL)] = None
    p99: Annotated[Text, option("TIME", _P99, _PANEL)] = None
    rate: Annotated[
        Text, option("N", "Requests a second. Each layout gets its times at that rate.", _PANEL)
    ] = None
    replicas: Annotated[
        Text, option("N", "Equal replicas that share --devices. Default: searched.", _PANEL)
    ] = None
    batch_tokens: Annotated[
        Text, option("N", "New tokens in a step, at most. Default: searched.", _PANEL)
    ] = None
    seed: Annotated[Text, option("N", "The draw of Poisson arrivals. Default: 0.", _PANEL)] = None
    count: Annotated[Text, option("N", "Requests in Poisson traffic. Default: 20,000.", _PANEL)] = None
    gpu_hour: Annotated[Text, option("PRICE", "Adds the cost of a million prompt tokens.", _PANEL)] = None

    def cells(self) -> dict[str, object]:
        cells = {name: value for name, value in vars(self).items() if value is not None}
        options.refuse(
            "needs a value", **{name: text != "-" and is_blank(text) for name, text in cells.items()}
        )
        return cells


def capacity(
    load: PoolOptions,
    case: CaseOptions,
    outputs: Outputs,
    engine: EngineOption = None,
    jobs: JobsOption = None,
    measure: Annotated[
        bool, switch("--measure", "Also replay the traffic on this machine's GPUs, for each strategy's best.")
    ] = False,
) -> None:
    """Find how many requests a prefill pool can take within a latency objective, and in which layout.

    For example: --model llama-3.1-70b --system hgx-h200 --devices 8 --tokens 8k --p99 1s
    """
    strategies = options.read_strategies(case.strategy)
    with showing_progress("Reading the traffic") as progress:
        asked, arguments = pool_from_cells(replace(case, strategy=None).cells() | load.cells())
        result = pool.capacity(
            asked,
            **arguments,
            strategies=strategies,
            engine=options.read_engine(engine),
            progress=partial(progress, "Replaying the traffic through each layout"),
            jobs=options.read_count("jobs", jobs),
        )
    measured = None
    if measure:
        with showing_progress("Loading the first layout") as progress:
            measured = measure_capacity(result, progress=progress)
    outputs.deliver(capacity_report(result, measured))
    if measured and any(each.failed for each in measured):
        raise typer.Exit(FAILED)
