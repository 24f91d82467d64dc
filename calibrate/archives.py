"""Packs a lab's files into an archive that says nothing of who made it, and unpacks its tables again."""

import gzip
import io
import tarfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory

from ctaflow.sim import limits
from ctaflow.sim.errors import InputError, LimitError
from ctaflow.sim.inputs.collisions import check_input
from ctaflow.sim.inputs.files import write_atomically

SUFFIX = ".tar.gz"
ROOT = "ctaflow-lab"
"""The one folder inside an archive. The lab's own folder may be named after a host or a person."""


def is_archive(path: Path) -> bool:
    return path.name.lower().endswith((SUFFIX, ".tgz", ".tar")) and not path.is_dir()


def write_archive(path: Path, files: Mapping[str, bytes]) -> None:
    """Writes the files under `ROOT`. No header holds an owner, a time or the archive's own name."""
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w", format=tarfile.USTAR_FORMAT) as archive:
        for name, content in sorted(files.items()):
            member = tarfile.TarInfo(f"{ROOT}/{name}")
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    write_atomically(path, gzip.compress(packed.getvalue(), mtime=0))


@contextmanager
def unpacked(path: Path) -> Iterator[Path]:
    """Yields a temporary folder with the tables of raw rows from an archive's `ROOT`."""
    check_input(path)
    try:
        tables = _tables_in(path)
    except (tarfile.TarError, EOFError, zlib.error, gzip.BadGzipFile):
        raise InputError(f"{path} is damaged, or is no archive of `ctaflow lab`. Copy it again") from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {str(error.strerror or error).lower()}") from None
    if not tables:
        raise InputError(f"{path} has no tables in {ROOT}/, as an archive of `ctaflow lab` has. Unpack it")
    with as_folder(tables) as folder:
        yield folder


@contextmanager
def as_folder(tables: Mapping[str, bytes]) -> Iterator[Path]:
    """Yields a temporary folder that holds these files."""
    with TemporaryDirectory(prefix="ctaflow-") as folder:
        for name, content in tables.items():
            Path(folder, name).write_bytes(content)
        yield Path(folder)


def _tables_in(path: Path) -> dict[str, bytes]:
    tables, size = {}, 0
    with tarfile.open(path) as archive:
        for member in archive:
            if (size := size + member.size) > limits.MAX_FILE_BYTES:
                raise LimitError(f"{path} unpacks past the limit of {limits.MAX_FILE_BYTES / 2**20:g} MiB")
            name = PurePosixPath(member.name)
            is_table = member.isfile() and name.parent == PurePosixPath(ROOT) and name.suffix == ".csv"
            if is_table and (file := archive.extractfile(member)):
                tables[name.name] = file.read()
    return tables
