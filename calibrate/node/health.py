"""Judges what the GPUs have recorded of their own faults, before and after the loads.

Whatever NVML can show of the failures in DCGM 4.6's health watch fails here too, with DCGM's limits. Some of
DCGM's warnings also fail, because a node should be accepted only in full working order. docs/acceptance.md
says which limit is whose.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple, TypeVar

from ctaflow.calibrate.node.machine import Health, NodeGpu, NvlinkCounter, RowRemapping
from ctaflow.calibrate.node.report import Check

_MOST_CORRECTED = 10
"""The limit on corrected ECC errors under load. A stray upset counts once, and a weak cell on every pass."""
_ROWS_OF_A_FAILED_GPU = 512
"""A GPU fails once this many rows have been remapped for uncorrectable errors."""
_PCIE_LANE_GT_S = (2.5, 5, 8, 16, 32, 64)
"""The signalling rate of one PCIe lane, from Gen1 to Gen6."""
_PCIE_BIT_ERROR_RATE = 1e-12
"""A PCIe link may replay one packet for each bit that it would get wrong at this rate."""
_NEVER_ALLOWED = ("CRC", "replay", "recovery", "failed recovery")
"""These kinds of NVLink error fail a GPU even if they date from before the test."""
_RATE_LIMITED = ("flit CRC", "data CRC")
"""These kinds fail only from `_CRC_ERRORS_PER_S`. Any other kind fails as soon as the loads add an error."""
_CRC_ERRORS_PER_S = 100
_RECOVERY_ACTIONS = {
    0: "no action",
    1: "a reset of the GPU",
    2: "a reboot of the node",
    3: "an end to peer-to-peer traffic",
    4: "the GPU to be drained of work and reset",
}
_FATAL_XIDS = {
    48: "a double-bit ECC error",
    64: "a row that could not be remapped",
    74: "an NVLink error",
    79: "the GPU fell off the bus",
    95: "an uncontained memory error",
    119: "a timeout of the GSP firmware",
    120: "an error in the GSP firmware",
    140: "an unrecovered ECC error",
}

_Key = TypeVar("_Key")


class _HealthFinding(NamedTuple):
    is_sound: bool
    detail: str


def judge_health(
    before: Mapping[NodeGpu, Health], after: Mapping[NodeGpu, Health], loaded_s: float, nvlinks: int | None
) -> tuple[list[Check], list[str]]:
    """Returns a check for each record of each GPU, and notes on the records that NVML didn't report.

    The loads ran for `loaded_s` between the two readings. Each GPU must have `nvlinks` NVLinks up or, if that
    is None, every link that is up on any GPU.
    """
    up_anywhere = {link for health in after.values() for link in health.nvlinks_up or ()}
    wanted = up_anywhere if nvlinks is None else set(range(nvlinks))
    # NVML may say nothing at all of a GPU whose links are all down, so one GPU's answer counts for all.
    states_known = wanted and any(health.nvlinks_up is not None for health in after.values())
    checks: list[Check] = []
    unreported: dict[str, list[str]] = {}
    for gpu, now in after.items():
        if now.lost:
            checks.append(_check("driver", gpu, _HealthFinding(False, f"NVML says: {now.lost}")))
            continue
        findings = {}
        if len(after) > 1:
            findings["NVLink state"] = _nvlink_state(now, wanted) if states_known else None
        for part, finding in (findings | _findings(before[gpu], now, loaded_s)).items():
            if finding:
                checks.append(_check(part, gpu, finding))
            else:
                unreported.setdefault(part, []).append(gpu.label)
    notes = [f"{part}: NVML reports nothing for {', '.join(gpus)}." for part, gpus in unreported.items()]
    if len(after) == 1:
        notes.append("NVLink state: the one GPU has no peer, and a virtual machine may keep its links off.")
    return checks, notes


def _findings(before: Health, now: Health, loaded_s: float) -> dict[str, _HealthFinding | None]:
    """Judges one GPU. Causes come before their symptoms, because a GPU is blamed for its first failure."""
    new = _increases(before.errors, now.errors)
    return {
        "NVLink errors": _nvlink_errors(before, now, loaded_s),
        "fabric": _fabric(now.fabric_faults),
        "memory repair": _memory_repair(now.unrepairable_memory),
        "row remapping": _remapping(now.remapping),
        "ECC": _ecc(now.errors, new),
        "PCIe replays": _pcie_replays(now, new, loaded_s),
        "Xid errors": _xids(now.xids),
        "recovery action": _recovery_action(now.recovery_action),
    }


def _increases(before: Mapping[_Key, int], after: Mapping[_Key, int]) -> dict[_Key, int]:
    """Returns how much each counter grew. A counter that fell was reset, so its whole count is new."""
    return {
        key: count - earlier if (earlier := before.get(key, count)) <= count else count
        for key, count in after.items()
    }


def _check(part: str, gpu: NodeGpu, finding: _HealthFinding) -> Check:
    return Check(
        part=part,
        subject=gpu.label,
        gpus=(gpu,),
        outcome="pass" if finding.is_sound else "fail",
        detail=finding.detail,
    )


def _nvlink_state(health: Health, wanted: set[int]) -> _HealthFinding:
    down = sorted(wanted - (health.nvlinks_up or set()))
    detail = f"{len(wanted) - len(down)} of its {len(wanted)} NVLinks are up"
    return _HealthFinding(not down, f"{detail}. Down: NVLink {', '.join(map(str, down))}" if down else detail)


def _nvlink_errors(before: Health, now: Health, loaded_s: float) -> _HealthFinding | None:
    if not (totals := now.nvlink_errors):
        return None
    new = _increases(before.nvlink_errors, totals)

    def fails(counter: NvlinkCounter) -> bool:
        if counter.kind in _RATE_LIMITED:
            return new[counter] >= max(_CRC_ERRORS_PER_S * loaded_s, 1)
        return counter.kind in _NEVER_ALLOWED or new[counter] > 0

    def described(counter: NvlinkCounter) -> str:
        where = "its NVLinks" if counter.link is None else f"NVLink {counter.link}"
        return f"{totals[counter]:,} {counter.kind} errors on {where} ({new[counter]:,} under load)"

    counted = [counter for counter, count in totals.items() if count]
    failing = list(filter(fails, counted))
    return _HealthFinding(not failing, ", ".join(map(described, failing or counted)) or "none")


def _fabric(faults: tuple[str, ...] | None) -> _HealthFinding | None:
    if faults is None:
        return None
    return _HealthFinding(not faults, "; ".join(faults) or "the GPU is registered, and reports no fault")


def _memory_repair(is_unrepairable: bool | None) -> _HealthFinding | None:
    if is_unrepairable is None:
        return None
    if is_unrepairable:
        return _HealthFinding(False, "some memory can't be repaired, so the GPU needs replacing")
    return _HealthFinding(True, "no memory is beyond repair")


def _remapping(rows: RowRemapping | None) -> _HealthFinding | None:
    if rows is None:
        return None
    detail = (
        f"{rows.correctable:,} rows are remapped for correctable errors, {rows.uncorrectable:,} for others"
    )
    if rows.failed:
        return _HealthFinding(False, f"a row could not be remapped, so the GPU needs replacing; {detail}")
    if rows.pending:
        return _HealthFinding(
            False, f"a bad row waits to be remapped, which takes a reset of the GPU; {detail}"
        )
    return _HealthFinding(rows.uncorrectable < _ROWS_OF_A_FAILED_GPU, detail)


def _ecc(totals: Mapping[str, int], new: Mapping[str, int]) -> _HealthFinding | None:
    if (uncorrected := totals.get("uncorrected ECC")) is None:
        return None
    corrected = new.get("corrected ECC", 0)
    detail = f"{uncorrected:,} uncorrected errors since the driver loaded, {corrected:,} corrected under load"
    return _HealthFinding(not uncorrected and corrected <= _MOST_CORRECTED, detail)


def _pcie_replays(now: Health, new: Mapping[str, int], loaded_s: float) -> _HealthFinding | None:
    if (replays := new.get("PCIe replay")) is None or now.pcie is None:
        return None
    # The loads have ended, and an idle link drops to a lower generation than the one that they ran at.
    generation, width = now.pcie.max_generation, now.pcie.width
    lane_gt_s = _PCIE_LANE_GT_S[min(generation, len(_PCIE_LANE_GT_S)) - 1]
    per_minute = math.ceil(lane_gt_s * 1e9 * width * 60 * _PCIE_BIT_ERROR_RATE)
    most = math.floor(per_minute * max(loaded_s / 60, 1))
    limit = f"{most:,} ({per_minute} a minute on Gen{generation} x{width})"
    return _HealthFinding(replays <= most, f"{replays:,} under load, with a limit of {limit}")


def _xids(xids: tuple[int, ...] | None) -> _HealthFinding | None:
    if xids is None:
        return None
    fatal = [f"Xid {xid} ({meaning})" for xid, meaning in _FATAL_XIDS.items() if xid in xids]
    others = [f"Xid {xid}" for xid in sorted(set(xids) - _FATAL_XIDS.keys())]
    return _HealthFinding(not fatal, f"{', '.join(fatal + others) or 'none'} under load")


def _recovery_action(code: int | None) -> _HealthFinding | None:
    if code is None:
        return None
    action = _RECOVERY_ACTIONS.get(code, f"NVML's recovery action {code}, which `nvidia-smi -q` names")
    return _HealthFinding(code == 0, f"the driver asks for {action}")
