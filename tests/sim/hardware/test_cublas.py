"""cuBLAS's tiling and work.

cublas_picks.csv is every tenth of the shapes that the tiling's rule was inferred from, with the kernel that
cuBLAS 13 picked on an H200. cublas_short_picks.csv is the same for every eighth of the GEMMs that took an
H100 under 20 µs.
"""

from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from ctaflow.sim.graph.precision import LinearType
from ctaflow.sim.graph.tensors import FP8
from ctaflow.sim.hardware.roofline import elapsed
from ctaflow.sim.hardware.system import System
from ctaflow.sim.ops.cublas import gemm_work
from ctaflow.sim.ops.cublas_tiling import pick_tiling

H200 = System(name="h200")
PEAK = H200.varied(
    {
        "cublas.efficiency": 1.0,
        "cublas.start_cycles": 0.0,
        "cublas.epilogue_cycles": 0.0,
        "cublas.feed_bytes_per_cycle": 1e9,
        "gpu.l2_bytes_per_cycle": 1e12,
    }
)
TILE_CYCLES = 2 * 128 * 256 * 8192 / 4096
widths = st.integers(1, 4096).map(lambda eights: 8 * eights)


def test_the_rule_finds_most_of_the_recorded_picks():
    picks = np.genfromtxt(Path(__file__).with_name("cublas_picks.csv"), delimiter=",", names=True, dtype=int)
    tiling = pick_tiling(picks["m"], picks["n"], picks["k"], "hopper", 132)
    same_split = (tiling.splits > 1) == picks["split"]
    assert np.mean((tiling.m == picks["tile_m"]) & (tiling.n == picks["tile_n"]) & same_split) > 0.6
    assert np.mean(same_split) > 0.95
    assert np.mean((tiling.cluster > 2) == (picks["cluster"] > 2)) > 0.85


def test_the_rule_knows_which_short_gemms_split_k():
    path = Path(__file__).with_name("cublas_short_picks.csv")
    picks = np.genfromtxt(path, delimiter=",", names=True, dtype=int)
    tiling = pick_tiling(picks["m"], picks["n"], picks["k"], "hopper", 132)
    assert np.mean((tiling.splits > 1) == picks["split"]) > 0.93


@pytest.mark.parametrize(
    ("m", "sms", "waves"),
    [
        (512, 132, 1),
        (1024, 132, 2),
        (512, 64, 2),
        (512, 16, 8),
        (1024, 64, 5),
        (1024, 32, 9),
        (1024, 16, 16),
        (4096, 64, 17),
        (4096, 16, 65),
    ],
)
def test_waves_are_those_timed_on_an_h200_and_its_partitions(m, sms, waves):
    assert gemm_work(PEAK, m, 8192, 8192, sms=sms).cycles == approx(waves * TILE_CYCLES)


def test_a_partition_pays_for_each_round_of_ctas_that_it_starts():
    started = PEAK.varied({"cublas.start_cycles": 1000.0})
    assert gemm_work(started, 512, 8192, 8192, sms=16).cycles == approx(8 * (TILE_CYCLES + 1000))


def test_streaming_the_weights_does_not_hide_the_start():
    def time_us(start_cycles):
        system = H200.varied({"cublas.start_cycles": start_cycles})
        work = gemm_work(system, 32, 28672, 8192, sms=132, cold=True)
        return work.fixed_us + elapsed(system, work).total_us

    assert time_us(5000.0) - time_us(0.0) == approx(5 / H200.power.top_clock_ghz, rel=0.01)


def test_a_deep_and_narrow_gemm_splits_k_and_pays_for_the_sum():
    assert pick_tiling(128, 1024, 28672, "hopper", 132).splits > 1
    started = H200.varied({"cublas.start_cycles": 0.0})
    deep, shallow = (gemm_work(started, 128, 1024, k, sms=132) for k in (28672, 512))
    assert deep.fixed_us - shallow.fixed_us == approx(H200.cublas.split_us)


def test_only_a_gemm_of_over_two_waves_clears_a_queue_of_tiles():
    two, four = (gemm_work(H200, m, 8192, 8192, sms=132) for m in (1024, 2048))
    assert four.fixed_us - two.fixed_us == approx(H200.launch.gap_us + H200.launch.small_kernel_us)


def test_busy_neighbours_slow_small_tiles_and_evict_weights():
    system = H200.varied({"cublas.l2_share": 1.0})
    alone, crowded = (gemm_work(system, 512, 2048, 2048, sms=16, contention=crowd) for crowd in (1.0, 8.0))
    assert crowded.cycles > alone.cycles
    assert crowded.hbm_bytes > 2 * alone.hbm_bytes


def test_fp8_halves_the_main_loop():
    ideal = PEAK.varied({"narrow.efficiency": 1.0})
    assert gemm_work(ideal, 512, 8192, 8192, sms=132, linear=LinearType(FP8, FP8)).cycles == approx(
        TILE_CYCLES / 2
    )


@given(st.integers(1, 2**20), widths, widths, st.integers(1, 132), st.sampled_from(["hopper", "blackwell"]))
def test_no_gemm_beats_the_peak_of_its_sms(m, n, k, sms, architecture):
    work = gemm_work(H200.varied({"gpu.architecture": architecture}), m, n, k, sms=sms)
    assert 1 <= work.sms <= sms
    assert work.cycles * work.sms >= work.tensor_cycles == approx(2 * m * n * k / 4096)
    assert work.hbm_bytes > 0


def test_arrays_give_what_single_shapes_give():
    counts = np.array([1, 100, 777, 4096, 100_000])
    alone = [gemm_work(H200, int(m), 3072, 8960, sms=64).cycles for m in counts]
    assert gemm_work(H200, counts, 3072, 8960, sms=64).cycles == approx(alone)
