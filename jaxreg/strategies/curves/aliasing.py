"""Aliased columns in the designs of parameters. They are fixed at zero, as in a linear model,
because a search for the optimum of a redundant curve is slow and identifies no coefficient."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxreg import linalg
from jaxreg.arrays import xp
from jaxreg.arrays.types import Array
from jaxreg.backends.interface import Backend, bind_static
from jaxreg.linalg.curvature import QRCurvature
from jaxreg.regression.coefficients import CoefficientFunction, compute_design_gram
from jaxreg.solvers.interfaces import Status
from jaxreg.strategies.curves.problems import get_curve
from jaxreg.strategies.interface import Estimates, FitOptions

_ALIASING_TOLERANCE = 1e-14  # of a column's squared residual, relative to its squared norm
_SUSPECT_EIGENVALUE = 1e-12  # of a design's cross-products, with columns of unit length
type Fitter = Callable[[Backend, FitOptions, np.ndarray | None], Estimates]
type _Ranges = tuple[tuple[int, int], ...]  # of each design's coefficients


def fit_without_aliased(
    fit: Fitter, backend: Backend, options: FitOptions, start: np.ndarray | None
) -> Estimates:
    """Run `fit` with each data set's aliased columns fixed at zero, and report those."""
    function, size, null = options.function, options.size, np.zeros((options.size, options.size))
    is_fixed, auxiliary_count, is_uniform = np.zeros(size, bool), 0, True
    if options.lower is not None:
        is_fixed = (options.lower == options.upper)[:size]
        auxiliary_count = len(options.lower) - size
    for part, grams in zip(function.slices, sum_design_grams(backend, function), strict=True):
        free = np.flatnonzero(~is_fixed[part])
        grams = np.nan_to_num(grams[:, free[:, None], free], posinf=0, neginf=0)
        null[np.ix_(part.start + free, part.start + free)] = common = _find_null(grams.sum(axis=0))
        kept = np.flatnonzero(common.diagonal() == 0)
        if len(grams) > 1 and len(kept):
            eigenvalues = np.linalg.eigvalsh(_normalize_gram(grams[:, kept[:, None], kept])[0])
            is_uniform &= bool(eigenvalues.min() > _SUSPECT_EIGENVALUE)
    if start is None or (is_uniform and not null.any()):
        return fit(backend, options, start)
    if is_uniform:
        options = options.fix_params(np.where(null.diagonal(), 0, np.nan), auxiliary_count)
        nulls = np.broadcast_to(null, (len(start), size, size))
    else:
        options = options.fix_params(np.full(size, np.nan), auxiliary_count)
        arguments = _list_ranges(function), tuple(is_fixed.tolist())
        stage = bind_static(_find_problem_null, *arguments)
        nulls = backend.map_problems(stage, np.arange(len(start)), None, 1)
        backend = backend.transform_problems(bind_static(_fix_aliased_columns, *arguments))
    is_aliased = nulls.diagonal(0, 1, 2) != 0
    multiples = np.nan_to_num(start) / np.where(is_aliased, nulls.diagonal(0, 1, 2), 1)
    start = np.where(is_aliased, 0, start - np.einsum("dij,dj->di", nulls, multiples))
    estimates = fit(backend, options, start)
    _report_aliased_columns(estimates, nulls, options.contrast_mask)
    return estimates


def _report_aliased_columns(
    estimates: Estimates, nulls: np.ndarray, contrast_mask: np.ndarray | None
) -> None:
    result, is_aliased = estimates.solve_result, nulls.diagonal(0, 1, 2) != 0
    indices = np.flatnonzero((estimates.status < Status.ITERATION_LIMIT) & is_aliased.any(axis=1))
    nulls, mask = nulls[indices], is_aliased[indices]
    assert result.dropped is not None
    result.dropped[indices] = mask
    result.nonidentifiable_mask[indices] |= nulls.any(axis=2)
    if result.detail and result.detail.null.size:
        result.detail.null[indices] = np.where(mask[:, None], nulls, result.detail.null[indices])
    if contrast_mask is not None:  # without its reference level, a contrast has another meaning
        mask = mask | ((nulls != 0) & contrast_mask).any(axis=2)
    status = estimates.status[indices]
    status = np.where(status <= Status.BOUNDARY, Status.UNIDENTIFIED, status)
    estimates.flag_params(indices, status, estimates.flagged_mask[indices] | mask)
    estimates.params[indices] = np.where(mask, np.nan, estimates.params[indices])


