"""Latencies worked by hand on the system of round numbers: a wave is 10 µs, and its stores take 4 µs."""

import pytest
from pytest import approx

from ctaflow.sim.analytic import estimate, floor_us
from ctaflow.sim.case import Case
from ctaflow.sim.graph.user import UserKernel
from ctaflow.sim.graph.workload import Workload
from ctaflow.sim.hardware.timing import Timing
from ctaflow.sim.ops.collective import nccl_us
from ctaflow.sim.ops.cublas import gemm_work

QUEUED = Timing()
CHUNK_COPY_US = 4.0
"""128 rows of 1024 values through the link."""


@pytest.fixture
def terms(planned):
    """The terms that aren't zero."""

    def estimated(values=None, *, timing=QUEUED, **options):
        terms_us = estimate(*planned(values, **options), timing).terms_us
        return {term: time_us for term, time_us in terms_us.items() if time_us > 1e-2}

    return estimated


@pytest.fixture
def cublas_us(round_system):
    def time_us(m, n=1024, k=1024):
        return gemm_work(round_system, m, n, k, sms=4).cycles / 1638.4

    return time_us


def total(terms_us):
    return approx(sum(terms_us.values()), abs=0.02)


@pytest.mark.parametrize(("tokens", "waves"), [(1, 1), (128, 1), (129, 2), (1280, 10)])
def test_a_lone_gemm_takes_whole_waves(terms, tokens, waves):
    assert terms(tokens=tokens, layers=1) == approx({"compute": 10 * waves})


@pytest.mark.parametrize("layers", [2, 3, 8])
def test_each_further_stage_adds_a_wave_and_a_burst(terms, layers):
    hops = layers - 1
    assert terms(layers=layers) == approx({"compute": 30, "ramp": 10 * hops, "link": 4 * hops})


def test_release_by_band_waits_for_the_whole_band(terms):
    assert total(terms(band=3, release="band")) == 30 + 4 + 30


def test_a_slow_first_stage_leaves_a_drain(terms):
    assert terms(workload=Workload(384, (2048, 1024, 1024))) == approx(
        {"compute": 60, "link": 4, "drain": 10}
    )


def test_a_slow_last_stage_has_a_ramp(terms):
    assert terms(workload=Workload(384, (1024, 1024, 2048))) == approx({"compute": 60, "link": 4, "ramp": 10})


def test_a_slow_link_sets_the_pace(terms):
    # The first wave, three bursts of 40 µs, and the consumer's last wave.
    assert total(terms({"link.one_direction_gb_s": 6.5536})) == 10 + 3 * 40 + 10


def test_the_protocol_is_paid_once_a_stage(terms):
    protocol = {"protocol.store_us": 0.5, "protocol.fence_us": 1.0, "protocol.publish_us": 0.25}
    assert terms(protocol, tokens=12800)["fences"] == approx((0.5 + 1 + 0.25) + 0.5)


def test_a_classical_kernel_pays_for_its_stores_in_every_wave(terms):
    assert total(terms(kernel="classical")) == 3 * (10 + 4) + 10


def test_a_users_kernel_is_a_stage_like_any_other(terms):
    user = UserKernel(name="scale", after_layer=0, cta_us=7.0, tile_rows=32)
    assert total(terms(workload=Workload(384, (1024, 1024), kernels=(user,)), devices=2)) == 30 + 4 + 7


def test_partitions_have_no_link_between_them(terms):
    assert total(terms({"gpu.sms": 8}, sms=4)) == 30 + 10


def test_partitions_lose_clock_by_their_mean_load(terms):
    # Each partition's tensor cores cost 400 nJ a cycle. The power pays for the top clock up to that.
    power = {
        "power.limit_w": 400 * 1.6384,
        "power.burst_ratio": 1.0,
        "power.cycle_nj": 1e-9,
        "power.tensor_nj": 100.0,
        "power.l2_byte_pj": 0.0,
        "power.hbm_byte_pj": 0.0,
    }
    found = terms({"gpu.sms": 8, **power}, sms=4)
    # Exactly, it is 10 + 2 * 20 + 10. The model spreads their mean load, of 3/4, over all four waves.
    assert sum(found.values()) == approx(40 * 2 * 0.75**0.85, rel=1e-3)


@pytest.mark.parametrize("chunks", [1, 2, 3, 4, 50])
def test_copies_hide_behind_the_next_chunk(terms, cublas_us, chunks):
    found = terms(tokens=128 * chunks, strategy="microbatch", chunk_rows=128, handoff="copy")
    assert found["compute"] == approx(chunks * cublas_us(128))
    assert total(found) == (chunks + 1) * cublas_us(128) + CHUNK_COPY_US


def test_direct_stores_drain_in_every_chunk(terms, cublas_us):
    unbuffered = {"link.store_buffer_kb": 0.0}
    found = terms(unbuffered, tokens=1280, strategy="microbatch", chunk_rows=128, handoff="direct")
    assert total(found) == 10 * (cublas_us(128) + CHUNK_COPY_US) + cublas_us(128)


def test_a_short_last_chunk_waits_for_the_one_before(terms, cublas_us):
    found = terms(tokens=5 * 128 + 16, strategy="microbatch", chunk_rows=128, handoff="copy")
    assert total(found) == 6 * cublas_us(128) + CHUNK_COPY_US + cublas_us(16)


@pytest.mark.parametrize("chunks", [1, 2, 7])
def test_copies_go_at_the_pace_of_their_fullest_port(terms, cublas_us, chunks):
    # Three pieces of the first layer each go to both pieces of the second.
    workload = Workload(128 * chunks, (3072, 3072, 2048))
    slow = {"link.copy_efficiency": 0.05}
    found = terms(slow, workload=workload, devices=5, strategy="microbatch", split="layers", chunk_rows=128)
    assert total(found) == 2 * cublas_us(128, k=3072) + chunks * 3 * 20 * CHUNK_COPY_US


def test_a_slow_host_sets_the_pace(terms, cublas_us):
    eager = Timing(launch="eager", launch_us=100)
    found = terms(tokens=1280, strategy="microbatch", chunk_rows=128, handoff="copy", timing=eager)
    assert total(found) == 10 * 3 * 100 + cublas_us(128)


def test_tp_is_two_shards_and_an_all_reduce(terms, cublas_us, round_system):
    compute_us = cublas_us(384, n=512) + cublas_us(384, k=512)
    link_us = nccl_us(round_system, "all_reduce", 2, 384 * 1024 * 2)
    assert terms(strategy="tp") == approx({"compute": compute_us, "link": link_us})


def test_returning_the_output_is_charged_to_io(terms):
    assert terms(io="first") == approx({"compute": 30, "ramp": 10, "link": 4, "io": 4})


def test_the_floor_is_all_flop_at_the_peak(round_system):
    assert floor_us(Case(Workload(384, (1024,) * 3), round_system)) == approx(30)


def test_the_floor_of_few_tokens_is_loading_the_weights(round_system):
    system = round_system.varied({"gpu.hbm_gb_s": 1.0, "gpu.l2_mb": 1.0})
    assert floor_us(Case(Workload(1, (1024,) * 3), system)) == approx((2 * 1024 * 1024 - 1e6) / 1e3)
