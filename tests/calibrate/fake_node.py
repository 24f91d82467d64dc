"""A node without GPUs, on which every run takes the time that the analytical model gives."""

from dataclasses import dataclass, field
from types import SimpleNamespace

from ctaflow.calibrate.formulas import FORMULAS
from ctaflow.calibrate.rows import MicroRow
from ctaflow.runtime.cuda.handles import GpuInfo, PeerInfo
from ctaflow.runtime.results import Measurement
from ctaflow.sim.inputs.nccl_log import CollectiveTime
from ctaflow.sim.inputs.profiles import load_system
from ctaflow.sim.ops.collective import nccl_us
from ctaflow.sim.planner.trial import Trial

H200 = load_system("hgx-h200")


@dataclass(eq=False)
class FakeDriver:
    """Answers the questions that detection asks. The pairs in `apart` can't reach one another."""

    count: int = 1
    apart: set = field(default_factory=set)

    def gpus(self):
        return tuple(
            GpuInfo(
                index=index,
                name="NVIDIA H200",
                capability=(9, 0),
                sms=132,
                memory_bytes=150 * 10**9,
                l2_bytes=50 * 2**20,
                uuid=f"GPU-5c1e0a7{index}-1b2c-4d3e-8f90-a1b2c3d4e5f6",
                pci_address=f"0000:1{index}:00.0",
            )
            for index in range(self.count)
        )

    def peer(self, *pair):
        return PeerInfo(*[pair not in self.apart] * 2)

    def version(self):
        return 13000

    def free_bytes(self, gpu):
        return 10**11


def measurement(case, **changes):
    """Returns a right run of a case whose settings are filled in."""
    latency_us = changes.get("latency_us") or Trial(case).latency_us("analytic")
    blank = {"method": "", "hardware": None, "clocks": (), "kernel": "fake", "speed_vs_cublas": 1}
    run = {
        "case": case,
        "latency_us": latency_us,
        "samples_us": (latency_us,),
        "spread": 0.005,
        "error": 1e-3,
    }
    return Measurement(**blank | run | changes)


def modelled_benchmarks(driver, model):
    """Stands in for Microbenchmarks, with one row or a few for each mechanism."""

    def row(benchmark, size, sms=1):
        blank = MicroRow(gpu=model, benchmark=benchmark, size=size, sms=sms, latency_us=1)
        return [MicroRow(**vars(blank) | {"latency_us": float(FORMULAS[benchmark](H200, row=blank))})]

    def collectives(ranks):
        for size in (2**20, 2**28):
            time_us = float(nccl_us(H200, "all_reduce", ranks, size))
            yield CollectiveTime(gpu=model, op="all_reduce", ranks=ranks, bytes=size, latency_us=time_us)

    return SimpleNamespace(
        launches=lambda: row("launches", 32),
        memory=lambda sms: row("stream", 2**30, sms),
        host_link=lambda: row("host_store", 2**25),
        peer_link=lambda: row("peer_store", 2**28),
        collectives=collectives,
    )
