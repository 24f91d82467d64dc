"""`protocol.cuh`, access by access, on the tables that the runtime makes for a real Plan.

A tile is computed and signalled by a thread of its own while its taker fetches again, as in the
warp-specialised kernels; a kernel that does these in turn has a subset of those interleavings. What a tile
needs is worked out here from the boxes that tiles read and write, and not from the arrays under test.

Left out: deadlines and aborts, which end a run with an error, and the doorbell, which only delays a launch.
"""

import math
from dataclasses import dataclass

from ctaflow.runtime.launchers.stages.wiring import wire
from ctaflow.sim.ops.user import UserStage

from .explorer import Count, Learn, Require, Spawn, add, explore, load, store

EPOCHS = 8
"""Stands for 2**32, so that a few runs wrap it."""


@dataclass(frozen=True, kw_only=True)
class Variant:
    """The protocol as written, unless a step is switched off."""

    waits_for_stores: bool = True
    count_releases: bool = True
    count_acquires: bool = True
    clears_counter: bool = True
    tail_is_atomic: bool = True
    clears_tail: bool = True
    publish_releases: bool = True
    take_acquires: bool = True
    joins_flags: bool = True
    moves_epoch: bool = True
    last_fetch_closes: bool = True
    refreshes_stamps: bool = True
    spares_watched_flags: bool = True
    watches_every_flag: bool = True


