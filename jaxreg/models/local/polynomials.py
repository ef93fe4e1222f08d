"""The value of a weighted polynomial fit at its target point, from moments or by Gram–Schmidt."""

from functools import cache
from itertools import chain, combinations_with_replacement
from typing import NamedTuple

import numpy as np

from jaxreg.arrays import xp
from jaxreg.arrays.types import Array

_CONDITION_LIMIT = 1e7  # above this, the moments have lost too many digits
_ALIAS_TOLERANCE = 1e-22  # the share of a term's squared norm that earlier terms must not explain


class LocalValues(NamedTuple):
    """The results of local fits, with one entry for each target point."""

    fitted: Array
    unit_leverage: Array  # the leverage of an observation with weight one at the target
    variance: Array


@cache
def list_terms(dimension: int, degree: int) -> tuple[tuple[int, ...], ...]:
    """Return each monomial as the indices of its predictors, in order of increasing degree."""
    terms = (combinations_with_replacement(range(dimension), order) for order in range(degree + 1))
    return tuple(chain.from_iterable(terms))


def compute_monomials(points: Array, degree: int) -> Array:
    """The first axis indexes the predictors in `points` and the terms in the result."""
    values: dict[tuple[int, ...], Array] = {(): xp.ones(points.shape[1:])}
    for term in list_terms(len(points), degree)[1:]:
        values[term] = values[term[:-1]] * points[term[-1]]
    return xp.stack(list(values.values()))


def solve_moments(
    moments: list[Array], targets: Array, degree: int, magnitudes: Array | None = None
) -> tuple[LocalValues, Array]:
    """Return the local fits, and a mask of those that are numerically accurate.

    `moments` has three sums over rows of each monomial, weighted by: the local weight; that weight
    times the response; and the variance of that product. `targets` are in the coordinates of the
    monomials. Rounding errors of the diagonal moments are relative to `magnitudes`, which default
    to those moments.
    """
    basis, products = list_terms(len(targets), degree), list_terms(len(targets), 2 * degree)
    pairs = np.array([[products.index(tuple(sorted(a + b))) for b in basis] for a in basis])
    magnitudes = moments[0][pairs.diagonal()] if magnitudes is None else magnitudes
    monomials, rows = compute_monomials(targets, degree), xp.arange(len(basis))[:, None, None]

    def eliminate_column(j: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        system, is_accurate = carry
        row = system[j] / system[j, j]
        is_accurate &= system[j, j] > magnitudes[j] / (10 * _CONDITION_LIMIT) + 1e-100
        return xp.where(rows == j, row, system - system[:, j, None] * row), is_accurate

    system = xp.concatenate([moments[0][pairs], monomials[:, None]], axis=1)
    initial = system, xp.ones(monomials.shape[1], bool)
    system, is_accurate = xp.fori_loop(0, len(basis), eliminate_column, initial)
    solution = system[:, -1]
    leverage = xp.sum(solution * monomials, axis=0)
    error_scale = xp.sum(xp.abs(solution) * xp.sqrt(magnitudes), axis=0) ** 2
    is_accurate &= error_scale < _CONDITION_LIMIT * leverage
    variance = xp.sum(solution[:, None] * moments[2][pairs] * solution, axis=(0, 1))
    fitted = xp.sum(solution * moments[1][: len(basis)], axis=0)
    return LocalValues(fitted, leverage, variance), is_accurate


def compute_equivalent_kernel(offsets: Array, weights: Array, degree: int) -> tuple[Array, Array]:
    """Return the coefficient of each response in the fit at each target, and the unit leverages.

    `offsets` are relative to the targets, with shape (predictors, targets, rows). Gram–Schmidt with
    reorthogonalization is as accurate as QR. It drops terms that the neighbours do not determine.
    """
    basis = compute_monomials(xp.where(weights > 0, offsets, 0), degree)
    columns, values, inverses = [basis[0]], [xp.ones(len(weights))], [1 / weights.sum(axis=-1)]
    for term in basis[1:]:
        column, value = term, xp.zeros(len(weights))
        earlier_columns, earlier_values, scales = map(xp.stack, (columns, values, inverses))
        for _ in range(2):
            slopes = xp.sum(earlier_columns * (weights * column), axis=-1) * scales
            column -= xp.sum(earlier_columns * slopes[..., None], axis=0)
            value -= xp.sum(earlier_values * slopes, axis=0)
        residual, total = (xp.sum(weights * vector**2, axis=-1) for vector in (column, term))
        columns.append(column)
        values.append(value)
        inverses.append(xp.where(residual > _ALIAS_TOLERANCE * total + 1e-290, 1 / residual, 0))
    factors = xp.stack(values) * xp.stack(inverses)
    kernel = weights * sum(f[:, None] * column for f, column in zip(factors, columns, strict=True))
    return kernel, xp.sum(factors * xp.stack(values), axis=0)
