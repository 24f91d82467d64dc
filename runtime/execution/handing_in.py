"""Copies a caller's tensor from the first GPU to wherever a plan reads its input."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ctaflow.runtime.cuda.handles import Matrix
from ctaflow.runtime.launchers.buffers import Buffers
from ctaflow.sim.geometry import Share, Span
from ctaflow.sim.ops.regions import Region


class ShardView(NamedTuple):
    """A shard of the input or the output, with a view of the buffer in which its device holds it."""

    device: int
    rows: Span
    columns: Span
    view: Matrix


def shard_views(buffers: Buffers, regions: Iterable[Region], tokens: int) -> list[ShardView]:
    """Returns the regions' shards in a run on `tokens` rows, without the empty ones."""
    held = ((region, region.share.rows(tokens)) for region in regions)
    return [
        ShardView(r.device, rows, r.columns, buffers.view(r, rows, tokens)) for r, rows in held if rows.size
    ]


class Scatter:
    """Divides the copying of an input between the caller and the ranks, so each value leaves the caller once.

    The caller gives each replica only a share of the rows, and its rank forwards that to the other replicas.
    That takes less than the time of two whole copies, where the caller alone would take one for each replica.
    """

    def __init__(self, shards: Sequence[ShardView], *, in_ranks: bool) -> None:
        others = [shard for shard in shards if shard.device and in_ranks]
        self._replicas = others if len(others) > len({(s.rows, s.columns) for s in others}) == 1 else []
        self.sent = [shard for shard in shards if shard not in self._replicas]
        """The shards that the caller fills."""
        for index, shard in enumerate(self._replicas):
            if (rows := self._share(index)).size:
                self.sent.append(
                    shard._replace(rows=rows.shifted(shard.rows.start), view=shard.view.cut(rows))
                )

    @property
    def is_forwarded(self) -> bool:
        return bool(self._replicas)

    def forwards(self, device: int) -> list[tuple[Matrix, Matrix]]:
        """Returns the target and the source of each copy that a device's rank makes."""
        for index, own in enumerate(self._replicas):
            if own.device == device and (rows := self._share(index)).size:
                # Each rank sends to its neighbour first, so that they don't all write to one GPU at once.
                others = (*self._replicas[index + 1 :], *self._replicas[:index])
                return [(other.view.cut(rows), own.view.cut(rows)) for other in others]
        return []

    def _share(self, index: int) -> Span:
        return Share(index, len(self._replicas)).rows(self._replicas[index].rows.size)
