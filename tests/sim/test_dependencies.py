import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctaflow.sim.case import Case, Settings
from ctaflow.sim.errors import InputError
from ctaflow.sim.graph.user import UserKernel
from ctaflow.sim.graph.workload import Workload
from ctaflow.sim.hardware.system import System
from ctaflow.sim.plan.dependencies import lone_dependencies, tile_dependencies
from ctaflow.sim.strategies import make_plan


def pipeline(
    workload, devices=2, band=2, release="band", tile=(128, 256, 64), split="layers", kernel="plain", **more
):
    settings = Settings("pipeline", split=split, kernel=kernel, tile=tile, band=band, release=release, **more)
    return make_plan(Case(workload, System(name="test"), devices=devices, settings=settings))


def waits_for(plan, op):
    """For each tile of the consumer, the set of (producer, tile) that its group counts."""
    queue = tile_dependencies(plan, op, plan.workload.tokens)
    by_group = [set() for _ in range(queue.groups)]
    for feed in queue.in_edges:
        for tile in range(len(feed.offsets) - 1):
            for group in feed.groups[feed.offsets[tile] : feed.offsets[tile + 1]]:
                by_group[group].add((feed.producer, tile))
        assert list(feed.counts) == [sum(name == feed.producer for name, _ in tiles) for tiles in by_group]
    return {
        int(tile): by_group[group]
        for group in range(queue.groups)
        for tile in queue.tiles[queue.offsets[group] : queue.offsets[group + 1]]
    }


def overlapping(plan, op, box):
    return {
        (name, tile)
        for name in plan.producers[op.name]
        for tile, made in enumerate(plan.operations[name].boxes(plan.workload.tokens))
        if max(made[0], box[0]) < min(made[1], box[1]) and max(made[2], box[2]) < min(made[3], box[3])
    }


def test_a_band_is_walked_column_by_column():
    assert list(pipeline(Workload(300, (64, 512)), 1).tiled["layer 0 on device 0"].order(3, 2)) == [
        0,
        2,
        1,
        3,
        4,
        5,
    ]


@pytest.mark.parametrize(
    ("release", "offsets", "tiles", "counts"),
    [("row", [0, 2, 4, 6], [0, 1, 2, 3, 4, 5], [3, 3, 3]), ("band", [0, 4, 6], [0, 2, 1, 3, 4, 5], [6, 3])],
)
def test_three_rows_worked_by_hand(release, offsets, tiles, counts):
    plan = pipeline(Workload(300, (64, 768, 512)), release=release)
    producer, consumer = plan.operations.values()
    queue = tile_dependencies(plan, consumer, 300)
    assert (list(queue.offsets), list(queue.tiles), list(queue.in_edges[0].counts)) == (
        offsets,
        tiles,
        counts,
    )
    source = tile_dependencies(plan, producer, 300)
    assert not source.in_edges
    assert list(source.tiles) == [0, 3, 1, 4, 2, 5, 6, 7, 8]


def test_a_tuned_gemm_has_a_group_for_each_k_range_of_each_row():
    plan = pipeline(Workload(300, (64, 520, 512)), kernel="tuned", first_tile=(64, 256, 64))
    queue = tile_dependencies(plan, [*plan.operations.values()][-1], 300)
    assert (queue.range_ends, list(queue.tiles)) == ((256, 512, 520), [0, 2, 1, 3, 4, 5])
    # Two rows of producer tiles make one of the consumer's, but for the last.
    assert list(queue.in_edges[0].groups) == [0, 1, 2, 0, 1, 2, 3, 4, 5, 3, 4, 5, 6, 7, 8]
    assert list(queue.in_edges[0].counts) == [2] * 6 + [1] * 3


def test_a_lone_stage_counts_every_tile_into_its_sink():
    plan = pipeline(Workload(300, (64, 768)), devices=1)
    (op,) = plan.operations.values()
    assert plan.signals(op)
    assert lone_dependencies(op, 300).in_edges[0].counts.sum() == 9


@given(st.integers(1, 700), st.integers(1, 6), st.sampled_from([(128, 256, 64), (64, 128, 64)]))
def test_release_by_row_waits_for_just_the_tiles_that_are_read(tokens, devices, tile):
    workload = Workload(tokens, (64, 1032, 520, 264), "swiglu")
    plan = pipeline(workload, devices, release="row", tile=tile, split="balanced")
    for op in plan.operations.values():
        boxes = op.boxes(tokens)
        waits = waits_for(plan, op)
        assert sorted(waits) == list(range(len(boxes)))
        for index, box in enumerate(boxes):
            assert waits[index] == overlapping(plan, op, (*box[:2], *op.sources[0].columns))


@given(st.integers(1, 400), st.integers(2, 6), st.integers(0, 150), st.sampled_from([None, 200]))
def test_a_users_kernel_waits_for_the_tiles_that_its_boxes_meet(tokens, devices, halo, columns):
    def reads(boxes):
        return boxes + np.array([-halo, halo, -halo, halo])

    kernel = UserKernel(name="blur", after_layer=0, cta_us=1, tile_rows=48, tile_columns=columns, reads=reads)
    plan = pipeline(Workload(tokens, (4096, 1032), kernels=[kernel]), devices)
    *_, op = plan.operations.values()
    waits = waits_for(plan, op)
    for index, box in enumerate(reads(op.boxes(tokens))):
        assert waits[index] == overlapping(plan, op, box)


def test_boxes_of_the_wrong_shape_are_refused_by_the_kernels_name():
    kernel = UserKernel(name="blur", after_layer=0, cta_us=1, tile_rows=48, reads=lambda boxes: boxes[:, :2])
    plan = pipeline(Workload(100, (64, 64), kernels=[kernel]))
    with pytest.raises(InputError, match="'blur' must return one box"):
        tile_dependencies(plan, plan.operations["blur on device 1"], 100)
