"""What an inference engineer asks of a latency: its share of the peak, and its time in attention."""

import math
from dataclasses import replace

from ctaflow.sim import analytic
from ctaflow.sim.case import Case
from ctaflow.sim.geometry import Span
from ctaflow.sim.graph.attention import Attention
from ctaflow.sim.hardware.roofline import elapsed
from ctaflow.sim.ops.operation import Kernel, Operation, Site
from ctaflow.sim.ops.tiled import Tiled
from ctaflow.sim.plan.estimate import Estimate
from ctaflow.sim.planner.trial import Trial


def peak_us(case: Case) -> float:
    """For all its FLOP at the peak of all its SMs: the floor, were the weights free to read."""
    return float(analytic.floor_us(replace(case, system=case.system.varied({"gpu.hbm_gb_s": math.inf}))))


def attention_us(trial: Trial, estimate: Estimate) -> float:
    """In attention's kernels, as a mean over the devices that compute."""
    plan, tokens = trial.plan, trial.case.workload.tokens
    busy_us = 0.0
    for phase in plan.phases:
        step = phase.chunk_rows or tokens
        for op in (op for op in phase.operations if op.node(Attention)):
            site, own = plan.site(op, trial.case.system), op.share.rows(tokens)
            chunks = (own.overlap(Span(start, start + step)) for start in range(0, tokens, step))
            busy_us += sum(_launch_us(op, site, rows) for rows in chunks if rows.size)
    devices = {op.device for op in plan.operations.values() if any(node.contracts for node in op.nodes)}
    all_layers = trial.case.workload.blocks / plan.workload.blocks
    throttling = estimate.latency_us / (estimate.latency_us - estimate.throttled_us)
    return float(busy_us / len(devices) * all_layers * throttling)


def _launch_us(op: Operation, site: Site, rows: Span) -> float:
    system, gpu = site.system, site.device.gpu
    if isinstance(op, Tiled):
        waves = op.grid_rows(rows) * op.grid_columns / op.sms
        return float(waves * elapsed(system, op.tile_work(site, rows), copies=op.sms, gpu=gpu).total_us)
    assert isinstance(op, Kernel)
    work = op.work(site, rows)
    return float(work.fixed_us + elapsed(system, work, gpu=gpu).total_us)
