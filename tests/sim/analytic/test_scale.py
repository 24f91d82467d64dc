"""The model has no size limit, and takes arrays of any shape."""

import numpy as np
import pytest
from pytest import approx

from ctaflow.sim import Case, Settings, limits, load_model, load_system
from ctaflow.sim.analytic import estimate
from ctaflow.sim.des import simulate
from ctaflow.sim.errors import LimitError
from ctaflow.sim.graph.workload import Workload
from ctaflow.sim.hardware.timing import Timing
from ctaflow.sim.planner.trial import Trial

MICROBATCH = {"strategy": "microbatch", "chunk_rows": 128, "handoff": "copy"}


@pytest.mark.parametrize("settings", [{}, MICROBATCH])
def test_it_goes_on_where_the_simulator_refuses(planned, settings):
    plan, system = planned(workload=Workload(limits.MAX_TOKENS, (8192,) * 3), **settings)
    with pytest.raises(LimitError):
        simulate(plan, system, Timing(), trace=True)
    half_us, whole_us = estimate(plan, system, Timing(), tokens=np.array([2**23, 2**24])).latency_us
    assert whole_us == approx(2 * half_us, rel=1e-3)


def test_every_case_of_a_long_array_gets_its_own_answer(planned):
    tokens = np.arange(1, 5001) * 128
    assert estimate(*planned(), Timing(), tokens=tokens).latency_us == approx(tokens / 128 * 10 + 14)


def test_a_parameter_without_effect_still_shapes_the_result(planned):
    plan, system = planned()
    varied = system.varied({"collectives.start_us": np.arange(6.0).reshape(2, 3)})
    assert estimate(plan, varied, Timing()).latency_us == approx(np.full((2, 3), 44.0))


def test_no_cases_give_no_answers(planned):
    assert estimate(*planned(), Timing(), tokens=np.array([], int)).latency_us.shape == (0,)


def test_a_stack_costs_its_blocks(planned):
    one_us, many_us = (
        estimate(
            *planned(workload=Workload(384, (1024,) * 3, blocks=blocks), io="first"), Timing()
        ).latency_us
        for blocks in (1, 80)
    )
    assert many_us == approx(80 * one_us)


def test_a_band_alone_is_placed_where_an_array_places_it():
    """Equal bands share their waves, but the attention ahead of each has its own length."""
    settings = Settings("pipeline", split="interleaved", tile=(128, 256, 64), band=4)
    workload = load_model("qwen3-30b-a3b", 4817, scope="model")
    trial = Trial(Case(workload, load_system("hgx-h200"), devices=8, settings=settings))
    (in_array_us,) = trial.analyse(trial.case.system, tokens=np.array([4817])).latency_us
    assert trial.latency_us("analytic") == approx(in_array_us)
