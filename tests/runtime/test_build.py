"""The NVRTC build and its disk cache."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from ctaflow.runtime.cuda import build as building
from ctaflow.runtime.cuda.build import Source, architecture, build, digest
from ctaflow.sim.errors import InputError

TEXT = 'extern "C" __global__ void put(int *out) { *out = VALUE; }'
SOURCE = Source("put.cu", "sm_90a", (("VALUE", 4711),), TEXT)
build_in_new_process = build.__wrapped__


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("CTAFLOW_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_gives_a_cubin_and_its_ptx():
    binary = build_in_new_process(SOURCE)
    assert binary.cubin.startswith(b"\x7fELF")
    assert "4711" in binary.ptx


def test_a_second_process_reads_the_cache(monkeypatch):
    first = build_in_new_process(SOURCE)
    monkeypatch.setattr(building, "_compile", lambda source: pytest.fail("compiled again"))
    assert build_in_new_process(SOURCE) == first


def test_everything_that_shapes_the_code_is_in_the_key(monkeypatch):
    others = [
        Source("put.cu", "sm_100a", SOURCE.defines, TEXT),
        Source("put.cu", "sm_90a", (("VALUE", 1),), TEXT),
        Source("put.cu", "sm_90a", SOURCE.defines, TEXT + " "),
    ]
    keys = [digest(source) for source in (SOURCE, *others)]
    monkeypatch.setattr(building, "_shipped_files", lambda: {"protocol.cuh": "changed"})
    assert len({*keys, digest(SOURCE)}) == 5


@pytest.mark.parametrize(
    "damage",
    [lambda entry: b"", lambda entry: entry[:-9], lambda entry: entry[:99] + b"\1\2\3" + entry[102:]],
    ids=["empty", "cut short", "overwritten"],
)
def test_a_damaged_entry_is_rebuilt(cache, damage):
    first = build_in_new_process(SOURCE)
    (path,) = cache.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert build_in_new_process(SOURCE).cubin == first.cubin
    assert building._read_entry(path).cubin == first.cubin


def test_builds_where_the_cache_cannot_be_made(cache):
    cache.write_text("a file in the folder's place")
    assert "4711" in build_in_new_process(SOURCE).ptx


def test_builds_on_a_full_disk_and_leaves_nothing(cache, monkeypatch):
    def fail(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", fail)
    assert "4711" in build_in_new_process(SOURCE).ptx
    assert not list(cache.iterdir())


def test_builds_at_once_leave_one_sound_entry(cache):
    with ThreadPoolExecutor(4) as pool:
        (cubin,) = {binary.cubin for binary in pool.map(build_in_new_process, [SOURCE] * 4)}
    (path,) = cache.iterdir()
    assert building._read_entry(path).cubin == cubin


def test_an_error_in_a_users_code_names_the_line():
    with pytest.raises(InputError, match=r"mine\.cu\(2\).*missing"):
        build(Source("mine.cu", "sm_90a", text="\n__global__ void f() { missing(); }"))


def test_no_two_kernel_files_share_a_bare_name():
    names = [path.name for path in (Path(__file__).parents[2] / "runtime/kernels").rglob("*.cu*")]
    assert sorted(names) == list(building._shipped_files())


@pytest.mark.parametrize(
    ("header", "name"),
    [
        ("tma", "TensorMap"),
        ("warp", "elect_one"),
        ("activations", "gelu"),
        ("ordering", "now_ns"),
        ("protocol", "Signal"),
        ("tensor_memory", "Barrier"),
        ("user", "Tensors"),
        ("vectors", "Floats"),
    ],
)
def test_a_users_kernel_can_include_a_header_alone(header, name):
    text = f'#include "{header}.cuh"\nusing ctaflow::{name};\n{TEXT}'
    assert "4711" in build(Source("put.cu", "sm_90a", (*SOURCE.defines, ("CTAFLOW_TARGETS", 1)), text)).ptx


def test_architecture():
    assert [architecture(capability) for capability in ((9, 0), (10, 0))] == ["sm_90a", "sm_100a"]
