"""Launches norms: alone, with the residual before them, or with the all-reduce before that too."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ctaflow.runtime.cuda.driver import Argument, Driver
from ctaflow.runtime.cuda.handles import Enqueue, Matrix, Memory, Stream
from ctaflow.runtime.cuda.small_kernels import MAX_RANKS, VECTOR, Output, load_kernel, pointer, rows_argument
from ctaflow.runtime.launchers import nccl
from ctaflow.runtime.launchers.launcher import Bind, Call, Context
from ctaflow.runtime.launchers.quantising import outputs, targets_of
from ctaflow.runtime.launchers.transfers import uses_nccl
from ctaflow.sim.arrays import ceil_div
from ctaflow.sim.errors import InputError
from ctaflow.sim.graph.elementwise import Add, Norm, NormKind
from ctaflow.sim.ops.collective import FusedAllReduce
from ctaflow.sim.ops.elementwise import NormKernel
from ctaflow.sim.ops.operation import Operation

_HELD, _WARP, _MOST_WARPS = 4, 32, 32
"""The norm kernels keep `_HELD` vectors in each thread, so all of a row's loads are in flight at once."""
_WIDEST_RESIDUAL = _HELD * _WARP * _MOST_WARPS * VECTOR


class Rank(NamedTuple):
    """One rank's buffers for a residual addition and its norm, as in the struct `Rank` of add_norm.cu."""

    update: Matrix
    residual: Matrix
    summed: Matrix | None
    normed: Output | None


def load_norm(context: Context, op: NormKernel) -> Bind:
    driver, epsilon = context.driver, context.parameters.epsilon(op.norm)
    scale, shift = context.vector(op, "scale"), context.vector(op, "bias")

    def bind(call: Call) -> list[Enqueue]:
        if op.node(Add):
            return [_add_norm(driver, call.stream, _ranks(context, op, call), scale, epsilon)]
        ((source,), _), (output,) = context.views(op, call), outputs(context, op, call)
        return [norm(driver, call.stream, output, source, op.norm.kind, scale, shift, epsilon)]

    return bind


def load_fused_all_reduce(context: Context, op: FusedAllReduce) -> Bind:
    """Loads a fused all-reduce. Between GPUs, NCCL sums and then each rank adds and norms all rows."""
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
    output: Output,
    source: Matrix,
    kind: NormKind,
    scale: Memory | None,
    shift: Memory | None,
    epsilon: float,
) -> Enqueue:
    """Prepares an RMS or layer norm of each row. The scale and the shift are FP32."""
    kernel = load_kernel(driver, stream.gpu, "norm.cu", "norm_rows", output.defines)
    views = output.argument, rows_argument(source), pointer(scale), pointer(shift)
    shape = np.uint32(source.columns // VECTOR), np.uint32(kind == "layer"), np.float32(epsilon)
    return driver.launch(stream, kernel, source.rows, _threads(source.columns), (*views, *shape))


def _ranks(context: Context, op: Operation, call: Call) -> list[Rank]:
    (sources, _), count = context.views(op, call), len(op.devices)
    absent = [None] * count
    sums = targets_of(context, op, call, op.anchor(Add).outputs[0]) or absent
    normed = outputs(context, op, call) if op.node(Norm) else absent
    return [Rank(*each) for each in zip(sources[:count], sources[count:], sums, normed, strict=True)]


def _add_norm(
    driver: Driver, stream: Stream, ranks: Sequence[Rank], scale: Memory | None, epsilon: float
) -> Enqueue:
    (update, _, _, normed), alone = ranks[0], len(ranks) == 1
    if update.columns > _WIDEST_RESIDUAL:
        raise InputError(
            f"a hidden size past {_WIDEST_RESIDUAL:,}, such as {update.columns:,}, can only be predicted"
        )
    words = [
        [rank.update.address, rank.residual.address, rank.summed.address if rank.summed else 0]
        + (rank.normed.argument.tolist() if rank.normed else [0, 0])
        for rank in ranks
    ]
    entry = "residual_norm" if alone else "residual_all_reduce"
    kernel = load_kernel(driver, stream.gpu, "add_norm.cu", entry, normed.defines if normed else ())
    arguments: list[Argument] = [
        np.pad(np.array(words, np.uint64), ((0, 0 if alone else MAX_RANKS - len(ranks)), (0, 0))),
        pointer(scale),
        np.uint32(update.columns // VECTOR),
        np.float32(epsilon),
    ]
    arguments += [] if alone else [np.uint32(len(ranks))]
    return driver.launch(stream, kernel, update.rows, _threads(update.columns), arguments)


def _threads(width: int) -> int:
    return _WARP * min(int(ceil_div(width, VECTOR * _HELD * _WARP)), _MOST_WARPS)
