"""Inverting the logarithm or root that a formula applies to its response."""

import math
from functools import partial
from typing import NamedTuple

import numpy as np

from jaxreg.arrays.types import Array
from jaxreg.data.expressions import Node

_RATES = {"log": 1.0, "log1p": 1.0, "log2": math.log(2), "log10": math.log(10)}
_POWERS = {"sqrt": 2, "cbrt": 3}


class ResponseScale(NamedTuple):
    """The response is log(column + shift) / rate, or else the power-th root of that sum."""

    column: str
    shift: float
    rate: float = 0.0
    power: int = 0

    def invert(self, values: np.ndarray) -> np.ndarray:
        if self.rate:
            return np.exp(self.rate * values) - self.shift
        return (np.maximum(values, 0) if self.power == 2 else values) ** self.power - self.shift

    def compute_smeared_mean(self, means: np.ndarray, errors: Array, counts: Array) -> np.ndarray:
        """Return Duan's (1983) smearing estimate, computed from the moments of `errors`."""
        average = partial(np.average, axis=-1, weights=counts, keepdims=True)
        if self.rate:
            factor = average(np.exp(self.rate * errors))
            return factor * np.exp(self.rate * means) - self.shift
        moments = [average(errors**k) for k in range(4)]
        return self._compute_power_mean(means, moments)

    def compute_normal_mean(self, means: np.ndarray, variance: np.ndarray | float) -> np.ndarray:
        if self.rate:
            return self.invert(means + self.rate * variance / 2)
        return self._compute_power_mean(means, [1, 0, variance, 0])

    def _compute_power_mean(self, means: np.ndarray, moments: list) -> np.ndarray:
        means = np.maximum(means, 0) if self.power == 2 else means
        power = self.power
        terms = (math.comb(power, k) * means ** (power - k) * moments[k] for k in range(power + 1))
        return np.asarray(sum(terms)) - self.shift


def find_response_scale(response: Node) -> ResponseScale | None:
    """Return None unless `response` is a logarithm or root of a column plus a constant."""
    if response.operation not in (*_RATES, *_POWERS):
        return None
    inner, shift = response.arguments[0], float(response.operation == "log1p")
    if inner.operation in ("add", "subtract"):
        left, right = inner.arguments
        if inner.operation == "add" and left.operation == "constant":
            left, right = right, left
        if right.operation == "constant":
            inner, shift = left, shift + right.value * (1 if inner.operation == "add" else -1)
    if inner.operation != "column":
        return None
    operation = response.operation
    return ResponseScale(inner.value, shift, _RATES.get(operation, 0.0), _POWERS.get(operation, 0))
