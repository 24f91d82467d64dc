"""A row's key is a hash of all that its result depends on. Only a point with that key reuses the row."""

import hashlib
import re
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path

from ctaflow import sim
from ctaflow.reports.studies.study import Point, Study
from ctaflow.sim.errors import InputError
from ctaflow.sim.inputs.models import load_model, read_decoder
from ctaflow.sim.inputs.profile_files import profile_text
from ctaflow.sim.inputs.profiles import load_system
from ctaflow.sim.inputs.traffic import load_traffic

FILE_COLUMNS = ("system", "model", "traffic")
"""The columns that may name a file. A file counts by what it holds, so it may move but not change."""
KEY_PATTERN = re.compile("k[0-9a-f]{16}")
"""The letter stops a spreadsheet from reading a key as a number."""


def point_keys(study: Study) -> dict[Point, str]:
    """Returns the key of every point, in the study's order."""
    sources = {
        (name, cells[name]): _source_digest(name, cells[name])
        for cells in (study.cells, *(level.cells for axis in study.axes for level in axis.levels))
        for name in FILE_COLUMNS
        if name in cells
    }

    def key(point: Point) -> str:
        cells = sorted(study.cells_at(point).items())
        inputs = [(name, sources.get((name, cell), cell)) for name, cell in cells]
        return "k" + _digest([repr((inputs, study.engine, _model_digest())).encode()])

    return {point: key(point) for point in study.points()}


def _source_digest(name: str, reference: str) -> str:
    """Hashes what a profile, a model or a trace holds once it is loaded, leaving out the path of its file."""
    if name == "traffic":
        traffic = load_traffic(reference)
        return _digest([repr((traffic.prompts, traffic.arrivals_s)).encode()])
    text = profile_text(load_system(reference)) if name == "system" else _model_text(reference)
    return _digest([text.replace(reference, "").encode()])


def _model_text(reference: str) -> str:
    """Describes the model's MLP and, if it can be read, its whole decoder, as points may differ in scope."""
    text = repr(load_model(reference))
    with suppress(InputError):
        text += repr(read_decoder(reference, chosen=("dtype", "kv_dtype")))
    return text


@cache
def _model_digest() -> str:
    """Hashes the simulator's code and the presets, so that an upgrade or a refit makes old rows stale."""
    folder = Path(sim.__file__).parent
    return _digest(path.read_bytes() for path in sorted([*folder.rglob("*.py"), *folder.rglob("*.toml")]))


def _digest(parts: Iterable[bytes]) -> str:
    return hashlib.sha256(b"\0".join(parts)).hexdigest()[:16]
