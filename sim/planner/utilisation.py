"""The time that a prediction spends in attention, which is what an inference engineer asks first."""

from collections import defaultdict
from collections.abc import Iterator

from ctaflow.sim.geometry import Span
from ctaflow.sim.graph.decoder_spec import DecoderLayer
from ctaflow.sim.hardware.roofline import elapsed
from ctaflow.sim.hardware.system import System
from ctaflow.sim.ops.operation import Kernel, Operation, Site
from ctaflow.sim.ops.tiled import Tiled
from ctaflow.sim.plan.estimate import Estimate
from ctaflow.sim.plan.plan import Plan
from ctaflow.sim.plan.ring import Ring
from ctaflow.sim.planner.trial import Trial


def attention_us(trial: Trial, estimate: Estimate) -> float:
    """Returns the time in attention's kernels, as a mean over the devices that compute."""
    stand_in, case = trial.stand_in, trial.case
    if isinstance(stand_in, Plan) and stand_in.period is None:
        busy_us = sum(time_us for _, time_us in _by_layer(stand_in, case.system))
    else:
        by_kind = dict(each for plan in trial.plans for each in _by_layer(plan, case.system))
        busy_us = sum(by_kind[layer] for layer in case.workload.decoder_layers)
    devices = stand_in.busy_gpus if isinstance(stand_in, Ring) else _computing_devices(stand_in)
    throttling = 1 + estimate.throttled_us / estimate.rested_us
    return float(busy_us / devices * throttling)


def _computing_devices(plan: Plan) -> int:
    return plan.fold * len(
        {op.device for op in plan.operations.values() if any(n.contracts for n in op.nodes)}
    )


def _by_layer(plan: Plan, system: System) -> Iterator[tuple[DecoderLayer, float]]:
    """Yields each layer with the microseconds that its attention kernels take, summed over all ranks.

    Each launch is timed as if it had its GPU to itself, and without throttling.
    """
    rows, times_us = plan.workload.rows, defaultdict[str, float](float)
    for phase in plan.phases:
        step = phase.chunk_rows or rows
        for op in phase.operations:
            for node in (node for node in op.nodes if node.mixes_tokens):
                site, own = plan.site(op, system), op.share.rows(rows)
                chunks = (own.overlap(Span(start, start + step)) for start in range(0, rows, step))
                times_us[node.name] += sum(_launch_us(op, site, each) for each in chunks if each.size)
    for layer, block in zip(plan.workload.decoder_layers, plan.workload.graph.blocks, strict=False):
        yield layer, plan.fold * sum(times_us[node.name] for node in block if node.mixes_tokens)


def _launch_us(op: Operation, site: Site, rows: Span) -> float:
    """Returns the time of one attention launch on these rows, if it had its GPU to itself."""
    system, gpu = site.system, site.device.gpu
    if isinstance(op, Tiled):
        waves = op.grid_rows(rows) * op.grid_columns / op.sms
        return float(waves * elapsed(system, op.tile_work(site, rows), copies=op.sms, gpu=gpu).total_us)
    assert isinstance(op, Kernel)
    work = op.work(site, rows)
    return float(work.fixed_us + elapsed(system, work, gpu=gpu).total_us)
