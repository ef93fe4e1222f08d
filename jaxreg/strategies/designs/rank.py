"""Aliasing and separation in a large design, from cross-products on the host.

QR decompositions of all rows would cost many times the fit. Cross-products are less accurate, so
each null vector is verified on the rows.
"""

import numpy as np

from jaxreg.backends.blockwise import has_full_rank
from jaxreg.backends.chunks import split_range
from jaxreg.strategies.designs.separation import Separation, find_separation

_MIN_PIVOT = 1e-8  # of cross-products with a unit diagonal
_BLOCK_SIZE = 128
_EXTREME_PREDICTOR = 2.5  # a solver takes the predictors of separated rows far beyond this


class IllConditionedError(ArithmeticError):
    """The cross-products cannot tell whether a column is aliased."""


# The null vectors of the rows that are not separated, as in `linalg.Inverse`, and any separation.
type Deficiency = tuple[np.ndarray, Separation | None]


def find_deficiency(design: np.ndarray, sides: np.ndarray, eta: np.ndarray) -> Deficiency | None:
    """Return None if the design has full rank and no separation. A solver stopped at `eta`."""
    is_extreme = eta * sides > _EXTREME_PREDICTOR
    ordinary = np.flatnonzero(~is_extreme)
    stride = len(ordinary) // int(1.2 * design.shape[1] + 100)
    if stride > 1 and has_full_rank((sample := design[ordinary[::stride]]).T @ sample, _MIN_PIVOT):
        return None
    scale = np.sqrt(np.einsum("ij,ij->j", design, design))
    scale[scale == 0] = 1
    basis, pivots = _find_null_space(design, ~is_extreme, scale)
    separation = None
    if len(pivots) and is_extreme.any():
        rows = design[is_extreme] / scale
        changes = rows @ basis
        changes[np.abs(changes) <= 1e-9 * (np.abs(rows) @ np.abs(basis))] = 0
        if separation := find_separation(changes, sides[is_extreme], basis):
            aliased = np.isin(np.arange(len(scale)), pivots[separation.aliased_mask])
            separation = Separation(separation.direction / scale, separation.limits, aliased)
        margins = design @ separation.direction * sides if separation else 0
        is_separated = is_extreme & (margins > 0.5)
        if (is_separated != is_extreme).any():
            basis, pivots = _find_null_space(design, ~is_separated, scale)
    if not len(pivots):
        return None
    null = np.zeros((len(scale), len(scale)))
    null[:, pivots] = basis / scale[:, None]
    return null, separation


def _find_null_space(
    design: np.ndarray, is_used: np.ndarray, scale: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the null vectors of the used rows over `scale`, and the last column in each."""
    from scipy.linalg import solve_triangular  # slow to import

    gram = np.zeros((len(scale), len(scale)))
    for chunk in split_range(len(design), max((1 << 20) // len(scale), 2048)):
        rows = design[chunk][is_used[chunk]]
        gram += rows.T @ rows
    factor = _factor_in_order(gram / scale / scale[:, None])
    pivots = np.flatnonzero(factor.diagonal() == 0)
    factor[pivots, pivots] = 1
    basis = solve_triangular(factor, 1.0 * (np.arange(len(scale))[:, None] == pivots))
    residuals = (design @ (basis / scale[:, None]))[is_used]
    if np.any(np.linalg.norm(residuals, axis=0) > 1e-11 * np.linalg.norm(basis, axis=0)):
        raise IllConditionedError
    return np.where(np.abs(basis) > 1e-7 * np.abs(basis).max(axis=0), basis, 0), pivots


def _factor_in_order(gram: np.ndarray) -> np.ndarray:
    """Return the upper Cholesky factor, with zero rows for the columns that earlier ones span."""
    factor = np.zeros_like(gram)
    for block in split_range(len(gram), _BLOCK_SIZE):
        first = block.start
        rows = gram[block, first:] - factor[:first, block].T @ factor[:first, first:]
        for j, row in enumerate(rows, first):
            row = row[j - first :] - factor[first:j, j] @ factor[first:j, j:]
            if row[0] > _MIN_PIVOT * gram[j, j]:
                factor[j, j:] = row / np.sqrt(row[0])
    return factor
