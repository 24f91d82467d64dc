"""Launches our attention kernel by itself, between the vendor's kernels, for a step of any requests.

On Hopper, cuDNN's ragged attention is far slower than its attention for exact shapes, which is the one that
the models predict and that engines match. Ours takes any requests at about that speed.
"""

import functools

import numpy as np

from ctaflow.runtime.cuda.build import build
from ctaflow.runtime.cuda.driver import Driver
from ctaflow.runtime.cuda.handles import Enqueue, Memory
from ctaflow.runtime.launchers.launcher import Bind, Call, Context
from ctaflow.runtime.launchers.stages.attention import attention_kernel
from ctaflow.runtime.launchers.stages.kernel import Operands
from ctaflow.runtime.launchers.stages.structs import COUNTERS, STAGE, pack
from ctaflow.sim.geometry import ALL_ROWS, Span
from ctaflow.sim.graph.attention import Attention
from ctaflow.sim.ops.attention import BLOCK, HEAD_DIMS, CudnnAttention, TiledAttention

_FEW_ROWS = 16
"""Up to this many rows of tiles, the longest tiles of all heads go first, as there are only a few waves."""


def can_stand_in(context: Context, op: CudnnAttention) -> bool:
    """Whether our kernel exists for this GPU and these heads, and every launch starts at a row of tiles."""
    node = op.anchor(Attention)
    return (
        context.driver.gpus()[context.gpu].capability[0] == 9
        and node.head_dim == node.value_dim in HEAD_DIMS
        and op.share == ALL_ROWS
        and all((phase.chunk_rows or 0) % BLOCK == 0 for phase in context.plan.phases)
    )


def load_lone_attention(context: Context, op: CudnnAttention) -> Bind:
    driver, sms, shared = context.driver, context.plan.devices[op.device].sms, context.library(_Queues)
    same = {name: getattr(op, name) for name in ("name", "device", "sources", "targets", "nodes")}
    tiled = TiledAttention(**same, kernel="tuned", sms=sms, band=1, release="band")
    kernel = attention_kernel(tiled, driver.gpus()[context.gpu])
    function = driver.kernel(context.gpu, build(kernel.source).cubin, kernel.entry, kernel.shared_bytes)
    pack_arguments = kernel.load(context)

    def bind(call: Call) -> list[Enqueue]:
        rows, counters = int(tiled.grid_rows(call.rows)), shared.counters(call.stream).address
        count, order = (
            rows * tiled.grid_columns,
            shared.order(context.gpu, tiled, call.rows.start // BLOCK, rows),
        )
        addresses = {"counters": counters, "tickets": counters + COUNTERS.itemsize, "order": order.address}
        stage = pack(STAGE, addresses | {"tile_count": count, "prefilled": 1, "static_rounds": 1})
        operands = Operands(call, *context.views(op, call._replace(rows=Span(0, call.rows.stop))), None)
        arguments = [stage, *pack_arguments(operands)]
        return [driver.launch(call.stream, function, min(count, sms), kernel.threads, arguments)]

    return bind


class _Queues:
    """Holds each stream's counters and ticket, and the order of the tiles for each shape of launch."""

    def __init__(self, driver: Driver) -> None:
        self._driver, self._orders = driver, dict[tuple[int, ...], Memory]()
        zeros = np.zeros(COUNTERS.itemsize + 4, np.uint8)
        self.counters = functools.cache(lambda stream: driver.upload(stream.gpu, zeros))

    def order(self, gpu: int, op: TiledAttention, top: int, rows: int) -> Memory:
        if (key := (op.grid_columns, top, rows)) not in self._orders:
            tiles = op.order(rows, band=rows) if rows > _FEW_ROWS else np.arange(rows * op.grid_columns)[::-1]
            tiles = tiles + top * op.grid_columns
            self._orders[key] = self._driver.upload(gpu, tiles.astype(np.int32))
        return self._orders[key]
