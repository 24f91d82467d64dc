"""Judges the GPUs' own records: NVLinks that are down, ECC errors, remapped rows and errors on links.

The limits are those of NVIDIA's DCGM, but for corrected ECC errors, on which it sets none by default.
"""

from collections.abc import Mapping

from ctaflow.calibrate.node.machine import ErrorCounter, Health, NodeGpu, RowRemapping
from ctaflow.calibrate.node.report import Check

_MOST_CORRECTED = 10
"""A stray upset is corrected once. A weak cell shows again on each pass through the memory."""
_MOST_PCIE_REPLAYS = 80
_MOST_PCIE_REPLAYS_PER_S = 8 / 60
_MOST_CRC_ERRORS_PER_S = 100
_ROWS_OF_A_FAILED_GPU = 512
"""Remapped for uncorrectable errors."""

_Finding = tuple[bool, str]
"""Whether the part is sound, and what was found."""


def judge_health(
    before: Mapping[NodeGpu, Health], after: Mapping[NodeGpu, Health], loaded_s: float, nvlinks: int | None
) -> tuple[list[Check], list[str]]:
    """The checks, and notes on those that couldn't be made.

    The loads ran for `loaded_s` between the two records. Each GPU must have `nvlinks` NVLinks up or, with
    None, those that any sibling has.
    """
    up_anywhere = {link for health in after.values() for link in health.nvlinks_up or ()}
    wanted = up_anywhere if nvlinks is None else set(range(nvlinks))
    # NVML may say nothing at all of a GPU whose links are all down, so one GPU's answer counts for all.
    states_known = wanted and any(health.nvlinks_up is not None for health in after.values())
    checks: list[Check] = []
    unreported: dict[str, list[str]] = {}
    for gpu, now in after.items():
        if now.lost:
            checks.append(_check("driver", gpu, (False, f"NVML says: {now.lost}")))
            continue
        new = {key: max(count - before[gpu].errors.get(key, count), 0) for key, count in now.errors.items()}
        findings = {
            "ECC": _ecc(now.errors, new),
            "row remapping": now.remapping and _remapping(now.remapping),
            "PCIe replays": _pcie_replays(new, loaded_s),
        }
        if len(after) > 1:
            findings["NVLink state"] = _nvlink_state(now, wanted) if states_known else None
            findings["NVLink errors"] = _nvlink_errors(new, loaded_s)
        for part, finding in findings.items():
            if finding:
                checks.append(_check(part, gpu, finding))
            else:
                unreported.setdefault(part, []).append(gpu.label)
    notes = [f"{part}: NVML reports nothing for {', '.join(gpus)}." for part, gpus in unreported.items()]
    if len(after) == 1:
        notes.append("NVLinks: the one GPU has no peer here, and a virtual machine may keep its links off.")
    return checks, notes


def _check(part: str, gpu: NodeGpu, finding: _Finding) -> Check:
    sound, detail = finding
    return Check(
        part=part, subject=gpu.label, gpus=(gpu,), outcome="pass" if sound else "fail", detail=detail
    )


def _ecc(totals: Mapping[ErrorCounter, int], new: Mapping[ErrorCounter, int]) -> _Finding | None:
    if (uncorrected := totals.get(ErrorCounter("uncorrected ECC"))) is None:
        return None
    corrected = new.get(ErrorCounter("corrected ECC"), 0)
    detail = f"{uncorrected:,} uncorrected errors since the driver loaded, {corrected:,} corrected under load"
    return not uncorrected and corrected <= _MOST_CORRECTED, detail


def _remapping(rows: RowRemapping) -> _Finding:
    detail = (
        f"{rows.correctable:,} rows are remapped for correctable errors, {rows.uncorrectable:,} for others"
    )
    if rows.failed:
        return False, f"a row could not be remapped, so the GPU needs replacing; {detail}"
    if rows.pending:
        return False, f"a bad row waits to be remapped, which takes a reset of the GPU; {detail}"
    return rows.uncorrectable < _ROWS_OF_A_FAILED_GPU, detail


def _pcie_replays(new: Mapping[ErrorCounter, int], loaded_s: float) -> _Finding | None:
    if (replays := new.get(ErrorCounter("PCIe replay"))) is None:
        return None
    most = max(_MOST_PCIE_REPLAYS, _MOST_PCIE_REPLAYS_PER_S * loaded_s)
    return replays <= most, f"{replays:,} under load, with a limit of {most:,.0f}"


def _nvlink_state(health: Health, wanted: set[int]) -> _Finding:
    down = sorted(wanted - (health.nvlinks_up or set()))
    detail = f"{len(wanted) - len(down)} of its {len(wanted)} NVLinks are up"
    return not down, f"{detail}. Down: NVLink {', '.join(map(str, down))}" if down else detail


def _nvlink_errors(new: Mapping[ErrorCounter, int], loaded_s: float) -> _Finding | None:
    if not (counts := {key: count for key, count in new.items() if key.nvlink is not None}):
        return None
    crc = sum(count for key, count in counts.items() if key.kind == "CRC")
    sound = crc <= _MOST_CRC_ERRORS_PER_S * loaded_s and sum(counts.values()) == crc
    found = [f"{count:,} {key.kind} errors on NVLink {key.nvlink}" for key, count in counts.items() if count]
    return sound, f"{', '.join(found) or 'none'} under load"
