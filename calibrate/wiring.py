"""Matches measured rows with a System, while each row keeps the wiring of links that it was measured on."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ctaflow.calibrate.measurements import MeasuredCase, Measurements
from ctaflow.sim.case import Case
from ctaflow.sim.errors import InputError
from ctaflow.sim.hardware.laws import varied_by_laws
from ctaflow.sim.hardware.system import System
from ctaflow.sim.inputs.files import located
from ctaflow.sim.inputs.nccl_log import NcclRun
from ctaflow.sim.inputs.profiles import PRESETS, load_system, user_overrides

_WIRING = ("link.topology", "link.between_partitions", "node.gpus")
_MOST_GPUS_IN_A_HOST = 8
_OTHER_PART = re.compile(r"\b[abhv]\d+\b.*\b(pcie|nvl|mig|hbm2e)\b")
"""Matches the name of a PCIe card or a MIG slice, whose links differ from the SXM part's in the presets."""


def preset_of(gpu: str) -> System:
    """Returns the preset for a GPU model, preferring its HGX board."""
    presets = [system for system in map(load_system, PRESETS) if system.gpu.model == gpu]
    if not presets:
        raise InputError(f"no preset has a GPU called {gpu!r}. Give a profile of it with --system")
    return max(presets, key=lambda system: system.name.startswith("hgx"))


def as_wired(system: System, case: Case) -> System:
    """Returns `system` with the topology and GPU count of the case's system, and any values its row set."""
    given = {key: case.system[key] for key in _WIRING} | user_overrides(case.system)
    changes = {key: value for key, value in given.items() if not np.array_equal(system[key], value)}
    return varied_by_laws(system, changes) if changes else system


def on_system(system: System, rows: Sequence[MeasuredCase]) -> list[MeasuredCase]:
    """Returns the rows with `system` in place of their own.

    Each keeps its wiring, as `as_wired` describes.
    """
    wired = {row.case.system: as_wired(system, row.case) for row in rows}
    moved = []
    for row in rows:
        with located(row.where):
            moved.append(replace(row, case=replace(row.case, system=wired[row.case.system])))
    return moved


def without_unsuited_runs(base: System, rows: Measurements) -> Measurements:
    """Leaves out the runs of nccl-tests that timed links other than those of `base`, with a note on each."""
    others, notes, faults = rows.others, list(rows.notes), []
    for run in (run for run in rows.runs if run.rows[0].gpu in (base.gpu.model, "")):
        if reason := _why_unsuited(base, run):
            faults.append(f"{run.where}: {reason}")
            left_out = set(map(id, run.rows))
            others = [row for row in others if id(row) not in left_out]
        elif run.hosts > 1:
            notes.append(f"{run.where}: its {run.hosts} hosts are taken to share one NVLink fabric.")
        elif _OTHER_PART.search(run.part):
            notes.append(f"{run.where}: {base.name} is taken to describe its {run.part.upper()}.")
    if not rows.cases and not others:
        raise InputError(faults[0])
    return replace(
        rows, others=others, notes=[*notes, *(f"{fault}. That run is left out." for fault in faults)]
    )


def _why_unsuited(base: System, run: NcclRun) -> str | None:
    ranks, gpus = run.rows[0].ranks, base.node.gpus
    if run.hosts > 1 and gpus <= _MOST_GPUS_IN_A_HOST:
        return (
            f"its {ranks} ranks are on {run.hosts} hosts, so it times the network and not the links of "
            f"{base.name}. Run nccl-tests within one node"
        )
    if ranks > gpus:
        return f"it has {ranks} ranks, but {base.name} links {gpus} GPUs. Choose another with --system"
    if _OTHER_PART.search(run.part) and base.profile in PRESETS and not user_overrides(base):
        return (
            f"its GPU is the {run.part.upper()}, not the SXM part of {base.name}. Describe it with a "
            "profile as --system, or with --set, such as link.one_direction_gb_s and link.topology"
        )
    return None
