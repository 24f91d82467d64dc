"""The doctor's look at the installed wheels."""

import sys

import pytest

from ctaflow import runtime


@pytest.mark.parametrize(
    ("folders", "ok"),
    [({"cu13": "a"}, True), ({"cu12": "a", "cu13": "b"}, True), ({"cu12": "a", "cu13": "a"}, False)],
    ids=["one", "apart", "together"],
)
def test_two_nccl_wheels_in_one_folder_clash(tmp_path, monkeypatch, folders, ok):
    for cuda, folder in folders.items():
        info = tmp_path / folder / f"nvidia_nccl_{cuda}-2.28.9.dist-info"
        info.mkdir(parents=True)
        (info / "METADATA").write_text(f"Name: nvidia-nccl-{cuda}\nVersion: 2.28.9\n")
    # A folder that is on the path twice still holds each wheel once.
    monkeypatch.setattr(sys, "path", [*sys.path, *(str(tmp_path / name) for name in "aab")])
    (finding,) = (each for each in runtime.doctor().software if each.name == "NCCL wheels")
    assert finding.ok == ok and "nvidia-nccl-cu13 2.28.9" in finding.detail
    assert ok or "PyTorch 2.11" in finding.detail
