"""Finds the keys that speak of experts but aren't read, since any of them may change the shapes."""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from ctaflow.sim.errors import InputError
from ctaflow.sim.inputs import values
from ctaflow.sim.inputs.models.config import GROUPS
from ctaflow.sim.inputs.models.settings import ModelSettings

_ABOUT_EXPERTS = re.compile(r"expert|(?<![a-z])moe(?![a-z])")
_ABOUT_ROUTING = re.compile(
    r"(?!.*(dim|width|hidden|latent|inter_|intermediate|ffn|mlp)).*"
    r"(per_tok|top_?k|moe_k$|activated|rout(er|ing)|scal(e|ing)|groups?$|capacity|loss|jitter|dropout|norm"
    r"|expert_bias|parallel|implementation|fp32)"
)
"""These keys say which experts a token gets, or how they are trained or deployed. They change no shape."""
_OTHER_PARTS = re.compile(r"vis(ion|ual)|audio|talker|quant|auto_map|label|mtp")
_NARROWEST = 64
"""A smaller number is taken for a count, and not for a width."""


def check_unread_keys(settings: ModelSettings, harmless: Collection[str], width: int) -> None:
    """Notes the unread keys about experts, and refuses any that may give a width other than `width`."""
    found = _keys_about_experts(settings.file.settings)
    unread = {path: value for path, value in found if path not in settings.read and path not in harmless}
    for path, value in unread.items():
        if _may_be_another_width(path.rpartition(".")[2], value, width):
            with settings.file.at(path.partition(".")[0]):
                raise InputError(
                    f"the unknown key {path} is {values.shown(value)}, which may give a width of the "
                    "experts. If it is their inner width, call it moe_intermediate_size; or give --dims"
                )
    if unread:
        listed = ", ".join(list(unread)[:8]) + (" and more" if len(unread) > 8 else "")
        settings.notes.append(f"These keys speak of experts but are not read, so check the shapes: {listed}.")


def _keys_about_experts(table: Mapping[str, Any], within: str = "") -> Iterator[tuple[str, Any]]:
    """Yields the dotted path and the value of each such key. One that is null, 0 or false is skipped."""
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
