"""Names the fewest parts that explain the failed checks."""

from collections.abc import Sequence

from ctaflow.calibrate.node.machine import NodeGpu
from ctaflow.calibrate.node.report import Check, Culprit

LINK_TOTALS = ("links out", "links in")
_SOFTWARE = ("CUDA", "NCCL")
_FABRIC = "the fabric between the GPUs"


def find_culprits(checks: Sequence[Check], tolerance: float) -> tuple[Culprit, ...]:
    links = [check for check in checks if check.part == "link" and check.outcome != "inconclusive"]
    culprits = _blame_own_checks(checks)
    culprits += _blame_links(links)
    if not any(link.slow for link in links):  # A slow link would already explain low totals.
        for part in LINK_TOTALS:
            culprits += _blame_totals([check for check in checks if check.part == part], tolerance)
    first_reasons: dict[tuple[NodeGpu, ...], Culprit] = {}
    for culprit in culprits:
        first_reasons.setdefault(culprit.gpus, culprit)
    software = [check for check in checks if check.part in _SOFTWARE and check.outcome == "fail"]
    return (*first_reasons.values(), *(Culprit((), f"{check.part}: {check.detail}") for check in software))


def _blame_own_checks(checks: Sequence[Check]) -> list[Culprit]:
    """Blames each GPU for its own failed checks, except for a fault of the fabric that all GPUs report."""
    failed = [c for c in checks if c.outcome == "fail" and len(c.gpus) == 1 and c.part not in LINK_TOTALS]
    fabric = [check for check in checks if check.part == "fabric"]
    shared = []
    if len(fabric) > 1 and all(check.outcome == "fail" for check in fabric):
        shared = [Culprit((), f"{_FABRIC}: every GPU reports a fault, such as: {fabric[0].detail}")]
        failed = [check for check in failed if check not in fabric]
    return shared + [Culprit(check.gpus, f"{check.group}: {check.detail}") for check in failed]


def _blame_links(links: Sequence[Check]) -> list[Culprit]:
    """A GPU that is an end of several bad links takes their blame. A lone bad link implicates both ends."""
    unexplained: dict[tuple[NodeGpu, ...], Check] = {}
    for link in links:
        if link.outcome == "fail":
            unexplained.setdefault(link.gpus, link)
    tried = {link.gpus for link in links}
    if len(unexplained) == len(tried) > 2:
        example = next(iter(unexplained.values()))
        reason = f"all {len(tried)} links fail, such as {example.subject}: {example.detail}"
        return [Culprit((), f"{_FABRIC}: {reason}")]
    culprits = []
    while (suspect := _common_end(list(unexplained))) is not None:
        own = [unexplained.pop(ends) for ends in list(unexplained) if suspect in ends]
        reason = f"{len(own)} of its links fail, such as {own[0].subject}: {own[0].detail}"
        culprits.append(Culprit((suspect,), reason))
    return culprits + [Culprit(ends, f"{link.group}: {link.detail}") for ends, link in unexplained.items()]


def _common_end(links: Sequence[tuple[NodeGpu, ...]]) -> NodeGpu | None:
    """Returns the GPU that has bad links to the most peers, or None if no GPU has more than one such peer."""
    peers: dict[NodeGpu, set[NodeGpu]] = {}
    for sender, receiver in links:
        peers.setdefault(sender, set()).add(receiver)
        peers.setdefault(receiver, set()).add(sender)
    suspect = max(peers, key=lambda gpu: len(peers[gpu]), default=None)
    return suspect if suspect is not None and len(peers[suspect]) > 1 else None


def _blame_totals(totals: Sequence[Check], tolerance: float) -> list[Culprit]:
    """Blames the GPUs with the lowest total rates over their links, as one weak GPU lowers its peers' too."""
    slow = {check: check.rate for check in totals if check.slow and check.rate is not None}
    lowest = [check for check, rate in slow.items() if rate * (1 - tolerance) <= min(slow.values())]
    if len(lowest) == len(totals) > 1:
        return [Culprit((), f"{_FABRIC}: {lowest[0].group}: every GPU is slow, such as {lowest[0].detail}")]
    return [Culprit(check.gpus, f"{check.group}: {check.detail}") for check in lowest]
