"""Robust least squares over a System's parameters, in logarithms, which keeps them positive."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ctaflow.sim.arrays import Floats, Quantity
from ctaflow.sim.hardware.parameters import Provenance
from ctaflow.sim.hardware.system import System

PRIOR_WIDTH = 0.5
"""How far, in its logarithm, a parameter is expected to lie from the base's value."""
WIDEST_DETERMINED = 0.3
"""The standard error, in the logarithm, past which the data doesn't determine a parameter."""

_NARROWEST_PRIOR = 0.025
"""About what the top clock differs by between Hopper GPUs. Twice that lets noisy rows move it by a tenth."""
_STEP = 2e-3
_SOFT_FROM = 0.5
"""In units of an observation's noise. Beyond it the loss is nearly the absolute error, as validation's is."""
_MAX_EVALUATIONS = 25


@dataclass(frozen=True, eq=False)
class Observation:
    """Measured values, and what a system predicts for them."""

    measured: Floats
    predict: Callable[[System], Quantity]
    """Gives a row for each value and, where the system holds arrays, a column for each of their entries."""
    noise: float | Floats
    """The relative error to expect."""
    direct: bool = False
    """Whether it times one mechanism by itself."""


class Solution(NamedTuple):
    """Values of parameters, with the residuals there and their derivatives."""

    values: dict[str, float]
    jacobian: Floats
    """Of the residuals, in units of their noise, by the logarithm of each of `values`."""
    residuals: Floats


def linearise(system: System, values: Mapping[str, float], observations: Sequence[Observation]) -> Solution:
    """The residuals at `values` and all their derivatives, from one call of each observation's model."""
    highest = np.array([spec.high for spec in map(dict(system.specs()).__getitem__, values)])
    centre = np.array(list(values.values()))
    steps = np.where(centre * np.exp(_STEP) > highest, -_STEP, _STEP)
    points = centre[:, None] * np.exp(np.column_stack([np.zeros(len(steps)), np.diag(steps)]))
    varied = system.varied(dict(zip(values, points, strict=True)))

    def residuals_of(seen: Observation) -> Floats:
        predicted = np.broadcast_to(seen.predict(varied), (len(seen.measured), len(steps) + 1))
        return np.asarray(np.log(predicted / seen.measured[:, None]) / np.reshape(seen.noise, (-1, 1)))

    table = np.vstack([residuals_of(seen) for seen in observations])
    return Solution(dict(values), (table[:, 1:] - table[:, :1]) / steps, table[:, 0])


def solve(
    base: System, start: Mapping[str, float], observations: Sequence[Observation]
) -> tuple[float, Solution]:
    """The loss, and the best values near `start` for its keys, each drawn towards its value in `base`."""
    from scipy.optimize import least_squares  # Slow to import, and every command imports this package.

    specs = dict(base.specs())
    prior = np.log([base[key] for key in start])
    widths = np.array([_prior_width(base, key) for key in start])
    low = np.log([max(specs[key].low, base[key] * 1e-3) for key in start])
    high = np.log([specs[key].high for key in start])
    tried: dict[bytes, Solution] = {}

    def at(logs: Floats) -> Solution:
        if logs.tobytes() not in tried:
            values = dict(zip(start, np.exp(logs).tolist(), strict=True))
            tried[logs.tobytes()] = linearise(base, values, observations)
        return tried[logs.tobytes()]

    # As offsets from the start, so that the first trust region has the same size in any unit.
    first = np.clip(np.log(list(start.values())), low + _STEP, high - _STEP)
    found = least_squares(
        lambda move: np.concatenate([at(first + move).residuals, (first + move - prior) / widths]),
        np.zeros(len(first)),
        jac=lambda move: np.vstack([at(first + move).jacobian, np.diag(1 / widths)]),
        bounds=(low - first, high - first),
        loss="soft_l1",
        f_scale=_SOFT_FROM,
        ftol=3e-4,
        max_nfev=_MAX_EVALUATIONS,
    )
    return float(found.cost), at(first + found.x)


def _prior_width(base: System, key: str) -> float:
    """What an earlier fit pinned down stays put, unless the new rows insist. Machines differ, so it gives."""
    uncertainty = base.provenance.get(key, Provenance()).uncertainty
    if uncertainty is None:
        return PRIOR_WIDTH
    return min(max(4 * uncertainty / float(base[key]), _NARROWEST_PRIOR), PRIOR_WIDTH)


def standard_errors(jacobian: Floats) -> Floats:
    """Of each parameter's logarithm, while all the others are free to make up for it."""
    information = jacobian.T @ jacobian + np.eye(jacobian.shape[1]) / PRIOR_WIDTH**2
    return np.asarray(np.sqrt(np.diag(np.linalg.inv(information))))


def determined(keys: Sequence[str], jacobian: Floats) -> list[str]:
    """Drops the vaguest parameter until none is vague. Of two that only act together, one stays."""
    kept = list(range(len(keys)))
    while kept and (errors := standard_errors(jacobian[:, kept])).max() > WIDEST_DETERMINED:
        del kept[int(errors.argmax())]
    return [keys[index] for index in kept]


def solve_for(
    system: System, key: str, time_us: Callable[[System], float], wanted_us: float, origin: Provenance
) -> System:
    """The system with `key`, a speed, set to give the wanted time, or as high as allowed if none does."""
    from scipy.optimize import brentq

    def late_us(value: float) -> float:
        return time_us(system.varied({key: value})) - wanted_us

    slow, fast = system[key] / 2, min(system[key] * 2, dict(system.specs())[key].high)
    value = fast if late_us(fast) > 0 else round(brentq(late_us, slow, fast, rtol=1e-4), 4)
    return replace(system.varied({key: value}), provenance={**system.provenance, key: origin})
