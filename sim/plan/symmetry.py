"""Folds the equal ranks of each TP group into one, which speeds up the models by the size of the group.

Such ranks launch the same kernels on the same shapes, and meet at every sum. So they keep the same time, and
the first one can stand for all. Under async TP each rank has other rows, but is otherwise like the first, so
that rank's nth copy to a peer also stands for its nth copy from one.
"""

from dataclasses import replace

from ctaflow.sim.plan.placement import Placed, Placement, Shard


def folded(placement: Placement, size: int) -> Placement | None:
    """Returns the placement with only the first of each `size` ranks, or None if the ranks differ."""
    if not all(_has_equal_ranks(placed, size) for section in placement.sections for placed in section.placed):
        return None

    def first_ranks(shards: tuple[Shard, ...]) -> tuple[Shard, ...]:
        return tuple(shard for shard in shards if shard.device % size == 0)

    sections = (
        replace(
            section, placed=tuple(replace(each, shards=first_ranks(each.shards)) for each in section.placed)
        )
        for section in placement.sections
    )
    return Placement(first_ranks(placement.inputs), tuple(sections), size)


def _has_equal_ranks(placed: Placed, size: int) -> bool:
    """Whether all `size` ranks of each TP group compute as many rows, on shards of the same size.

    Ranks differ if the output must go to set devices. The logits' shards aren't compared, since only one row
    of each request goes through them.
    """
    is_tail = placed.nodes[-1].outputs[0].last_row
    shapes = {
        shard.device: (shard.share.fraction, is_tail or [(axis, span.size) for axis, span in shard.cuts])
        for shard in placed.shards
    }
    groups = {device - device % size for device in shapes}
    return not placed.result and all(
        shapes.get(first + rank) == shapes.get(first) for first in groups for rank in range(size)
    )
