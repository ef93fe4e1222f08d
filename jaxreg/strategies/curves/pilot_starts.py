"""Start values for a batch, from the optima of a pilot sample of its data sets.

A few such optima do the work of dozens of random candidates. `NonlinearFallback` repeats a doubtful
or atypical fit from those candidates. `docs/methods.md` states the rules.
"""

import numpy as np

from jaxreg.backends.chunks import index_tree
from jaxreg.backends.interface import Backend
from jaxreg.backends.solve_task import SolveResult
from jaxreg.regression.coefficients import CoefficientFunction
from jaxreg.strategies.attempts import create_primary_attempt
from jaxreg.strategies.curves import components, multistart
from jaxreg.strategies.curves.clear_optima import find_clear_limits
from jaxreg.strategies.curves.review import DISTANT_PROBES, review_optima
from jaxreg.strategies.interface import FitOptions, PilotSample

PILOT_SIZE, MIN_BATCH_SIZE, LARGE_BATCH_SIZE = 32, 128, 2048  # data sets
_OPTIMUM_COUNTS = np.array([1, 2, 4, 8, 16])
_REPEAT_COST = 64  # of fitting again from random candidates, in units of scoring one optimum
_SEARCH_COST = 8192  # likewise of the wide search, for a batch whose fits would all need it
_MIN_OPTIMUM_COUNT, _MIN_PATTERN_COUNT = 5, 4  # of the pilot's fits
_RANGE_MARGIN = 0.5  # on each side of the range of the pilot's values, relative to its length


def can_use_pilot(options: FitOptions, start: np.ndarray | None, dataset_count: int) -> bool:
    """Return True if the standard strategy would fill `start` from random candidates, and a pilot
    is worth its fixed cost."""
    function, is_standard = options.function, options.strategy is options.optimizer is None
    if start is None or function is None or isinstance(function, CoefficientFunction):
        return False
    is_guessed = is_standard and np.isnan(start).any() and not components.find_layout(options)
    # With a robust scale from its own start, no solve has an objective comparable to another's.
    if not is_guessed or options.size > multistart.MAX_SEARCH_PARAMS or options.has_robust_scale:
        return False
    is_large = dataset_count >= LARGE_BATCH_SIZE
    if not function.is_smooth:  # around a kink, the start decides the optimum
        return is_large and not function.periodic
    return is_large or not callable(function.guess)  # a start rule seldom leaves a search to save


def create_pilot_sample(
    backend: Backend, options: FitOptions, start: np.ndarray, result: SolveResult
) -> PilotSample | None:
    """Return optima in `result` from which the other data sets of `backend` reach theirs, or None
    if they would save no time or could mislead."""
    indices, function = np.arange(backend.dataset_count), options.function
    review = review_optima(backend, options, indices, result.point, start)
    is_patterned = result.is_regular & review.is_quadratic & ~review.is_patternless
    has_patterns = bool(is_patterned.sum() >= _MIN_PATTERN_COUNT)
    sample = None
    if (function.periodic or has_patterns) and function.is_smooth and not options.is_density:
        sample = _replace_search(backend, options, start, result, has_patterns)
    if sample or function.periodic:
        return sample
    indices = indices[result.is_regular & review.is_plausible]
    if len(indices) < _MIN_OPTIMUM_COUNT:
        return None
    fits, optima = index_tree(result, indices), review.relabelled[indices]
    sample, failure_share, _ = _choose_optima(
        backend, options, indices, start, fits, optima, _REPEAT_COST
    )
    if len(sample.optima) + _REPEAT_COST * failure_share >= _REPEAT_COST:
        return None
    return sample._replace(clear_limits=find_clear_limits(backend, options, indices, fits, start))


