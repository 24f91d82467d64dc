"""A system of round numbers, on which latencies can be worked by hand."""

import pytest

from ctaflow.sim.case import Case, Settings
from ctaflow.sim.graph.workload import Workload
from ctaflow.sim.hardware.system import System
from ctaflow.sim.strategies import candidates, make_plan

ROUND_NUMBERS = {
    # A 128 x 256 tile with K = 1024 takes 10 µs, and its 65,536 bytes take 1 µs of a link.
    "gpu.sms": 4,
    "power.top_clock_ghz": 1.6384,
    "link.one_direction_gb_s": 65.536,
    "link.store_efficiency": 1.0,
    "link.copy_efficiency": 1.0,
    "plain.store_buffer_kb": 65.536,
    # Nothing else binds or costs anything, until a test says so.
    "gpu.hbm_gb_s": 1e9,
    "gpu.feed_bytes_per_cycle": 1e6,
    "gpu.l2_bytes_per_cycle": 1e9,
    "power.limit_w": 1e9,
    "plain.efficiency": 1.0,
    "tuned.efficiency": 1.0,
    **{key: 0.0 for key, spec in System(name="").specs() if spec.unit in ("µs", "cycles")},
}


@pytest.fixture
def round_system():
    return System(name="round").varied(ROUND_NUMBERS)


@pytest.fixture
def planned(round_system):
    """By default two layers of 1024 x 1024 on two GPUs: three waves each, one row of tiles a wave."""

    def plan(
        values=None, *, workload=None, tokens=384, layers=2, devices=None, sms=None, io=None, **settings
    ):
        if "strategy" not in settings:
            pipeline = {"strategy": "pipeline", "kernel": "plain", "band": 1, "release": "row"}
            settings = pipeline | {"split": "layers"} | settings
        case = Case(
            workload or Workload(tokens, (1024,) * (layers + 1)),
            round_system.varied(values or {}),
            devices=devices or layers,
            sms=sms,
            io=io,
            settings=Settings(**settings),
        )
        return make_plan(next(iter(candidates(case)))), case.system

    return plan
