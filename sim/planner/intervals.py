"""The 90% interval of the ratio of two predictions, which decides every tie.

Users decide on ratios, and two strategies share most of their errors: a slower clock slows both. So a ratio
doesn't inherit the error bands of its two times. Its interval has two independent parts, in logarithms:

- What the parameters leave open. Both strategies are evaluated on the same drawn parameter sets, so whatever
  moves them alike cancels.
- What the models get wrong whatever the parameters are, which held-out pairs of measurements show. Where no
  pair covers a case, a share of each time's own error band takes over, if that is wider.
"""

import math
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from ctaflow.sim.arrays import Floats

SIGMAS = NormalDist().inv_cdf(0.95)
"""A 90% interval reaches this many standard deviations to either side."""
_DRAW_UNIT = 1e-4
_DRAW_TYPE = np.dtype("<i2")
_WIDEST_TIE = 1.25
"""Two times that are this factor apart are never called a tie, however little is known about them."""


def as_draws(logarithms: Floats) -> bytes:
    """Rounds logarithms to 16-bit integers, which a sweep can store exactly and in little space."""
    most = np.iinfo(_DRAW_TYPE).max
    return bytes(np.clip(np.round(logarithms / _DRAW_UNIT), -most, most).astype(_DRAW_TYPE))


@dataclass(frozen=True, slots=True)
class Uncertainty:
    """What one prediction contributes to the interval of its ratio to another of the same case."""

    draws: bytes = b""
    """The logarithm of the time under each drawn parameter set over the predicted one, from `as_draws`."""
    pair_error: float = 0.0
    """The error of a ratio's logarithm that nine in ten measured pairs of this kind stay within."""
    own_error: float = 0.0
    """The error of this time's logarithm that its rival doesn't share, where no measured pair covers it."""

    def half_width(self, other: "Uncertainty") -> float:
        """Returns half the width of the interval of the two times' ratio, in its logarithm."""
        ours, theirs = self._logarithms, other._logarithms
        of_parameters = SIGMAS * math.sqrt(np.mean((ours - theirs) ** 2))
        of_models = max(self.pair_error, other.pair_error, math.hypot(self.own_error, other.own_error))
        return math.hypot(of_parameters, of_models)

    def magnified(self, factor: float) -> "Uncertainty":
        """Returns the uncertainty of a figure that moves by `factor` percent with each 1% of this time."""
        return Uncertainty(
            as_draws(factor * self._logarithms), factor * self.pair_error, factor * self.own_error
        )

    @property
    def _logarithms(self) -> Floats:
        return np.frombuffer(self.draws or bytes(2), _DRAW_TYPE).astype(np.float64) * _DRAW_UNIT


@dataclass(frozen=True)
class Ratio:
    """One predicted figure over another, with its 90% interval."""

    value: float
    half_width: float
    """Half the width of the interval, in the ratio's logarithm."""

    @property
    def low(self) -> float:
        return self.value * math.exp(-self.half_width)

    @property
    def high(self) -> float:
        return self.value * math.exp(self.half_width)

    @property
    def is_decided(self) -> bool:
        """Whether the interval says which of the two figures is the larger."""
        return not self.low <= 1 <= self.high

    @property
    def is_tie(self) -> bool:
        """Whether the figures are close and either may be the larger. A wide gap is at most undecided."""
        return not self.is_decided and 1 / _WIDEST_TIE < self.value < _WIDEST_TIE

    @property
    def doubt(self) -> str:
        """The word that marks the ratio in a table: "tie", "undecided", or nothing."""
        return "" if self.is_decided else "tie" if self.is_tie else "undecided"

    @property
    def inverse(self) -> "Ratio":
        return Ratio(1 / self.value, self.half_width)

    def less(self, what: str = "") -> str:
        """Returns a phrase such as "8.0% less time (90% interval: 2.1% to 13.5%)", where `what` is "time"."""
        return _phrase("less", what, 1 - self.value, 1 - self.high, 1 - self.low)

    def more(self, what: str = "") -> str:
        """Returns a phrase such as "8.7% more time (90% interval: 2.1% to 15.7%)", where `what` is "time"."""
        return _phrase("more", what, self.value - 1, self.low - 1, self.high - 1)


def _phrase(word: str, what: str, share: float, least: float, most: float) -> str:
    return f"{share:z.1%} {f'{word} {what}'.strip()} (90% interval: {least:z.1%} to {most:z.1%})"