def _replace_search(
    backend: Backend,
    options: FitOptions,
    start: np.ndarray,
    result: SolveResult,
    has_patterns: bool,
) -> PilotSample | None:
    """Return a sample whose typical fits need no wide search, although residuals cannot confirm
    them; or None if one of its data sets has a false optimum that would pass."""
    indices = np.arange(backend.dataset_count)
    review = review_optima(backend, options, indices, result.point, start, DISTANT_PROBES)
    moments = np.median(review.moments, axis=0)  # those of the majority, if there is one
    mask = result.is_regular & review.is_quadratic & (review.is_patternless | has_patterns)
    if len(indices := indices[mask & review.has_design(moments)]) < backend.dataset_count / 2:
        return None
    fits, optima = index_tree(result, indices), review.relabelled[indices]
    sample, failure_share, starts = _choose_optima(
        backend, options, indices, start, fits, optima, _SEARCH_COST
    )
    if failure_share > 0.5:  # then too few of `starts` would reach a false optimum to reveal it
        return None
    sample = sample._replace(has_patterns=has_patterns, moments=moments)
    ends, is_solved = _solve_from_each(backend, options, indices, starts, fits)
    pairs = indices.repeat(len(indices))
    review = review_optima(backend, options, pairs, ends.point, start[pairs], DISTANT_PROBES)
    is_accepted = ends.is_regular & review.resembles_sample(sample, ends.objective)
    return None if (is_accepted & ~is_solved.ravel()).any() else sample


def _choose_optima(
    backend: Backend,
    options: FitOptions,
    indices: np.ndarray,
    start: np.ndarray,
    fits: SolveResult,
    optima: np.ndarray,
    failure_cost: int,
) -> tuple[PilotSample, float, np.ndarray]:
    """Return the sample with the cheapest number of `optima`, the share of `fits` that those fail
    to reach, and each data set's starts from all `optima`."""
    points, merits = multistart.score_starts(backend, options, indices, start[indices], optima)
    np.fill_diagonal(merits, np.inf)  # a data set's own optimum proves nothing
    order = _order_by_coverage(merits)
    choices = np.stack([order[merits[:, order[:k]].argmin(axis=1)] for k in _OPTIMUM_COUNTS], 1)
    starts = np.take_along_axis(points, choices[..., None], axis=1)
    failure_shares = 1 - _solve_from_each(backend, options, indices, starts, fits)[1].mean(axis=0)
    best = np.argmin(_OPTIMUM_COUNTS + failure_cost * failure_shares)
    values = np.column_stack([optima, fits.objective])
    margins = _RANGE_MARGIN * np.ptp(values, axis=0)
    ranges = values.min(axis=0) - margins, values.max(axis=0) + margins
    sample = PilotSample(optima[order[: _OPTIMUM_COUNTS[best]]], *ranges)
    return sample, failure_shares[best], points


def _solve_from_each(
    backend: Backend,
    options: FitOptions,
    indices: np.ndarray,
    starts: np.ndarray,
    fits: SolveResult,
) -> tuple[SolveResult, np.ndarray]:
    """Return the results from `starts`, and whether each is as good as its data set's fit. The
    latter, like `starts`, is by data set and start."""
    attempt, shape = create_primary_attempt(options), starts.shape[:2]
    ends = attempt.run_on(backend, indices.repeat(shape[1]), starts.reshape(-1, options.size))
    is_tied = ends.objective - ends.resolution <= fits.objective.repeat(shape[1])
    return ends, (ends.is_regular & is_tied).reshape(shape)


def _order_by_coverage(merits: np.ndarray) -> np.ndarray:
    """Order the columns greedily, so that each row has one of its lowest among the first ones."""
    ranks, order = merits.argsort(axis=1).argsort(axis=1), list[int]()
    best_ranks = np.full((len(ranks), 1), len(ranks))
    for _ in range(min(_OPTIMUM_COUNTS[-1], len(ranks))):
        totals = np.minimum(ranks, best_ranks).sum(axis=0, dtype=float)
        totals[order] = np.inf
        order.append(int(totals.argmin()))
        best_ranks = np.minimum(best_ranks, ranks[:, order[-1:]])
    return np.array(order)
