"""The tables, figures and findings of the paper's four experiments."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import pairwise

from ctaflow.calibrate.paper import CONSUMER_US, GEMM_US, PRODUCER_US
from ctaflow.reports import words
from ctaflow.reports.blocks import Block, Chart, Column, Heading, Paragraph, Section, Table
from ctaflow.reports.figures import paper as figures
from ctaflow.reports.figures.timeline import Panel, draw_timelines
from ctaflow.reports.paper import published
from ctaflow.reports.paper.experiments import HYBRID_TOKENS, INTEGRATIONS, Experiments
from ctaflow.reports.views.case import describe_devices
from ctaflow.reports.views.charts import TIMELINE_CAPTION
from ctaflow.reports.views.headings import describe_system

_HANDOVER = (
    "The paper's hand-over is the sum of its three steps. Ours is that of the first tile row, and includes "
    "the time that the first wave's stores queue for the link."
)


def experiment_sections(
    predicted: Experiments, measured: Experiments | None, where: str, origin: str
) -> list[Section]:
    """Returns a section for each experiment. Figures show the measurements, or else the predictions.

    `where` names the devices of the results that are shown, and `origin` says how those were obtained.
    """
    by_origin = {"measured": measured, "predicted": predicted} if measured else {"predicted": predicted}
    shown, with_paper = measured or predicted, measured is None
    beside_paper = f"{origin}. Black marks are as published in {published.ARXIV}" if with_paper else origin
    deep = f"{describe_chain('As many layers as devices')}\n{where}"
    gains = Chart(
        "gains",
        "The pipeline against each baseline at its best chunk. The paper has only direct and tp.",
        partial(figures.draw_gains, results=shown, with_paper=with_paper),
        Heading("The latency that CTA-pipelining saves on each baseline", deep, beside_paper),
    )
    chunks = Chart(
        "chunk-sweep",
        "The latency of each chunked baseline at each chunk size, beside the pipeline and TP.",
        partial(figures.draw_chunk_sweep, results=shown),
        Heading("The baselines' latency by the size of their chunks", deep, origin),
    )
    shallow = f"{describe_chain('Two layers', with_tokens=False)}\n{where}"
    tokens = Chart(
        "token-sweep",
        "Two layers on two devices.",
        partial(figures.draw_token_sweep, results=shown, with_paper=with_paper),
        Heading("CTA-pipelining against tensor parallelism on two devices", shallow, beside_paper),
    )
    hybrid = Chart(
        "hybrid",
        "Compute is one shard's time alone. On two devices, the hybrid is just the pipeline.",
        partial(figures.draw_hybrid, results=shown),
        Heading("The hybrid of pipelined pairs against tensor parallelism", shallow, origin),
    )
    timelines = _timelines(shown, origin if measured else "Predicted by the simulator")
    overhead: list[Block] = [_overhead_table(by_origin), Paragraph(_HANDOVER, "note"), *timelines]
    return [
        Section("How much lower the pipeline's latency is", [gains, _gains_table(by_origin), chunks]),
        Section("The overhead of the two integrations (µs)", overhead),
        Section("The token sweep: gain on TP", [tokens, _token_table(by_origin), _token_finding(shown)]),
        Section("The hybrid against TP (µs)", [hybrid, _hybrid_table(shown), _hybrid_finding(shown)]),
    ]


def describe_chain(layers: str, *, with_tokens: bool = True) -> str:
    """Describes the paper's workload, given how many layers it has in words."""
    tokens = f", {published.TOKENS:,} tokens" * with_tokens
    return f"{layers}, each a GEMM with {published.WIDTH} x {published.WIDTH} weights{tokens}, BF16"


def _cell(number: float, spell: Callable[[float], str] = words.time_us) -> str:
    return "-" if math.isnan(number) else spell(number)


def _gains_table(by_origin: dict[str, Experiments]) -> Table:
    rows = []
    for baseline, (_, label) in figures.BASELINES.items():
        for scalings in zip(*(results.scaling for results in by_origin.values()), strict=True):
            first = scalings[0]
            theirs = published.GAINS.get(baseline, {}).get(first.devices, math.nan)
            row = [label, str(first.devices), _cell(first.baseline_us(baseline)), _cell(first.pipeline_us)]
            row += [
                _cell(gain, words.percent) for gain in (*(each.gain(baseline) for each in scalings), theirs)
            ]
            if "measured" not in by_origin:
                row.append(_cell(100 * (first.gain(baseline) - theirs), "{:+z.1f}".format))
            rows.append(row)
    titles = ["devices", "baseline µs", "pipeline µs", *by_origin, "paper"]
    if "measured" not in by_origin:
        titles.append("miss, points")
    return Table([Column("against", "name"), *map(Column, titles)], rows)


