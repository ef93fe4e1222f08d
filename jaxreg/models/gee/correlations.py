"""The working correlations of estimating equations, with geepack's moment estimators.

Each estimates its parameters α from products of Pearson residuals, and whitens rows by them. An
inadmissible α, whose correlation matrix is not positive definite, whitens to NaN.
"""

from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from jaxreg.arrays import xp
from jaxreg.arrays.types import Array
from jaxreg.core.grouping import sum_by_group
from jaxreg.core.panels import whiten_groups, whiten_series
from jaxreg.models.gee.autoregression import fit_autoregression, interpolate_lags
from jaxreg.tracing.staging import traced

_MIN_EIGENVALUE = 1e-6  # or Cholesky pivot, of an admissible correlation matrix
_MAX_BOUNDED_ALPHA = 1 - 10 * _MIN_EIGENVALUE


class Estimator(IntEnum):
    """The estimators of α, in the order in which the solver tries them."""

    MOMENTS = 0  # the products over the dispersion of all rows
    BOUNDED = 1  # the products over the squares of the same pairs, which is always admissible
    INDEPENDENCE = 2


class Panel(NamedTuple):
    """The group and time of each row. Times are None for a correlation that does not use them."""

    codes: Array  # group indices
    counts: Array  # how often the row's group counts; zero for padding
    times: Array  # in time steps, or as an index into the distinct times
    previous_rows: Array  # the index of the group's preceding row, or -1


type Moments = tuple[Array, Array]  # sums over pairs of rows, of residual products and of weights


@dataclass(frozen=True)
class WorkingCorrelation:
    """The interface of a working correlation. The default methods describe independent rows."""

    group_capacity: int  # at least the number of groups
    bin_count: int = 0  # the number of lags, of their interpolation nodes, or of distinct times
    has_integer_lags: bool = True  # if so, the correlation may alternate in sign

    @property
    def alpha_size(self) -> int:
        return 1

    def compute_moments(self, residuals: Array, scales: Array, panel: Panel) -> Moments:
        """Sum over the pairs of rows within groups. A pair's weight is the mean of its `scales`,
        which are ones, or for the bounded estimator the squared residuals."""
        return xp.zeros(()), xp.zeros(())

    def estimate_alpha(self, products: Array, weights: Array, is_bounded: Array) -> Array:
        """Return α from `Moments` whose two sums are in the same unit."""
        return xp.zeros(1)

    def whiten_rows(self, values: Array, alpha: Array, panel: Panel) -> Array:
        """Multiply `values` of shape (rows, k) by an inverse root of the correlation matrix."""
        return values

    def pack_alpha(self, alpha: Array) -> Array:
        """Return the entries of α that are reported."""
        return alpha

    def unpack_alpha(self, entries: np.ndarray) -> np.ndarray:
        return entries


class Independent(WorkingCorrelation):
    def pack_alpha(self, alpha: Array) -> Array:
        return alpha[:0]


class Exchangeable(WorkingCorrelation):
    def compute_moments(self, residuals: Array, scales: Array, panel: Panel) -> Moments:
        codes, counts, capacity = panel.codes, panel.counts, self.group_capacity
        scale_sums = sum_by_group(counts * scales, codes, capacity)
        sums = sum_by_group(xp.sqrt(xp.stop_gradient(counts)) * residuals, codes, capacity)
        return sums @ sums - counts @ residuals**2, scale_sums @ (self._count_rows(panel) - 1)

    def estimate_alpha(self, products: Array, weights: Array, is_bounded: Array) -> Array:
        alpha = _divide_or_zero(products, weights)
        return xp.where(is_bounded, _clip_alpha(alpha), alpha)[None]

    def whiten_rows(self, values: Array, alpha: Array, panel: Panel) -> Array:
        sizes = self._count_rows(panel)
        within, between = _require_positive(1 - alpha), _require_positive(1 + (sizes - 1) * alpha)
        return whiten_groups(values, panel.codes, sizes, within, between)

    def _count_rows(self, panel: Panel) -> Array:
        is_active = 1.0 * (panel.counts > 0)
        return xp.maximum(sum_by_group(is_active, panel.codes, self.group_capacity), 1)


