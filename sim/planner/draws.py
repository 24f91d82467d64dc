"""Draws sets of a System's parameters from what is known about them. The same system gives the same draws."""

import math
import zlib
from functools import lru_cache
from statistics import NormalDist

import numpy as np

from ctaflow.sim.arrays import Floats
from ctaflow.sim.hardware.system import System
from ctaflow.sim.planner.evidence.changes import changed_keys
from ctaflow.sim.planner.intervals import SIGMAS

DRAWS = 96
"""This many parameter sets give the spread of a ratio to within about a fourteenth."""
DOUBT = 0.25
"""The share by which a parameter may be off either way, nine times in ten, if nothing else is known of it."""
UNMEASURED = ("assumed", "derived")

_QUANTILES = np.array([NormalDist().inv_cdf((index + 0.5) / DRAWS) for index in range(DRAWS)])


def drawn_values(system: System) -> dict[str, Floats]:
    """Returns `DRAWS` log-normal values of each parameter that is in doubt, by its key.

    Parameters of one fit move together as its correlations say. Without those, as in an older profile, each
    moves alone, so errors that would offset each other add up. A value that the user has set stays.
    """
    correlations = {each.key: each for each in system.correlations}
    changed, values = changed_keys(system), {}
    for key, spec in system.specs():
        value, origin = system[key], system.origin_of(key)
        if not isinstance(value, float) or not value or spec.what_if:
            continue
        if origin.uncertainty is not None:
            error = origin.uncertainty / value
        elif origin.origin in UNMEASURED and key not in changed:
            error = math.log1p(DOUBT) / SIGMAS
        else:
            continue
        if (found := correlations.get(key)) and origin.origin not in UNMEASURED:
            weights = np.array(found.weights)
            normals = weights @ [_normals(f"{found.fit} {index}") for index in range(len(weights))]
        else:
            normals = _normals(key)
        values[key] = np.clip(value * np.exp(min(error, 1.0) * normals), spec.low, spec.high)
    return values


@lru_cache(maxsize=2048)
def _normals(name: str) -> Floats:
    """Returns the normal distribution's quantiles in an order that only `name` decides: a Latin hypercube."""
    return np.random.default_rng(zlib.crc32(name.encode())).permutation(_QUANTILES)
