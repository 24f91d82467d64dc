"""A lab's archive as a source of measurements."""

import tarfile

import pytest

from ctaflow.calibrate import calibrate, presets, rebuild_presets
from ctaflow.calibrate.archives import ROOT, write_archive
from ctaflow.calibrate.measurements import Measurements, read_measurements
from ctaflow.sim.errors import InputError

CASES = b"system,devices,tokens,dims,strategy,latency_us\nhgx-h200,2,512,1024-1024-1024,tp,41.5\n"


@pytest.fixture
def archive(tmp_path):
    write_archive(path := tmp_path / "dgx-07.tar.gz", {"cases.csv": CASES, "log/health.csv": b"group\nx\n"})
    return path


def test_no_header_names_an_owner_a_time_or_the_archive(archive):
    assert archive.read_bytes()[3:8] == bytes(5)  # gzip's flags, which would announce a name, and its time
    with tarfile.open(archive) as opened:
        headers = {(m.name, m.uid, m.gid, m.uname, m.gname, m.mtime, *m.pax_headers) for m in opened}
    assert headers == {(f"{ROOT}/{name}", 0, 0, "", "", 0) for name in ("cases.csv", "log/health.csv")}


def test_the_archive_and_its_unpacked_folder_give_the_same_rows(archive, tmp_path):
    with tarfile.open(archive) as opened:
        opened.extractall(tmp_path / "sent", filter="data")
    for path in (archive, tmp_path / "sent", tmp_path / "sent" / ROOT):
        assert [row.latency_us for row in read_measurements([path]).cases] == [41.5]


def test_the_presets_are_fitted_to_an_archives_rows(archive, tmp_path, monkeypatch):
    class Reached(Exception):
        pass

    def fit_system(base, rows, *_, **__):
        raise Reached(base.name, [row.latency_us for row in rows.cases])

    monkeypatch.setattr(presets, "read_shipped", Measurements)
    monkeypatch.setattr(presets, "fit_system", fit_system)
    with pytest.raises(Reached) as reached:
        rebuild_presets(tmp_path / "presets", measurements=archive)
    assert reached.value.args == ("hgx-h200", [41.5])


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:60]), "is damaged"),
        (lambda path: path.write_text("tokens,latency_us\n"), "is damaged"),
        (lambda path: path.unlink(), "cannot read .*no such file"),
        (lambda path: write_archive(path, {"notes.txt": b"x"}), "has no tables"),
        (lambda path: write_archive(path, {"cases.csv": CASES.replace(b"41.5", b"-1")}), "tar.gz: .*line 2"),
    ],
)
def test_a_bad_archive_is_refused_by_name(archive, tmp_path, spoil, message):
    spoil(archive)
    with pytest.raises(InputError, match=message):
        calibrate(archive, output=tmp_path / "p.toml")


def test_the_profile_never_overwrites_the_archive(archive):
    with pytest.raises(InputError, match="overwrite"):
        calibrate(archive, output=archive)
