"""The simulator on the system of round numbers."""

import pytest

from ctaflow.sim.des import simulate
from ctaflow.sim.hardware.timing import Timing


@pytest.fixture
def run(planned):
    def simulated(values=None, *, timing=None, **options):
        return simulate(*planned(values, **options), timing or Timing(), trace=True)

    return simulated
