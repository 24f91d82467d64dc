"""Holds the analytical model to the simulator, for every layout of random whole models.

python benchmarks/agreement.py FIRST_SEED PAST_SEED

Each layout has the settings that `compare` gives it. The script exits with 1 if any error is past the target.
"""

import random
import sys
from collections import defaultdict
from contextlib import suppress
from itertools import chain
from statistics import fmean
from typing import NamedTuple

from ctaflow.sim import Case, CtaflowError, load_model, load_system
from ctaflow.sim.inputs.cells import command_line
from ctaflow.sim.planner.search import best_trials, omission, under
from ctaflow.sim.processes import processes
from ctaflow.sim.strategies import STRATEGIES

TARGET = 0.10
MODELS = (
    *("llama-3.2-1b", "llama-3.2-3b", "llama-3.1-8b", "llama-3.1-70b"),
    *("qwen2.5-7b", "qwen3-32b", "phi-4", "mistral-7b", "gemma-3-27b"),
    *("qwen3-30b-a3b", "mixtral-8x7b", "gpt-oss-20b", "deepseek-v3"),
)
DEVICES = {
    "hgx-h200": (2, 4, 8, 8),
    "hgx-h100": (2, 4, 8, 8),
    "hgx-b200": (2, 4, 8, 8),
    "gb200-nvl72": (16, 32),
}


class Gap(NamedTuple):
    """The analytical model's error on one layout, with the command that shows it."""

    strategy: str
    error: float
    command: str


def gaps_of(seed: int) -> list[Gap]:
    draw = random.Random(seed)
    system, tokens = draw.choice(list(DEVICES)), round(2 ** draw.uniform(8, 14))
    workload = load_model(draw.choice(MODELS), tokens, scope="model")
    case, gaps = Case(workload, load_system(system), devices=draw.choice(DEVICES[system])), []
    for name in (name for name in STRATEGIES if not omission(case, name)):
        with suppress(CtaflowError):
            for trial in best_trials(under(case, name), "des"):
                error = trial.latency_us("analytic") / trial.latency_us("des") - 1
                gaps.append(Gap(name, error, command_line(trial.case)))
    return gaps


def main(first: int, past: int) -> int:
    with processes(None) as workers:
        gaps = list(chain.from_iterable(workers.map(gaps_of, range(first, past))))
    errors = defaultdict(list)
    for gap in gaps:
        errors[gap.strategy].append(gap.error)
    print(f"| Strategy | Cases | Mean error | Range | Past {TARGET:.0%} |\n|---|---|---|---|---|")
    for name, own in errors.items():
        spread, misses = f"{min(own):+.1%} to {max(own):+.1%}", sum(abs(each) > TARGET for each in own)
        print(f"| `{name}` | {len(own)} | {fmean(map(abs, own)):.1%} | {spread} | {misses} |")
    missed = [gap for gap in gaps if abs(gap.error) > TARGET]
    for gap in missed:
        print(f"{gap.error:+.1%} {gap.command}")
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
