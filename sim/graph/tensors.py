"""Activations and weights: their shapes and types, and how a shard of each is cut."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import Literal, NamedTuple

from ctaflow.sim.arrays import ceil_div
from ctaflow.sim.geometry import Span

INPUT = "input"
"""The name of the tensor that a caller supplies."""
WIDTH_STEP = 8
"""TMA wants rows to start on 16 bytes, which is eight BF16 values."""


class ElementType(NamedTuple):
    name: str
    itemsize: float
    block: int = 0
    """The values of a row that share a scale, if scales are found as it runs."""

    @property
    def step(self) -> int:
        """A shard of an operand starts on 16 bytes, for TMA, and breaks no block."""
        return max(int(16 / self.itemsize), self.block)


BF16, FP32, INT32 = ElementType("bf16", 2), ElementType("fp32", 4), ElementType("int32", 4)
FP8, FP8_BLOCK, FP4 = ElementType("fp8", 1), ElementType("fp8_block", 1, 128), ElementType("fp4", 0.5, 16)

Dtype = Literal["bf16", "fp8", "fp8_block", "fp4"]
OPERAND_TYPES: Mapping[Dtype, ElementType] = {"bf16": BF16, "fp8": FP8, "fp8_block": FP8_BLOCK, "fp4": FP4}


class Axis(NamedTuple):
    """What a tensor's columns are counted in, and so may be sharded by. Tensors with one axis shard alike."""

    name: str
    size: int
    step: int = WIDTH_STEP
    """A shard starts at a multiple of this."""
    group: int = 1
    """Neighbours that share something, as heads do their keys. A shard has whole groups, or part of one."""

    @property
    def whole(self) -> Span:
        return Span(0, self.size)


class Part(NamedTuple):
    """One of the tensors that lie side by side in a merged one, such as the gate beside the up projection."""

    name: str = ""
    width: int = 1
    group: int = 1
    """It has `width` columns for every `group` steps along the axis."""

    def columns(self, span: Span) -> Span:
        return Span(span.start // self.group * self.width, ceil_div(span.stop, self.group) * self.width)


@dataclass(frozen=True)
class Tensor:
    """A row for each token. Its name is a variable's: a later node may write it again."""

    name: str
    axis: Axis
    dtype: ElementType = BF16
    parts: tuple[Part, ...] = (Part(),)
    cut: Span | None = None
    """Of the axis, if this is a shard."""
    last_row: bool = False
    """Whether it has only the last token's row."""
    cached: bool = False
    """Whether it is part of the KV cache, and so outlasts its layer."""
    fixed_scale: str = ""
    """The name of the weight that all its values are to be multiplied by."""

    def shard(self, axis: Axis, span: Span) -> "Tensor":
        return replace(self, cut=span) if axis == self.axis and span != axis.whole else self

    @cached_property
    def part_columns(self) -> tuple[Span, ...]:
        """The columns that it has of each part."""
        return tuple(part.columns(self.cut or self.axis.whole) for part in self.parts)

    @cached_property
    def columns(self) -> Span:
        """A shard holds its columns of each part in turn."""
        return Span(*map(sum, zip(*self.part_columns, strict=True)))

    @property
    def width(self) -> int:
        return int(self.columns.size)

    @property
    def whole_width(self) -> int:
        return sum(part.columns(self.axis.whole).size for part in self.parts)


class Weight(NamedTuple):
    """A named parameter, or the slice of one that a shard holds."""

    name: str
    kind: Literal["matrix", "table", "bias", "scale", "experts", "quantisation"]
    """`scale` is a norm's, `experts` a stack of matrices, and `quantisation` the scales of narrow values."""
    shape: tuple[int, ...]
    """Of the whole. A matrix is (outputs, inputs), as in `torch.nn.Linear`."""
    spans: tuple[Span, ...]
    dtype: ElementType = FP32

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(slice(*map(int, span)) for span in self.spans)

    @property
    def size(self) -> int:
        return int(prod(span.size for span in self.spans))

    @property
    def nbytes(self) -> int:
        return int(self.size * self.dtype.itemsize)
