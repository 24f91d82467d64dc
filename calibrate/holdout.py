"""Decides which measured shapes are held out of the fit, so that their errors are a fair test."""

import zlib

from ctaflow.sim.graph.decoder_spec import DeltaHeads, ExpertMlp, GroupedHeads
from ctaflow.sim.graph.workload import Workload
from ctaflow.sim.hardware.records import EVERY_ROW, MeasuredRange

ONE_IN = 3


def shape_of(workload: Workload) -> str:
    """Names a workload's shape. All rows of one shape are either held out or fitted together.

    A single GEMM is one shape at all token counts, since its time for 1025 rows gives away that for 1024. The
    same goes for decoder layers. Those are named by their heads, so that rows of their attention alone are
    held out with them. Chains of GEMMs and whole models were measured at few widths, so their shape includes
    the token count. Each batch, and each cached prefix, is a shape of its own.
    """
    if workload.decoder:
        heads = _heads_of(workload)
        if workload.rows != workload.tokens:
            return f"{workload.requests}x{workload.tokens}-{workload.cached}x{heads}"
        return heads if workload.scope == "layer" else f"{workload.tokens}x{heads}"
    dims = "-".join(map(str, workload.dims))
    return dims if workload.depth == 1 else f"{workload.tokens}x{dims}"


def is_held_out(workload: Workload) -> bool:
    """Whether the fit must not see this workload.

    A checksum picks one shape in three, so the choice is the same on every GPU and in every table, and can't
    depend on the errors.
    """
    names = (shape_of(workload), *([_heads_of(workload)] if workload.decoder else []))
    return any(zlib.crc32(name.encode()) % ONE_IN == 0 for name in names)


def checksum_of(workload: Workload, latency_us: float) -> str:
    """Returns a checksum of a measured row, which tells it from a later measurement of the same case."""
    return f"{zlib.crc32(f'{shape_of(workload)} {workload.tokens} {float(latency_us)}'.encode()):08x}"


def was_fitted(workload: Workload, latency_us: float, seen: MeasuredRange | None) -> bool:
    """Whether this very row went into a system's fit, or that of a system that it builds on."""
    if seen is None or shape_of(workload) not in seen.fitted_shapes:
        return False
    return any(mark in seen.fitted_rows for mark in (checksum_of(workload, latency_us), EVERY_ROW))


def _heads_of(workload: Workload) -> str:
    """Names a decoder by its attention, such as `32/8x128` for 32 heads of 128 values on 8 KV heads.

    A decoder with experts is named by its experts instead.
    """
    assert workload.decoder is not None
    if isinstance(mlp := workload.decoder.layers[-1].mlp, ExpertMlp):
        return f"{mlp.top_k}/{mlp.experts} of {workload.decoder.hidden}"
    attention = workload.decoder.layers[0].attention
    if isinstance(attention, GroupedHeads):
        return f"{attention.heads}/{attention.kv_heads}x{attention.head_dim}"
    if isinstance(attention, DeltaHeads):
        return f"{attention.heads}/{attention.key_heads}x{attention.key_dim} linear"
    return f"{attention.heads}/{attention.kv_rank}"
