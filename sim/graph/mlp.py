"""The Graph of a stack of MLP blocks."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache

from ctaflow.sim.graph.elementwise import GATED, Activation, ActivationKind, Add, Norm, NormKind
from ctaflow.sim.graph.graph import Graph
from ctaflow.sim.graph.linear import Bias, Linear
from ctaflow.sim.graph.node import Node
from ctaflow.sim.graph.precision import LinearType
from ctaflow.sim.graph.quantise import operand
from ctaflow.sim.graph.tensors import INPUT, Axis, Part, Tensor
from ctaflow.sim.graph.user import UserKernel, UserNode


@lru_cache(maxsize=64)
def mlp_graph(
    dims: tuple[int, ...],
    activation: ActivationKind,
    *,
    bias: bool,
    norm: NormKind,
    residual: bool,
    blocks: int,
    dtype: LinearType,
    kernels: tuple[UserKernel, ...],
) -> Graph:
    """Returns the stack's Graph.

    Layer i, counted through all blocks, has the weights `layer i`, and also `layer i gate` if it is gated.
    """

    def block(index: int, source: Tensor) -> Iterator[Node]:
        x = source
        if norm != "none":
            x = replace(source, name="normed")
            yield Norm(name=f"norm {index}", inputs=(source,), outputs=(x,), kind=norm)
        for position, width in enumerate(dims[1:]):
            # Outputs alternate between two names, as the next block still reads one as its residual.
            last = "output" if (blocks - index) % 2 else "stream"
            name = last if position == len(dims) - 2 else f"hidden {position}"
            users = [kernel for kernel in kernels if kernel.after_layer == position]
            names = [*(f"{user.name} {position}.{turn} input" for turn, user in enumerate(users)), name]
            y, *later = (Tensor(each, Axis(name, width, dtype.operand.step)) for each in names)
            number = index * (len(dims) - 1) + position
            yield from _layer(number, x, y, "none" if position % 2 else activation, bias, dtype)
            x = y
            for user, result in zip(users, later, strict=True):
                yield UserNode(name=user.name, inputs=(x,), outputs=(result,), kernel=user)
                x = result
        if residual:
            yield Add(name=f"residual {index}", inputs=(x, replace(source, axis=x.axis)), outputs=(x,))

    stack = [tuple(block(0, Tensor(INPUT, Axis("input", dims[0], dtype.operand.step))))]
    for index in range(1, blocks):
        stack.append(tuple(block(index, stack[-1][-1].outputs[0])))
    return Graph(tuple(stack))


def _layer(
    number: int, x: Tensor, y: Tensor, activation: ActivationKind, bias: bool, dtype: LinearType
) -> Iterator[Node]:
    name = f"layer {number}"
    product = replace(y, parts=(Part(name),))
    if activation in GATED:
        product = replace(y, name=f"{y.name} product", parts=(Part(f"{name} gate"), Part(name)))
    (quantising, narrow), stored = operand(name, x, dtype.operand), (dtype.stored,) * len(product.parts)
    yield from (*quantising, Linear(name=name, inputs=narrow, outputs=(product,), stored=stored))
    if bias:
        yield Bias(name=f"bias {number}", inputs=(product,), outputs=(product,))
    if activation != "none":
        yield Activation(name=f"activation {number}", inputs=(product,), outputs=(y,), kind=activation)
