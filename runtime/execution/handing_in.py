"""Copies a caller's tensor from the first GPU to wherever a plan reads its input."""

from collections.abc import Sequence
from typing import NamedTuple

from ctaflow.runtime.cuda.devices import home_stream
from ctaflow.runtime.cuda.driver import Driver
from ctaflow.runtime.cuda.handles import Enqueue, Matrix, Stream
from ctaflow.runtime.execution.runs import Branches
from ctaflow.sim.geometry import Share, Span


class ShardView(NamedTuple):
    """A shard of the input or the output, with a view of the buffer in which its device holds it."""

    device: int
    rows: Span
    columns: Span
    view: Matrix


class InputCopies:
    """Copies the input to all its shards, so that each value leaves the first GPU only once.

    Replicas on other GPUs are filled by a scatter and then an all-gather. That takes less than the time of
    two whole copies, where copying to each replica in turn would take one for each.
    """

    def __init__(self, driver: Driver, gpu: int, pieces: Sequence[ShardView]) -> None:
        remote = [piece for piece in pieces if piece.view.memory.gpu not in (gpu, None)]
        replicas = remote if len({(piece.rows, piece.columns) for piece in remote}) == 1 else []
        self._driver, self._sent = driver, [piece for piece in pieces if piece not in replicas]
        self._forwards: list[Enqueue] = []
        streams = [home_stream(driver, piece.view.memory.gpu or 0) for piece in replicas]
        for index, (piece, stream) in enumerate(zip(replicas, streams, strict=True)):
            if (share := Share(index, len(replicas)).rows(piece.rows.size)).size:
                own = piece.view.cut(share)
                self._sent.append(piece._replace(rows=share.shifted(piece.rows.start), view=own))
                # Each GPU sends to its neighbour first, so that they don't all write to the same GPU at once.
                others = (*replicas[index + 1 :], *replicas[:index])
                self._forwards += [driver.copy(stream, other.view.cut(share), own) for other in others]
        self._branches, self._scattered = Branches(driver, streams), driver.event(gpu)

    def enqueue(self, stream: Stream, source: Matrix) -> None:
        for piece in self._sent:
            self._driver.copy(stream, piece.view, source.cut(piece.rows, piece.columns))()
        if self._forwards:
            self._branches.run(stream, self._scattered, self._forward)

    def _forward(self) -> None:
        for copy in self._forwards:
            copy()
