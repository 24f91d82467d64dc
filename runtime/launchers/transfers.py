"""Launches copies, and collectives: NCCL's between ranks, and our own within one process."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from ctaflow.runtime.cuda.driver import Argument, Driver
from ctaflow.runtime.cuda.handles import Enqueue, Matrix, Stream
from ctaflow.runtime.cuda.small_kernels import MAX_RANKS, THREADS, VECTOR, load_kernel
from ctaflow.runtime.launchers.elementwise import vector_blocks
from ctaflow.runtime.launchers.launcher import Bind, Call, Context
from ctaflow.runtime.launchers.multicast import Multicast
from ctaflow.runtime.launchers.nccl import Nccl
from ctaflow.runtime.launchers.norms import through_switch
from ctaflow.sim.geometry import Share, Span
from ctaflow.sim.graph.tensors import BF16
from ctaflow.sim.ops.collective import Collective, CollectiveKind, FusedAllReduce
from ctaflow.sim.ops.elementwise import SumKernel
from ctaflow.sim.ops.operation import Copy

_EVERYONE, _ROOT, _OWNER = range(3)
_SOURCES_AND_TARGETS: dict[CollectiveKind, tuple[int, int]] = {
    "all_reduce": (_EVERYONE, _EVERYONE),
    "all_gather": (_OWNER, _EVERYONE),
    "reduce_scatter": (_EVERYONE, _OWNER),
    "broadcast": (_ROOT, _EVERYONE),
    "reduce": (_EVERYONE, _ROOT),
}


def load_copy(context: Context, op: Copy) -> Bind:
    def bind(call: Call) -> list[Enqueue]:
        view = partial(context.buffers.view, tokens=call.tokens)
        sent = ((target, op.sent_rows(target, call.rows, call.tokens)) for target in op.targets)
        return [
            context.driver.copy(call.stream, view(target, rows), view(op.sources[0], rows))
            for target, rows in sent
            if rows.size
        ]

    return bind


def load_sum(context: Context, op: SumKernel) -> Bind:
    """Loads a kernel that sums its sources in place, into the first of them."""
    return lambda call: [
        between_partitions(context.driver, call.stream, "reduce", context.views(op, call)[0])
    ]


def connect_ranks(context: Context) -> None:
    """Sets up what a plan's collectives need between ranks. All ranks call it together."""
    world, operations = context.world, context.plan.operations.values()
    collectives = [op for op in operations if isinstance(op, Collective)]
    if by_nccl := [(op.kind, op.devices) for op in collectives if not isinstance(op, FusedAllReduce)]:
        world.service(Nccl).connect(by_nccl)
    for op in (op for op in collectives if isinstance(op, FusedAllReduce)):
        for regions in through_switch(op):
            world.service(Multicast).connect(op.devices, [context.buffers[each.buffer] for each in regions])


def load_collective(context: Context, op: Collective) -> Bind:
    def bind_rank(call: Call) -> list[Enqueue]:
        rows, region = call.rows, op.ranks[op.devices.index(context.world.rank)]
        if op.kind in ("all_gather", "reduce_scatter"):
            # NCCL needs equal shares, so the last ones run on into the buffers' spare rows.
            rows = Span(rows.start, rows.stop + -rows.size % len(op.ranks))
        own = context.buffers.view(region, rows, call.tokens)
        return [context.world.service(Nccl).collective(op.kind, op.devices, call.stream, own)]

    def bind_partitions(call: Call) -> list[Enqueue]:
        views = [context.buffers.view(rank, call.rows, call.tokens) for rank in op.ranks]
        if op.ranks[0].buffer.dtype != BF16:
            return _by_copies(context.driver, call.stream, op.kind, views)
        return [between_partitions(context.driver, call.stream, op.kind, views)]

    return bind_partitions if context.world.rank is None else bind_rank


def _by_copies(
    driver: Driver, stream: Stream, kind: CollectiveKind, ranks: Sequence[Matrix]
) -> list[Enqueue]:
    """Gathers or broadcasts FP8 values or their scales by copies, as our own kernel only takes BF16."""
    owners = ranks if kind == "all_gather" else ranks[:1]
    shares = [Share(index, len(owners)).rows(ranks[0].rows) for index in range(len(owners))]
    return [
        driver.copy(stream, target.cut(rows), owner.cut(rows))
        for owner, rows in zip(owners, shares, strict=True)
        for target in ranks
        if rows.size and target is not owner
    ]


def between_partitions(
    driver: Driver, stream: Stream, kind: CollectiveKind, ranks: Sequence[Matrix]
) -> Enqueue:
    """Prepares an in-place collective as one kernel, on dense matrices of one shape that its GPU reaches."""
    kernel = load_kernel(driver, stream.gpu, "collective.cu", "combine")
    addresses = np.zeros(MAX_RANKS, np.uint64)
    addresses[: len(ranks)] = [rank.address for rank in ranks]
    rows, columns = ranks[0].rows, ranks[0].columns // VECTOR
    share = Share(0, len(ranks)).rows(rows).size * columns
    roles = [np.uint32(value) for value in (len(ranks), *_SOURCES_AND_TARGETS[kind])]
    arguments: list[Argument] = [addresses, *roles, np.uint64(share), np.uint64(rows * columns)]
    return driver.launch(stream, kernel, len(ranks) * vector_blocks(share), THREADS, arguments)
