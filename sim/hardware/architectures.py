"""The architectures of GPU, and what the tensor cores of each can do."""

from typing import Literal, NamedTuple

Architecture = Literal["ampere", "ada", "hopper", "blackwell", "blackwell_rtx"]


class TensorCores(NamedTuple):
    """The tensor cores of one architecture."""

    title: str
    instruction: Literal["mma.sync", "wgmma", "tcgen05"]
    """The instruction that reaches the peak. Libraries and our GEMM have a kernel for each."""
    rows: int
    """The rows of one instruction. In our GEMM, each such slice of a tile reads all of the tile's weights."""
    narrowest_bytes: float
    """The size of the narrowest floating-point operands: 2 for BF16, 1 for FP8 and 0.5 for FP4."""


TENSOR_CORES: dict[Architecture, TensorCores] = {
    "ampere": TensorCores("Ampere", "mma.sync", 16, 2),
    "ada": TensorCores("Ada", "mma.sync", 16, 1),
    "hopper": TensorCores("Hopper", "wgmma", 64, 1),
    "blackwell": TensorCores("Blackwell", "tcgen05", 128, 0.5),
    "blackwell_rtx": TensorCores("RTX Blackwell", "mma.sync", 16, 0.5),
}
