"""Which measured shapes the fit never sees."""

import zlib

from ctaflow.sim.graph.decoder_spec import ExpertMlp, GroupedHeads
from ctaflow.sim.graph.workload import Workload
from ctaflow.sim.hardware.records import EVERY_ROW, MeasuredRange

ONE_IN = 3


def shape_of(workload: Workload) -> str:
    """A lone layer is one shape at all token counts, since a GEMM of 1025 rows gives away that of 1024.

    So are a decoder's layers. They are named by their heads, which holds out their attention's rows with
    them. Chains and whole prefills were measured at few widths, so their shape includes the token count.
    """
    if workload.decoder:
        heads = _heads_of(workload)
        return heads if workload.scope == "layer" else f"{workload.tokens}x{heads}"
    dims = "-".join(map(str, workload.dims))
    return dims if workload.depth == 1 else f"{workload.tokens}x{dims}"


def is_held_out(workload: Workload) -> bool:
    """One shape in three, by a checksum: the same on every GPU, in every table and whatever the errors."""
    names = (shape_of(workload), *([_heads_of(workload)] if workload.decoder else []))
    return any(zlib.crc32(name.encode()) % ONE_IN == 0 for name in names)


def checksum_of(workload: Workload, latency_us: float) -> str:
    """Tells a row from a later measurement of the same case."""
    return f"{zlib.crc32(f'{shape_of(workload)} {workload.tokens} {float(latency_us)}'.encode()):08x}"


def was_fitted(workload: Workload, latency_us: float, seen: MeasuredRange | None) -> bool:
    """Whether this very row went into a system's fit, or that of a system that it builds on."""
    if seen is None or shape_of(workload) not in seen.fitted_shapes:
        return False
    return any(mark in seen.fitted_rows for mark in (checksum_of(workload, latency_us), EVERY_ROW))


def _heads_of(workload: Workload) -> str:
    """As `32/8x128`, for 32 heads of 128 values that share 8 keys. A model with experts is named by those."""
    assert workload.decoder is not None
    if isinstance(mlp := workload.decoder.layers[-1].mlp, ExpertMlp):
        return f"{mlp.top_k}/{mlp.experts} of {workload.decoder.hidden}"
    attention = workload.decoder.layers[0].attention
    if isinstance(attention, GroupedHeads):
        return f"{attention.heads}/{attention.kv_heads}x{attention.head_dim}"
    return f"{attention.heads}/{attention.kv_rank}"
