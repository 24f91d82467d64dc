"""A user's own kernel: its description, and its node."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ctaflow.sim import limits
from ctaflow.sim.arrays import Floats, Ints
from ctaflow.sim.errors import InputError, check_count
from ctaflow.sim.geometry import Span
from ctaflow.sim.graph.node import Fetch, Node
from ctaflow.sim.graph.tensors import WIDTH_STEP, Axis

_MAX_SHARED_BYTES = 226 * 1024
"""What an SM offers a CTA, less a little for the protocol."""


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
    """The width of a tile, or None for whole rows."""
    reads: Callable[[Ints], Ints] | None = None
    """Maps the boxes that tiles write to the boxes that they read; by default the same boxes.

    A box is a row of (first row, row past the last, first column, column past the last).
    """
    source: str = field(default="", repr=False)
    threads: int = 256
    shared_bytes: int = 0
    """The dynamic shared memory of a CTA."""
    arguments: tuple[NDArray[Any] | np.generic, ...] = field(default=(), repr=False)
    """The kernel's further arguments. An array is copied to the GPU, and arrives as a pointer."""
    reference: Callable[[NDArray[np.float64]], NDArray[np.float64]] | None = None
    """A NumPy function that computes the kernel's output from the whole input, to check a run."""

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


@dataclass(frozen=True, kw_only=True)
class UserNode(Node):
    kernel: UserKernel

    @property
    def axes(self) -> tuple[Axis, ...]:
        return ()

    def compute(self, inputs: Sequence[Floats], fetch: Fetch, rows: Span) -> Sequence[Floats]:
        if self.kernel.reference is None:
            raise InputError(f"kernel {self.name!r} has no `reference`, so its result cannot be checked")
        return [self.kernel.reference(inputs[0])]
