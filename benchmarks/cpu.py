"""The speed of the models and of the command line, each as a ratio to a baseline timed in the same run.

Run `python benchmarks/cpu.py`. It exits with 1 if a ratio is past its target.
"""

import os
import subprocess
import sys
import time
import tracemalloc
from collections.abc import Callable, Generator, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import simpy
from rich.console import Console
from rich.table import Table

from ctaflow.sim import capacity, predict_array
from ctaflow.sim.case import Case, Settings
from ctaflow.sim.des import simulate
from ctaflow.sim.graph.workload import Workload
from ctaflow.sim.hardware.kernels import PLAIN_TILE, KernelKind
from ctaflow.sim.inputs.cells import case_from_cells
from ctaflow.sim.inputs.profiles import load_system
from ctaflow.sim.planner import latency_us
from ctaflow.sim.strategies import make_plan

ROUNDS = 3
TOKENS = 16384
TIMEOUTS = 300_000
ARRAY_CASES = 10_000
LLAMA_70B = "--model llama-3.1-70b --scope model --jobs 1"
NODE = "--system hgx-h200 --devices 8"
COMMANDS = {
    "compare, the paper's MLP": ("", 5),
    "compare, Llama 70B at 8k tokens on 8 GPUs": (f"{LLAMA_70B} --tokens 8k {NODE}", 12),
    "The same with --engine analytic": (f"{LLAMA_70B} --tokens 8k {NODE} --engine analytic", 8),
    "The same at 64k tokens, simulated": (f"{LLAMA_70B} --tokens 64k {NODE}", 60),
    "At 8k tokens on 72 GPUs": (f"{LLAMA_70B} --tokens 8k --system gb200-nvl72 --devices 72", 60),
}
"""The options of each command, and its target as a multiple of the time to import SciPy and SimPy."""
RING = {"model": "llama-3.1-70b", "scope": "layer", "system": "gb200-nvl72", "strategy": "pipeline"}
RING_SIZES = {"tokens": 4096, "blocks": 8, "devices": 4}
POOL = {
    "model": "llama-3.1-70b",
    "scope": "model",
    "system": "hgx-h200",
    "devices": 8,
    "strategy": "tp",
    "tokens": 4096,
}
TENFOLD_TARGET = 13


class Row(NamedTuple):
    name: str
    unit: str
    measured: float
    baseline: float
    target: float


def paper_case(tokens: int, kernel: KernelKind = "tuned") -> Case:
    """Eight layers of 8192 x 8192 on eight GPUs."""
    settings = Settings("pipeline", split="layers", kernel=kernel, tile=PLAIN_TILE, band=4, release="row")
    return Case(Workload(tokens, (8192,) * 9), load_system("hgx-h200"), devices=8, settings=settings)


def simulate_case(case: Case) -> None:
    simulate(make_plan(case), case.system, case.timing)


def bare_timeouts() -> None:
    def ticks(env: simpy.Environment) -> Generator[simpy.Event, None, None]:
        for _ in range(TIMEOUTS):
            yield env.timeout(1)

    env = simpy.Environment()
    env.process(ticks(env))
    env.run()


def python(*words: str) -> Callable[[], object]:
    """Returns a job that runs Python with these arguments.

    The job always caches bytecode. Otherwise every timed import would include compiling the library.
    """
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
    return partial(subprocess.run, (sys.executable, *words), check=True, capture_output=True, env=environment)


def best_seconds(*jobs: Callable[[], object], clock: Callable[[], float] = time.process_time) -> list[float]:
    """The jobs take turns, so that a busy spell of the machine falls on all alike."""
    best = [float("inf")] * len(jobs)
    for _ in range(ROUNDS):
        for index, job in enumerate(jobs):
            start = clock()
            job()
            best[index] = min(best[index], clock() - start)
    return best


def peak_mb(job: Callable[[], object]) -> float:
    tracemalloc.start()
    job()
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak_bytes / 1e6


def engines() -> Iterator[Row]:
    tuned, plain = paper_case(TOKENS), paper_case(TOKENS, "plain")
    timeouts_s, tuned_s, plain_s, arrays_s = best_seconds(
        bare_timeouts,
        partial(simulate_case, tuned),
        partial(simulate_case, plain),
        partial(predict_array, tuned, tokens=np.arange(1, ARRAY_CASES + 1) * 8),
    )
    for case, seconds in ((tuned, tuned_s), (plain, plain_s)):
        name = f"A CTA of the {case.settings.kernel} kernel, to a bare timeout"
        yield Row(name, "µs", seconds / make_plan(case).ctas * 1e6, timeouts_s / TIMEOUTS * 1e6, 30)
    yield Row(f"{ARRAY_CASES:,} analytical cases, to one simulation", "s", arrays_s, tuned_s, 1)


def growth() -> Iterator[Row]:
    """Of one simulation of an MLP, and of planning and simulating a decoder."""
    mlps = (partial(simulate_case, paper_case(tokens)) for tokens in (TOKENS, 10 * TOKENS))
    yield from _tenfold("An MLP, ten times the tokens", *mlps)
    for name, size in RING_SIZES.items():
        cases = (case_from_cells(RING | RING_SIZES | {name: value}) for value in (size, 10 * size))
        yield from _tenfold(f"A decoder, ten times the {name}", *(partial(latency_us, c) for c in cases))


def pools() -> Iterator[Row]:
    """Times the search for a pool's capacity under ten times the requests."""
    search = partial(capacity, case_from_cells(POOL), p99_us=1e6, replicas=2, engine="analytic")
    yield from _tenfold(
        "A pool, ten times the requests", *(partial(search, count=n) for n in (5_000, 50_000))
    )


def _tenfold(name: str, small: Callable[[], object], large: Callable[[], object]) -> Iterator[Row]:
    large_s, small_s = best_seconds(large, small)
    yield Row(f"{name}: time", "s", large_s, small_s, TENFOLD_TARGET)
    yield Row(f"{name}: memory", "MB", peak_mb(large), peak_mb(small), TENFOLD_TARGET)


def commands() -> Iterator[Row]:
    jobs = (python("-m", "ctaflow.cli", "compare", *options.split()) for options, _ in COMMANDS.values())
    import_s, *times_s = best_seconds(
        python("-c", "import scipy.optimize, simpy"), *jobs, clock=time.perf_counter
    )
    for (name, (_, target)), seconds in zip(COMMANDS.items(), times_s, strict=True):
        yield Row(name, "s", seconds, import_s, target)


def main() -> int:
    rows = [*engines(), *growth(), *pools(), *commands()]
    table = Table("Benchmark", "Measured", "Baseline", "Ratio", "Target")
    for name, unit, measured, baseline, target in rows:
        times = (f"{value:.3g} {unit}" for value in (measured, baseline))
        table.add_row(name, *times, f"{measured / baseline:.2f}", f"{target}")
    Console().print(table)
    return int(any(row.measured > row.target * row.baseline for row in rows))


if __name__ == "__main__":
    sys.exit(main())
