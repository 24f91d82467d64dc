"""Types and functions for formulas that take a number or a NumPy array alike."""

from collections.abc import Hashable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Ints: TypeAlias = NDArray[np.int64]
Floats: TypeAlias = NDArray[np.float64]
Quantity: TypeAlias = Any
"""A number, or an array of numbers that broadcasts against the others in a formula."""


def ceil_div(amount: Quantity, step: Quantity) -> Quantity:
    """The quotient, rounded up."""
    return -(-amount // step)


def larger(first: Quantity, second: Quantity) -> Quantity:
    """`np.maximum`, but several times as fast on the plain numbers of a single case."""
    if type(first) is np.ndarray or type(second) is np.ndarray:
        return np.maximum(first, second)
    return first if first >= second else second


def smaller(first: Quantity, second: Quantity) -> Quantity:
    """`np.minimum`, likewise."""
    if type(first) is np.ndarray or type(second) is np.ndarray:
        return np.minimum(first, second)
    return first if first <= second else second


def as_key(value: Quantity) -> Hashable:
    """For a dictionary, which can't take an array."""
    return value.tobytes() if type(value) is np.ndarray else value


def softly_larger(first: Quantity, second: Quantity, sharpness: Quantity) -> Quantity:
    """The larger of two times, and a little more when they are close."""
    longer = larger(larger(first, second), 1e-30)
    return longer * (1 + (smaller(first, second) / longer) ** sharpness) ** (1 / sharpness)


def choose(condition: Quantity, if_true: Quantity, if_false: Quantity) -> Quantity:
    """`np.where`, likewise."""
    if type(condition) is np.ndarray:
        return np.where(condition, if_true, if_false)
    return if_true if condition else if_false