class Autoregressive(WorkingCorrelation):
    def compute_moments(self, residuals: Array, scales: Array, panel: Panel) -> Moments:
        def add_pairs(carry: tuple[Array, Array]) -> tuple[Array, Array]:
            """Pair each row with its partner, then move the partner back by one row."""
            sums, partners = carry
            lags = panel.times - panel.times[partners]
            counts = xp.where(partners < 0, 0, panel.counts)
            products, weights = residuals * residuals[partners], (scales + scales[partners]) / 2
            terms = xp.column_stack([counts * products, counts * weights])
            if self.has_integer_lags:
                bins = xp.maximum(xp.round(lags), 1).astype(int) - 1
                sums += sum_by_group(terms, bins, self.bin_count)
            else:
                for bins, node_weights in interpolate_lags(lags):
                    sums += sum_by_group(terms * node_weights[:, None], bins, self.bin_count)
            return sums, xp.where(partners < 0, -1, panel.previous_rows[partners])

        carry = (xp.zeros((self.bin_count, 2)), panel.previous_rows)
        if self.bin_count <= 16:  # a loop of fixed length can be differentiated
            carry = xp.scan(lambda c, _: (add_pairs(c), None), carry, length=self.bin_count)[0]
        else:
            carry = xp.while_loop(lambda c: xp.any(c[1] >= 0), add_pairs, carry)
        return carry[0][:, 0], carry[0][:, 1]

    @traced
    def estimate_alpha(self, products: Array, weights: Array, is_bounded: Array) -> Array:
        """Fit α^lag by least squares to the products of all pairs within groups."""
        alpha = fit_autoregression(products, weights, self.has_integer_lags)
        return xp.where(is_bounded, _clip_alpha(alpha, -_MAX_BOUNDED_ALPHA), alpha)[None]

    def whiten_rows(self, values: Array, alpha: Array, panel: Panel) -> Array:
        is_first = panel.previous_rows < 0
        lags = xp.where(is_first, 1, panel.times - panel.times[panel.previous_rows])
        is_valid = (xp.abs(alpha) < 1 - _MIN_EIGENVALUE) & ((alpha >= 0) | self.has_integer_lags)
        rho = xp.exp(lags * xp.log(xp.maximum(xp.abs(xp.where(is_valid, alpha, xp.nan)), 1e-150)))
        rho = xp.where((alpha < 0) & (xp.round(lags) % 2 == 1), -rho, rho)
        return whiten_series(values, xp.where(is_first, 0, rho), panel.previous_rows)


class Unstructured(WorkingCorrelation):
    """α is the correlation matrix less the identity, flattened."""

    @property
    def alpha_size(self) -> int:
        return self.bin_count**2

    def compute_moments(self, residuals: Array, scales: Array, panel: Panel) -> Moments:
        columns = xp.column_stack([residuals, panel.counts, panel.counts * scales])
        residuals, counts, scales = self._scatter_rows(columns, panel).transpose(2, 0, 1)
        return (counts * residuals).T @ residuals, scales.T @ (1.0 * (counts > 0))

    def estimate_alpha(self, products: Array, weights: Array, is_bounded: Array) -> Array:
        """The bounded estimate is exchangeable."""
        off_diagonal = 1 - xp.eye(self.bin_count)
        products, weights = products * off_diagonal, weights * off_diagonal
        exchangeable = _clip_alpha(_divide_or_zero(products.sum(), weights.sum())) * off_diagonal
        return xp.where(is_bounded, exchangeable, _divide_or_zero(products, weights)).ravel()

    def whiten_rows(self, values: Array, alpha: Array, panel: Panel) -> Array:
        is_observed = self._scatter_rows(panel.counts[:, None], panel) > 0
        identity, alpha = xp.eye(self.bin_count), alpha.reshape(self.bin_count, -1)
        lower = xp.linalg.cholesky(xp.where(is_observed & is_observed.mT, alpha, 0) + identity)
        whitened = xp.solve_triangular(lower, self._scatter_rows(values, panel), lower=True)
        is_valid = xp.all(xp.sum(lower * identity, axis=2) ** 2 > _MIN_EIGENVALUE)
        return xp.where(is_valid, whitened[panel.codes, xp.asarray(panel.times, int)], xp.nan)

    def pack_alpha(self, alpha: Array) -> Array:
        return alpha.reshape(self.bin_count, -1)[np.triu_indices(self.bin_count, 1)]

    def unpack_alpha(self, entries: np.ndarray) -> np.ndarray:
        matrix = np.zeros((self.bin_count, self.bin_count))
        matrix[np.triu_indices(self.bin_count, 1)] = entries
        return (matrix + matrix.T).ravel()

    def _scatter_rows(self, values: Array, panel: Panel) -> Array:
        """Reshape (rows, k) to (groups, times, k), with zeros at the missing times."""
        zeros = xp.zeros((self.group_capacity, self.bin_count, values.shape[1]))
        return zeros.at[panel.codes, xp.asarray(panel.times, int)].add(values)


CORRELATIONS = {
    "independent": Independent,
    "exchangeable": Exchangeable,
    "ar1": Autoregressive,
    "unstructured": Unstructured,
}


def _divide_or_zero(numerator: Array, denominator: Array) -> Array:
    return xp.where(denominator > 0, numerator / xp.where(denominator > 0, denominator, 1), 0)


def _clip_alpha(alpha: Array, minimum: float = 0) -> Array:
    """A negative exchangeable α would give the largest group nearly all the weight."""
    return xp.clip(alpha, minimum, _MAX_BOUNDED_ALPHA)


def _require_positive(eigenvalues: Array) -> Array:
    return xp.where(eigenvalues > _MIN_EIGENVALUE, eigenvalues, xp.nan)
