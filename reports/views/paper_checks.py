"""The report's checks on the paper, and the steps from the paper's gain on TP to the replication's tie."""

from functools import partial

from ctaflow.calibrate.paper import GEMM_US
from ctaflow.reports import words
from ctaflow.reports.blocks import Block, Chart, Column, Facts, Heading, Paragraph, Section, Table
from ctaflow.reports.figures.paper import draw_steps
from ctaflow.reports.paper import published
from ctaflow.reports.paper.bench import PAPER_SYSTEM
from ctaflow.reports.paper.checks import Checks
from ctaflow.reports.paper.experiments import Experiments
from ctaflow.reports.views.paper_experiments import describe_chain


def checks_sections(checks: Checks, predicted: Experiments, origin: str) -> list[Section]:
    return [
        Section("Three checks by arithmetic", [_arithmetic(checks, predicted)]),
        Section("From the paper to the replication on 2 x H100, as predicted", _replication(checks, origin)),
    ]


def _arithmetic(checks: Checks, predicted: Experiments) -> Facts:
    def gains(baseline: str) -> str:
        return words.listed(words.percent(each.gain(baseline)) for each in predicted.scaling)

    by_hand = words.listed(
        words.percent(checks.gains_by_arithmetic[each.devices]) for each in predicted.scaling
    )
    tflop_s = 2 * published.TOKENS * published.WIDTH**2 / GEMM_US / 1e6
    rested, looped = (words.time_us(checks.b200_gemm_us[duty]) for duty in ("rested", "looped"))
    low, high = published.SUSTAINED_GEMM_US
    return Facts(
        {
            "TP": f"The paper's three times and published all-reduce times give gains of {by_hand}. "
            f"The model gives {gains('tp')}.",
            "Clock": f"The paper's 1,080 µs is {tflop_s:,.0f} TFLOP/s. For that GEMM hgx-b200 "
            f"predicts {rested} µs rested and {looped} µs looped; "
            f"others measure {low:,} to {high:,} µs under sustained load.",
            "Drain": f"The predicted gains on direct micro-batching are {gains('direct')}. "
            f"With a copy as the hand-off they are {gains('copy')}.",
        }
    )


def _replication(checks: Checks, origin: str) -> list[Block]:
    steps = [
        (step.change, words.time_us(step.pipeline_us), words.time_us(step.tp_us), words.percent(step.gain))
        for step in checks.steps
    ]
    rows = []
    for name, theirs in published.REPLICATION_US.items():
        ours = checks.replication_us[name]
        miss = words.percent(ours / theirs - 1, signed=True)
        rows.append((name, words.time_us(theirs), words.time_us(ours), miss))
    caption = "Two layers on two GPUs. Each line adds one change to those above it."
    note = (
        "Eager micro-batching returns its result to the first GPU, and is modelled with direct writes; "
        "queued micro-batching uses copies. hgx-h100 is fitted to rows from the same source, so this "
        "is not a blind test."
    )
    heading = Heading(
        "From the paper's gain on tensor parallelism to the replication's",
        f"{describe_chain('Two layers')}\n"
        f"2 GPUs of {PAPER_SYSTEM}, and then of hgx-h100. Each line adds one change to those above it",
        f"{origin}. Diamonds are as published in {published.ARXIV} and garv901/cta-pipelining",
    )
    return [
        Chart("replication", caption, partial(draw_steps, steps=checks.steps), heading),
        Table(
            [Column("change, on top of those above", "text"), *map(Column, ("pipeline µs", "tp µs", "gain"))],
            steps,
        ),
        Table(
            [Column("the replication", "name"), *map(Column, ("published µs", "predicted µs", "off by"))],
            rows,
        ),
        Paragraph(note, "note"),
    ]
