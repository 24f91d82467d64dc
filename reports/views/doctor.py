"""What this machine has, and what can run on it."""

from collections.abc import Sequence

from ctaflow.reports.blocks import Block, Column, Paragraph, Section, Table
from ctaflow.reports.report import Report
from ctaflow.runtime.cuda.handles import PeerInfo
from ctaflow.runtime.results import Diagnosis, Finding


def doctor_report(diagnosis: Diagnosis) -> Report:
    """Returns the report that `ctaflow doctor` prints."""
    sections = [
        Section("Driver and libraries", [_findings(diagnosis.software, "found")]),
        Section("GPUs", _gpus(diagnosis)),
        Section("Links", _links(diagnosis)),
        Section("What can run", [_findings(diagnosis.abilities, "runs")]),
    ]
    data = {
        "software": diagnosis.software,
        "gpus": diagnosis.gpus,
        "links": [
            {"source": source, "target": target, **link._asdict()}
            for (source, target), link in diagnosis.links.items()
        ],
        "preset": diagnosis.preset,
        "abilities": diagnosis.abilities,
    }
    return Report("This machine", sections, data)


def _findings(findings: Sequence[Finding], question: str) -> Table:
    rows = [(finding.name, "yes" if finding.ok else "no", finding.detail) for finding in findings]
    return Table([Column("what", "text"), Column(question, "name"), Column("detail", "text")], rows)


def _gpus(diagnosis: Diagnosis) -> list[Block]:
    if not diagnosis.gpus:
        return [Paragraph("None was found.")]
    columns = [Column("GPU"), Column("name", "text"), *map(Column, ("capability", "SMs", "memory GB"))]
    rows = [
        (
            str(gpu.index),
            gpu.name,
            "{}.{}".format(*gpu.capability),
            str(gpu.sms),
            f"{gpu.memory_bytes / 1e9:.1f}",
            gpu.pci_address,
        )
        for gpu in diagnosis.gpus
    ]
    preset = f"The matching preset is {diagnosis.preset}." if diagnosis.preset else "No preset matches."
    return [Table([*columns, Column("PCI address", "name")], rows), Paragraph(preset)]


def _links(diagnosis: Diagnosis) -> list[Block]:
    if not diagnosis.links:
        return []
    gpus = [gpu.index for gpu in diagnosis.gpus]
    rows = [
        (f"GPU {source}", *(_mark(diagnosis.links.get((source, target))) for target in gpus))
        for source in gpus
    ]
    return [
        Table([Column("from", "name"), *(Column(f"to {target}") for target in gpus)], rows),
        Paragraph("full: peer access and native atomics. access: no native atomics. none: neither.", "note"),
    ]


def _mark(link: PeerInfo | None) -> str:
    if link is None:
        return "-"
    if not link.access:
        return "none"
    return "full" if link.atomics else "access"
