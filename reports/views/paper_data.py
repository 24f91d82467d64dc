"""The paper's experiments as JSON."""

from collections.abc import Iterator
from dataclasses import asdict

from ctaflow.reports.figures.paper import BASELINES
from ctaflow.reports.paper import published
from ctaflow.reports.paper.experiments import INTEGRATIONS, Experiments
from ctaflow.reports.paper.results import LocalRun, PaperResults


def reproduction_data(reproduction: PaperResults) -> dict[str, object]:
    predicted, local = reproduction.predicted, reproduction.local
    return {
        "system": reproduction.system.name,
        "engine": reproduction.engine,
        "band": reproduction.band,
        "gains": list(_gains_data(predicted)),
        "predicted": _results_data(predicted),
        "checks": asdict(reproduction.checks) | {"published_replication_us": published.REPLICATION_US},
        "this_machine": local and _local_data(local),
    }


def _gains_data(results: Experiments) -> Iterator[dict[str, object]]:
    for baseline, gains in published.GAINS.items():
        for scaling in results.scaling:
            yield {
                "devices": scaling.devices,
                "baseline": BASELINES[baseline][0],
                "paper": gains[scaling.devices],
                "predicted": scaling.gain(baseline),
            }


def _local_data(local: LocalRun) -> dict[str, object]:
    return {
        "system": local.system.name,
        "partitions": local.partitions,
        "measured": _results_data(local.measured),
        "predicted": _results_data(local.predicted),
        "notes": local.notes,
    }


def _results_data(results: Experiments) -> dict[str, object]:
    return {
        "integrations": {
            INTEGRATIONS[kernel]: {"system": each.case.system.name}
            | {name: value for name, value in vars(each).items() if name.endswith("_us")}
            for kernel, each in results.integrations.items()
        },
        "scaling": [
            asdict(each) | {"gains": {baseline: each.gain(baseline) for baseline in BASELINES}}
            for each in results.scaling
        ],
        "token_sweep": [asdict(point) | {"gain": point.gain} for point in results.token_sweep],
        "sharded": results.sharded,
    }
