"""Says where a plan's shards would break the blocks of scales that a model is published with."""

from collections.abc import Iterator, Sequence

from ctaflow.sim.graph.tensors import FP8, FP8_BLOCK
from ctaflow.sim.plan.plan import Plan


def broken_blocks(plans: Sequence[Plan]) -> Iterator[str]:
    """Yields a note if a shard cuts through a block of weights that share a scale as published.

    Only `fp8` can do that, since `fp8_block` is always cut between blocks.
    """
    if plans[0].workload.published_dtype != "fp8_block":
        return
    matrices = (w for plan in plans for op in plan.operations.values() for w in op.weights if w.dtype == FP8)
    sides = (side for matrix in matrices for side in zip(matrix.spans[-2:], matrix.shape[-2:], strict=True))
    if shard := next(
        (span for span, size in sides if span.stop < size and span.stop % FP8_BLOCK.block), None
    ):
        yield (
            f"A shard of {shard.size} breaks the blocks of {FP8_BLOCK.block} that share a scale in this "
            "model's published weights, so those can't be loaded like this. Use fewer devices, or dtype "
            "fp8_block, which shards unevenly."
        )
