"""The parameters of the node: how many GPUs it has, and which of them is slow."""

from dataclasses import dataclass

from ctaflow.sim import limits
from ctaflow.sim.arrays import Quantity, choose
from ctaflow.sim.hardware.parameters import parameter


@dataclass(frozen=True, kw_only=True)
class GpuNode:
    gpus: int = parameter("", "GPUs that can reach one another's memory", 8, low=1, high=limits.MAX_DEVICES)
    gpus_per_host: int = parameter(
        "",
        "GPUs under one operating system, which is all that a run can use",
        8,
        low=1,
        high=limits.MAX_DEVICES,
    )
    straggler_gpu: int = parameter("", "The GPU that may be slow, from 0", 0, high=limits.MAX_DEVICES - 1)
    straggler_speed: float = parameter(
        "", "The straggler's clock as a share of its siblings'", 1.0, low=0.01, high=1, what_if=True
    )

    network_gb_s: float = parameter(
        "GB/s", "Each GPU's own network port, over which its KV cache leaves for a decoder", 50.0, low=0.001
    )

    def speed(self, gpu: int) -> Quantity:
        return choose(self.straggler_gpu == gpu, self.straggler_speed, 1.0)
