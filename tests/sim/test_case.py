import numpy as np
import pytest

from ctaflow.sim.case import Case, Settings
from ctaflow.sim.errors import InputError
from ctaflow.sim.graph.workload import Workload
from ctaflow.sim.hardware.system import System
from ctaflow.sim.hardware.timing import Timing

SYSTEM = System(name="test")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Workload(0), "tokens must be a whole number"),
        (lambda: Workload(float("nan")), "tokens must be a whole number"),
        (lambda: Workload(2**40), "tokens is .* past the limit"),
        (lambda: Workload(8, (64,)), "at least two widths"),
        (lambda: Workload(8, (64, 100)), "100 .* pad it to 104"),
        (lambda: Workload(8, (64, -8)), "a width in dims must be"),
        (lambda: Workload(8, (64, 64), "swish_glu"), "Did you mean 'swiglu'"),
        (lambda: Workload(8, (64, 128), blocks=2), "from 64 to 128"),
        (lambda: Settings(band=0), "band must be"),
        (lambda: Settings(tile=(100, 256, 64)), "100 is not"),
        (lambda: Settings(handoff="drect"), "Did you mean 'direct'"),
        (lambda: Timing(launch_us=float("inf")), "launch_us must be"),
        (lambda: Case(Workload(), "hgx-h200"), "such as load_system"),
        (lambda: Case(Workload(), SYSTEM, devices=9), "has only 8"),
        (lambda: Case(Workload(), SYSTEM, devices=3, sms=64), "need 192 SMs"),
    ],
)
def test_impossible_values_are_refused_by_name(make, message):
    with pytest.raises(InputError, match=message):
        make()


def test_the_activation_follows_the_first_layer_of_each_pair_and_a_gate_doubles_it():
    workload = Workload(10, (8, 16, 24, 32), "swiglu")
    assert [layer.activation for layer in workload.layers] == ["swiglu", "none", "swiglu"]
    assert workload.flop == 2 * 10 * (2 * 8 * 16 + 16 * 24 + 2 * 24 * 32)


def test_numpy_sizes_do_not_overflow():
    assert Workload(np.int32(2**17), np.array([2**16, 2**16], np.int32)).flop == 2**50


def test_io_defaults_to_replicated_for_a_model_alone():
    assert Case(Workload(), SYSTEM).io_in_effect == "native"
    assert Case(Workload(model="config.json"), SYSTEM).io_in_effect == "replicated"
