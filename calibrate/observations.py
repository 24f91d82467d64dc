"""Pairs each kind of measured row with the model's formula for it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import cast

import numpy as np

from ctaflow.calibrate.formulas import FORMULAS
from ctaflow.calibrate.measurements import MeasuredCase
from ctaflow.calibrate.parts import trial_of
from ctaflow.calibrate.rows import CLOCK_WIDTH, ClockRow, MicroRow, SustainRow, clock_gemm, sustained_gemm
from ctaflow.calibrate.solver import Observation
from ctaflow.calibrate.wiring import as_wired
from ctaflow.sim import analytic
from ctaflow.sim.arrays import Floats, Quantity
from ctaflow.sim.geometry import Span
from ctaflow.sim.hardware.roofline import elapsed
from ctaflow.sim.hardware.system import System
from ctaflow.sim.hardware.timing import Timing
from ctaflow.sim.inputs.nccl_log import CollectiveTime
from ctaflow.sim.ops.collective import CollectiveKind, multimem_us, nccl_us, send_receive_us
from ctaflow.sim.plan.plan import Plan
from ctaflow.sim.strategies import make_plan

CASE_NOISE = 0.03
"""The relative error to expect of a measured case. The fit weighs each row by the inverse of its noise."""
STEADY_NOISE = 0.015
"""The noise of a row on one whole GPU, whose time repeats better."""
DECODER_NOISE = 0.0075
"""The noise of a decoder on whole GPUs.

Its many kernels average out, and most predictions rest on such rows.
"""
_MANY_WAVES_ROWS = 1024
"""A shorter step's kernels have a wave or two each, and every layer repeats the errors of their tiling."""
ENGINE_NOISE = 0.06
"""The noise of libraries' FP8 and FP4 GEMMs and experts, whose kernels vary with the shape and the library.
"""
CLOCK_NOISE = 0.02
MICRO_NOISE = 0.05
COLLECTIVE_NOISE = 0.08
LARGE_BUFFER_BYTES = 4 * 2**20
_SENDS_AND_RECEIVES = ("alltoall", "sendrecv")
"""NCCL runs these collectives without its rings or the switch, so their rows only show the links' speed."""


class CaseModel:
    """Predicts a measured case with the analytical model. The case's settings must be filled in.

    Cases are predicted one by one. With a plain number of tokens the model works out equal launches only
    once, which is faster than predicting several lengths in one array.
    """

    def __init__(self, row: MeasuredCase) -> None:
        self.row, self._trial = row, trial_of(row.case, row.part)
        self.correction = 1.0

    def observation(self) -> Observation:
        measured_us = np.array([self.row.latency_us])
        return Observation(
            measured_us, lambda system: self._analytic_us(system) * self.correction, _noise(self.row)
        )

    def correct(self, system: System) -> None:
        """Scales the analytical prediction so that it equals the simulator's on `system`.

        The fit differentiates the fast analytical model, but must find the values that suit the simulator.
        """
        case = replace(self.row.case, system=as_wired(system, self.row.case))
        self.correction = trial_of(case, self.row.part).latency_us("des") / float(self._analytic_us(system))

    def _analytic_us(self, system: System) -> Quantity:
        return self._trial.analyse(as_wired(system, self.row.case)).latency_us


def _noise(row: MeasuredCase) -> float:
    case = row.case
    is_cudnn = row.part == "attention" and not row.other_kernel
    if not (row.is_plain or is_cudnn) and case.settings.tile is None:
        return ENGINE_NOISE
    if is_cudnn and row.is_plain and case.workload.rows >= _MANY_WAVES_ROWS:
        return DECODER_NOISE  # Otherwise the many rows of layers would outweigh attention's own.
    if case.sms is None and case.workload.decoder and not row.part:
        return DECODER_NOISE if case.workload.rows >= _MANY_WAVES_ROWS else CASE_NOISE
    return (
        STEADY_NOISE if case.sms is None and (case.devices == 1 or case.as_device is not None) else CASE_NOISE
    )


