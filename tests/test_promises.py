"""What was released keeps working: `promises.txt` may gain lines, and must never lose one.

`python tests/test_promises.py` adds today's names to it.
"""

import inspect
from importlib import import_module
from pathlib import Path

import typer

from ctaflow.cli.app import app
from ctaflow.sim.inputs.typed import readable_keys

PROMISES = Path(__file__).with_name("promises.txt")
PACKAGES = ("sim", "runtime", "calibrate", "calibrate.node", "reports")
MADE_BY_USERS = {
    "Case",
    "Settings",
    "Timing",
    "UserKernel",
    "Workload",
    "Weights",
    "LayerWeights",
    "NormWeights",
}


def arguments(function):
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        place = "" if parameter.kind is parameter.KEYWORD_ONLY else f"{position}:"
        yield f"{place}{parameter.name}{'' if parameter.default is parameter.empty else '?'}"


def surface():
    """A line for each function, class, command and kind of parameter, with the words that it accepts."""
    for package in PACKAGES:
        module = import_module(f"ctaflow.{package}")
        for name in module.__all__:
            member = getattr(module, name)
            called = inspect.isfunction(member) or name in MADE_BY_USERS
            yield f"{package}.{name}", list(arguments(member)) if called else []
    for name, command in typer.main.get_command(app).commands.items():
        yield name, [flag for option in command.params for flag in option.opts if flag.startswith("-")]
    yield "profile", list(readable_keys())


def promised():
    return {name: words for name, *words in map(str.split, PROMISES.read_text().splitlines())}


def test_every_promised_name_argument_flag_and_parameter_still_exists():
    today = dict(surface())
    assert [name for name in promised() if name not in today] == []
    assert [
        (name, word) for name, words in promised().items() for word in words if word not in today[name]
    ] == []


def test_everything_public_is_recorded():
    recorded = promised()
    assert [
        name for name, words in surface() if name not in recorded or set(words) - set(recorded[name])
    ] == []


if __name__ == "__main__":
    lines = promised() if PROMISES.exists() else {}
    for name, words in surface():
        lines[name] = list(dict.fromkeys([*lines.get(name, []), *words]))
    PROMISES.write_text("".join(" ".join([name, *words]) + "\n" for name, words in lines.items()))
