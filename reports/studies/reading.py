"""Reads a study from TOML. A value that is wrong by itself is refused here, before any work is done."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sized
from pathlib import Path
from typing import Any, get_args

from ctaflow.reports.studies.keys import FILE_COLUMNS
from ctaflow.reports.studies.ranges import expand, is_range
from ctaflow.reports.studies.study import STRATEGY, VARIANT, Level, Study, StudyAxis
from ctaflow.sim import limits
from ctaflow.sim.errors import InputError, LimitError
from ctaflow.sim.inputs import typed, values
from ctaflow.sim.inputs.cells import cell_text
from ctaflow.sim.inputs.columns import CASE_COLUMNS
from ctaflow.sim.inputs.files import PathLike, as_path, exists
from ctaflow.sim.inputs.models import load_model
from ctaflow.sim.inputs.pool_cells import POOL_COLUMNS, duration_us
from ctaflow.sim.inputs.profiles import PRESETS, load_system
from ctaflow.sim.inputs.toml import TomlFile, read_toml
from ctaflow.sim.inputs.traffic import load_traffic
from ctaflow.sim.planner.results import Engine
from ctaflow.sim.strategies import STRATEGIES

_OWN_KEYS = ("title", "description", "engine", "axes", "variants")
_PARSERS = {**CASE_COLUMNS, **POOL_COLUMNS}
_COLUMNS = [name for name in _PARSERS if name != "set"]


def load_study(path: PathLike) -> Study:
    """Reads and checks a study. The profiles and models that it names are loaded too, to check them."""
    file = read_toml(path, [*_OWN_KEYS, *_COLUMNS, *typed.readable_sections()])
    with file.at("engine"):
        engine: Any = values.choice("engine", file.data.get("engine", "des"), get_args(Engine))
    cells = _cells(file, {key: value for key, value in file.data.items() if key not in _OWN_KEYS})
    varied = _varied(file, cells)
    variants = _variants(file, {*varied, STRATEGY})
    if not varied and not variants:
        raise InputError(
            f"{file.path} varies nothing. Add [axes], and under it a line such as devices = [2, 4]"
        )
    names_strategies = STRATEGY in cells or STRATEGY in varied
    varied.setdefault(STRATEGY, [cells.pop(STRATEGY)] if STRATEGY in cells else list(STRATEGIES))
    _check_size(file, [*varied.values(), variants or [None]])
    strategies = _axis(file, STRATEGY, varied.pop(STRATEGY))
    conditions = [_axis(file, name, items) for name, items in varied.items()]
    study = Study(
        title=str(file.data.get("title", Path(file.path).stem)),
        description=_one_line(file.data.get("description", "")),
        engine=engine,
        cells=cells,
        axes=(*conditions, *([StudyAxis(VARIANT, variants)] if variants else []), strategies),
        names_strategies=names_strategies,
        text=file.text,
    )
    if study.is_of_capacity and study.given_names.isdisjoint(("p99", "rate", "traffic")):
        option = min(study.given_names & POOL_COLUMNS.keys())
        raise InputError(
            f"{file.path} gives {option}, so it is a study of capacity. That needs an objective, a rate or a "
            'trace, such as p99 = "2s"'
        )
    return study


def _check_size(file: TomlFile, axes: Iterable[Sized]) -> None:
    if (size := math.prod(map(len, axes))) > limits.MAX_SWEEP_POINTS:
        raise LimitError(
            f"{file.path} has at least {size:,} points, past the limit of {limits.MAX_SWEEP_POINTS:,}; each "
            "strategy counts. Use fewer values, or give the analytical model arrays: sim.predict_array"
        )


def _one_line(text: object) -> str:
    return " ".join(str(text).split())


def _table(file: TomlFile, key: str) -> Mapping[str, Any]:
    table = file.data.get(key, {})
    if not isinstance(table, dict):
        with file.at(key):
            raise InputError(f"{key} must be a table: write [{key}] on a line of its own")
    return table


def _flattened(table: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yields a table's entries under dotted keys, since TOML reads `link.latency_us` as nested tables."""
    for key, value in table.items():
        if (
            isinstance(value, dict)
            and values.fold(key) not in map(values.fold, _COLUMNS)
            and not is_range(value)
        ):
            yield from ((f"{key}.{inner}", item) for inner, item in value.items())
        else:
            yield key, value


def _cells(file: TomlFile, table: Mapping[str, Any], *where: str) -> dict[str, str]:
    cells: dict[str, str] = {}
    for key, value in _flattened(table):
        with file.at(*where, key):
            name = _name(key, cells)
            if isinstance(value, dict | list) and not _is_one_value(name, value):
                raise InputError(f"{name} takes one value here. To vary it, put it under [axes]")
            cells |= _level(file, name, value).cells
    return cells


