"""The work of an operation that is several kernels one after another, or one of two kernels."""

from ctaflow.sim.arrays import Quantity, choose, larger
from ctaflow.sim.hardware.work import ADDITIVE, Work
from ctaflow.sim.ops.operation import Site


def in_turn(site: Site, *works: Work) -> Work:
    """Returns the work of kernels that run one after another, so that none hides another's wait for HBM."""
    gpu, gap_us = site.system.gpu, site.system.launch.gap_us
    bytes_per_cycle = gpu.hbm_bytes_per_us / site.system.power.top_clock_ghz / 1e3
    totals = {name: sum(getattr(work, name) for work in works) for name in ADDITIVE}
    alone = sum(gpu.overlapped(work.cycles, work.hbm_bytes / bytes_per_cycle) for work in works)
    # The engines overlap its cycles with its traffic again, so this undoes `overlapped`.
    exposed = 1 - (totals["hbm_bytes"] / bytes_per_cycle / alone) ** gpu.overlap_sharpness
    return Work(
        cycles=larger(
            alone * larger(exposed, 0.0) ** (1 / gpu.overlap_sharpness), sum(w.cycles for w in works)
        ),
        sms=site.device.sms,
        fixed_us=sum(work.fixed_us + gap_us for work in works) - gap_us,
        **totals,
    )


def either(condition: Quantity, if_true: Work, if_false: Work) -> Work:
    """Chooses between two kernels. The condition may be an array, with an entry for each of many cases."""
    others = vars(if_false)
    return Work(**{name: choose(condition, value, others[name]) for name, value in vars(if_true).items()})
