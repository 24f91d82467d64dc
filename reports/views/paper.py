"""A reproduction of the paper: the verdict, the experiments, the checks and any local measurements."""

from collections.abc import Iterator
from dataclasses import replace

from ctaflow.calibrate.paper import paper_pipeline
from ctaflow.reports import words
from ctaflow.reports.blocks import Chart, Facts, Paragraph, Section
from ctaflow.reports.figures.paper import BASELINES
from ctaflow.reports.paper import published
from ctaflow.reports.paper.experiments import Experiments
from ctaflow.reports.paper.results import LocalRun, PaperResults
from ctaflow.reports.report import Report
from ctaflow.reports.views.headings import ENGINES, describe_system
from ctaflow.reports.views.paper_checks import checks_sections
from ctaflow.reports.views.paper_data import reproduction_data
from ctaflow.reports.views.paper_experiments import experiment_sections
from ctaflow.reports.views.system import parameters_section
from ctaflow.sim.case import Case
from ctaflow.sim.graph.workload import Workload
from ctaflow.sim.planner.evidence import evidence


def reproduction_report(reproduction: PaperResults) -> Report:
    """Returns the report that `ctaflow reproduce` prints."""
    predicted, local = reproduction.predicted, reproduction.local
    origin = f"Predicted by {ENGINES[reproduction.engine]}"
    sections = [
        Section("", [Facts(_facts(reproduction))]),
        Section("Verdict", [Paragraph(_verdict(predicted), "verdict")]),
        *experiment_sections(predicted, None, describe_system(reproduction.system), origin),
        *checks_sections(reproduction.checks, predicted, origin),
        *(_local_sections(local) if local else []),
        parameters_section(reproduction.system),
    ]
    data = {"verdict": _verdict(predicted), **reproduction_data(reproduction)}
    return Report("The paper's experiments", sections, data)


def _facts(reproduction: PaperResults) -> dict[str, str]:
    system = reproduction.system
    trust = evidence(
        Case(Workload(), system, settings=paper_pipeline(reproduction.band)), reproduction.engine
    )
    return {
        "Paper": f'Liu, Andoorveedu, Das, Patel and Kindratenko, "CTA-Pipelining", {published.ARXIV}',
        "Workload": "16,384 tokens, 8192 x 8192 weights, no activation, BF16, unless a table says otherwise",
        "Predicted": f"by {ENGINES[reproduction.engine]}, on {describe_system(system)}",
        "Kernel": f"plain, 128x256x64 tiles, released by row, in bands of {reproduction.band}",
        "Evidence": f"±{trust.band:.1%}, {trust.summary}",
        "Fitted to": "the paper's 1080, 1090 and 1165 µs and its protocol costs; never its percentages",
    }


def _verdict(results: Experiments) -> str:
    misses = {
        f"{BASELINES[name][0]} on {each.devices} GPUs": 100 * (each.gain(name) - gains[each.devices])
        for name, gains in published.GAINS.items()
        for each in results.scaling
    }
    outside = [
        f"{name} by {miss:+.1f}" for name, miss in misses.items() if abs(miss) > published.TARGET_POINTS
    ]
    verdict = (
        f"{len(misses) - len(outside)} of the paper's {len(misses)} gains are predicted within "
        f"{published.TARGET_POINTS:g} points."
    )
    if outside:
        return f"{verdict} Missed: the gain on {words.listed(outside)}."
    return f"{verdict} The largest miss is {max(map(abs, misses.values())):.1f} points."


def _local_sections(local: LocalRun) -> Iterator[Section]:
    notes = [
        f"Predictions are for {local.system.name}. The pipeline keeps the paper's kernel and tile order, "
        "which may not suit this GPU; ctaflow compare --measure runs it at its best.",
        *local.notes,
    ]
    if local.partitions:
        notes.append(
            "SM partitions of one GPU stand in for GPUs. They share its memory and power and have no link "
            "between them, so these figures test the model and are not expected to match the paper's. "
            "The time that they lose by sharing counts as communication in the hybrid's table."
        )
    yield Section("Measured on this machine", [Paragraph(note) for note in notes])
    devices = "SM partitions of one GPU" if local.partitions else "GPUs"
    where = f"{devices} of a machine whose nearest preset is {local.system.name}"
    for section in experiment_sections(local.predicted, local.measured, where, "Measured"):
        blocks = [
            replace(block, name=f"measured-{block.name}") if isinstance(block, Chart) else block
            for block in section.blocks
        ]
        yield replace(
            section, title=f"Measured: {section.title[0].lower()}{section.title[1:]}", blocks=blocks
        )
