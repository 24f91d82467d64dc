"""The work of one launch of any kernel that has no tiles of ours."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from ctaflow.sim.arrays import Quantity, larger
from ctaflow.sim.hardware.collectives import nccl_work, partition_work
from ctaflow.sim.hardware.cublas import gemm_work, input_loads
from ctaflow.sim.hardware.host_memory import host_collective_us, host_read_cycles
from ctaflow.sim.hardware.small_kernels import streaming_work
from ctaflow.sim.hardware.work import Work
from ctaflow.sim.operations import Collective, CublasGemm, Operation

if TYPE_CHECKING:
    from ctaflow.sim.hardware.system import System
    from ctaflow.sim.plan.plan import Plan


def launch_work(system: System, plan: Plan, op: Operation, rows: Quantity, *, crowd: Quantity = 1.0) -> Work:
    """On this many rows; for a collective, of each rank. `crowd` is the GPU's busy SMs over the device's."""
    device, size = plan.devices[op.device], plan.workload.element_bytes
    if isinstance(op, Collective):
        buffer_bytes = rows * op.ranks[0].columns.size * size
        if device.partition:
            work = partition_work(system, op.kind, len(op.ranks), buffer_bytes, device.sms)
            return replace(work, link_us=host_collective_us(system, op.kind, len(op.ranks), buffer_bytes))
        return nccl_work(system, op.kind, len(op.ranks), buffer_bytes)
    if isinstance(op, CublasGemm):
        work = gemm_work(system, rows, op.n, op.k, sms=device.sms, element_bytes=size, crowd=crowd)
    else:
        work = streaming_work(system, plan, op, rows, crowd=crowd)
    if system.link.between_partitions != "host":
        return work
    loads = input_loads(system, rows, op.n, op.k) if isinstance(op, CublasGemm) else 1
    loaded_bytes = loads * rows * op.sources[0].columns.size * size
    return replace(work, cycles=larger(work.cycles, host_read_cycles(system, plan, op, loaded_bytes)))
