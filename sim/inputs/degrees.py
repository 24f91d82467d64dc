"""Turns an engine's degrees of parallelism, such as TP 4 and PP 2, into the cells of a case."""

from collections.abc import Mapping

from ctaflow.sim.errors import InputError
from ctaflow.sim.inputs import values
from ctaflow.sim.inputs.tables import OWN_PREFIX

_OR_A_LABEL = f"or start the column's name with {OWN_PREFIX} if it is only a label"


def layout_cells(
    degrees: Mapping[str, int], own: Mapping[str, str], options: Mapping[str, object]
) -> dict[str, str]:
    """Returns `devices` and the settings that the degrees stand for, less the row's `own` cells.

    A strategy that the row or an option names takes the place of the engine's, on as many GPUs, so that one
    table can be predicted under several.
    """
    pp, cp, dp, ep = (degrees.get(name, 1) for name in ("pp", "cp", "dp", "ep"))
    devices = values.count("devices", own["devices"]) if "devices" in own else None
    strategy = values.fold(own.get("strategy", options.get("strategy", "")))
    is_decoder = values.fold(own.get("scope", options.get("scope", "mlp"))) != "mlp"
    if dp > 1 and not (strategy and devices):
        raise InputError(
            f"a DP degree of {dp} means replicas in some engines and data-parallel attention in others. "
            f"Give devices and strategy for one replica, {_OR_A_LABEL}"
        )
    if pp > 1 and cp > 1:
        raise InputError(f"no strategy has both PP {pp} and CP {cp}")
    if "tp" not in degrees and pp * cp * dp == 1:
        if ep > 1 and ep != devices:
            raise InputError(f"EP {ep} doesn't say how attention is sharded. Give the TP degree too")
        return _unset({"expert_split": "expert"} if ep > 1 else {}, own)

    groups = pp * cp * dp
    tp = degrees.get("tp", max((devices or 1) // groups, 1))
    devices = devices or tp * groups
    if devices != tp * groups:
        if not strategy or groups > 1 or devices % tp:
            raise InputError(
                f"the degrees of parallelism multiply to {tp * groups}, but there are {devices} devices. "
                f"Give every degree, {_OR_A_LABEL}"
            )
        groups = devices // tp
    if ep > 1 and ep not in (tp, devices):
        raise InputError(
            f"EP {ep} on {devices} GPUs shards experts both by width and by expert; no layout does"
        )
    if tp > 1 and groups > 1 and not is_decoder and strategy != "hybrid":
        raise InputError(f"{groups} groups of TP {tp} need a whole decoder. Add --scope model")

    cells = {"devices": str(devices)}
    if not strategy:
        cells["strategy"] = "microbatch" if pp > 1 else "context" if cp > 1 else "tp" if tp > 1 else "single"
    if groups > 1 and (tp > 1 or (is_decoder and not strategy)):
        cells["groups"] = str(groups)
    if pp > 1 and is_decoder and strategy in ("", "microbatch"):
        cells["split"] = "contiguous"
    if ("ep" in degrees and tp > 1) or ep > 1:
        cells["expert_split"] = "expert" if ep > 1 else "width"
    return _unset(cells, own)


def _unset(cells: Mapping[str, str], own: Mapping[str, str]) -> dict[str, str]:
    return {name: cell for name, cell in cells.items() if name not in own}
