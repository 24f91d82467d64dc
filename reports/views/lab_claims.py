"""A lab's verdict on the paper's claims and on whole models, with the tables behind it."""

from collections.abc import Iterator, Sequence

from ctaflow.calibrate.lab.results import LabResults
from ctaflow.reports import words
from ctaflow.reports.blocks import Block, Column, Paragraph, Section, Table
from ctaflow.reports.paper import claims, published
from ctaflow.reports.paper.claims import Duel, Finding
from ctaflow.reports.views.case import describe_devices
from ctaflow.sim.inputs.cells import cells_from_case

_BASELINES = {"direct": "micro-batching, direct", "tp": "TP"}
_CLAIMS: dict[Finding, str] = {"holds": "holds", "smaller": "smaller", "tie": "no gain", "reversed": "a loss"}
_RESULTS: dict[Finding, str] = {"holds": "wins", "smaller": "wins", "tie": "ties", "reversed": "loses"}
_PUBLISHED = f"Published ones are from B200s ({published.ARXIV})."
_FADING = (
    f"As published, the gain peaks at {published.PEAK_GAIN_ON_TP:.1%}, "
    f"and fades near {published.FADES_AT_TOKENS:,} tokens."
)
_PARTITIONS = (
    "There is no verdict on the paper's claims, because they are about several GPUs and this lab had the use "
    "of one. Its partitions share memory and power and have no link, so their times only test the model."
)


def verdict(lab: LabResults) -> list[str]:
    """Returns a sentence or two on the paper's claims, and one on each whole model."""
    if lab.gpus == 1:
        return [_PARTITIONS]
    models = (duel for duel in claims.model_duels(claims.contestants(lab)) if duel.ours.stage == "models")
    return [_paper_verdict(lab), *map(_model_verdict, models)]


def claim_sections(lab: LabResults) -> list[Section]:
    runs, has_gpus = claims.contestants(lab), lab.gpus > 1
    where = "Measured on GPUs" if has_gpus else "Measured on one GPU, and no test of the paper"
    key = (
        "A gain is the share of the rival's latency that tiles save. Each side is the fastest of its "
        f"measured settings. Predicted gains are those of the preset {lab.system.name} at the same settings, "
        "before any fit to this machine."
    )
    scaling, tokens = _table(claims.scaling_duels(runs)), _table(claims.token_duels(runs))
    if scaling:
        scaling.append(Paragraph(f"{key} {_PUBLISHED}" if has_gpus else key, "note"))
    if tokens and has_gpus:
        tokens.append(Paragraph(_FADING, "note"))
    return [
        Section(f"{where}: the paper's chain of a layer for each device", scaling),
        Section(f"{where}: two layers by tokens", tokens),
        Section(f"{where}: the hybrid on two layers", _table(claims.hybrid_duels(runs))),
        Section(f"{where}: whole models", _table(claims.model_duels(runs))),
    ]


def claims_data(lab: LabResults) -> dict[str, object]:
    groups = {
        "scaling": claims.scaling_duels,
        "tokens": claims.token_duels,
        "hybrid": claims.hybrid_duels,
        "models": claims.model_duels,
    }
    return {
        name: [_duel_data(duel) for duel in duels(claims.contestants(lab))] for name, duels in groups.items()
    }


def _duel_data(duel: Duel) -> dict[str, object]:
    return {
        "case": cells_from_case(duel.ours.case),
        "on_gpus": duel.is_on_gpus,
        "baseline": duel.baseline,
        "rival": cells_from_case(duel.rival.case),
        "rival_settings_tried": duel.tried,
        "measured_us": duel.ours.measured_us,
        "rival_measured_us": duel.rival.measured_us,
        "measured_gain": duel.measured,
        "measured_gain_with_paper_kernel": duel.with_paper_kernel,
        "predicted_gain": duel.predicted,
        "published_gain": duel.published,
        "finding": duel.finding,
    }


def _paper_verdict(lab: LabResults) -> str:
    duels = claims.scaling_duels(claims.contestants(lab))
    if not (claimed := [duel for duel in duels if duel.published]):
        return "None of the paper's gains has been measured yet, so there is no verdict on them."
    total = sum(map(len, published.GAINS.values()))
    findings = [duel.finding for duel in claimed]
    counts = {
        f"within {published.TARGET_POINTS:g} points of the published gain or above it": findings.count(
            "holds"
        ),
        "smaller": findings.count("smaller"),
        "as no gain": findings.count("tie"),
        "as a loss": findings.count("reversed"),
    }
    gpu = lab.machine.gpu.upper()
    where = f"{gpu}s" if gpu == "B200" else f"{gpu}s, where it used B200s"
    tally = words.listed(f"{count} came out {what}" for what, count in counts.items() if count)
    best = words.listed(
        f"{_gain(duel.measured)} on {duel.ours.case.devices} GPUs"
        for duel in duels
        if duel.baseline == "best"
    )
    return (
        f"Of the paper's {total} gains, this lab measured {len(claimed)} on {where}: {tally}. "
        "That is with the faster of our kernel and the paper's. "
        f"Against the best measured baseline, the gain is {best}."
    )


def _model_verdict(duel: Duel) -> str:
    case, rivals = duel.ours.case, words.counted(duel.tried, "measured baseline")
    subject = f"{case.workload.model} at {case.workload.tokens:,} tokens on {describe_devices(case)}"
    rival = f"{duel.rival.case.settings.strategy}, the best of {rivals}"
    predicted = "" if duel.predicted is None else f", where {_gain(duel.predicted)} was predicted"
    return (
        f"For {subject}, the pipeline {_RESULTS[duel.finding or 'tie']} against {rival}: "
        f"a measured gain of {_gain(duel.measured)}{predicted}."
    )


def _gain(share: float | None) -> str:
    return "" if share is None else words.percent(share, signed=True)


def _table(duels: Sequence[Duel]) -> list[Block]:
    """Returns a table of the duels, without the columns that none of them fills."""
    rows = [dict(_cells(duel)) for duel in duels]
    titles = [title for title in rows[0] if any(row[title] for row in rows)] if rows else []
    texts = ("model", "devices", "against", "verdict")
    columns = [Column(title, "text" if title in texts else "number") for title in titles]
    return [Table(columns, [[row[title] or "-" for title in titles] for row in rows], keys=3)] if rows else []


def _cells(duel: Duel) -> Iterator[tuple[str, str]]:
    case = duel.ours.case
    yield "model", case.workload.model or ""
    yield "devices", describe_devices(case)
    yield "tokens", f"{case.workload.tokens:,}"
    rival = _BASELINES.get(duel.baseline, f"the best: {duel.rival.case.settings.strategy}")
    yield "against", f"{rival} (of {duel.tried})" if duel.tried > 1 else rival
    yield "tiles µs", words.time_us(duel.ours.measured_us)
    yield "rival µs", words.time_us(duel.rival.measured_us)
    yield "measured", _gain(duel.measured)
    yield "measured, paper's kernel", _gain(duel.with_paper_kernel)
    yield "predicted", _gain(duel.predicted)
    yield "published", _gain(duel.published)
    yield "verdict", (_CLAIMS if duel.published else _RESULTS)[duel.finding] if duel.finding else ""
