"""The table of steps' costs, against the analytical model on the same steps."""

from dataclasses import replace

import numpy as np
import pytest

from ctaflow.sim import load_model
from ctaflow.sim.planner.search import best_trial
from ctaflow.sim.planner.trial import Trial
from ctaflow.sim.pool.costs import StepCosts, with_batch


def errors(case, steps):
    """Returns the table's relative errors on random steps of 1 to 12 equal requests."""
    trial, random, found = best_trial(case, "analytic"), np.random.default_rng(0), []
    costs = StepCosts(trial, 32_768)
    for _ in range(steps):
        requests = int(random.choice([1, 1, 2, 5, 12]))
        rows = int(2 ** random.uniform(6, 15 - np.log2(requests)))
        cached = int(random.choice([0, 2 ** random.uniform(9, 16.5)]))
        chunks, groups = [(None, cached, rows)] * requests, costs.schedulers
        cost = (
            costs.of_groups([chunks[i::groups] for i in range(groups)])
            if groups > 1
            else costs.of_step(chunks)
        )
        found.append(cost.real / Trial(with_batch(trial.case, rows, cached, requests)).analytic.rested_us - 1)
    return np.abs(found)


@pytest.mark.parametrize(
    ("strategy", "options"),
    [
        ("tp", {}),
        ("pipeline", {"split": "interleaved", "band": 4}),
        ("dp_attention", {"model": "qwen3-30b-a3b", "groups": 2, "expert_split": "expert"}),
    ],
)
def test_a_batch_costs_what_the_model_says(pool_case, strategy, options):
    found = errors(pool_case(strategy, 4, **options), 12)
    assert found.mean() < 0.04
    assert np.quantile(found, 0.9) < 0.1


@pytest.mark.exhaustive
def test_the_error_that_the_manual_states(pool_case):
    found = []
    for model in ("llama-3.1-70b", "gemma-3-27b", "deepseek-v3"):
        for strategy in ("tp", "pipeline", "hybrid", "context", "dp_attention"):
            case = replace(pool_case(strategy, 8), workload=load_model(model, tokens=8192, scope="model"))
            found += [*errors(case, 20)]
    print(f"mean {np.mean(found):.1%}, nine in ten {np.quantile(found, 0.9):.1%}, worst {max(found):.1%}")
    assert np.mean(found) < 0.035
    assert np.quantile(found, 0.9) < 0.08


@pytest.mark.parametrize(
    ("strategy", "options"),
    [("tp_tiles", {"band": 8}), ("hybrid", {"groups": 2, "split": "interleaved", "band": 32})],
)
def test_sums_by_tiles_take_the_plan_that_suits_each_size_of_step(pool_case, strategy, options):
    case = pool_case(strategy, 8, tokens=1400, model="llama-3.1-70b", tile=(128, 256, 64), **options)
    costs = StepCosts(trial := best_trial(case, "analytic"), 65_536)
    costs.take_level_from(trial.analytic)
    for rows, tolerance in ((256, 0.01), (1024, 0.01), (4608, 0.04), (8192, 0.01)):
        own_us = Trial(with_batch(trial.case, rows)).analytic.rested_us
        assert costs.of_request(rows, 0).real == pytest.approx(own_us, rel=tolerance)


def test_a_ring_splits_the_keys_of_a_few_rows_behind_a_long_prefix(pool_case):
    case = pool_case("pipeline", 8, tokens=8192, model="llama-3.1-70b", split="interleaved", band=6)
    costs = StepCosts(trial := best_trial(case, "analytic"), 16_384)
    own_us = Trial(with_batch(trial.case, 128, 65_536)).analytic.rested_us
    assert costs.of_request(128, 65_536).real == pytest.approx(own_us, rel=0.02)


def test_a_mixed_step_adds_up_its_chunks_attention(pool_case):
    """Alone, each chunk's past adds some time. Together they add the sum, as long as both fill the GPU."""
    costs = StepCosts(best_trial(pool_case(), "analytic"), 32_768)

    def model_us(rows, cached):
        return Trial(with_batch(pool_case(), rows, cached)).analytic.rested_us

    added_us = sum(model_us(rows, past) - model_us(rows, 0) for rows, past in ((2048, 60_000), (6144, 3000)))
    mixed, fresh = ([(None, a, 2048), (None, b, 6144)] for a, b in ((60_000, 3000), (0, 0)))
    assert (costs.of_step(mixed) - costs.of_step(fresh)).real == pytest.approx(added_us, rel=0.05)


def test_data_parallel_groups_wait_for_the_slowest(pool_case):
    case = pool_case("dp_attention", 4, model="qwen3-30b-a3b", groups=2, expert_split="expert")
    costs = StepCosts(best_trial(case, "analytic"), 8192)
    slow, quick = [(None, 30_000, 4096)], [(None, 0, 1024)]
    alone, uneven, even = (costs.of_groups([slow, other]).real for other in ([], quick, slow))
    assert costs.of_step(quick).real < alone < uneven < even < 1.5 * alone
