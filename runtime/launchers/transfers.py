"""Launches copies, and collectives: NCCL's between GPUs, and a kernel of ours between partitions."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from ctaflow.runtime.cuda.driver import Argument, Driver
from ctaflow.runtime.cuda.handles import Enqueue, Matrix, Stream
from ctaflow.runtime.cuda.small_kernels import MAX_RANKS, THREADS, VECTOR, load_kernel
from ctaflow.runtime.launchers import nccl
from ctaflow.runtime.launchers.elementwise import vector_blocks
from ctaflow.runtime.launchers.launcher import Bind, Call, Context
from ctaflow.sim.geometry import Share, Span
from ctaflow.sim.graph.tensors import BF16
from ctaflow.sim.ops.collective import Collective, CollectiveKind
from ctaflow.sim.ops.elementwise import SumKernel
from ctaflow.sim.ops.operation import Copy, Operation
from ctaflow.sim.plan.plan import Plan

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


def uses_nccl(plan: Plan, op: Operation) -> bool:
    return isinstance(op, Collective) and not plan.devices[op.device].partition


def load_collective(context: Context, op: Collective) -> Bind:
    def bind(call: Call) -> list[Enqueue]:
        rows, by_nccl = call.rows, uses_nccl(context.plan, op)
        if by_nccl and op.kind in ("all_gather", "reduce_scatter"):
            # NCCL needs equal shares, so the last ones run on into the buffers' spare rows.
            rows = Span(0, rows.stop + -rows.stop % len(op.ranks))
        views = [context.buffers.view(rank, rows, call.tokens) for rank in op.ranks]
        if by_nccl:
            return [nccl.collective(context.driver, op.kind, call.streams, views)]
        if op.ranks[0].buffer.dtype != BF16:
            return _by_copies(context.driver, call.stream, op.kind, views)
        return [between_partitions(context.driver, call.stream, op.kind, views)]

    return bind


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