class StageModel:
    def __init__(self, plan, wiring, tokens, inbox_words, variant):
        self.name, self.wiring, self.inbox_words, self.variant = wiring.op.name, wiring, inbox_words, variant
        self.batch = getattr(wiring.op, "cluster", 1)
        self.batches = -(-wiring.tile_count // self.batch)
        persistent = min(self.batches, wiring.op.sms // self.batch)
        self.takers = self.batches if wiring.op.kernel == "classical" else persistent
        self.static_tickets = min(wiring.static_rounds * self.takers, self.batches)
        self.needs = _needs(plan, wiring.op, tokens)
        if wiring.out_edges:
            # An out_edge's number stands for the address of its consumer's inbox.
            self.edge_offsets, edges = wiring.dependency_array([(n, 0) for n in range(len(wiring.out_edges))])
            self.edges = [dict(zip(edges.dtype.names, edge, strict=True)) for edge in edges.tolist()]

    def __repr__(self):
        return self.name

    def start(self, index):
        """`Taker::Taker`."""
        epoch = yield load((self.name, "epoch"))
        yield Spawn(self.turn, (index, epoch))

    def turn(self, ticket, epoch):
        """`Taker::take`, then `Taker::advance`."""
        slots = range(ticket * self.batch, min((ticket + 1) * self.batch, self.wiring.tile_count))
        if not slots:
            return
        tiles = []
        for slot in slots:
            tiles.append((yield from self.await_tile(slot, epoch)))
        for tile in tiles:
            yield Spawn(self.work, (tile, epoch), inherits=True)
        yield Spawn(self.advance, (ticket, epoch))

    def advance(self, ticket, epoch):
        if ticket + self.takers < self.static_tickets:
            yield Spawn(self.turn, (ticket + self.takers, epoch))
            return
        fetched = yield add((self.name, "tickets"), 1)
        if fetched == (
            self.batches - self.static_tickets + self.takers - 1 if self.variant.last_fetch_closes else 0
        ):
            yield from self.close_run(epoch)
        yield Spawn(self.turn, (self.static_tickets + fetched, epoch))

    def await_tile(self, slot, epoch):
        place = (yield from self.await_word(slot, epoch)) if self.wiring.queued else slot
        tile = int(self.wiring.dependencies.tiles[place])
        if self.wiring.queued and len(self.wiring.dependencies.in_edges) > 1 and self.variant.joins_flags:
            offsets, joins = self.wiring.joins()
            for flag in joins[offsets[tile] : offsets[tile + 1]].tolist():
                yield from self.await_word(flag, epoch)
        return tile

    def await_word(self, index, epoch):
        def is_new(word):
            return word[0] == epoch and word[1] < self.wiring.tile_count

        _, place = yield load((self.name, "inbox", index), until=is_new, acquire=self.variant.take_acquires)
        return place

    def close_run(self, epoch):
        yield store((self.name, "epoch"), (epoch + self.variant.moves_epoch) % EPOCHS)
        yield store((self.name, "tickets"), 0)
        word = epoch % self.inbox_words
        watched = word < self.wiring.range_flags and self.variant.spares_watched_flags
        if self.variant.refreshes_stamps and not watched:
            yield store((self.name, "inbox", word), (epoch, 0))

    def poll_k_ranges(self, tile, epoch):
        """`KRangePoller::await_more`, one flag at a time. Polling 32 at once reaches the same states."""
        ranges = len(self.wiring.dependencies.range_ends)
        first = tile // self.wiring.op.grid_columns * ranges
        for flag in range(first, first + ranges)[0 if self.variant.watches_every_flag else -1 :]:
            word, acquire = (self.name, "inbox", flag), self.variant.take_acquires
            _, columns = yield load(word, until=lambda stamp: stamp[0] == epoch, acquire=acquire)
            yield self.require(tile, columns)

    def require(self, tile, columns=math.inf):
        needed = frozenset(other for other, left in self.needs[tile].items() if left < columns)
        return Require(needed, f"tile {tile} of {self.name} starts early, without")

    def work(self, tile, epoch):
        """The kernel's body, then `Signal::send`."""
        yield from self.poll_k_ranges(tile, epoch)
        yield self.require(tile)
        yield Count((self.name, tile))
        if self.variant.waits_for_stores:
            yield Learn((self.name, tile))
        for index in range(*self.edge_offsets[tile : tile + 2]) if self.wiring.out_edges else ():
            yield Spawn(self.count_in, (index, epoch), inherits=True)  # A lane for each edge.

    def count_in(self, index, epoch):
        edge, variant = self.edges[index], self.variant
        word = (self.name, "scoreboard", edge["counter"])
        if edge["needed"] > 1:
            count = yield add(word, 1, acquire=variant.count_acquires, release=variant.count_releases)
            if count + 1 != edge["needed"]:
                return
            if variant.clears_counter:
                yield store(word, 0)
        yield from self.publish(edge, epoch)

    def publish(self, edge, epoch):
        consumer = self.wiring.out_edges[edge["inbox"]].consumer or self.name
        first, size, tail_word = edge["first"], edge["size"], (self.name, "scoreboard", edge["tail"])
        if not size:
            yield from self.enter(consumer, edge["flag"], epoch, edge["range_end"])
            return
        if self.variant.tail_is_atomic:
            tail = yield add(tail_word, size)
        else:
            tail = yield load(tail_word)
            yield store(tail_word, tail + size)
        if tail + size > edge["capacity"]:
            return
        for step in range(size):
            yield Spawn(self.enter, (consumer, tail + step, epoch, first + step), inherits=True)
        if tail + size == edge["capacity"] and self.variant.clears_tail:
            yield store(tail_word, 0)

    def enter(self, consumer, index, epoch, place):
        """One lane's store to an inbox, behind the fence. Those of a group land in any order."""
        yield store((consumer, "inbox", index), (epoch, place), release=self.variant.publish_releases)


def _needs(plan, op, tokens):
    """For each tile, the producers' tiles that write something that it reads, and where each starts."""
    boxes = op.boxes(tokens)
    if not isinstance(op, UserStage):
        boxes[:, 2:] = op.sources[0].columns
    elif op.user.reads:
        boxes = op.user.reads(boxes)
    return [
        {
            (producer, tile): other[2]
            for producer in plan.producers[op.name]
            for tile, other in enumerate(plan.operations[producer].boxes(tokens).tolist())
            if max(top, other[0]) < min(bottom, other[1]) and max(left, other[2]) < min(right, other[3])
        }
        for top, bottom, left, right in boxes.tolist()
    ]


def check(plan, runs, variant=Variant(), first_epoch=1):
    """Makes one run for each token count, with no reset between. Returns the number of states explored."""
    words = {name: wiring.inbox_words for name, wiring in wire(plan, plan.workload.tokens).items()}
    stale = ((first_epoch - 1) % EPOCHS, 0)
    memory = {(name, "inbox", index): stale for name, count in words.items() for index in range(count)}
    memories = [memory | {(name, "epoch"): first_epoch for name in words if first_epoch}]
    explored = 0
    for tokens in runs:
        stages = [StageModel(plan, w, tokens, words[name], variant) for name, w in wire(plan, tokens).items()]
        spawns = [Spawn(stage.start, (index,)) for stage in stages for index in range(stage.takers)]
        tiles = [(stage.name, tile) for stage in stages for tile in range(stage.wiring.tile_count)]
        memories, states = explore(memories, spawns, once=tiles)
        explored += states
    return explored
