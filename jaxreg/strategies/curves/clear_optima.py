"""Sparing most fits of a batch the review, which costs as much as their solves.

An optimum is clear if it passes the review by a wide margin. A fit that is typical of the pilot
sample, and about as precise as its clear optima, needs only its residuals checked.
"""

from itertools import permutations

import numpy as np

from jaxreg.backends.interface import SCREENING_ROW_COUNT, Backend
from jaxreg.backends.solve_task import SolveResult
from jaxreg.strategies.attempts import create_primary_attempt
from jaxreg.strategies.curves.review import STRICT_PROBES, review_optima, screen_residuals
from jaxreg.strategies.curves.symmetries import MAX_RELABELLED_PARAMS
from jaxreg.strategies.interface import FitOptions

_MIN_REFLECTION_GAP = 100  # in the objective over the dispersion; noise does not close it
_MIN_CLEAR_SHARE = 0.75  # of the pilot sample
_ERROR_MARGIN, _ERROR_QUANTILE = 1.5, 0.9  # a factor, and the standard error that it multiplies


def find_clear_limits(
    backend: Backend, options: FitOptions, indices: np.ndarray, fits: SolveResult, start: np.ndarray
) -> np.ndarray | None:
    """Return upper limits for `_measure_fits`, or None if too few of the pilot's `fits` are clear.

    `fits` has a row for each of `indices`, and the user's `start` one for every data set.
    """
    if not options.function.is_smooth:  # whether a kink is near differs for each data set
        return None
    review = review_optima(backend, options, indices, fits.point, start[indices], STRICT_PROBES)
    is_clear = review.is_plausible & (review.row_count < SCREENING_ROW_COUNT)
    is_clear &= (review.relabelled == fits.point[:, : options.size]).all(axis=1)
    if is_clear.sum() < _MIN_CLEAR_SHARE * backend.dataset_count:
        return None
    if len(rows := np.flatnonzero(~np.isnan(review.reflection[:, 0]))):
        attempt = create_primary_attempt(options)
        other = attempt.run_on(backend, indices[rows], review.reflection[rows])
        gaps = other.objective - fits.objective[rows]
        is_rival = other.is_regular & (np.abs(gaps) > other.resolution)
        if (is_rival & (gaps < _MIN_REFLECTION_GAP * fits.dispersion[rows])).any():
            return None
    measures = _measure_fits(options, fits)[:, is_clear]
    return _ERROR_MARGIN * np.quantile(measures, _ERROR_QUANTILE, axis=1, method="lower")


def find_clear_fits(
    backend: Backend, options: FitOptions, indices: np.ndarray, fits: SolveResult, start: np.ndarray
) -> np.ndarray:
    """Return True for each of `indices` whose fit needs no review.

    `fits` and the user's `start` have a row for every data set of `backend`.
    """
    if (sample := options.pilot_sample) is None or sample.clear_limits is None:
        return np.zeros(len(indices), bool)
    is_clear = sample.covers_fits(fits.point[:, : options.size], fits.objective) & fits.is_regular
    is_clear &= (_measure_fits(options, fits) <= sample.clear_limits[:, None]).all(axis=0)
    is_clear = (is_clear & np.isnan(start).all(axis=1))[indices]  # a start would choose the labels
    if len(indices := indices[is_clear]):
        is_clear[is_clear] = screen_residuals(backend, indices, fits.point[indices])
    return is_clear


@np.errstate(all="ignore")
def _measure_fits(options: FitOptions, fits: SolveResult) -> np.ndarray:
    """Return a column for each fit: its absolute and relative standard errors, and indicators of
    the signs and the order of its nonlinear parameters, which decide among equal optima."""
    params, stderr = fits.point[:, : options.size].T, fits.stderr.T
    values = [0, *params[options.nonlinear_mask][:MAX_RELABELLED_PARAMS]]
    comparisons = [left < right for left, right in permutations(values, 2)]
    return np.array([*stderr, *(stderr / np.abs(params)), *comparisons])
