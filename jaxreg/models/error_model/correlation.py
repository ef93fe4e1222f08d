"""Correlation matrices with one parameter, whose inverses are applied in time linear in the rows.

The solver's parameter `z` is Fisher's transform of the correlation, so that every value gives a
positive definite matrix. `values` have the shape (rows, k), and are zero in inactive rows.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from types import ModuleType
from typing import NamedTuple, Self

import jax
import numpy as np

from jaxreg.arrays import xp
from jaxreg.arrays.types import Array
from jaxreg.core.grouping import sum_by_group
from jaxreg.core.panels import whiten_groups, whiten_series
from jaxreg.linalg.reductions import RowMap

MAX_Z = 16.0  # the bound of the solver, where the matrix is singular to about 14 digits
SINGULAR_Z = -8.0  # below it, an exchangeable correlation is at its negative limit
_LAG_TOLERANCE = 1e-3  # in time steps, from an integer

type Derivatives = tuple[Array, Array, Array]  # a value, and its first two derivatives in z


class Precision(NamedTuple):
    """The inverse P of the correlation matrix at one `z`."""

    multiply: Callable[[Array, int], Array]  # by P (order 0), or by a derivative of P in z
    log_determinants: Derivatives  # each row's share of that of the correlation matrix


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Autoregressive:
    """The correlation is tanh(z)^lag if all lags are integer multiples of the shortest. Otherwise
    it has no negative values, and is tanh(z)^(2·lag), so that zero is an interior point."""

    previous_rows: Array  # -1 for the first row of a group
    next_rows: Array  # -1 for the last
    lags: Array  # since the previous row, in time steps
    time_step: Array  # the shortest lag
    has_integer_lags: Array

    @classmethod
    def create(cls, times: Array, previous_rows: Array, xp: ModuleType) -> Self:
        gaps = xp.where(previous_rows < 0, 0, times - times[previous_rows])
        step = xp.min(xp.where(gaps > 0, gaps, np.inf))
        step = xp.where(step < np.inf, step, 1.0)
        lags = xp.where(gaps > 0, gaps / step, 1)
        has_integer_lags = xp.all(xp.abs(lags - xp.round(lags)) < _LAG_TOLERANCE)
        count = len(times)
        successors = xp.arange(1.0, count + 1) * (previous_rows >= 0)
        next_rows = (
            sum_by_group(successors, xp.maximum(previous_rows, 0), count, xp).astype(int) - 1
        )
        return cls(previous_rows, next_rows, lags, xp.asarray(step), xp.asarray(has_integer_lags))

    def map_rows(self, function: RowMap) -> Self:
        names = ("previous_rows", "next_rows", "lags")
        return replace(self, **{name: function(getattr(self, name)) for name in names})

    def list_starts(self) -> Array:
        is_linked = self.previous_rows >= 0
        exponent = xp.sum(self._exponents * is_linked) / xp.maximum(is_linked.sum(), 1)
        powers = xp.exp(np.log([0.02, 0.3, 0.55, 0.8, 0.95]) / xp.maximum(exponent, 1))
        return xp.append(xp.arctanh(powers), np.array([-0.3, -1.2]))

    def compute_alpha(self, z: Array) -> Array:
        """Return the correlation at a lag of one unit of time, with the sign at `time_step`."""
        exponent = xp.where(self.has_integer_lags, 1, 2) / self.time_step
        sign = xp.where(self.has_integer_lags & (z < 0), -1, 1)
        return xp.where(self.is_on_boundary(z), 0, sign * xp.exp(exponent * _compute_log_tanh(z)))

    def is_on_boundary(self, z: Array) -> Array:
        return ~self.has_integer_lags & (xp.abs(z) < 1e-5)

    def is_singular(self, z: Array) -> Array:
        return xp.max(self._exponents) * _compute_log_tanh(z) > -1e-9

    def compute_precision(self, z: Array) -> Precision:
        """P is the identity plus terms in the difference and the sum of each pair of neighbours."""
        rho, exponents = self._compute_rho(z), self._exponents
        z = xp.where(z == 0, 1e-50, z)
        slope = 2 / xp.sinh(2 * z)  # of log|tanh z|
        first = rho * exponents * slope
        second = first * slope * (exponents - 1 - 2 * xp.sinh(z) ** 2)
        eigenvalues = (1 - rho, -first, -second), (1 + rho, first, second)
        of_differences, of_sums = map(_differentiate_inverse, eigenvalues)
        is_last = (self.next_rows < 0)[:, None]

        def multiply(values: Array, order: int) -> Array:
            previous, shift = values[self.previous_rows], float(order == 0)
            differences = (values - previous) * ((of_differences[order] - shift) / 2)[:, None]
            sums = (values + previous) * ((of_sums[order] - shift) / 2)[:, None]
            total = sums + differences + xp.where(is_last, 0, (sums - differences)[self.next_rows])
            return total if order else total + values

        low, high = map(_differentiate_log, eigenvalues)
        return Precision(multiply, (low[0] + high[0], low[1] + high[1], low[2] + high[2]))

    def decorrelate(self, values: Array, z: Array) -> tuple[Array, Array]:
        """Return the values times a root of P, and each row's share of the log-determinant."""
        rho = self._compute_rho(z)
        return whiten_series(values, rho, self.previous_rows), xp.log1p(-(rho**2))

    def correlate(self, noise: Array, z: Array) -> Array:
        """Invert `decorrelate` on a vector. Each round doubles the reach of the recursion."""

        def double_reach(_: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
            values, factors, sources = carry
            return values + factors * values[sources], factors * factors[sources], sources[sources]

        rho = self._compute_rho(z)
        carry = noise * xp.sqrt(1 - rho**2), rho, self.previous_rows
        return xp.fori_loop(0, len(rho).bit_length(), double_reach, carry)[0]

    @property
    def _exponents(self) -> Array:
        return xp.where(self.has_integer_lags, 1, 2) * self.lags

    def _compute_rho(self, z: Array) -> Array:
        """Return each row's correlation with its previous row."""
        is_negative = self.has_integer_lags & (z < 0) & (xp.round(self.lags) % 2 == 1)
        signs = xp.where(is_negative, -1, 1) * (self.previous_rows >= 0)
        return signs * xp.exp(self._exponents * _compute_log_tanh(z))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Exchangeable:
    """exp(2z) is the ratio of the two eigenvalues of the largest group. The methods are as in
    `Autoregressive`."""

    codes: Array  # each row's group
    sizes: Array  # of the groups, with an entry for each code that is possible

    @classmethod
    def create(cls, codes: Array, active_mask: Array | None, xp: ModuleType) -> Self:
        is_active = xp.ones(len(codes)) if active_mask is None else 1.0 * active_mask
        return cls(codes, xp.maximum(sum_by_group(is_active, codes, len(codes), xp), 1))

    def map_rows(self, function: RowMap) -> Self:
        sizes = function(self.sizes)  # padded like the rows, so that data sets share a program
        return replace(self, codes=function(self.codes), sizes=sizes)

    def list_starts(self) -> Array:
        alphas = np.array([0.005, 0.1, 0.4, 0.8, 0.98])
        return xp.log1p(xp.max(self.sizes) * alphas / (1 - alphas)) / 2

    def compute_alpha(self, z: Array) -> Array:
        return xp.expm1(2 * z) / (xp.expm1(2 * z) + xp.max(self.sizes))

    def is_on_boundary(self, z: Array) -> Array:
        return xp.zeros((), bool)

    def is_singular(self, z: Array) -> Array:
        return (z < SINGULAR_Z) | (z > MAX_Z - 2)

    def compute_precision(self, z: Array) -> Precision:
        sizes = self.sizes[self.codes]
        eigenvalues = self._compute_eigenvalues(z, sizes)
        within, between = map(_differentiate_inverse, eigenvalues)

        def multiply(values: Array, order: int) -> Array:
            means = sum_by_group(values, self.codes, len(self.sizes))[self.codes] / sizes[:, None]
            return within[order] * (values - means) + between[order][:, None] * means

        pairs = zip(*map(_differentiate_log, eigenvalues), strict=True)
        value, first, second = ((low * (sizes - 1) + high) / sizes for low, high in pairs)
        return Precision(multiply, (value, first, second))

    def decorrelate(self, values: Array, z: Array) -> tuple[Array, Array]:
        (within, *_), (between, *_) = self._compute_eigenvalues(z, sizes := self.sizes)
        shares = (xp.log(within) * (sizes - 1) + xp.log(between)) / sizes
        return whiten_groups(values, self.codes, sizes, within, between), shares[self.codes]

    def correlate(self, noise: Array, z: Array) -> Array:
        (within, *_), (between, *_) = self._compute_eigenvalues(z, self.sizes)
        return whiten_groups(noise[:, None], self.codes, self.sizes, 1 / within, 1 / between)[:, 0]

    def _compute_eigenvalues(self, z: Array, sizes: Array) -> tuple[Derivatives, Derivatives]:
        """Return 1 - α, and 1 + (size - 1)·α for each of `sizes`."""
        ratio, max_size = xp.exp(2 * z), xp.max(self.sizes)
        total = ratio + (max_size - 1)
        first = 2 * ratio * max_size / total**2
        second = first * (2 - 4 * ratio / total)
        between = (sizes * ratio + (max_size - sizes)) / total
        others = sizes - 1
        return (max_size / total, -first, -second), (between, others * first, others * second)


type Correlation = Autoregressive | Exchangeable


def _compute_log_tanh(z: Array) -> Array:
    """Return log|tanh z|, accurately where it is near zero."""
    return -xp.log1p(2 / xp.expm1(2 * xp.abs(xp.where(z == 0, 1e-50, z))))


def _differentiate_inverse(derivatives: Derivatives) -> Derivatives:
    value, first, second = derivatives
    inverse = 1 / value
    return inverse, -first * inverse**2, (2 * first**2 * inverse - second) * inverse**2


def _differentiate_log(derivatives: Derivatives) -> Derivatives:
    value, first, second = derivatives
    return xp.log(value), first / value, second / value - (first / value) ** 2
