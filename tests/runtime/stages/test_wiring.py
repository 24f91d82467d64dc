"""The tables that the protocol reads, played through as `protocol.cuh` plays them."""

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from ctaflow.runtime.launchers.stages.wiring import wire
from ctaflow.sim.graph.user import UserKernel
from ctaflow.sim.graph.workload import Workload
from ctaflow.sim.hardware.kernels import Tile
from ctaflow.sim.ops.user import UserStage


class Run:
    """Signals tiles one at a time, and lists those that a CTA could take."""

    def __init__(self, plan, tokens):
        self.wirings = wire(plan, tokens)
        self.names = list(self.wirings)
        self.inboxes = [[None] * wiring.inbox_words for wiring in self.wirings.values()]
        self.scoreboards = {name: [0] * wiring.scoreboard_words for name, wiring in self.wirings.items()}
        self.done = set()

    def ready(self):
        for inbox, (name, wiring) in zip(self.inboxes, self.wirings.items(), strict=True):
            places = inbox[: wiring.tile_count] if wiring.queued else range(wiring.tile_count)
            offsets, joins = (
                wiring.joins() if wiring.queued and len(wiring.dependencies.in_edges) > 1 else (None, None)
            )
            for tile in (int(wiring.dependencies.tiles[place]) for place in places if place is not None):
                ranges, row = len(wiring.dependencies.range_ends), tile // wiring.op.grid_columns
                flags = (
                    range(row * ranges, (row + 1) * ranges)
                    if joins is None
                    else joins[offsets[tile] : offsets[tile + 1]]
                )
                if (name, tile) not in self.done and all(inbox[flag] is not None for flag in flags):
                    yield name, tile

    def signal(self, name, tile):
        self.done.add((name, tile))
        wiring, scoreboard = self.wirings[name], self.scoreboards[name]
        if not wiring.out_edges:
            return
        inboxes = [(self.names.index(out_edge.consumer or name), 0) for out_edge in wiring.out_edges]
        offsets, edges = wiring.dependency_array(inboxes)
        for inbox, _, counter, needed, tail, capacity, first, size, flag, _ in edges[
            offsets[tile] : offsets[tile + 1]
        ].tolist():
            scoreboard[counter] = (scoreboard[counter] + 1) % needed
            if scoreboard[counter] == 0 and size == 0:
                self.inboxes[inbox][flag] = 0
            elif scoreboard[counter] == 0:
                self.inboxes[inbox][scoreboard[tail] : scoreboard[tail] + size] = range(first, first + size)
                scoreboard[tail] = (scoreboard[tail] + size) % capacity


def inputs_of(plan, name, tile, tokens):
    """By brute force: the producers' tiles that overlap what a tile reads."""
    op = plan.operations[name]
    top, bottom, left, right = op.boxes(tokens)[tile]
    if not isinstance(op, UserStage):
        left, right = op.sources[0].columns
    for producer in plan.producers[name]:
        for index, box in enumerate(plan.operations[producer].boxes(tokens)):
            if box[0] < bottom and top < box[1] and box[2] < right and left < box[3]:
                yield producer, index


@settings(max_examples=80, suppress_health_check=list(HealthCheck))
@given(
    tokens=st.integers(1, 400),
    dims=st.lists(st.sampled_from([8, 136, 384, 520]), min_size=2, max_size=4),
    devices=st.integers(1, 6),
    split=st.sampled_from(["layers", "balanced"]),
    release=st.sampled_from(["row", "band"]),
    band=st.integers(1, 3),
    user=st.booleans(),
    kernel=st.sampled_from(["tuned", "plain"]),
    first_tile=st.sampled_from([None, Tile(64, 80, 64), Tile(192, 256, 64)]),
    random=st.randoms(use_true_random=False),
)
def test_every_tile_runs_once_and_none_early(
    pipeline_plan, tokens, dims, devices, split, release, band, user, kernel, first_tile, random
):
    # Its tiles read the columns of one producer each, so some groups get nothing from the lead.
    kernels = [UserKernel(name="scale", after_layer=0, cta_us=1, tile_rows=96, tile_columns=128)] * user
    workload = Workload(400, dims, kernels=kernels)
    tiles = {"kernel": kernel, "tile": Tile(128, 128, 64), "first_tile": first_tile}
    plan = pipeline_plan(workload, devices, split=split, release=release, band=band, **tiles)
    run = Run(plan, tokens)
    while ready := list(run.ready()):
        assert len(set(ready)) == len(ready)
        name, tile = random.choice(ready)
        assert set(inputs_of(plan, name, tile, tokens)) <= run.done
        run.signal(name, tile)
    assert len(run.done) == sum(wiring.tile_count for wiring in run.wirings.values())
    assert not any(np.any(scoreboard) for scoreboard in run.scoreboards.values()), "the next run needs zeros"


@pytest.mark.parametrize("kernel", ["tuned", "plain"])
def test_fewer_tokens_fit_in_the_state_of_the_most(pipeline_plan, kernel):
    plan = pipeline_plan((1000, (256, 1024, 256)), 5, split="balanced", release="row", kernel=kernel)
    largest = wire(plan, 1000)
    for tokens in (1, 129, 999):
        for name, wiring in wire(plan, tokens).items():
            assert wiring.inbox_words <= largest[name].inbox_words
            assert wiring.scoreboard_words <= largest[name].scoreboard_words
