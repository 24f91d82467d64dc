"""The work of an operation that is several kernels, one after another."""

from ctaflow.sim.hardware.work import Work
from ctaflow.sim.ops.operation import Site

_ADDING_UP = ("tensor_cycles", "scores", "l2_bytes", "hbm_bytes")


def in_turn(site: Site, *works: Work) -> Work:
    """None hides another's wait for HBM, so each counts at least the cycles that its own traffic takes."""
    gpu, gap_us = site.system.gpu, site.system.launch.gap_us
    bytes_per_cycle = gpu.hbm_bytes_per_us / site.system.power.top_clock_ghz / 1e3
    return Work(
        cycles=sum(gpu.overlapped(work.cycles, work.hbm_bytes / bytes_per_cycle) for work in works),
        sms=site.device.sms,
        fixed_us=sum(work.fixed_us + gap_us for work in works) - gap_us,
        **{name: sum(getattr(work, name) for work in works) for name in _ADDING_UP},
    )
