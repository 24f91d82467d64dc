"""Tracks which of a System's parameters differ from the values that were validated."""

from dataclasses import replace

from ctaflow.sim.hardware.system import System


def as_validated(system: System) -> System:
    """Returns the system with its present values recorded as the ones that were validated."""
    values = " ".join(f"{key}={_text(system[key])}" for key, _ in system.specs())
    return replace(system, overrides={}, validated_values=values)


def changed_keys(system: System) -> list[str]:
    """Returns the keys that were set after validation: by `--set`, an extending profile or an edit."""
    then = dict(pair.partition("=")[::2] for pair in system.validated_values.split())
    edited = [key for key, _ in system.specs() if key in then and then[key] != _text(system[key])]
    # A node's size changes nothing that was measured.
    return [key for key in dict.fromkeys((*system.overrides, *edited)) if not key.startswith("node.gpus")]


def _text(value: object) -> str:
    """Writes a value without spaces, and so that 132 and 132.0 compare equal."""
    return f"{value:.9g}" if isinstance(value, int | float) else "".join(str(value).split())
