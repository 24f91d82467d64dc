"""Lets commands share options: a dataclass of options stands in a command's signature for all its fields."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import is_dataclass
from typing import Any


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Wraps a command for Typer, replacing each dataclass parameter with one parameter for each field."""
    parameters = inspect.signature(command).parameters
    groups: dict[str, Any] = {
        name: item.annotation for name, item in parameters.items() if is_dataclass(item.annotation)
    }
    members = {name: inspect.signature(group).parameters for name, group in groups.items()}

    @functools.wraps(command)
    def flat(**given: Any) -> None:
        built = {
            name: groups[name](**{field: given.pop(field) for field in members[name]}) for name in groups
        }
        command(**built, **given)

    flattened = [
        member.replace(kind=inspect.Parameter.KEYWORD_ONLY)
        for name, item in parameters.items()
        for member in (members[name].values() if name in groups else [item])
    ]
    flat.__signature__ = inspect.Signature(flattened)  # type: ignore[attr-defined]
    flat.__annotations__ = {member.name: member.annotation for member in flattened}
    return flat
