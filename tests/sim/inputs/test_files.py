import errno
import gzip
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from ctaflow.sim.errors import InputError, LimitError
from ctaflow.sim.inputs.files import check_writable, read_text, write_atomically


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
def test_any_common_encoding(write, encoding):
    assert read_text(write("5 µs\r\nZoë\r".encode(encoding))) == "5 µs\nZoë\n"


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le"])
@pytest.mark.parametrize("text", ["name\nŁódź → 測定\n", "a,b\nЮля,€\n"])
def test_wide_encodings_need_a_byte_order_mark(write, encoding, text):
    assert read_text(write(f"\ufeff{text}".encode(encoding))) == text
    with pytest.raises(InputError, match="no byte-order mark; save it as UTF-8"):
        read_text(write(text.encode(encoding)))


@pytest.mark.parametrize("text", ["año", "tokens,año\n8,€5 “ñandú”\n", "é", "µs", "Größe", "", "naïve café"])
def test_windows_1252_is_never_taken_for_another_encoding(write, caplog, text):
    assert read_text(write(text.encode("cp1252"))) == text
    assert not caplog.records


@pytest.mark.parametrize("start", ["", "\x1b[32m"])
@pytest.mark.parametrize("end", ["", "\0" * 300])
@pytest.mark.parametrize("text", ["é", "█" * 30, "測定 → 91 ℃", "# coding: latin-1\nZoë"])
def test_utf_8_is_never_taken_for_another_encoding(write, start, text, end):
    assert read_text(write(start + text + end)) == text


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b"PK\x03\x04", "workbook"), (gzip.compress(b"a", mtime=0), "gzip"), (b"\x89PNG\0\0\x01", "not text")],
)
def test_a_file_that_is_not_text_is_named(write, content, cause):
    with pytest.raises(InputError, match=f"input.txt.*{cause}"):
        read_text(write(content))


@pytest.mark.parametrize("name", ["missing", "", "a" * 5000, "a\0b"])
def test_a_path_that_is_no_file(tmp_path, name):
    with pytest.raises(InputError):
        read_text(f"{tmp_path}/{name}")


def test_the_size_limit(write):
    assert read_text(write("12345"), max_bytes=5) == "12345"
    with pytest.raises(LimitError):
        read_text(write("123456"), max_bytes=5)


@pytest.mark.parametrize(
    ("failure", "seen"),
    [
        (OSError(errno.ENOSPC, "No space left on device"), InputError),
        (KeyboardInterrupt(), KeyboardInterrupt),
    ],
)
def test_a_failed_write_leaves_the_old_file_and_no_other(write, monkeypatch, failure, seen):
    def fail(descriptor):
        raise failure

    path = write("old")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(seen):
        write_atomically(path, "new")
    assert path.read_text() == "old"
    assert list(path.parent.iterdir()) == [path]


def test_writers_at_once_never_mix(write):
    path = write("a" * 100_000)

    def write_and_read(letter):
        write_atomically(path, letter * 100_000)
        return path.read_text()

    with ThreadPoolExecutor(4) as pool:
        assert all(text == text[0] * 100_000 for text in pool.map(write_and_read, "abcdefgh" * 2))


def test_a_write_keeps_the_link_and_the_permissions(write):
    path = write("old")
    path.chmod(0o600)
    link = path.with_name("link")
    link.symlink_to(path)
    write_atomically(link, "new")
    assert (link.is_symlink(), path.read_text(), path.stat().st_mode & 0o777) == (True, "new", 0o600)


def test_a_write_makes_its_folder(tmp_path):
    write_atomically(tmp_path / "a" / "b.bin", b"\0")
    assert (tmp_path / "a" / "b.bin").read_bytes() == b"\0"


def test_an_unwritable_path_is_found_early(write):
    file = write("old")
    check_writable(file)
    assert [path.read_text() for path in file.parent.iterdir()] == ["old"]
    for path in (file.parent, file / "below.html", file.with_name("a" * 500), ""):
        with pytest.raises(InputError, match="cannot write"):
            check_writable(path)
