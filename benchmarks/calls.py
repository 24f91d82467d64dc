"""Times a prepared model and its ranks as their caller meets them. It needs a GPU.

python benchmarks/calls.py [ROW ...] [--every 3]
"""

import gc
import sys
import time
from collections.abc import Iterator
from dataclasses import replace
from statistics import geometric_mean, median

import numpy as np
from gpu_harness import Bench, Figure, run_rows

from ctaflow import runtime
from ctaflow.runtime.cuda.driver import get_driver
from ctaflow.runtime.measurement.measuring import Subject, take_turns
from ctaflow.sim import predict

LLAMA_8B = {"model": "llama-3.1-8b", "scope": "model"}
VENDOR_LENGTHS = (700, 1500, 3000, 7000, 15000)
LENGTHS = (100, 333, 900, *VENDOR_LENGTHS)
"""No size that a model is prepared for is among these."""
FRESH_LENGTHS = 6
"""Every run adds this many random lengths, so that no choice of sizes can be tuned to the benchmark."""
REST_S = 0.3


def first_calls(bench: Bench) -> Iterator[Figure]:
    """A first call of Llama 8B at a new length, by the caller's clock, when prepared for 16k tokens.

    Each time is the median of the first calls at three neighbouring lengths.
    """
    fresh = np.exp(np.random.default_rng().uniform(np.log(100), np.log(16_000), FRESH_LENGTHS)).astype(int)
    lengths = sorted({*LENGTHS[:: bench.every], *fresh[:: bench.every].tolist()})
    vendor = bench.picks([LLAMA_8B | {"tokens": n, "devices": 1, "strategy": "single"} for n in lengths])
    vendor_us = {n: bench.time([case])[0] for n, case in zip(lengths, vendor, strict=True)}
    for name, where, target in (
        ("one GPU", {"devices": 1, "strategy": "pipeline"}, 1.02),
        ("4 x 32 SMs", {"devices": 4, "sms": 32, "strategy": "pipeline"}, 1.25),
        ("the vendor's kernels", {"devices": 1, "strategy": "single"}, None),
    ):
        best = bench.picks([LLAMA_8B | where | {"tokens": n} for n in lengths])
        own_us = [bench.time([case])[0] for case in best] if target else list(vendor_us.values())
        began = time.perf_counter()
        model = runtime.prepare_model(bench.case(LLAMA_8B | where | {"tokens": 16384}))
        print(f"{name}: prepared in {time.perf_counter() - began:.0f} s")
        calls_us = {n: median(_call_us(model, n + more) for more in range(3)) for n in lengths}
        for (tokens, call_us), gpu_us in zip(calls_us.items(), own_us, strict=True):
            times_ms = (f"{each / 1e3:7.2f} ms" for each in (call_us, gpu_us, vendor_us[tokens]))
            print("{:8} tokens: {}; the GPU's own time {}; the vendor's {}".format(tokens, *times_ms))
        worst = max(
            (call_us - 1000) / gpu_us for call_us, gpu_us in zip(calls_us.values(), own_us, strict=True)
        )
        yield Figure(f"{name}: less 1 ms, over the GPU's own time, at worst", worst, 1.03)
        if target:
            ratios = [calls_us[n] / vendor_us[n] for n in lengths if n in VENDOR_LENGTHS]
            yield Figure(f"{name}: over the vendor's libraries in a graph", geometric_mean(ratios), target)
        del model
        gc.collect()


def _call_us(model: runtime.Model, tokens: int) -> float:
    ids = np.random.default_rng(tokens).integers(100_000, size=tokens)
    time.sleep(REST_S)
    began = time.perf_counter()
    model(ids)
    return (time.perf_counter() - began) * 1e6


def processes(bench: Bench) -> Iterator[Figure]:
    """A pipeline with a process for each partition, under MPS, over the same pipeline in one process."""
    for devices in (2, 4, 8):
        where = {"devices": devices, "sms": 128 // devices, "strategy": "pipeline"}
        mlp = {"tokens": 8192, "dims": "-".join(["4096"] * (devices + 1))}
        layers = {"model": "llama-3.1-8b", "scope": "layer", "blocks": 8, "tokens": 4096}
        for name, case in zip(("MLP", "layers"), bench.picks([where | mlp, where | layers]), strict=True):
            subjects = [Subject(get_driver(), case, processes=each) for each in (False, True)]
            take_turns(subjects, bench.samples)
            one, many = (subject.result() for subject in subjects)
            if many.distortion:
                raise SystemExit(many.distortion)
            yield Figure(f"{name} on {devices} partitions", many.latency_us / one.latency_us, 1.02)


def host_time(bench: Bench) -> Iterator[Figure]:
    """The time that a rank's host takes to queue 8k tokens, over the time that is predicted for 8 GPUs.

    The ranks run a few layers of that plan on partitions, and their time is scaled up to all layers.
    """
    layers = 4
    for model, system, strategy in (
        ("llama-3.1-70b", "hgx-h200", "tp_async"),
        ("llama-3.1-70b", "hgx-b200", "tp_overlap"),
        ("llama-3.1-8b", "hgx-h200", "tp_overlap"),
    ):
        cells = {"model": model, "scope": "model", "tokens": 8192, "devices": 8, "strategy": strategy}
        predicted = predict(replace(bench, system=system).case(cells))
        few = bench.case(cells | {"scope": "layer", "blocks": layers, "sms": 16})
        subject = Subject(get_driver(), replace(few, settings=predicted.case.settings), processes=True)
        take_turns([subject], bench.samples)
        host_us = max(each.queueing_us for each in subject.conduct) * predicted.case.workload.blocks / layers
        what = f"{model}, {system}, {strategy} ({host_us / 1e3:.1f} ms)"
        yield Figure(what, host_us / predicted.latency_us, 0.5)


if __name__ == "__main__":
    rows = {"first": first_calls, "processes": processes, "host": host_time}
    sys.exit(run_rows(__doc__, rows, samples=5))
