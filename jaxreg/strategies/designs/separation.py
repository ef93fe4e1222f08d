"""The exact test for infinite estimates, on the host.

A row whose response lies at the limit of its link (a 0 or 1 under a logit, a zero count under a
log) is fitted ever better as its predictor goes to +∞ or −∞. The data are separated if some
direction moves such rows only that way, at least one of them, and no other row (Albert and
Anderson 1984). That is a linear feasibility problem, and nonnegative least squares solves it: its
residual is zero or is such a direction.
"""

from typing import NamedTuple

import numpy as np

_MIN_COSINE = 1e-9  # for cosines between rows and directions, in an orthonormal basis of the design


class Separation(NamedTuple):
    direction: np.ndarray  # moves every separated row by at least 1, and no other
    limits: np.ndarray  # ±inf, NaN where the sign is undetermined, and 0 for finite coefficients
    aliased_mask: np.ndarray  # columns that are redundant even with the separated rows


def find_separation(
    design: np.ndarray, sides: np.ndarray, basis: np.ndarray | None = None
) -> Separation | None:
    """Return the separation of the data, if any. `sides` is as in `Geometry`.

    If `design` is X·`basis`, the direction and the limits are those of X.
    """
    if not (sides.any() and design.any()):
        return None
    scale = np.abs(design).max(axis=0)
    scale[scale == 0] = 1
    to_params, aliased_mask = _orthonormalize_columns(design / scale)
    rows = design @ (to_params / scale[:, None])
    rows /= np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-300)
    rows[sides < 0] *= -1
    separated = _find_separated_rows(rows, sides != 0)
    if not separated.any():
        return None
    free = _find_null_space(rows[~separated])
    cone, to_params = rows[separated] @ free, to_params @ free
    if not cone.size:
        return None
    interior = _find_widest_direction(cone)
    direction = to_params @ interior / scale
    margin = np.min(design[separated] @ direction * sides[separated])
    if basis is not None:
        direction, to_params = basis @ direction, basis @ (to_params / scale[:, None])
    limits = [_find_limit(cone, row, interior, np.abs(to_params).max()) for row in to_params]
    return Separation(direction / margin, np.array(limits), aliased_mask) if margin > 0 else None


def _orthonormalize_columns(design: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return T such that design·T is orthonormal and omits the aliased columns, and their mask."""
    factor = np.linalg.qr(design, "r")
    null = _find_null_space(factor / max(np.linalg.norm(factor), 1e-300), 1e-13)
    aliased_mask = np.zeros(design.shape[1], bool)
    for j in reversed(range(len(aliased_mask))):  # the later of two aliases is dropped
        if null.size and np.abs(null[j]).max() > 1e-7:
            aliased_mask[j] = True
            null = null @ _find_null_space(null[None, j])
    _, values, right = np.linalg.svd(factor[:, ~aliased_mask], full_matrices=False)
    basis = np.zeros((len(aliased_mask), len(values)))
    basis[~aliased_mask] = right.T / values
    return basis, aliased_mask


def _find_separated_rows(rows: np.ndarray, is_one_sided: np.ndarray) -> np.ndarray:
    free = rows @ _find_null_space(rows[~is_one_sided])
    is_undecided = is_one_sided & (np.linalg.norm(free, axis=1) > _MIN_COSINE)
    separated = np.zeros(len(rows), bool)
    while is_undecided.any():
        candidates = free[is_undecided]
        weights = 1 + _solve_nonnegative(candidates, -candidates.sum(axis=0))
        direction = weights @ candidates
        norm = np.linalg.norm(direction)
        is_moved = candidates @ direction > _MIN_COSINE * norm + 1e-13 * weights.sum()
        if not is_moved.any():
            break
        indices = np.flatnonzero(is_undecided)[is_moved]
        separated[indices], is_undecided[indices] = True, False
    return separated


def _find_widest_direction(cone: np.ndarray) -> np.ndarray:
    """Return the shortest d with cone·d ≥ 1 (Lawson and Hanson's least distance programming)."""
    bordered = np.column_stack([cone, np.ones(len(cone))])
    active = _solve_nonnegative(bordered, np.eye(bordered.shape[1])[-1]) > 0
    return np.linalg.lstsq(cone[active], np.ones(active.sum()))[0]


def _find_limit(cone: np.ndarray, row: np.ndarray, interior: np.ndarray, largest: float) -> float:
    """By Farkas' lemma, `row`·d keeps its sign on the cone if ±`row` is a conic sum of its rows."""
    if (norm := np.linalg.norm(row)) <= _MIN_COSINE * largest:
        return 0.0
    sign = 1.0 if row @ interior > 0 else -1.0
    target = sign * row / norm
    residual = np.linalg.norm(_solve_nonnegative(cone, target) @ cone - target)
    return sign * np.inf if residual < 1e-7 else np.nan


def _solve_nonnegative(rows: np.ndarray, target: np.ndarray) -> np.ndarray:
    from scipy.optimize import lsq_linear, nnls  # slow to import

    weights = nnls(rows.T, target, maxiter=100 * sum(rows.shape))[0]
    descent, tolerance = rows @ (target - weights @ rows), 1e-9 * np.linalg.norm(target)
    violation = np.maximum(descent.max(), -descent[weights > 0].min(initial=0))
    if violation <= tolerance and weights.max() < 1e13:
        return weights
    # On rows that depend on each other, nnls can follow rounding error to a false optimum.
    return lsq_linear(rows.T, target, (0, np.inf), "bvls", tol=1e-14).x


def _find_null_space(rows: np.ndarray, tolerance: float = _MIN_COSINE) -> np.ndarray:
    """Unlike that of `scipy.linalg.null_space`, the `tolerance` is absolute."""
    if not rows.size:
        return np.eye(rows.shape[1])
    _, values, right = np.linalg.svd(np.linalg.qr(rows, "r") if len(rows) > 64 else rows)
    return right[np.sum(values > tolerance) :].T
