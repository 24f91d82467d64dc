"""The operations that a Plan is made of. A new one is a file here and an entry in the table."""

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
"""Those that compute nodes. The first that can take a node gets it, but tiled ones only in a pipeline."""
