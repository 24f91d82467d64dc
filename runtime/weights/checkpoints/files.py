"""The tensors in a folder of safetensors files, read one at a time."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ctaflow.runtime.cuda.installation import INSTALL_HINT
from ctaflow.runtime.cuda.tensors import bfloat16, float_type
from ctaflow.sim.errors import HardwareError, InputError
from ctaflow.sim.inputs.files import read_text

_INDEX = "model.safetensors.index.json"
_FLOATS = ("BF16", "F16", "F32", "F64")


class Checkpoint:
    """Only the shards that hold the tensors that are read need to be there."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.files = _indexed(folder / _INDEX) if (folder / _INDEX).exists() else _scanned(folder)
        """By tensor name."""

    def tensors(self) -> dict[str, "StoredTensor"]:
        return {name: StoredTensor(self, name) for name in self.files}

    def read(self, name: str, part: int | None = None) -> NDArray[Any]:
        """The tensor, or one index of its first axis."""
        with self.opened(name) as file:
            view = file.get_slice(name)
            if view.get_dtype() not in _FLOATS:
                raise InputError(
                    f"{name} is quantised to {view.get_dtype()}; use a BF16, FP16 or FP32 checkpoint"
                )
            if part is not None and part >= (count := view.get_shape()[0]):
                raise InputError(f"there is no expert {part}: {name} holds experts 0 to {count - 1}")
            tensor: NDArray[Any] = file.get_tensor(name) if part is None else view[part : part + 1][0]
            return tensor

    @contextmanager
    def opened(self, name: str) -> Iterator[Any]:
        """The file that holds a tensor."""
        path = self.files[name]
        if not path.exists():
            raise InputError(f"{name} is in the shard {path}, which is missing. Download that file")
        with _open(path) as file:
            if name not in set(file.keys()):
                raise InputError(f"{path} lacks {name}, which {_INDEX} says is there")
            yield file


@dataclass(frozen=True)
class StoredTensor:
    """Only the slices that are asked for are read, so a checkpoint never has to fit in the host's memory."""

    checkpoint: Checkpoint
    name: str

    @property
    def shape(self) -> tuple[int, ...]:
        with self.checkpoint.opened(self.name) as file:
            return tuple(file.get_slice(self.name).get_shape())

    @property
    def dtype(self) -> str:
        with self.checkpoint.opened(self.name) as file:
            return str(file.get_slice(self.name).get_dtype())

    def __getitem__(self, slices: tuple[slice, ...]) -> Any:
        with self.checkpoint.opened(self.name) as file:
            view = file.get_slice(self.name)
            if view.get_dtype() != "F8_E4M3":
                return view[slices]
            return _mapped_fp8(self.checkpoint.files[self.name], self.name)[slices]


def _mapped_fp8(path: Path, name: str) -> NDArray[Any]:
    """safetensors, which has checked the header, can't give this type to NumPy."""
    with path.open("rb") as file:
        entry = json.loads(file.read(int.from_bytes(file.read(8), "little")))[name]
        start = file.tell() + entry["data_offsets"][0]
    return np.memmap(path, float_type(1), "r", start, tuple(entry["shape"]))


def _indexed(index: Path) -> dict[str, Path]:
    try:
        # A shard lies beside its index, whatever folders its name has.
        return {
            name: index.parent / Path(file).name
            for name, file in json.loads(read_text(index))["weight_map"].items()
        }
    except (json.JSONDecodeError, RecursionError, LookupError, TypeError, AttributeError) as error:
        raise InputError(f"{index} has no weight_map from tensors to files; download it again") from error


def _scanned(folder: Path) -> dict[str, Path]:
    usual = folder / "model.safetensors"
    paths = [usual] if usual.exists() else sorted(folder.glob("*.safetensors"))
    if not paths:
        raise InputError(
            f"{folder} holds no .safetensors file. Download the model's weights (`hf download NAME`). "
            "Pickled checkpoints (.bin, .pt) are not read, as loading one can run code"
        )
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
    bfloat16()  # Teaches NumPy the type's name.
    try:
        return safetensors.safe_open(path, "numpy")
    except (safetensors.SafetensorError, OSError) as error:
        raise InputError(
            f"{path} is not a whole safetensors file ({error}). Download it again, or run `git lfs pull`"
        ) from error
