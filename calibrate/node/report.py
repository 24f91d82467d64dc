"""The outcome of an acceptance test, as data, as an exit status and as JUnit XML."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal
from xml.etree import ElementTree

from ctaflow.calibrate.node.machine import NodeGpu

Verdict = Literal["pass", "fail", "inconclusive"]
Mode = Literal["alone", "all at once"]

EXIT_STATUS: dict[Verdict, int] = {"pass": 0, "fail": 1, "inconclusive": 3}
"""The exit status for each verdict. Every command exits with 2 on bad input, so no verdict uses that."""

_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


@dataclass(frozen=True, kw_only=True)
class Check:
    part: str
    """What was tried, such as `inventory`, a kind of load, one GPU's `links out`, `ECC` or `NCCL`."""
    mode: Mode | None = None
    subject: str
    gpus: tuple[NodeGpu, ...]
    outcome: Verdict
    detail: str
    rate: float | None = None
    preset_rate: float | None = None
    sibling_rate: float | None = None
    """The median of the same check on the other GPUs or links."""
    unit: str = ""
    slow: bool = False
    """Whether the check failed only because its rate was low."""

    @property
    def group(self) -> str:
        return f"{self.part}, {self.mode}" if self.mode else self.part


@dataclass(frozen=True)
class Culprit:
    gpus: tuple[NodeGpu, ...]
    """The GPUs at fault: one, both ends of a link if the checks can't tell which, or none for a shared cause.
    """
    reason: str

    def __str__(self) -> str:
        return f"{' to '.join(map(str, self.gpus))}: {self.reason}" if self.gpus else self.reason


@dataclass(frozen=True, kw_only=True)
class NodeReport:
    preset: str
    tolerance: float
    seconds: float
    """How long each all-at-once load lasted."""
    gpus: tuple[NodeGpu, ...]
    checks: tuple[Check, ...]
    culprits: tuple[Culprit, ...]
    notes: tuple[str, ...] = ()
    """What was not checked, and why."""

    @property
    def verdict(self) -> Verdict:
        return worst_outcome(self.checks)

    @property
    def exit_status(self) -> int:
        return EXIT_STATUS[self.verdict]

    def groups(self) -> dict[str, list[Check]]:
        """Returns the checks grouped by part and mode, in the order in which they ran."""
        groups: dict[str, list[Check]] = {}
        for check in self.checks:
            groups.setdefault(check.group, []).append(check)
        return groups

    def as_dict(self) -> dict[str, Any]:
        return {"version": 1, "verdict": self.verdict, **asdict(self)}

    def junit_xml(self) -> str:
        """Returns the report as JUnit XML, with a suite for each group.

        An inconclusive check is written as an error, since CI servers show a skip as green.
        """
        root = ElementTree.Element("testsuites", _totals(self.checks), name="ctaflow validate --node")
        for group, checks in self.groups().items():
            suite = ElementTree.SubElement(root, "testsuite", _totals(checks), name=group)
            for check in checks:
                self._add_case(suite, check)
        ElementTree.indent(root)
        text = ElementTree.tostring(root, encoding="unicode")
        return '<?xml version="1.0" encoding="UTF-8"?>\n' + _NOT_XML.sub("?", text) + "\n"

    def _add_case(self, suite: ElementTree.Element, check: Check) -> None:
        case = ElementTree.SubElement(suite, "testcase", classname=check.group, name=check.subject)
        if check.outcome != "pass":
            tag = "failure" if check.outcome == "fail" else "error"
            blamed = (
                culprit
                for culprit in self.culprits
                if set(culprit.gpus) & set(check.gpus) or not culprit.gpus
            )
            problem = ElementTree.SubElement(case, tag, message=check.detail, type=check.outcome)
            problem.text = "\n".join(f"Culprit: {culprit}" for culprit in blamed)
        ElementTree.SubElement(case, "system-out").text = "\n".join([*map(str, check.gpus), check.detail])


def worst_outcome(checks: Sequence[Check]) -> Verdict:
    outcomes = {check.outcome for check in checks}
    if "fail" in outcomes:
        return "fail"
    return "pass" if outcomes == {"pass"} else "inconclusive"


def _totals(checks: Sequence[Check]) -> dict[str, str]:
    counts = Counter(check.outcome for check in checks)
    return {"tests": str(len(checks)), "failures": str(counts["fail"]), "errors": str(counts["inconclusive"])}