def _varied(file: TomlFile, fixed: Mapping[str, str]) -> dict[str, list[Any]]:
    """Returns each axis's values unchecked, so that a study with too many points is refused quickly."""
    varied: dict[str, list[Any]] = {}
    for key, given in _flattened(_table(file, "axes")):
        with file.at("axes", key):
            name = _name(key, {**fixed, **varied})
            if isinstance(given, dict):
                given = _range(name, given)
            varied[name] = given if isinstance(given, list) and not _is_one_value(name, given) else [given]
            if not varied[name]:
                raise InputError(f"the axis {name} has no values")
        _check_size(file, varied.values())
    return varied


def _range(name: str, table: Mapping[str, object]) -> list[Any]:
    """Returns a range's values, written as a list of that axis would have them."""
    if name == "p99":
        return [f"{time_us:.12g}us" for time_us in expand(name, table, duration_us)]
    parameter = _parameter(name)
    is_whole = parameter.kind is int if parameter else _PARSERS[name] is values.count
    return expand(name, table, values.integer if is_whole else values.number)


def _axis(file: TomlFile, name: str, items: list[Any]) -> StudyAxis:
    with file.at("axes", name):
        levels = tuple(
            {level.label: level for level in (_level(file, name, item) for item in items)}.values()
        )
    parameter = _parameter(name)
    factors = {parameter is not None and level.label.endswith("x") for level in levels}
    if len(factors) > 1 or any(level.number is None for level in levels):  # 2x and 900 have no common scale
        return StudyAxis(name, tuple(Level(level.label, level.cells) for level in levels))
    unit = "times the system's" if True in factors else parameter.spec.unit if parameter else ""
    return StudyAxis(name, tuple(sorted(levels, key=lambda level: level.number or 0.0)), unit)


def _variants(file: TomlFile, varied: set[str]) -> tuple[Level, ...]:
    levels = []
    for label, table in _table(file, "variants").items():
        with file.at("variants", label):
            if not isinstance(table, dict):
                raise InputError(f"the variant {label!r} must be a table, such as {{ devices = 4 }}")
        levels.append(Level(_one_line(label), _cells(file, table, "variants", label)))
        with file.at("variants", label):
            if clashes := varied & levels[-1].cells.keys():
                raise InputError(f"a variant can't set {min(clashes)}, which is an axis")
    return tuple(levels)


def _name(key: str, taken: Mapping[str, object]) -> str:
    bare_names = {values.fold(known.partition(".")[2]) for known in typed.parameters()}
    is_column = values.fold(key) in map(values.fold, _COLUMNS)
    if not is_column and ("." in key or values.fold(key) in bare_names):
        name = typed.find_parameter(key).key
    else:
        name = values.choice("key", key, _COLUMNS)
    if name in taken:
        raise InputError(f"{name} is given twice; a study either fixes a value or varies it")
    return name


def _parameter(name: str) -> typed.Parameter | None:
    """Returns None for the name of a case table's column."""
    return None if name in _PARSERS else typed.find_parameter(name)


def _is_one_value(name: str, value: object) -> bool:
    """Whether a list of integers is a single value, as widths and a tile's sides may be written."""
    return (
        name in ("dims", "tile", "first_tile")
        and isinstance(value, list)
        and {type(item) for item in value} == {int}
    )


def _level(file: TomlFile, name: str, value: object) -> Level:
    if name in FILE_COLUMNS:
        return _source_level(name, str(value).strip(), as_path(file.path).parent)
    parameter = _parameter(name)
    if parameter is None:
        parsed = _PARSERS[name](name, value)
        if name == "p99":
            return Level(f"{parsed / 1e6:.12g}s", {name: f"{parsed / 1e6:.12g}s"}, parsed / 1e6)
    elif parameter.is_numeric and values.tidy(value).endswith("x"):
        factor = values.number(f"the factor for {name}", values.tidy(value)[:-1])
        if factor < 0:
            raise InputError(f"the factor for {name} must not be negative, as {factor:g} is")
        return Level(f"{factor:.12g}x", {name: f"{factor:.12g}x"}, factor)
    else:
        parsed = parameter.read(value)
    text = f"{parsed:.12g}" if isinstance(parsed, float) else cell_text(name, parsed)
    is_number = isinstance(parsed, int | float) and not isinstance(parsed, bool)
    return Level(text, {name: text}, float(parsed) if is_number else None)


def _source_level(name: str, reference: str, folder: Path) -> Level:
    """Returns the level for a system, a model or a trace. Its file is sought beside the study first."""
    found, beside = reference, folder / as_path(reference)
    if reference and reference not in PRESETS and exists(beside):
        path = beside.resolve()
        found = f"./{path.relative_to(Path.cwd())}" if path.is_relative_to(Path.cwd()) else str(path)
        reference = reference.removeprefix("../")
    if name == "model":
        load_model(found)
    elif name == "traffic":
        load_traffic(found)
    elif (profile := load_system(found).profile) in PRESETS:
        reference = found = profile
    return Level(reference, {name: found})
