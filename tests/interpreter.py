"""Executes a Plan with NumPy, in any order that its dependencies allow."""

import random
import zlib
from functools import lru_cache
from graphlib import TopologicalSorter

import numpy as np

from ctaflow.sim.geometry import Span
from ctaflow.sim.graph.node import evaluate


@lru_cache(maxsize=256)
def _normal(name, shape):
    return np.random.default_rng(zlib.crc32(name.encode())).standard_normal(shape)


def random_weights(weight):
    """The same values however a weight is cut."""
    normal = _normal(weight.name, weight.shape)
    if weight.kind == "quantisation":
        return 0.5 + abs(normal[weight.slices]) / 2
    return normal[weight.slices] / (weight.shape[-1] ** 0.5 if len(weight.shape) > 1 else 1)


def reference(graph, x, fetch=random_weights):
    """Every tensor of the graph, by name."""
    return evaluate(graph.nodes, {graph.input.name: x}, fetch, Span(0, len(x)))


class Interpreter:
    """Buffers start as NaN, so that a read ahead of its write spoils the output."""

    def __init__(self, plan, x, fetch=random_weights, dtype=np.float64):
        self.plan, self.tokens, self.fetch = plan, len(x), fetch
        self.memory = {b: np.full((len(x), b.columns.size), np.nan, dtype) for b in plan.buffers}
        for region in plan.inputs:
            self.store(region, Span(0, len(x)), x)

    def view(self, region, rows=None):
        columns = region.columns.shifted(-region.buffer.columns.start)
        return self.memory[region.buffer][slice(*(rows or region.share.rows(self.tokens))), slice(*columns)]

    def store(self, region, rows, values):
        own = region.share.rows(self.tokens).overlap(rows)
        if own.size:
            assert region.buffer.rows.rows(self.tokens).covers(own)
            self.view(region, own)[:] = values[slice(*own.shifted(-rows.start))]

    def launch(self, op, rows):
        earlier = {tensor.name for node in op.nodes for tensor in node.inputs if node.looks_back(tensor)}
        summed = op.sources[: len(op.devices)] if len(op.devices) > 1 else op.sources[:1]
        values = {}
        for source in op.sources:
            read = Span(0, rows.stop) if source.buffer.tensor in earlier else rows
            own = source.share.rows(self.tokens).overlap(read)
            total = values.setdefault(source.buffer.tensor, np.zeros_like(self.view(source, read)))
            if own.size:  # A collective gives each row the sum of the ranks that have it.
                part = total[slice(*own.shifted(-read.start))]
                part[:] = self.view(source, own) + (part if source in summed else 0)
        values = evaluate(op.nodes, values, self.fetch, rows)
        for target in op.targets:
            self.store(target, rows, values.get(target.buffer.tensor, values[op.sources[0].buffer.tensor]))

    def run(self, seed=0):
        launches, waits, ends, latest = self.plan.launches(self.tokens), [], {}, {}
        for index, (op, _, after, _) in enumerate(launches):
            streams = [(device, op.stream) for device in op.devices]
            fed_by = [latest[name] for name in self.plan.producers[op.name]]
            waits.append({*after, *fed_by, *(ends[stream] for stream in streams if stream in ends)})
            ends |= dict.fromkeys(streams, index)
            latest[op.name] = index
        order, ready, rng = TopologicalSorter(dict(enumerate(waits))), [], random.Random(seed)
        order.prepare()
        while ready := sorted([*ready, *order.get_ready()]):
            index = ready.pop(rng.choice([-1, rng.randrange(len(ready))]))
            self.launch(*launches[index][:2])
            order.done(index)
        return self

    def whole(self, tensor):
        """The output or a tensor of the cache, put together from wherever the plan leaves it."""
        values = np.full((self.tokens, tensor.whole_width), np.nan)
        for region in (*self.plan.outputs, *self.plan.cache):
            if region.buffer.tensor == tensor.name:
                values[slice(*region.share.rows(self.tokens)), slice(*region.columns)] = self.view(region)
        return values[-1:] if tensor.last_row else values
