"""Launches norms: alone, with the residual before them, or with the all-reduce before that too."""

from collections.abc import Sequence

import numpy as np

from ctaflow.runtime.cuda.driver import Argument, Driver
from ctaflow.runtime.cuda.handles import Enqueue, Matrix, Memory, Stream
from ctaflow.runtime.cuda.small_kernels import MAX_RANKS, VECTOR, load_kernel, pointer, rows_argument
from ctaflow.runtime.launchers import nccl
from ctaflow.runtime.launchers.launcher import Bind, Call, Context
from ctaflow.runtime.launchers.transfers import uses_nccl
from ctaflow.sim.arrays import ceil_div
from ctaflow.sim.errors import InputError
from ctaflow.sim.graph.elementwise import Add, Norm, NormKind
from ctaflow.sim.ops.collective import FusedAllReduce
from ctaflow.sim.ops.elementwise import NormKernel
from ctaflow.sim.ops.operation import Operation

_HELD, _WARP, _MOST_WARPS = 4, 32, 32
"""Four vectors a thread, all in flight at once."""
_WIDEST_RESIDUAL = _HELD * _WARP * _MOST_WARPS * VECTOR

Rank = Sequence[Matrix | None]
"""Its update, its residual, and where their sum and its norm go: `Rank` of add_norm.cu."""


def load_norm(context: Context, op: NormKernel) -> Bind:
    driver, epsilon = context.driver, context.parameters.epsilon(op.norm)
    scale, shift = context.vector(op, "scale"), context.vector(op, "bias")

    def bind(call: Call) -> list[Enqueue]:
        if op.node(Add):
            return [_add_norm(driver, call.stream, _ranks(context, op, call), scale, epsilon)]
        (source,), (target,) = context.views(op, call)
        return [
            norm(
                driver,
                call.stream,
                target,
                source,
                kind=op.norm.kind,
                scale=scale,
                shift=shift,
                epsilon=epsilon,
            )
        ]

    return bind


def load_fused_all_reduce(context: Context, op: FusedAllReduce) -> Bind:
    """Between GPUs it is NCCL's all-reduce, after which each rank adds and norms all rows."""
    driver, normed = context.driver, op.node(Norm)
    epsilon, gpus = context.parameters.epsilon(normed) if normed else 0.0, context.gpus(op)
    scales = {gpu: context.vector(op, "scale", gpu) for gpu in gpus}

    def bind(call: Call) -> list[Enqueue]:
        ranks = _ranks(context, op, call)
        if not uses_nccl(context.plan, op):
            return [_add_norm(driver, call.stream, ranks, scales[gpus[0]], epsilon)]
        updates = [context.buffers.view(rank, call.rows, call.tokens) for rank in op.ranks]
        return [
            nccl.collective(driver, "all_reduce", call.streams, updates),
            *(
                _add_norm(driver, stream, [rank], scales[stream.gpu], epsilon)
                for stream, rank in zip(call.streams, ranks, strict=True)
            ),
        ]

    return bind


def norm(
    driver: Driver,
    stream: Stream,
    target: Matrix,
    source: Matrix,
    *,
    kind: NormKind,
    scale: Memory | None,
    shift: Memory | None,
    epsilon: float,
) -> Enqueue:
    """The scale and the shift are FP32."""
    kernel = load_kernel(driver, stream.gpu, "norm.cu", "norm_rows")
    views = rows_argument(target), rows_argument(source), pointer(scale), pointer(shift)
    shape = np.uint32(target.columns // VECTOR), np.uint32(kind == "layer"), np.float32(epsilon)
    return driver.launch(stream, kernel, target.rows, _threads(target.columns), (*views, *shape))


def _ranks(context: Context, op: Operation, call: Call) -> list[Rank]:
    add, normed, count = op.anchor(Add), op.node(Norm), len(op.devices)
    sources, targets = context.views(op, call)
    names = add.outputs[0].name, normed.outputs[0].name if normed else None
    # A lone kernel may store its results on another device.
    places = [(region.buffer.tensor, index % count) for index, region in enumerate(op.targets)]
    written = dict(zip(places, targets, strict=True))
    return [
        (*sources[rank::count], *(written.get((name, rank)) for name in names if name))
        for rank in range(count)
    ]


def _add_norm(
    driver: Driver, stream: Stream, ranks: Sequence[Rank], scale: Memory | None, epsilon: float
) -> Enqueue:
    update, alone = ranks[0][0], len(ranks) == 1
    assert update is not None
    if update.columns > _WIDEST_RESIDUAL:
        raise InputError(
            f"a hidden size past {_WIDEST_RESIDUAL:,}, such as {update.columns:,}, can only be predicted"
        )
    addresses = np.zeros((1 if alone else MAX_RANKS, 4), np.uint64)
    for row, rank in zip(addresses, ranks, strict=False):
        row[: len(rank)] = [matrix.address if matrix else 0 for matrix in rank]
    kernel = load_kernel(
        driver, stream.gpu, "add_norm.cu", "residual_norm" if alone else "residual_all_reduce"
    )
    arguments: list[Argument] = [
        addresses,
        pointer(scale),
        np.uint32(update.columns // VECTOR),
        np.float32(epsilon),
    ]
    arguments += [] if alone else [np.uint32(len(ranks))]
    return driver.launch(stream, kernel, update.rows, _threads(update.columns), arguments)


def _threads(width: int) -> int:
    return _WARP * min(int(ceil_div(width, VECTOR * _HELD * _WARP)), _MOST_WARPS)
