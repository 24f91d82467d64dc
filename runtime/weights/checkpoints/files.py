"""Lists the tensors in a model's safetensors files, and reads slices of them on demand."""

import contextlib
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ctaflow.runtime.cuda.installation import INSTALL_HINT
from ctaflow.runtime.cuda.tensors import bfloat16, float_type
from ctaflow.sim.errors import HardwareError, InputError
from ctaflow.sim.inputs.files import read_text
from ctaflow.sim.inputs.json_text import parse_json

_SINGLE_FILE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_DOWNLOAD = "Download the model's weights (`hf download NAME`)"


@dataclass(frozen=True)
class StoredTensor:
    """A tensor on disk. Only the slices that are asked for are read, so it need not fit in host memory."""

    path: Path
    name: str

    @property
    def shape(self) -> tuple[int, ...]:
        with self._opened() as view:
            return tuple(view.get_shape())

    @property
    def dtype(self) -> str:
        with self._opened() as view:
            return str(view.get_dtype())

    def __getitem__(self, slices: tuple[slice, ...]) -> Any:
        with self._opened() as view:
            return self._mapped_fp8()[slices] if view.get_dtype() == "F8_E4M3" else view[slices]

    @contextlib.contextmanager
    def _opened(self) -> Iterator[Any]:
        if not self.path.exists():
            raise InputError(f"{self.name} is in the shard {self.path}, which is missing. Download that file")
        with _open(self.path) as file:
            yield file.get_slice(self.name)

    def _mapped_fp8(self) -> NDArray[Any]:
        """Maps the tensor's bytes, as safetensors can't give FP8 to NumPy. It has checked the header."""
        with self.path.open("rb") as file:
            entry = json.loads(file.read(int.from_bytes(file.read(8), "little")))[self.name]
            start = file.tell() + entry["data_offsets"][0]
        return np.memmap(self.path, float_type(1), "r", start, tuple(entry["shape"]))


def stored_tensors(path: Path) -> dict[str, StoredTensor]:
    """Returns a model's tensors by name. `path` is its folder, its config, or its only safetensors file."""
    if not path.exists():
        raise InputError(f"there is no folder {path}. {_DOWNLOAD}")
    if path.suffix == ".safetensors" and path.is_file():
        files = _scanned([path])
    else:
        files = _in_folder(path if path.is_dir() else path.parent)
    return {name: StoredTensor(file, name) for name, file in files.items()}


def _in_folder(folder: Path) -> dict[str, Path]:
    """Returns each tensor's file. Where a folder holds several saves, it picks as transformers does."""
    if (folder / "adapter_config.json").exists():
        raise InputError(
            f"{folder} holds a PEFT adapter, which the run would ignore. Merge it into the model "
            "(`merge_and_unload`), or move adapter_config.json away to run the base model"
        )
    usual = (folder / name for name in (_SINGLE_FILE, _INDEX) if (folder / name).exists())
    if chosen := _named_by_config(folder) or next(usual, None):
        return _indexed(chosen) if chosen.suffix == ".json" else _scanned([chosen])
    if not (paths := sorted(folder.glob("*.safetensors"))):
        raise InputError(
            f"{folder} holds no .safetensors file. {_DOWNLOAD}. "
            "Pickled checkpoints (.bin, .pt) are not read, as loading one can run code"
        )
    return _scanned(paths)


def _named_by_config(folder: Path) -> Path | None:
    """Returns the weights' file or index that the config's `transformers_weights` names, if it names one."""
    path = folder / "config.json"
    config = parse_json(read_text(path), str(path)) if path.exists() else None
    if not isinstance(config, dict) or not (name := config.get("transformers_weights")):
        return None
    if not (named := folder / Path(str(name)).name).is_file():
        raise InputError(f"{path} names {named.name} as its transformers_weights, and that is not beside it")
    return named


def _indexed(index: Path) -> dict[str, Path]:
    """Returns each tensor's shard. As in transformers, what the shards hold overrules a stale index.

    A shard that is missing or damaged keeps the index's entries, so it fails only when one of them is read.
    """
    try:
        # A shard lies beside its index, whatever folders its name has.
        listed = {
            name: index.parent / Path(file).name
            for name, file in json.loads(read_text(index))["weight_map"].items()
        }
    except (json.JSONDecodeError, RecursionError, LookupError, TypeError, AttributeError) as error:
        raise InputError(f"{index} has no weight_map from tensors to files; download it again") from error
    files: dict[str, Path] = {}
    for shard in sorted(set(listed.values())):
        try:
            names = list(_scanned([shard]))
        except InputError:
            names = [name for name in listed if listed[name] == shard]
        files |= {name: shard for name in names if name not in files or listed.get(name) == shard}
    return files


def _scanned(paths: Iterable[Path]) -> dict[str, Path]:
    """Returns each tensor's file, from the headers of these files."""
    files: dict[str, Path] = {}
    for path in paths:
        with _open(path) as file:
            for name in list(file.keys()):
                if files.setdefault(name, path) != path:
                    raise InputError(f"{name} is in both {files[name]} and {path}; move one of them away")
    return files


def _open(path: Path) -> Any:
    try:
        import safetensors
    except ImportError as error:
        raise HardwareError(f"reading weights needs safetensors. To get it, {INSTALL_HINT}") from error
    bfloat16()  # Importing the type registers its name with NumPy, where safetensors looks it up.
    try:
        return safetensors.safe_open(path, "numpy")
    except (safetensors.SafetensorError, OSError) as error:
        raise InputError(
            f"{path} is not a whole safetensors file ({error}). Download it again, or run `git lfs pull`"
        ) from error
