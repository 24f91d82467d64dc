"""What is computed: a chain of layers on a number of tokens."""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import NDArray

from ctaflow.sim import limits
from ctaflow.sim.arrays import Ints
from ctaflow.sim.errors import InputError, LimitError, check_choice, check_count, store_count

Activation = Literal["none", "relu", "gelu", "swiglu", "geglu"]
NormKind = Literal["none", "rms", "layer"]
Dtype = Literal["bf16", "fp8"]

GATED = ("swiglu", "geglu")
WIDTH_STEP = 8
"""TMA wants rows to start on 16 bytes, which is eight BF16 values."""
_MAX_SHARED_BYTES = 226 * 1024
"""What an SM offers a CTA, less a little for the protocol."""


@dataclass(frozen=True)
class Layer:
    """`activation(x @ weight.T + bias)`. A gated layer holds a gate and an up projection."""

    inputs: int
    outputs: int
    activation: Activation
    bias: bool

    @property
    def projections(self) -> int:
        return 2 if self.activation in GATED else 1

    @property
    def weights(self) -> int:
        return self.inputs * self.outputs * self.projections


@dataclass(frozen=True, kw_only=True, eq=False)
class UserKernel:
    """A CUDA kernel of the user's that runs on a layer's output and keeps its shape."""

    name: str
    """The `extern "C"` entry point in `source`."""
    after_layer: int
    cta_us: float
    """The time that one SM takes for one tile, which is all that the models know of the kernel."""
    tile_rows: int
    tile_columns: int | None = None
    """None for whole rows."""
    reads: Callable[[Ints], Ints] | None = None
    """Maps the boxes that tiles write to the boxes that they read; by default the same boxes.

    A box is a row of (first row, row past the last, first column, column past the last).
    """
    source: str = field(default="", repr=False)
    threads: int = 256
    shared_bytes: int = 0
    """Dynamic shared memory."""
    arguments: tuple[NDArray[Any] | np.generic, ...] = field(default=(), repr=False)
    """Its own, such as a norm's weights. An array is copied to the GPU, and arrives as a pointer."""
    reference: Callable[[NDArray[np.float64]], NDArray[np.float64]] | None = None
    """What it computes of the whole input, in NumPy, so that a run can be checked."""

    def __post_init__(self) -> None:
        check_count("tile_rows", self.tile_rows, limits.MAX_TOKENS)
        check_count("threads", self.threads, 1024)
        if self.tile_columns is not None:
            check_count("tile_columns", self.tile_columns, limits.MAX_WIDTH)
        if not (math.isfinite(self.cta_us) and self.cta_us > 0):
            raise InputError(f"cta_us must be a positive time, not {self.cta_us!r}")
        if not (self.name.isidentifier() and self.name.isascii()):
            raise InputError(f"a kernel's name must be that of its C function, not {self.name!r}")
        for what, value, step in (
            ("threads", self.threads, 32),
            ("tile_columns", self.tile_columns, WIDTH_STEP),
        ):
            if value and value % step:
                raise InputError(f"{what} of kernel {self.name!r} must be a multiple of {step}, not {value}")
        if self.shared_bytes:
            check_count("shared_bytes", self.shared_bytes, _MAX_SHARED_BYTES)
        if not isinstance(self.arguments, tuple | list) or not all(
            isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject
            for value in self.arguments
        ):
            raise InputError(
                f"arguments of kernel {self.name!r} must be a tuple of NumPy arrays and NumPy scalars, "
                "such as (weights, np.float32(1e-6)), as their types say how the kernel gets them"
            )


@dataclass(frozen=True)
class Workload:
    """`blocks` times over: a norm, the layers of `dims`, and a residual. The default is the paper's."""

    tokens: int = 16384
    dims: tuple[int, ...] = (8192, 8192, 8192)
    activation: Activation = "none"
    """Follows the first layer of each pair."""
    _: KW_ONLY
    bias: bool = False
    norm: NormKind = "none"
    residual: bool = False
    blocks: int = 1
    dtype: Dtype = "bf16"
    kernels: tuple[UserKernel, ...] = ()
    model: str | None = None
    """The config, folder or hub name that the shapes were read from."""
    notes: tuple[str, ...] = ()
    """What a reader of a result must know about how the shapes were read."""

    def __post_init__(self) -> None:
        if isinstance(self.dims, str):
            raise InputError(f"dims must be a sequence of widths, such as (768, 3072), not {self.dims!r}")
        dims = tuple(check_count("a width in dims", width, limits.MAX_WIDTH) for width in self.dims)
        object.__setattr__(self, "dims", dims)
        object.__setattr__(self, "kernels", tuple(self.kernels))
        store_count(self, "tokens", limits.MAX_TOKENS)
        store_count(self, "blocks", limits.MAX_BLOCKS)
        check_choice("activation", self.activation, get_args(Activation))
        check_choice("norm", self.norm, get_args(NormKind))
        check_choice("dtype", self.dtype, get_args(Dtype))
        self._check_dims()
        for kernel in self.kernels:
            if kernel.after_layer not in range(self.depth):
                raise InputError(
                    f"kernel {kernel.name!r} follows layer {kernel.after_layer}, "
                    f"but the layers are numbered 0 to {self.depth - 1}"
                )

    def _check_dims(self) -> None:
        if len(self.dims) < 2:
            raise InputError("dims needs at least two widths, such as 8192-8192 for one layer")
        if self.depth > limits.MAX_LAYERS:
            raise LimitError(f"dims has {self.depth:,} layers, past the limit of {limits.MAX_LAYERS}")
        for width in self.dims:
            if width % WIDTH_STEP:
                raise InputError(
                    f"the width {width} in dims is not a multiple of {WIDTH_STEP}; "
                    f"pad it to {width + -width % WIDTH_STEP}"
                )
        if (self.residual or self.blocks > 1) and self.dims[0] != self.dims[-1]:
            raise InputError(
                "a residual or a stack of blocks needs dims to end at the width that it starts with, "
                f"not to go from {self.dims[0]} to {self.dims[-1]}"
            )

    @property
    def depth(self) -> int:
        """Layers in one block."""
        return len(self.dims) - 1

    @cached_property
    def layers(self) -> tuple[Layer, ...]:
        """Every layer of every block, in order."""
        block = tuple(
            Layer(inputs, outputs, "none" if index % 2 else self.activation, self.bias)
            for index, (inputs, outputs) in enumerate(pairwise(self.dims))
        )
        return block * self.blocks

    @property
    def element_bytes(self) -> int:
        """Of weights and of the activations between layers."""
        return 1 if self.dtype == "fp8" else 2

    @property
    def flop(self) -> int:
        return 2 * self.tokens * sum(layer.weights for layer in self.layers)
