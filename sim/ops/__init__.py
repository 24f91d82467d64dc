"""The operations that a Plan is made of, and what each costs.

An operation is one launch of a kernel, a copy or a collective. It names the nodes that it fuses and the
memory that it reads and writes. It gives its cost as `Work`: cycles, bytes and tensor-core activity, and not
a time. The two models turn that into time, under the power limit and beside other work, so one cost serves
both. A new operation is a file here and an entry in `OPERATIONS`.
"""

from ctaflow.sim.ops.attention import CudnnAttention, TiledAttention
from ctaflow.sim.ops.cublas import CublasGemm
from ctaflow.sim.ops.elementwise import EmbeddingKernel, NormKernel, Pointwise, RotaryKernel
from ctaflow.sim.ops.experts import ExpertsKernel, RouterKernel
from ctaflow.sim.ops.gemm import TiledGemm
from ctaflow.sim.ops.latent import LatentAttentionKernel, LatentsKernel
from ctaflow.sim.ops.operation import Operation
from ctaflow.sim.ops.quantise import QuantiseKernel
from ctaflow.sim.ops.user import UserStage

OPERATIONS: list[type[Operation]] = [
    *(LatentsKernel, LatentAttentionKernel, RouterKernel, ExpertsKernel),
    *(TiledGemm, TiledAttention, UserStage),
    *(CublasGemm, CudnnAttention, NormKernel, RotaryKernel, Pointwise, EmbeddingKernel, QuantiseKernel),
]
"""The operations that compute nodes.

A node goes to the first that can fuse it. A tiled operation takes nodes only where the layout uses our
kernels.
"""