def _list_ranges(function: CoefficientFunction) -> _Ranges:
    return tuple((part.start, part.stop) for part in function.slices)


def _find_problem_null(
    ranges: _Ranges, is_fixed: tuple[bool, ...], problem: Any, arguments: None = None
) -> Array:
    """Return the result of `_find_null` for all parameters of one data set."""
    size, counts, fixed_mask = len(is_fixed), problem.dataset.counts, xp.asarray(np.array(is_fixed))
    if problem.fixed_values is not None:
        fixed_mask = fixed_mask | ~xp.isnan(problem.fixed_values[:size])
    null = xp.zeros((size, size))
    for (first, last), matrix in zip(
        ranges, get_curve(problem).columns[-len(ranges) :], strict=True
    ):
        design = xp.where(counts[:, None] > 0, matrix[:, : last - first], 0)
        inverse = QRCurvature(linalg.compute_qr_factor(design)).invert(fixed_mask[first:last])
        null = null.at[first:last, first:last].set(xp.nan_to_num(inverse.null))
    return null


def _fix_aliased_columns(ranges: _Ranges, is_fixed: tuple[bool, ...], problem: Any) -> Any:
    is_aliased = xp.diagonal(_find_problem_null(ranges, is_fixed, problem)) != 0
    is_aliased = xp.concatenate([is_aliased, xp.zeros(problem.auxiliary_count, bool)])
    others = xp.nan if problem.fixed_values is None else problem.fixed_values
    return problem.fix_params(xp.where(is_aliased, 0, others))


def sum_design_grams(backend: Backend, function: CoefficientFunction) -> list[np.ndarray]:
    """Return `compute_design_gram` for each design, with a leading axis of data sets."""
    stage = bind_static(_compute_grams, _list_ranges(function))
    return backend.sum_over_rows(stage, np.arange(backend.dataset_count), None)


def _compute_grams(ranges: _Ranges, problem: Any, arguments: None) -> tuple[list[Array], None]:
    """A column whose coefficient the problem fixes is made orthogonal to all others."""
    grams, matrices = [], get_curve(problem).columns[-len(ranges) :]
    for (first, last), matrix in zip(ranges, matrices, strict=True):
        gram = compute_design_gram(matrix, problem.dataset.counts, xp)
        if problem.fixed_values is not None:
            is_free = xp.isnan(problem.fixed_values[first:last])
            is_free = xp.concatenate([is_free, xp.ones(len(gram) - len(is_free), bool)])
            gram = xp.where(is_free & is_free[:, None], gram, xp.eye(len(gram)))
        grams.append(gram)
    return grams, None


def _normalize_gram(gram: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the cross-products of columns of unit length, and their original lengths."""
    squares = gram.diagonal(0, -2, -1)
    norms = np.sqrt(np.where(squares > 0, squares, 1))
    return gram / norms[..., None] / norms[..., None, :], norms


def _find_null(gram: np.ndarray) -> np.ndarray:
    """Return a matrix whose column j is zero, unless the design's column j is a combination of
    earlier ones. Then it is that null vector."""
    scaled, norms = _normalize_gram(gram)
    null, basis = np.zeros((2, *gram.shape))  # the columns of `basis` are orthonormal in `scaled`
    for j in range(len(gram)):
        rows = slice(j + 1)
        projections = scaled[j, rows] @ basis[rows, :j]
        vector = np.eye(1, j + 1, j)[0] - basis[rows, :j] @ projections
        residual = scaled[j, j] - projections @ projections
        if residual > _ALIASING_TOLERANCE * (vector @ vector):
            basis[rows, j] = vector / np.sqrt(residual)
        else:
            null[rows, j] = np.where(np.abs(vector) > 1e-7, vector * norms[j] / norms[rows], 0)
    return null
