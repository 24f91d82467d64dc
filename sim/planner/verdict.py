"""Says who wins a comparison and why. A decoder is judged against what can be deployed today."""

from collections.abc import Iterator, Sequence

from ctaflow.sim.planner.metric import metric_of
from ctaflow.sim.planner.results import Lead, Prediction

_CAUSES = {
    "compute": "in its busiest kernels",
    "lost_clock": "through a lower clock",
    "waiting": "waiting for memory",
    "ramp": "filling the pipeline",
    "drain": "draining the pipeline",
    "link": "on exposed communication",
    "fences": "on fences and signals",
    "launches": "on launches",
    "io": "moving the input and output",
}
ONE_EXPERT = "This times one expert's MLP on every token, and not the model's whole layer of experts."


def tied(first: Prediction, rival: Prediction) -> bool:
    """Whether two predictions differ by no more than the wider of their error bands."""
    return abs(_lead(first, rival)) <= _band(first, rival)


def verdict(contenders: Sequence[Prediction], baseline: Prediction | None, lead: Lead | None) -> str:
    """Judges the results that fit in memory, which come fastest first. Each line is a paragraph."""
    if not contenders:
        return "No strategy fits in memory on these devices. Use more devices, or fewer tokens or blocks."
    first, *rivals = contenders
    if first.case.workload.scope != "mlp":
        return "\n".join(_of_decoder(contenders, baseline, lead))
    text = _of_block(first, rivals)
    return f"{text} {ONE_EXPERT}" if first.case.workload.one_expert else text


def _of_block(first: Prediction, rivals: Sequence[Prediction]) -> str:
    """Returns the verdict on an MLP."""
    if not rivals:
        return f"{first.strategy} is the only strategy that can run this case."
    ties = [rival for rival in rivals if tied(first, rival)]
    if not ties:
        lead = f"{_lead(first, rivals[0]):.1%} less latency than {rivals[0].strategy}"
        return f"{first.strategy} wins, with {lead}. {_why(first, rivals[0])}"
    lead = f"{_lead(first, ties[0]):.1%}"
    standing = (
        f"is level with {ties[0].strategy}" if lead == "0.0%" else f"leads {ties[0].strategy} by {lead}"
    )
    text = f"{_tie(first, ties)}: {first.strategy} {standing}, {_within(first, ties[0])}."
    if beaten := next((rival for rival in rivals if rival not in ties), None):
        text += f" {first.strategy} has {_lead(first, beaten):.1%} less latency than {beaten.strategy}."
    return f"{text} {_why(first, beaten or rivals[0])}"


def _of_decoder(
    contenders: Sequence[Prediction], baseline: Prediction | None, lead: Lead | None
) -> Iterator[str]:
    """Yields the paragraphs of the verdict on a decoder."""
    first, *rivals = contenders
    ties = [rival for rival in rivals if tied(first, rival)]
    opening = f"{_tie(first, ties)}. {_titled(first)} is ahead" if ties else f"{_titled(first)} wins"
    time = f"a {metric_of(first.case).name} of {_time(first)}"
    tiled = next((result for result in contenders if result.layout.pipelines_tiles), None)
    if baseline is None:
        yield f"{opening}, with {time}. No baseline that can be deployed today fits, with these settings."
        rival = next(iter(rivals), None)
    elif baseline is first:
        yield f"{opening}, with {time}, and can be deployed today.{_loss(tiled, first)}"
        rival = tiled or next(iter(rivals), None)
    else:
        doubt = f", but {_within(first, baseline)}" if tied(first, baseline) else ""
        yield (
            f"{opening}, with {time}. That is {_lead(first, baseline):.1%} less than the {_time(baseline)} "
            f"of {_titled(baseline)}, the best baseline that can be deployed today{doubt}."
            f"{_loss(tiled, first)}"
        )
        rival = baseline
    if rival:
        yield f"{_use_of_gpus(first, rival)} {_why(first, rival)}"
    if baseline and tiled and lead:
        yield _causes_of_lead(baseline, tiled, lead)


def _loss(tiled: Prediction | None, first: Prediction) -> str:
    """Returns a sentence on how far CTA-pipelining trails the winner, or nothing if it wins or is absent."""
    if tiled is None or tiled is first:
        return ""
    longer = f"{tiled.strategy} takes {_time(tiled)}, {tiled.latency_us / first.latency_us - 1:.1%} longer"
    if tiled.at_cublas_speed_us:
        longer += f", and would take {metric_of(tiled.case).text(tiled.at_cublas_speed_us)} at cuBLAS's speed"
    return f" CTA-pipelining {'gains nothing' if tied(first, tiled) else 'loses'}: {longer}."


def _use_of_gpus(first: Prediction, rival: Prediction) -> str:
    metric = metric_of(first.case)
    (peak, attention, memory), others = (
        (
            f"{each.peak_share:.0%}",
            metric.text(each.attention_us, first.latency_us),
            f"{max(each.memory_bytes) / 1e9:,.1f} GB",
        )
        for each in (first, rival)
    )
    device = "a partition" if first.case.sms else "a GPU"
    return (
        f"{first.name} reaches {peak} of the tensor cores' peak, with {attention} in attention and up to "
        f"{memory} on {device}; {rival.name} reaches {others[0]}, with {others[1]} and {others[2]}."
    )


def _causes_of_lead(baseline: Prediction, tiled: Prediction, lead: Lead) -> str:
    metric = metric_of(baseline.case)

    def change(saved_us: float) -> str:
        return f"{'saves' if saved_us >= 0 else 'costs'} {metric.text(abs(saved_us), baseline.latency_us)}"

    return (
        f"{tiled.name} is {metric.text(baseline.latency_us - tiled.latency_us, baseline.latency_us)} ahead "
        f"of {baseline.name}. Running {baseline.name} on our kernels {change(lead.kernels_us)}, "
        f"interleaving the layers as {tiled.name} does then {change(lead.interleaving_us)}, "
        f"and handing over tiles in place of whole chunks {change(lead.tiles_us)}."
    )


def _why(first: Prediction, rival: Prediction) -> str:
    """Names the terms in which the rival loses most, and the one in which the winner pays most."""
    extra = {term: rival.terms_us[term] - us for term, us in first.terms_us.items()}
    worst, next_worst, *_, best = sorted(extra, key=extra.__getitem__, reverse=True)
    notable = extra[worst] / 4

    def more(term: str) -> str:
        return f"{metric_of(first.case).text(abs(extra[term]), first.latency_us)} more {_CAUSES[term]}"

    losses = [worst, next_worst] if extra[next_worst] > notable else [worst]
    why = f"{rival.name} spends {' and '.join(map(more, losses))}"
    return f"{why}, while {first.name} spends {more(best)}." if -extra[best] > notable else f"{why}."


def _titled(result: Prediction) -> str:
    return f"{result.name} ({result.layout})"


def _time(result: Prediction) -> str:
    return metric_of(result.case).text(result.latency_us)


def _tie(first: Prediction, ties: Sequence[Prediction]) -> str:
    *others, last = (result.name for result in (first, *ties))
    return f"A tie between {', '.join(others)} and {last}"


def _within(first: Prediction, rival: Prediction) -> str:
    return f"within the error band of {_band(first, rival):.1%}"


def _lead(first: Prediction, rival: Prediction) -> float:
    """Returns the share of the rival's latency that the first saves."""
    return 1 - first.latency_us / rival.latency_us


def _band(first: Prediction, rival: Prediction) -> float:
    return max(first.evidence.band, rival.evidence.band)
