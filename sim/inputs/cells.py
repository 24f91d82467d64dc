"""Converts between a Case and its cells: a table's row, a command's options or a study's point."""

import shlex
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from ctaflow.sim.case import Case, Settings
from ctaflow.sim.errors import InputError
from ctaflow.sim.graph.workload import Workload
from ctaflow.sim.hardware.system import System
from ctaflow.sim.hardware.timing import Timing
from ctaflow.sim.inputs import columns, values
from ctaflow.sim.inputs.models import load_model
from ctaflow.sim.inputs.profiles import DEFAULT_PRESET, load_system, user_overrides


def case_from_cells(cells: Mapping[str, object], *, system: System | None = None) -> Case:
    """Returns the Case for cells named as the case table's columns, or as parameters such as `gpu.sms`.

    Values are text or typed. What is missing or blank takes its default, and with no cells at all this is
    the paper's case. `system`, if given, stands in for the cells that describe one.
    """
    given = parse_cells(cells)
    if system is None:
        system = load_system(given.get("system", DEFAULT_PRESET), given.get("set"))
    return Case(
        workload_from_cells(given),
        system,
        settings=Settings(**_among(given, columns.SETTING_COLUMNS)),
        timing=Timing(**_among(given, columns.TIMING_COLUMNS)),
        **{name: given[name] for name in ("devices", "sms", "as_device", "io") if name in given},
    )


def parse_cells(cells: Mapping[str, object]) -> dict[str, Any]:
    """Parses each cell that isn't blank. Parameters such as `gpu.sms` are gathered under `set`."""
    named = {name: cell for name, cell in cells.items() if "." not in name}
    given = {
        name: columns.CASE_COLUMNS[name](name, cell)
        for name, cell in values.known_keys("key", named, columns.CASE_COLUMNS).items()
        if not (columns.is_blank(cell) or _asks_for_the_best(name, cell))
    }
    if parameters := {key: cell for key, cell in cells.items() if "." in key and not columns.is_blank(cell)}:
        given["set"] = given.get("set", {}) | parameters
    return given


def _asks_for_the_best(name: str, cell: object) -> bool:
    return name in columns.SETTING_COLUMNS and values.tidy(cell) in ("best", "auto")


def _among(given: Mapping[str, Any], names: Iterable[str]) -> dict[str, Any]:
    return {name: given[name] for name in names if name in given}


def workload_from_cells(given: Mapping[str, Any]) -> Workload:
    """Returns the Workload for cells that `parse_cells` has typed."""
    fields = _among(given, columns.WORKLOAD_COLUMNS)
    scope = given.get("scope", "mlp")
    if "model" not in given:
        return Workload(**fields, scope=scope)
    if scope != "mlp" and (fixed := [name for name in ("bias", "norm", "residual") if name in given]):
        raise InputError(f"under the scope {scope}, the {fixed[0]} is the model's own")
    if "dims" in given:
        raise InputError("model and dims both give the widths; leave one of them out")
    model = load_model(given["model"], scope=scope, **_among(given, ("activation", "dtype", "kv_dtype")))
    return replace(model, **fields)


def cells_from_case(case: Case) -> dict[str, str]:
    """Returns the cells that describe `case`, in the case table's order. Defaults are left out."""
    workload = case.workload.as_asked()
    # A model whose quantisation isn't modelled loads only with its types, which must then be among the cells.
    types = {"dtype": workload.dtype, "kv_dtype": workload.kv_dtype}
    by_default = _model_again(workload)
    model = by_default or _model_again(workload, **types)
    cells: dict[str, object] = {
        "system": case.system.profile or case.system.name,
        "set": user_overrides(case.system) or None,
        "devices": case.devices,
        "sms": case.sms,
        "as_device": case.as_device,
        "model": workload.model if model else None,
        "scope": None if workload.scope == "mlp" else workload.scope,
        "io": case.io_in_effect if workload.model and not model else case.io,
        **case.settings.given(),
        **_differences(case.timing, Timing(), columns.TIMING_COLUMNS),
        **_differences(workload, model or Workload(), columns.WORKLOAD_COLUMNS),
        **(types if model and not by_default else {}),
        "tokens": workload.tokens,
        "dims": None if model else workload.dims,
    }
    return {
        name: cell_text(name, cells[name]) for name in columns.CASE_COLUMNS if cells.get(name) is not None
    }


def _model_again(workload: Workload, **types: Any) -> Workload | None:
    """Reads the workload's model afresh. Returns None if that fails, or no longer gives the same widths."""
    if workload.model is None:
        return None
    try:
        model = load_model(workload.model, scope=workload.scope, **types)
    except InputError:
        return None
    return model if model.dims == workload.dims else None


def _differences(record: object, default: object, names: Mapping[str, object]) -> dict[str, object]:
    return {name: getattr(record, name) for name in names if getattr(record, name) != getattr(default, name)}


def cell_text(column: str, value: object) -> str:
    """Spells a typed value as a cell of `column`."""
    if isinstance(value, Mapping):
        return " ".join(f"{key}={cell_text(key, item)}" for key, item in value.items())
    if isinstance(value, tuple | list):
        return {"dims": "-", "tile": "x", "first_tile": "x"}.get(column, ",").join(map(str, value))
    return str(value).lower() if isinstance(value, bool) else str(value)


def command_line(case: Case, command: str = "run") -> str:
    """Returns the shell command for `case`, such as `ctaflow run --system hgx-h200 --devices 2 ...`."""
    words = ["ctaflow", command]
    for name, text in cells_from_case(case).items():
        if name == "set":
            for key, value in user_overrides(case.system).items():
                words += ["--set", f"{key}={cell_text(key, value)}"]
        elif columns.CASE_COLUMNS[name] is values.flag:
            words.append(f"--{name}" if text == "true" else f"--no-{name}")
        else:
            words += [f"--{name.replace('_', '-')}", text]
    return shlex.join(words)