def clock_observations(base: System, rows: Sequence[ClockRow]) -> Iterator[Observation]:
    """Yields an observation of two values for each row: the cycles of a tile's main loop, and the clock."""
    # The models describe random data. Zeros draw less power.
    for row in (row for row in rows if row.data == "normal"):
        plan = make_plan(clock_gemm(base, row.sms, row.row_group, row.kernel))
        measured = np.array([row.tile_cycles, row.tile_cycles / row.tile_us])
        yield Observation(measured, partial(_tile_cycles_and_clock, plan), CLOCK_NOISE, direct=True)


def _tile_cycles_and_clock(plan: Plan, system: System) -> Quantity:
    (op,) = plan.tiled.values()
    tile = op.tile_work(plan.site(op, system), Span(0, CLOCK_WIDTH))
    time = elapsed(system, tile, copies=op.sms)
    cycles_per_us = tile.cycles / (time.compute_us + time.lost_clock_us)
    main_loop_cycles = time.total_us * cycles_per_us - op.epilogue_cycles(system)
    return np.vstack(np.broadcast_arrays(main_loop_cycles, cycles_per_us))


def sustain_observations(base: System, rows: Sequence[SustainRow]) -> Iterator[Observation]:
    """Yields an observation of each row, which is the latency of a GEMM after some time under load.

    The model gives the median run of a loop, so the row is predicted by a loop of twice that time.
    """
    for row in rows:
        runs_before = round(row.busy_for_ms * 1e3 / row.latency_us)
        case = sustained_gemm(base, 2 * runs_before + 1)
        predict = partial(_looped_us, make_plan(case), case.timing)
        yield Observation(np.array([row.latency_us]), predict, CASE_NOISE, direct=True)


def _looped_us(plan: Plan, timing: Timing, system: System) -> Quantity:
    return analytic.estimate(plan, system, timing, itemised=False).latency_us


def micro_observations(rows: Sequence[MicroRow]) -> Iterator[Observation]:
    for row in rows:
        predict = partial(FORMULAS[row.benchmark], row=row)
        yield Observation(np.array([row.latency_us]), predict, MICRO_NOISE, direct=True)


def collective_observations(rows: Sequence[CollectiveTime]) -> Iterator[Observation]:
    """Yields the rows that determine the parameters of NCCL's rings and of the multimem all-reduce.

    Plans mostly all-reduce large buffers, so those rows weigh most.
    """
    by_kind = defaultdict(list)
    for row in rows:
        if is_modelled(row) and row.op not in _SENDS_AND_RECEIVES:
            by_kind[row.implementation, row.op].append(row)
    for (_, op), alike in by_kind.items():
        is_large = np.array([row.bytes > LARGE_BUFFER_BYTES for row in alike])
        weight = (2.0 if op == "all_reduce" else 1.0) * np.where(is_large, 2.5, 1.0)
        yield collective_observation(alike, COLLECTIVE_NOISE / weight)


def is_modelled(row: CollectiveTime) -> bool:
    """Whether the models have a formula for the row. Of the multimem kernels, plans use the all-reduce."""
    return row.implementation == "nccl" or row.op == "all_reduce"


def collective_observation(rows: Sequence[CollectiveTime], noise: Floats) -> Observation:
    """Pairs rows of one collective and one implementation with the formula for their times."""
    op, measured_us = rows[0].op, np.array([row.latency_us for row in rows])
    ranks, sizes = np.array([[row.ranks] for row in rows]), np.array([[float(row.bytes)] for row in rows])

    def predict(system: System) -> Quantity:
        if rows[0].implementation != "nccl":
            return multimem_us(system, ranks, sizes)
        if op == "sendrecv":
            return send_receive_us(system, 1, sizes)
        if op == "alltoall":
            return send_receive_us(system, ranks - 1, sizes * (1 - 1 / ranks))
        return nccl_us(system, cast(CollectiveKind, op), ranks, sizes)

    return Observation(measured_us, predict, noise)
