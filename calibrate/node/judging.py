"""Turns readings into checks: right bits first, then speed against the preset and against siblings."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ctaflow.calibrate.node.machine import NodeGpu, Reading
from ctaflow.calibrate.node.report import Check, Mode, Verdict


class PartReading(NamedTuple):
    subject: str
    gpus: tuple[NodeGpu, ...]
    reading: Reading


@dataclass(frozen=True, kw_only=True)
class Standard:
    """The requirements that one kind of load holds each part to."""

    part: str
    mode: Mode
    unit: str
    preset_rate: float | None
    """The rate that the preset expects. If it is None, a part is compared with its siblings alone."""
    tolerance: float | None
    """The share by which a rate may fall short. If it is None, only the results' correctness counts."""
    floor: float = 0.0
    """The lowest rate that passes, whatever the preset and the tolerance."""


def judge(
    standard: Standard, samples: Sequence[PartReading], busy: Callable[[NodeGpu], str | None]
) -> list[Check]:
    """Returns a check of each sample against the standard and against the other samples.

    A slow GPU that `busy` finds in use is inconclusive, since another job is no fault of the hardware.
    """
    rates = {s.subject: s.reading.rate for s in samples if not (s.reading.skipped or s.reading.fault)}
    checks = []
    for subject, gpus, reading in samples:
        sibling_rate = _median_without(rates, subject)
        outcome, detail = _outcome(standard, reading, sibling_rate)
        slow = outcome == "fail" and not (reading.fault or reading.wrong_words or _is_downtrained(reading))
        if slow and (excuses := [f"{gpu.label} is busy: {why}" for gpu in gpus if (why := busy(gpu))]):
            outcome, detail, slow = "inconclusive", f"{detail}, but {excuses[0]}", False
        checks.append(
            Check(
                part=standard.part,
                mode=standard.mode,
                subject=subject,
                gpus=gpus,
                outcome=outcome,
                detail=detail,
                rate=rates.get(subject),
                preset_rate=standard.preset_rate,
                sibling_rate=sibling_rate,
                unit=standard.unit,
                slow=slow,
            )
        )
    return checks


def _median_without(rates: Mapping[str, float], subject: str) -> float | None:
    others = [rate for other, rate in rates.items() if other != subject]
    return statistics.median(others) if others else None


def judge_bits(reading: Reading) -> tuple[Verdict, str] | None:
    """Returns the verdict on a load that was skipped, faulted or gave wrong results, and otherwise None."""
    if reading.skipped:
        return "inconclusive", f"skipped: {reading.skipped}"
    if reading.fault:
        return "fail", reading.fault
    if reading.wrong_words:
        return "fail", f"{reading.wrong_words:,} words came out wrong"
    return None


def _outcome(standard: Standard, reading: Reading, sibling_rate: float | None) -> tuple[Verdict, str]:
    if problem := judge_bits(reading):
        return problem
    shortfalls = [
        f"{1 - reading.rate / rate:.0%} under {whose} {rate:,.0f}"
        for whose, rate in (("its siblings'", sibling_rate), ("the preset's", standard.preset_rate))
        if rate and standard.tolerance is not None and reading.rate < rate * (1 - standard.tolerance)
    ]
    if reading.rate < standard.floor:
        shortfalls.append(f"under the floor of {standard.floor:,.0f}")
    if standard.tolerance is not None and _is_downtrained(reading):
        shortfalls.append("held back by a downtrained link")
    detail = f"{reading.rate:,.0f} {standard.unit}"
    if shortfalls:
        detail += " is " + " and ".join(shortfalls)
    if condition := reading.pcie or reading.condition:
        detail += f" ({condition})"
    if shortfalls:
        return "fail", detail
    if standard.tolerance is not None and not (sibling_rate or standard.preset_rate or standard.floor):
        return "inconclusive", f"{detail}, with no preset and no sibling to hold it to"
    return "pass", detail


def _is_downtrained(reading: Reading) -> bool:
    """Whether the load ran over a PCIe link below its full generation or width.

    If the rate is more than the reported link could carry, the data went another way, such as Grace's C2C or
    a link that a hypervisor hides. That doesn't count.
    """
    link = reading.pcie
    return link is not None and link.is_downtrained and reading.rate <= link.payload_gb_s
