"""Turns the times that kernels note for each tile into a Trace."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from ctaflow.sim.plan.plan import Plan
from ctaflow.sim.plan.trace import CTA, LAUNCH, Trace


def make_trace(plan: Plan, times: Mapping[str, NDArray[np.void]], starts_us: Mapping[str, float]) -> Trace:
    """Builds a Trace from each stage's tile times. GPUs share no timer, so each is aligned by its first tile.

    That tile starts when its producers have signalled their first row, or at `starts_us` if it has none.
    """
    names = tuple(plan.operations)
    origins_ns: dict[int, int] = {}
    parts: dict[str, NDArray[np.void]] = {}
    gpus = {name: plan.devices[plan.operations[name].device].gpu for name in times}
    for name, rows in times.items():
        gpu = gpus[name]
        if gpu not in origins_ns:
            local = [other for other in times if gpus[other] == gpu]
            first_ns = min(int(times[other][f].min()) for other in local for f in ("taken_ns", "start_ns"))
            if producers := plan.producers[name]:
                first_us = max(_first_row_us(plan, p, parts[p]) for p in producers)
            else:
                first_us = starts_us.get(name, 0)
            origins_ns[gpu] = first_ns - round(first_us * 1000)
        part = parts[name] = np.zeros(len(rows), CTA)
        part["operation"], part["device"] = names.index(name), plan.operations[name].device
        part["tile"], part["sm"] = np.arange(len(rows)), rows["sm"]
        for moment in ("taken", "start", "end", "signalled"):
            part[f"{moment}_us"] = (rows[f"{moment}_ns"].astype(np.int64) - origins_ns[gpu]) / 1000
        # A preload begins before the scheduler has noted the tile.
        part["taken_us"] = np.minimum(part["taken_us"], part["start_us"])
    ctas = np.concatenate([np.empty(0, CTA), *parts.values()])
    for device in np.unique(ctas["device"]):
        here = ctas["device"] == device
        ctas["sm"][here] = np.unique(ctas["sm"][here], return_inverse=True)[1]
    spans = [
        (p["operation"][0], p["device"][0], p["taken_us"].min(), p["signalled_us"].max())
        for p in parts.values()
    ]
    return Trace(
        origin="measured", devices=plan.devices, operations=names, ctas=ctas, launches=np.array(spans, LAUNCH)
    )


def _first_row_us(plan: Plan, name: str, ctas: NDArray[np.void]) -> float:
    return float(ctas["signalled_us"][: plan.tiled[name].grid_columns].max())
