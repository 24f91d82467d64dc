"""The keys with which configs speak of experts. One that isn't known here is never passed over."""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ctaflow.sim.errors import InputError
from ctaflow.sim.inputs import values
from ctaflow.sim.inputs.models.config import GROUPS, ConfigFile

COUNT_KEYS = (
    *("num_experts", "num_local_experts", "n_routed_experts", "num_routed_experts"),
    *("moe_num_experts", "moe_num_expert"),
)
WIDTH_KEYS = (
    *("moe_intermediate_size", "expert_intermediate_size", "expert_ffn_hidden_size"),
    *("expert_hidden_dim", "moe_inter_dim"),
)
LATENT_KEYS = ("moe_latent_size", "moe_hidden_size")
"""Beside one of `WIDTH_KEYS`: the width that tokens are projected down to, for experts to take and give."""

_ABOUT_EXPERTS = re.compile(r"expert|(?<![a-z])moe(?![a-z])")
_ABOUT_ROUTING = re.compile(
    r"(?!.*(dim|width|hidden|latent|inter_|intermediate|ffn|mlp)).*"
    r"(per_tok|top_?k|moe_k$|activated|rout(er|ing)|scal(e|ing)|groups?$|capacity|loss|jitter|dropout|norm"
    r"|expert_bias|parallel|implementation)"
)
"""Which experts a token gets, and how they are trained or deployed, changes no shape."""
_OTHER_PARTS = re.compile(r"vis(ion|ual)|audio|talker|quant|auto_map|label|mtp")
_NARROWEST = 64
"""A smaller number is no width."""


def check_unread_keys(file: ConfigFile, is_read: Callable[[str], object], width: int) -> list[str]:
    """A note on any keys about experts that aren't read. Refuses one that may give another `width`."""
    unread = {path: value for path, value in _keys_about_experts(file.settings) if not is_read(path)}
    for path, value in unread.items():
        if _may_be_another_width(path.rpartition(".")[2], value, width):
            with file.at(path.partition(".")[0]):
                raise InputError(
                    f"the unknown key {path} is {values.shown(value)}, which may give a width of the "
                    f"experts. If it is their inner width, call it {WIDTH_KEYS[0]}; or give --dims"
                )
    listed = ", ".join(list(unread)[:8]) + (" and more" if len(unread) > 8 else "")
    return [f"These keys speak of experts but are not read, so check the shapes: {listed}."] if unread else []


def _keys_about_experts(table: Mapping[str, Any], within: str = "") -> Iterator[tuple[str, Any]]:
    """With dots between nested keys. Those that are empty, zero or false say that there are none."""
    for key, value in table.items():
        if not value or _OTHER_PARTS.search(key):
            continue
        tables = [item for item in (value if isinstance(value, list) else [value]) if isinstance(item, dict)]
        for inner in tables:
            for path, item in _keys_about_experts(inner, f"{within}{key}."):
                # A group's keys count as the model's own, unless the model has another under that name.
                own = path.partition(".")[2]
                yield own if key in GROUPS and not within and table.get(own) == item else path, item
        if not tables and _ABOUT_EXPERTS.search(within + key) and not _ABOUT_ROUTING.match(key):
            yield within + key, value


def _may_be_another_width(key: str, value: object, width: int) -> bool:
    if re.search(r"^n_|num|count|experts$|layer|share", key):
        return False
    written = [values.tidy(item) for item in (value if isinstance(value, list) else [value])]
    numbers = [float(text) for text in written if re.fullmatch(r"[0-9]{1,9}(\.[0-9]*)?", text)]
    is_ratio = re.search("mult|ratio|expansion", key)
    return any(is_ratio or _NARROWEST <= number != width for number in numbers)
