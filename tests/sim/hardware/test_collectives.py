"""Collectives, on a link of 1,000 bytes a microsecond and a latency of 1 µs."""

from typing import get_args

import numpy as np
import pytest
from pytest import approx

from ctaflow.sim.graph.batch import Batch
from ctaflow.sim.hardware.device import Device
from ctaflow.sim.hardware.system import System
from ctaflow.sim.ops.collective import CollectiveKind, _partition_work, nccl_us, nccl_work
from ctaflow.sim.ops.operation import Site

IDEAL = System(name="ideal").varied(
    {
        "link.one_direction_gb_s": 1.0,
        "link.latency_us": 1.0,
        "launch.gap_us": 0.0,
        "collectives.start_us": 0.0,
        "collectives.flagged_step_hops": 1.0,
        "collectives.flagged_efficiency": 0.5,
        "collectives.ring_step_hops": 3.0,
        "collectives.ring_efficiency": 1.0,
        "collectives.last_step_share": 0.0,
        "collectives.slice_us": 0.0,
        "collectives.switch_hops": 20.0,
        "collectives.switch_efficiency": 1.0,
    }
)
RINGS_ONLY = IDEAL.varied({"link.switch_reduction": False, "link.switch_multicast": False})


@pytest.mark.parametrize(
    ("kind", "steps", "sent"),
    [
        ("all_reduce", 6, 1500),
        ("all_gather", 3, 750),
        ("reduce_scatter", 3, 750),
        ("broadcast", 3, 1000),
        ("reduce", 3, 1000),
    ],
)
def test_a_ring_of_four(kind, steps, sent):
    assert nccl_us(RINGS_ONLY, kind, 4, 1e6) == approx(3 * steps + sent)
    assert nccl_work(RINGS_ONLY, kind, 4, 1e6).link_bytes == approx(sent * 1e3)


def test_a_small_buffer_trades_bandwidth_for_shorter_steps():
    assert nccl_us(IDEAL, "all_reduce", 4, 1000) == approx(6 + 2 * 1.5)


def test_slices_cost_the_root_of_the_stream():
    sliced = RINGS_ONLY.varied({"collectives.slice_us": 10.0})
    assert nccl_us(sliced, "all_reduce", 2, 1e6) == approx(6 + 1000 + 2 * 100)


def test_the_switch_nearly_halves_an_all_reduce_of_many_ranks():
    assert nccl_us(IDEAL, "all_reduce", 72, 72e6) == approx(20 + 73_000)
    assert nccl_us(RINGS_ONLY, "all_reduce", 72, 72e6) == approx(3 * 142 + 142_000)


@pytest.mark.parametrize(("ranks", "share"), [(2, 1 / 3), (3, 2 / 3), (4, 1.0)])
def test_a_direct_board_has_only_the_links_between_the_ranks(ranks, share):
    board = IDEAL.varied({"link.topology": "direct", "node.gpus": 4})
    assert nccl_work(board, "broadcast", ranks, 1e6).link_us == approx(1000 / share)


@pytest.mark.parametrize("kind", get_args(CollectiveKind))
def test_time_grows_with_size_and_latency_and_falls_with_bandwidth(kind):
    system, ranks, sizes = System(name="default"), np.array([[2], [8], [72], [256]]), 2.0 ** np.arange(9, 31)
    times_us = nccl_us(system, kind, ranks, sizes)
    assert (np.diff(times_us) > 0).all()
    assert (nccl_us(system.varied({"link.latency_us": 2.0}), kind, ranks, sizes) > times_us).all()
    assert (nccl_us(system.varied({"link.one_direction_gb_s": 900.0}), kind, ranks, sizes) < times_us).all()


@pytest.mark.parametrize(("kind", "buffers"), [("all_reduce", 8), ("reduce_scatter", 5), ("all_gather", 4)])
def test_partitions_together_touch_each_buffer_once_for_each_read_and_write(kind, buffers):
    assert 4 * _partition_work(Site(IDEAL, Device(0, 32, True), Batch(1)), kind, 4, 1e6).l2_bytes == approx(
        buffers * 1e6
    )
