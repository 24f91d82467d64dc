"""The float64 check on the stand-in: it samples rows, catches wrong kernels, and never loses a time."""

import math
import tracemalloc

import numpy as np
import pytest

from ctaflow.runtime.measurement import measuring, reference
from ctaflow.runtime.measurement.checking import tolerance, worst_error
from ctaflow.runtime.measurement.measuring import Subject
from ctaflow.sim import load_model
from ctaflow.sim.errors import HardwareError, StallError
from ctaflow.sim.graph import attention
from ctaflow.sim.graph.workload import Workload

from ..decoders import small_decoder
from . import stand_in_cudnn
from .stand_in import StandIn
from .support import make_case

TOKENS = 700
CHUNKS = {"chunk_rows": 128, "split": "contiguous", "handoff": "direct"}


@pytest.fixture
def sampling(monkeypatch):
    """Shrinks the slabs, so that a small decoder is sampled as a long prompt is."""
    monkeypatch.setattr(reference, "SLAB_VALUES", 4096)
    monkeypatch.setattr(reference, "_FEWEST_ROWS", 22)


def decoder(strategy="single", devices=1, scope="model", settings=None, **parts):
    workload = small_decoder(TOKENS, scope, hidden=72, width=40, head_dim=16, **parts)
    return Subject(StandIn(), make_case(workload, strategy, devices, 32, **settings or {}))


def checked(subject):
    subject.sample(last=True)
    return subject.result(check=True)


@pytest.mark.parametrize("scope", ["layer", "model"])
@pytest.mark.parametrize(("strategy", "devices"), [("single", 1), ("tp", 4), ("context", 3)])
def test_a_right_run_passes_on_sampled_rows(sampling, strategy, devices, scope):
    subject = decoder(strategy, devices, scope, window=150, head_norm=True)
    assert len(reference.sample_rows(subject.case.workload)) < TOKENS / 10
    assert 0 < checked(subject).error < tolerance(subject.case.workload) / 2


def test_attention_with_the_wrong_mask_is_caught(sampling, monkeypatch):
    assert checked(decoder("microbatch", 2, settings=CHUNKS)).verified
    monkeypatch.setattr(stand_in_cudnn.Cudnn.diagonal_alignment, "BOTTOM_RIGHT", "top left")
    assert not checked(decoder("microbatch", 2, settings=CHUNKS)).correct


@pytest.mark.parametrize("part", range(4))
def test_one_wrong_tile_in_any_layers_cache_is_caught(sampling, part):
    executor = decoder().trial.subject.executor
    executor.driver.view(executor.buffers[executor.plan.cache[part].buffer])[256:320] *= -1
    assert worst_error(executor) > tolerance(executor.plan.workload)


def test_a_nan_in_a_row_that_is_not_sampled_is_caught(sampling):
    executor = decoder().trial.subject.executor
    row = np.setdiff1d(np.arange(TOKENS), reference.sample_rows(executor.plan.workload))[-1]
    executor.driver.view(executor.buffers[executor.plan.cache[-1].buffer])[row, 3] = np.nan
    assert math.isnan(worst_error(executor))


def test_the_check_holds_less_than_one_tensor_of_all_rows(sampling, monkeypatch):
    monkeypatch.setattr(attention, "_SCORES_AT_A_TIME", 4096)
    workload = small_decoder(2000, layers=3, hidden=72, width=512, head_dim=16)
    executor = Subject(StandIn(), make_case(workload, "single", 1)).trial.subject.executor
    tracemalloc.start()
    try:
        assert worst_error(executor) < tolerance(workload)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < workload.tokens * 512 * 8


@pytest.mark.parametrize("model", ["llama-3.1-8b", "llama-3.1-70b"])
def test_a_long_prompt_is_sampled_in_every_pair_of_tile_rows(model):
    rows = reference.sample_rows(load_model(model, 65536, scope="model"))
    assert len(rows) < 1200 and len(set(rows // 256)) == 256 and rows[-1] == 65535


def failing(error):
    def fail(*_, **__):
        raise error

    return fail


@pytest.mark.parametrize("error", [MemoryError("17 GB"), HardwareError("17 GB"), RuntimeError("17 GB")])
def test_a_check_that_cannot_finish_leaves_the_time(monkeypatch, error):
    subject = decoder()
    monkeypatch.setattr(subject.trial.subject.executor.driver, "as_doubles", failing(error))
    result = checked(subject)
    assert result.latency_us > 0 and result.error is None and not result.verified
    assert "17 GB" in result.check_failure and "not checked" in result.notes[-1]


def test_a_stall_in_the_checked_run_is_a_wrong_result_with_its_time(monkeypatch):
    subject = decoder()
    monkeypatch.setattr(subject, "error", failing(StallError("tile 7 never came")))
    result = checked(subject)
    assert result.latency_us > 0 and not result.correct and "tile 7" in result.notes[-1]


def test_a_trace_or_a_comparison_that_does_not_fit_leaves_the_time(monkeypatch):
    for name in ("record_trace", "speed_vs_cublas"):
        monkeypatch.setattr(measuring, name, failing(HardwareError("GPU 0 is out of memory")))
    subject = Subject(StandIn(2), make_case(Workload(512, (32, 32, 32)), "pipeline", 2, 64, kernel="plain"))
    subject.sample(last=True)
    result = subject.result(against_cublas=True, trace=True)
    assert result.latency_us > 0 and result.trace is None and result.speed_vs_cublas is None
    assert sum("out of memory" in note for note in result.notes) == 2
