"""Quantised operands: the node that makes them, their scales, and how they are dequantised.

A quantised value stands for itself times its scale. Dynamic scales, which are found at run time, are a tensor
beside that of the values. Static scales, and the scales of weights, are weights.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from math import gcd
from typing import Self

import numpy as np

from ctaflow.sim.arrays import Floats, ceil_div
from ctaflow.sim.geometry import Span
from ctaflow.sim.graph.node import Fetch, Node
from ctaflow.sim.graph.tensors import BF16, FP4, FP8, FP8_BLOCK, FP32, ElementType, Part, Tensor, Weight

Operand = tuple[Tensor, ...]
"""A linear layer's input: its values, and then their scales if each block of values has one."""


@dataclass(frozen=True, kw_only=True)
class Quantise(Node):
    """Quantises a BF16 tensor. Its outputs are an `Operand`."""

    @classmethod
    def of(cls, name: str, x: Tensor, dtype: ElementType, **fields: object) -> Self:
        """Makes the node that quantises `x` to `dtype` for the linear layer called `name`."""
        values = Tensor(f"{x.name} {dtype.name}", x.axis, dtype, x.parts)
        outputs: Operand = (replace(values, fixed_scale=f"{name}.input_scale"),)
        if dtype.block:
            (part,) = x.parts
            common = gcd(part.width, dtype.block)
            per_block = Part(width=part.width // common, group=dtype.block // common)
            outputs = (values, Tensor(f"{values.name} scales", x.axis, _scale_type(dtype), (per_block,)))
        return cls(name=f"quantise for {name}", inputs=(x,), outputs=outputs, **fields)

    @property
    def weights(self) -> tuple[Weight, ...]:
        return fixed_scale(self.outputs[0])

    def compute(self, inputs: Sequence[Floats], fetch: Fetch, rows: Span) -> Sequence[Floats]:
        x, dtype = inputs[0], self.outputs[0].dtype
        if not dtype.block:
            return [rounded(x / fetch(*fixed_scale(self.outputs[0])), dtype)]
        values, scales = _with_block_scales(x, dtype)
        return [values, np.pad(scales, ((0, 0), (0, self.outputs[1].width - scales.shape[1])))]

    def fits(self, tile_columns: int) -> bool:
        """Whether a tile of this width holds whole blocks, so that its epilogue can find their scales."""
        return tile_columns % (self.outputs[0].dtype.block or 1) == 0


def operand(name: str, x: Tensor, dtype: ElementType) -> tuple[tuple[Node, ...], Operand]:
    """Returns the nodes that quantise `x` for the linear layer `name`, if any, and the resulting operand."""
    if dtype == BF16:
        return (), (x,)
    node = Quantise.of(name, x, dtype)
    return (node,), node.outputs


def widened(tensor: Tensor, arrays: Sequence[Floats], fetch: Fetch) -> Floats:
    """Dequantises an operand, given the arrays of its values and of any block scales."""
    if tensor.fixed_scale:
        return arrays[0] * fetch(*fixed_scale(tensor))
    if tensor.dtype.block:
        return arrays[0] * np.repeat(arrays[1], tensor.dtype.block, axis=1)[:, : tensor.width]
    return arrays[0]


def requantised(x: Floats, dtype: ElementType) -> Floats:
    """Quantises and dequantises a value that stays within a node. A static scale is taken to be 1."""
    if not dtype.block:
        return x if dtype == BF16 else rounded(x, dtype)
    values, scales = _with_block_scales(x, dtype)
    return values * np.repeat(scales, dtype.block, axis=1)[:, : x.shape[1]]


def with_scales(matrices: Sequence[Weight]) -> tuple[Weight, ...]:
    return (*matrices, *(scales for matrix in matrices for scales in _scales_of(matrix)))


def fetch_widened(matrix: Weight, fetch: Fetch) -> Floats:
    """Returns a slice of a matrix, dequantised."""
    values = fetch(matrix)
    for scales in _scales_of(matrix):
        sides = zip(matrix.spans, _weight_block(matrix), scales.spans, strict=True)
        blocks = np.ix_(*(np.arange(*span) // size - first for span, size, (first, _) in sides))
        values = values * fetch(scales)[blocks]
    return values


def rounded(x: Floats, dtype: ElementType) -> Floats:
    """Rounds to the nearest E2M1 or E4M3 number, with ties to even, and saturates at the largest."""
    fraction_bits, least_exponent = (1, 0) if dtype == FP4 else (3, -6)
    spacing = np.ldexp(np.ones_like(x), np.maximum(np.frexp(x)[1] - 1, least_exponent) - fraction_bits)
    nearest: Floats = np.clip(np.rint(x / spacing) * spacing, -_largest(dtype), _largest(dtype))
    return nearest


def in_blocks(x: Floats, size: int) -> Floats:
    """Cuts each row into blocks of `size` along a new third axis. Zeros fill the last block."""
    padded = np.pad(x, ((0, 0), (0, -x.shape[1] % size)))
    return padded.reshape(len(x), padded.shape[1] // size, size)


def _largest(dtype: ElementType) -> float:
    return 6.0 if dtype == FP4 else 448.0


def _scale_type(dtype: ElementType) -> ElementType:
    return {1.0: FP8, 4.0: FP32}.get(dtype.scale_bytes, ElementType("scale", dtype.scale_bytes))


def _with_block_scales(x: Floats, dtype: ElementType) -> tuple[Floats, Floats]:
    """Returns quantised values and their scales, which put each block's largest at the top of the range."""
    scales = in_blocks(abs(x), dtype.block).max(axis=2) / _largest(dtype)
    if dtype == FP4:
        scales = rounded(scales, FP8)
    divisors = np.repeat(np.where(scales == 0, 1, scales), dtype.block, axis=1)[:, : x.shape[1]]
    return rounded(x / divisors, dtype), scales


def fixed_scale(tensor: Tensor) -> tuple[Weight, ...]:
    return (Weight(tensor.fixed_scale, "quantisation", (1,), (Span(0, 1),)),) if tensor.fixed_scale else ()


def _weight_block(matrix: Weight) -> tuple[int, ...]:
    """Returns the shape of the block of a matrix that shares one scale."""
    dtype, stacked = matrix.dtype, (1,) * (len(matrix.shape) - 2)
    return (*stacked, dtype.block if dtype == FP8_BLOCK else 1, dtype.block or matrix.shape[-1])


def _scales_of(matrix: Weight) -> Iterator[Weight]:
    """Yields a quantised matrix's scales, named as in checkpoints. A BF16 matrix has none."""
    if matrix.dtype != BF16:
        block = _weight_block(matrix)
        yield Weight(
            f"{matrix.name}_scale{'_inv' * (matrix.dtype == FP8_BLOCK)}",
            "quantisation",
            tuple(map(ceil_div, matrix.shape, block)),
            tuple(Part(group=size).columns(span) for span, size in zip(matrix.spans, block, strict=True)),
            _scale_type(matrix.dtype),
        )
