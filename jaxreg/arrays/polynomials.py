"""Horner's rule, for any kind of array."""

from collections.abc import Sequence
from functools import reduce
from typing import Any


def evaluate_polynomial(x: Any, coefficients: Sequence[Any]) -> Any:
    """The coefficients begin with that of the highest power."""
    return reduce(lambda total, coefficient: total * x + coefficient, coefficients)
