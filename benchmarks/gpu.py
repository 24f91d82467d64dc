"""Times the runtime beside its baselines on one Hopper GPU. docs/performance.md has the latest figures.

python benchmarks/gpu.py [ROW ...] [--samples N] [--every N] [--table FILE.csv]

Each figure is a ratio of times that were taken in turns. The exit status is 1 if a target is missed.
The host's time for a launch is in launch.py.
"""

import csv
from collections.abc import Iterator
from dataclasses import fields, replace
from importlib import resources
from itertools import product
from statistics import geometric_mean

from gpu_harness import Bench, Cells, Figure, run_rows

from ctaflow.calibrate.holdout import is_held_out
from ctaflow.runtime.launchers.stages import StageOptions
from ctaflow.sim.case import Case, Settings
from ctaflow.sim.ops.tiled import Tiled
from ctaflow.sim.plan.plan import Plan
from ctaflow.sim.strategies import make_plan

PAPER_GEMM: Cells = {"devices": 1, "tokens": 16384, "dims": (8192, 8192), "strategy": "pipeline"}
LLAMA_8B: Cells = {
    "devices": 2,
    "sms": 64,
    "tokens": 8192,
    "dims": (4096, 14336, 4096),
    "activation": "swiglu",
}
CHAINS: list[Cells] = [
    {"devices": devices, "sms": 128 // devices, "tokens": tokens, "dims": (width,) * (devices + 1)}
    for devices, width, tokens in product((2, 4, 8), (2048, 4096, 8192), (1024, 4096, 16384))
]
PIPELINE: Cells = {"strategy": "pipeline", "split": "layers"}
MICROBATCH: Cells = {"strategy": "microbatch", "split": "layers", "handoff": "direct"}


def gemm(bench: Bench) -> Iterator[Figure]:
    """One GEMM with the protocol on, on the shipped cuBLAS shapes of 1024 tokens or more."""
    table = (resources.files("ctaflow.calibrate") / "data" / "gemm_hopper.csv").read_text()
    shapes = dict.fromkeys((int(row["tokens"]), row["dims"]) for row in csv.DictReader(table.splitlines()))
    cases = [PAPER_GEMM | {"tokens": tokens, "dims": dims} for tokens, dims in shapes if tokens >= 1024]
    ratios = [_against(bench, ours, "single") for ours in bench.picks(cases[:: bench.every])]
    yield Figure(f"GEMM over cuBLAS, geometric mean of {len(ratios)}", geometric_mean(ratios), 1.0)
    yield Figure("GEMM over cuBLAS, worst", max(ratios), 1.10)


def paper(bench: Bench) -> Iterator[Figure]:
    """The paper's GEMM against cuBLAS, and what signalling adds to it."""
    (ours,) = bench.picks([PAPER_GEMM])
    yield Figure("The paper's GEMM over cuBLAS", _against(bench, ours, "single"), 1 / 0.97)
    plan = make_plan(ours)
    silent = _Silent(*(getattr(plan, field.name) for field in fields(plan)))
    # Over a host link, fences have the system's scope as between GPUs, and the flags are across PCIe.
    plans = [(silent, StageOptions()), (plan, StageOptions()), (plan, StageOptions(host_link=True))]
    silent_us, local_us, remote_us = bench.time_plans(plans, 3 * bench.samples)
    yield Figure("Producer that signals over one that doesn't", local_us / silent_us, 1.01)
    yield Figure("The same, with system fences and flags across PCIe", remote_us / silent_us, 1.01)


def pipeline(bench: Bench) -> Iterator[Figure]:
    """The pipeline at the planner's settings, against micro-batching at the best chunk of a sweep."""
    chains, ratios, coarse = CHAINS[:: bench.every], [], []
    picks = bench.picks([chain | PIPELINE for chain in chains])
    for ours, sweep in zip(
        picks, bench.sweeps([chain | MICROBATCH for chain in chains], most=8), strict=True
    ):
        # The shipped partitions.csv swept only powers of two.
        doubling = [case for case in sweep if int(case.settings.chunk_rows or 0).bit_count() == 1] or sweep
        rivals = [doubling[0], *(case for case in sweep[:2] if case is not doubling[0])]
        ours_us, *theirs_us = bench.time([ours, *rivals])
        ratios.append(_report(ours, ours_us, "microbatch", min(theirs_us)))
        coarse.append(ours_us / theirs_us[0])
    yield Figure(
        f"Pipeline over micro-batching, geometric mean of {len(ratios)}", geometric_mean(ratios), 0.72
    )
    yield Figure("The same, with chunks of a power of two rows", geometric_mean(coarse), 0.72)
    yield Figure("Pipeline over micro-batching, worst", max(ratios), 0.95)


def tp(bench: Bench) -> Iterator[Figure]:
    """The pipeline against tensor parallelism, on 2 x 64 SMs."""
    pairs = [chain | PIPELINE for chain in CHAINS if chain["devices"] == 2]
    ratios = [_against(bench, ours, "tp") for ours in bench.picks(pairs[:: bench.every])]
    yield Figure(f"Pipeline over TP, worst of {len(ratios)}", max(ratios), 1.0)


def balance(bench: Bench) -> Iterator[Figure]:
    """Balanced stages against one layer a device, on the Llama 8B MLP."""
    cases = bench.picks([LLAMA_8B | PIPELINE | {"split": split} for split in ("balanced", "layers")])
    balanced_us, layers_us = bench.time(cases)
    yield Figure(
        "Balanced stages over one layer a device", _report(cases[0], balanced_us, "layers", layers_us), 0.90
    )


def planner(bench: Bench) -> Iterator[Figure]:
    """The planner's settings against the best of a measured sweep of tile, band and release."""
    chains, ratios, unseen = [chain | PIPELINE for chain in CHAINS[:: bench.every]], [], []
    for pick, sweep in zip(bench.picks(chains), bench.sweeps(chains, most=12), strict=True):
        rivals = [case for case in sweep[:2] if case.settings != pick.settings]
        pick_us, *rivals_us = bench.time([pick, *rivals])
        ratios.append(_report(pick, pick_us, "best swept", min(pick_us, *rivals_us)))
        if is_held_out(pick.workload):
            unseen.append(ratios[-1])
    yield Figure(
        f"Planner's pick over the sweep's best, geometric mean of {len(ratios)}", geometric_mean(ratios), 1.03
    )
    yield Figure("Planner's pick over the sweep's best, worst", max(ratios), 1.03)
    if unseen:
        yield Figure(f"The same, of the {len(unseen)} shapes that the fit never saw", max(unseen), 1.03)


class _Silent(Plan):
    def signals(self, op: Tiled) -> bool:
        return False


def _against(bench: Bench, ours: Case, strategy: str) -> float:
    ours_us, theirs_us = bench.time([ours, replace(ours, settings=Settings(strategy))])
    return _report(ours, ours_us, strategy, theirs_us)


def _report(ours: Case, ours_us: float, baseline: str, baseline_us: float) -> float:
    workload, settings = ours.workload, ours.settings
    place = f"{ours.devices} x {ours.sms} SMs" if ours.sms else "whole GPU"
    shape = f"{workload.tokens} x {workload.dims[0]} x {workload.dims[1]}"
    tiles = " ".join(str(tile) for tile in (settings.first_tile, settings.tile) if tile)
    print(
        f"  {place:11}{shape:>22}  {tiles:>21} band {settings.band:<2} {settings.release:4} "
        f"{ours_us:9.1f} µs   {baseline} {baseline_us:9.1f} µs   {ours_us / baseline_us:.3f}",
        flush=True,
    )
    return ours_us / baseline_us


ROWS = {row.__name__: row for row in (paper, gemm, pipeline, tp, balance, planner)}


def main() -> int:
    return run_rows(__doc__, ROWS, samples=7)


if __name__ == "__main__":
    raise SystemExit(main())
