"""What `Stages` does on the host, against the stand-in for the driver."""

from dataclasses import replace

import numpy as np
import pytest

from ctaflow.runtime import LayerWeights
from ctaflow.runtime.execution.executor import load_plan
from ctaflow.runtime.launchers.launcher import Context
from ctaflow.runtime.launchers.stages import StageOptions, packing
from ctaflow.runtime.launchers.stages.wiring import wire
from ctaflow.runtime.ranks.world import World
from ctaflow.runtime.weights.parameters import make_parameters
from ctaflow.sim.errors import InputError, StallError
from ctaflow.sim.graph.workload import Workload
from ctaflow.sim.plan.plan import Phase

from ..stand_in import BF16, StandIn


@pytest.fixture
def fan_in(pipeline_plan):
    plan = pipeline_plan((1000, (1024, 1024, 8)), 3, kernel="plain", band=1)
    assert [len(producers) for producers in plan.producers.values()] == [0, 0, 2]
    return plan


def load(plan, **options):
    driver = StandIn()
    return load_plan(driver, plan, make_parameters(driver, plan.workload, None), StageOptions(**options))


def give_up(stages, stage, word, tokens):
    """What a CTA writes when its deadline has passed."""
    stages._stalls[stage] = (word, tokens)
    stages._context.control.abort_flag[0] = 1


def test_a_missing_flag_is_traced_to_its_producer_at_the_calls_token_count(fan_in):
    stages = load(fan_in, deadline_s=2).stages
    _, other, consumer = fan_in.operations
    give_up(stages, 2, wire(fan_in, 300)[consumer].flag(1, 2), 300)
    with pytest.raises(StallError, match=rf"'{consumer}' stalled at tile 2 \(row 2.*'{other}' did not.* 2 s"):
        stages.check()
    assert stages.recover() is None


def test_an_empty_queue_is_traced_to_the_lead(fan_in):
    stages = load(fan_in).stages
    give_up(stages, 2, 5, 1000)
    with pytest.raises(StallError, match=rf"tile 0 .*'{next(iter(fan_in.operations))}' did not"):
        stages.check()


def test_a_missing_k_range_is_traced_to_its_producer(pipeline_plan):
    plan = pipeline_plan((1000, (1024, 1024, 512)), 3)
    _, right_half, consumer = plan.operations
    stages = load(plan).stages
    give_up(stages, 2, 2 * 4 + 3, 1000)  # The last of four ranges in the third row.
    with pytest.raises(StallError, match=rf"'{consumer}' stalled at tile 4 \(row 2.*'{right_half}' did not"):
        stages.check()


@pytest.mark.parametrize("activation", ["none", "swiglu"])
@pytest.mark.parametrize("fetched_bytes", [1, 2**27])
def test_packed_weights_hold_each_k_block_in_one_piece(pipeline_plan, monkeypatch, activation, fetched_bytes):
    plan = pipeline_plan(Workload(8, (72, 136), activation), 1)
    (op,) = plan.operations.values()
    driver, bits = StandIn(), np.arange(1, op.n * op.k + 1, dtype=np.uint16).reshape(op.n, op.k)
    *gate, up = np.split(bits.view(BF16), op.n // 136)
    parameters = make_parameters(driver, plan.workload, [LayerWeights(up, gate=gate[0] if gate else None)])
    monkeypatch.setattr(packing, "_FETCHED_BYTES", fetched_bytes)
    blocks = packing.pack_weights(
        Context(World(driver, plan.devices), plan, parameters, None, None, None), op
    )
    packed = driver.read(blocks.memory, np.uint16).reshape(2, -1, 64)
    assert np.array_equal(np.hstack(packed), np.pad(bits, ((0, 256 - 136), (0, 128 - 72))))


@pytest.mark.parametrize("epoch", [0, 1, 2**32 - 1])
def test_a_fresh_inbox_never_bears_the_first_epoch(fan_in, epoch):
    executor = load(fan_in, first_epoch=epoch)
    for state in executor.stages._states.values():
        assert not np.any(executor.driver.read(state.inbox, np.uint64) >> 32 == epoch)


def test_more_tokens_than_were_prepared_are_refused(fan_in):
    with pytest.raises(InputError, match="1,001"):
        load(fan_in).bind(1001)


def test_a_classical_stage_cannot_be_held_to_part_of_a_device(pipeline_plan):
    plan = pipeline_plan((8, (8, 8)), 1, kernel="classical")
    (op,) = plan.operations.values()
    with pytest.raises(InputError, match="classical kernel takes every SM"):
        load(replace(plan, phases=(Phase((replace(op, sms=8),)),)))