def _overhead_table(by_origin: dict[str, Experiments]) -> Table:
    quantities = {
        "alone_us": ("one GEMM alone, by cuBLAS", GEMM_US),
        "producer_us": ("the producer ends", PRODUCER_US),
        "consumer_us": ("the consumer ends", CONSUMER_US),
        "handover_us": ("hand-over to the consumer", math.nan),
    }
    rows = []
    for kernel, integration in next(iter(by_origin.values())).integrations.items():
        for name, (label, persistent_us) in quantities.items():
            theirs = persistent_us if kernel == "plain" else math.nan
            theirs = published.HANDOVER_US[kernel] if name == "handover_us" else theirs
            ours = (getattr(results.integrations[kernel], name) for results in by_origin.values())
            rows.append(
                (
                    f"{INTEGRATIONS[kernel]}, {integration.case.system.name}",
                    label,
                    *map(_cell, (*ours, theirs)),
                )
            )
    return Table(
        [Column("kernel", "text"), Column("time", "text"), *map(Column, (*by_origin, "paper"))], rows
    )


def _timelines(results: Experiments, origin: str) -> Iterator[Chart]:
    for kernel, each in results.integrations.items():
        if each.trace is not None:
            name = INTEGRATIONS[kernel]
            panel = Panel(f"{words.time_us(each.consumer_us)} µs", "pipeline", each.trace)
            where = f"{describe_system(each.case.system)}, {describe_devices(each.case)}"
            subject = f"{describe_chain('Two layers')}\n{where}"
            heading = Heading(f"CTA-pipelining with the {name} kernel", subject, origin)
            caption = (
                TIMELINE_CAPTION
                if kernel == "plain"
                else "A classical CTA pays for the protocol in every wave."
            )
            yield Chart(f"timeline-{name}", caption, partial(draw_timelines, panels=[panel]), heading)


def _token_table(by_origin: dict[str, Experiments]) -> Table:
    rows = [
        (
            f"{points[0].tokens:,}",
            _cell(points[0].pipeline_us),
            _cell(points[0].tp_us),
            *(_cell(point.gain, words.percent) for point in points),
        )
        for points in zip(*(results.token_sweep for results in by_origin.values()), strict=True)
    ]
    return Table([*map(Column, ("tokens", "pipeline µs", "tp µs", *by_origin))], rows)


def _token_finding(results: Experiments) -> Paragraph:
    theirs = (
        f"In the paper it peaks at {published.PEAK_GAIN_ON_TP:.1%}, "
        f"and fades near {published.FADES_AT_TOKENS:,} tokens."
    )
    points = [point for point in results.token_sweep if not math.isnan(point.gain)]
    if not any(point.gain > 0 for point in points):
        return Paragraph(f"There is no gain at any of these token counts. {theirs}")
    peak = max(points, key=lambda point: point.gain)
    losses = [point.tokens for point in points if point.gain <= 0 and point.tokens < peak.tokens]
    gone = f", and is gone at {max(losses):,}" if losses else ""
    return Paragraph(
        f"The gain peaks at {words.percent(peak.gain)}, at {peak.tokens:,} tokens{gone}. {theirs}"
    )


def _hybrid_table(results: Experiments) -> Table:
    rows = [
        (
            f"{tp.tokens:,}",
            str(tp.devices),
            *(
                _cell(time_us)
                for run in (tp, hybrid)
                for time_us in (run.latency_us, run.compute_us, run.latency_us - run.compute_us)
            ),
        )
        for tp, hybrid in zip(results.sharded[::2], results.sharded[1::2], strict=True)
    ]
    titles = ("tokens", "devices", "tp", "compute", "comm.", "hybrid", "compute", "comm.")
    return Table([*map(Column, titles)], rows)


def _hybrid_finding(results: Experiments) -> Paragraph:
    def falls(times_us: Sequence[float]) -> list[bool]:
        return [later < earlier for earlier, later in pairwise(times_us)]

    pairs = list(zip(results.sharded[::2], results.sharded[1::2], strict=True))
    wins = sum(hybrid.latency_us < tp.latency_us for tp, hybrid in pairs)
    gains = {
        strategy: [fell for tokens in HYBRID_TOKENS for fell in falls(results.sharded_us(strategy, tokens))]
        for strategy in ("hybrid", "tp")
    }
    return Paragraph(
        f"The hybrid beats TP in {wins} of {len(pairs)} cases. Doubling the devices speeds up the hybrid in "
        f"{sum(gains['hybrid'])} of {len(gains['hybrid'])} cases, and TP in {sum(gains['tp'])}. In the paper "
        "the hybrid beats TP, and keeps gaining from more devices even where TP gets slower."
    )
