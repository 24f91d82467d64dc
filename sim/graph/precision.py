"""The types of a decoder's linear layers and of its KV cache.

A checkpoint chooses a type module by module. For each module two things matter: what the tensor cores
multiply, which sets the peak, and how the weights are stored, which sets the memory and the traffic.
"""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from ctaflow.sim.graph.tensors import BF16, FP4, FP8, FP8_BLOCK, Dtype, ElementType

KvDtype = Literal["bf16", "fp8"]
MXFP4, MXFP8 = ElementType("mxfp4", 0.5, 32, 1), ElementType("mxfp8", 1, 32, 1)


def integers(bits: float, group: int = 128, *, zero_points: bool = False) -> ElementType:
    """Returns the type of integer weights with a 16-bit scale for each `group`, or for each row if 0."""
    return ElementType(f"int{bits:g}", bits / 8, group, 2 + zero_points * bits / 8)


class LinearType(NamedTuple):
    operand: ElementType = BF16
    """What the tensor cores multiply. The layer's input is quantised to this type."""
    stored: ElementType = BF16
    """How the weights lie in memory."""

    @property
    def widens(self) -> bool:
        """Whether the kernel has to dequantise the weights before it multiplies them."""
        return self.stored.itemsize < self.operand.itemsize

    @property
    def dtype(self) -> Dtype:
        """The nearest of the types that users can name."""
        if not self.widens:
            return next(name for name, each in LINEAR_TYPES.items() if each.operand == self.operand)
        return "w4a8" if self.operand != BF16 else "w4a16" if self.stored.itemsize < 0.75 else "w8a16"


LINEAR_TYPES: Mapping[Dtype, LinearType] = {
    "bf16": LinearType(),
    "fp8": LinearType(FP8, FP8),
    "fp8_block": LinearType(FP8_BLOCK, FP8_BLOCK),
    "fp4": LinearType(FP4, FP4),
    "w4a16": LinearType(BF16, integers(4)),
    "w8a16": LinearType(BF16, integers(8, 0)),
    "w4a8": LinearType(FP8, integers(4)),
}


class LayerTypes(NamedTuple):
    """The type of each projection in one decoder layer."""

    usual: LinearType = LinearType()
    others: tuple[tuple[str, LinearType], ...] = ()
    """The projections that differ, by their names within the layer, such as `self_attn.o_proj`."""

    def of(self, projection: str) -> LinearType:
        return dict(self.others).get(projection, self.usual)

    @property
    def distinct(self) -> set[LinearType]:
        return {self.usual, *(each for _, each in self.others)}


class Precision(NamedTuple):
    """How a workload departs from the types that its checkpoint states."""

    dtype: Dtype
    published: Dtype
    kv_dtype: KvDtype
    least_operand_bytes: float = 0
    """Narrower operands than this are multiplied in BF16, because the GPU lacks tensor cores for them."""

    @property
    def cache(self) -> ElementType:
        return LINEAR_TYPES[self.kv_dtype].stored

    def applied(self, stated: LinearType) -> LinearType:
        """Returns the type in effect for a module that the checkpoint gives the type `stated`.

        Another `dtype` than the checkpoint's holds for every module, unless it only changes how weights of
        the same size are multiplied. So `w4a16` leaves an FP4 checkpoint's BF16 modules as they are.
        """
        asked, published = LINEAR_TYPES[self.dtype], LINEAR_TYPES[self.published]
        size = asked.stored.itemsize
        if self.dtype == self.published:
            chosen = stated
        elif size != published.stored.itemsize or not (asked.widens or published.widens):
            chosen = asked
        elif stated.stored.itemsize != size:
            chosen = stated
        else:
            chosen = asked._replace(stored=stated.stored) if asked.widens else asked
        return chosen._replace(operand=BF16) if chosen.operand.itemsize < self.least_operand_bytes else chosen
