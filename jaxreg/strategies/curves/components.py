"""The search for the parameters of a sum of components.

Random candidates rarely put several peaks in the right locations at once. So components are added
one at a time, and a doubtful result is improved by moving one peak at a time.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxreg.arrays import xp
from jaxreg.arrays.mode import override_mode
from jaxreg.arrays.types import Array
from jaxreg.backends.chunks import index_tree, split_range
from jaxreg.backends.interface import SCREENING_ROW_COUNT, Backend, bind_static
from jaxreg.core.problem import Problem
from jaxreg.regression.components import ComponentLayout
from jaxreg.solvers.interfaces import SolverOptions
from jaxreg.strategies.attempts import create_primary_attempt
from jaxreg.strategies.curves import component_moves as moves
from jaxreg.strategies.curves import component_order
from jaxreg.strategies.curves.component_moves import Assessment
from jaxreg.strategies.interface import Estimates, FitOptions

_SAMPLE_SIZE, _MAX_ROWS = 1024, 32768  # of the search, and of the check for missed peaks
_MAX_MISSED_SHARE = 0.004  # of the rows; the smaller sample resolves any wider peak
_MIN_GAIN = 0.05  # residual variances


def find_layout(options: FitOptions) -> ComponentLayout | None:
    """Return the layout if the coefficients are those of a sum of components."""
    layout: Any = getattr(options.function, "guess", None)
    is_sum = isinstance(layout, ComponentLayout) and not options.is_density
    return layout if is_sum and layout.size == options.size and options.dense else None


def has_peaks(options: FitOptions) -> bool:
    """Return True if this search replaces the general one: the mean is a sum of peaks, on a
    background that has at most two nonlinear parameters or a start rule for each component."""
    if (layout := find_layout(options)) is None or not layout.peaks:
        return False
    unruled = [component for component in layout.backgrounds if component.rule is None]
    is_unruled = layout.create_masks(unruled, "location", "unknown").any(axis=0)
    return bool(np.count_nonzero(is_unruled & options.nonlinear_mask) <= 2)


def search_components(
    backend: Backend, options: FitOptions, indices: np.ndarray, start: np.ndarray
) -> np.ndarray:
    """Return a point near the optimum for each of `indices`. `start` has NaN where to search."""
    points = _Search(backend, options, indices, start).find_points()
    return _order_points(backend, options, indices, points, start)


def search_again(
    backend: Backend, options: FitOptions, indices: np.ndarray, start: np.ndarray
) -> np.ndarray:
    """Return points from a search without the user's `start`, which only labels them."""
    points = search_components(backend, options, indices, np.full(start.shape, np.nan))
    return _order_points(backend, options, indices, points, start)


def search_traced(
    options: FitOptions, problem: Problem, start: Array, bounds: SolverOptions
) -> Array:
    """The same search as one JAX function, on one sample of the rows."""
    layout, problem = find_layout(options), problem.subsample_rows(_SAMPLE_SIZE, xp)
    assert layout

    def search_polarity(polarity: Array) -> Assessment:
        def run_round(carry: tuple[Assessment, Array, Array]) -> tuple[Assessment, Array, Array]:
            best, failure_count, round_count = carry
            arguments = best.point, start, failure_count, polarity, bounds
            result = moves.relocate_peaks(layout, problem, arguments)
            return (
                result,
                xp.where(_has_gained(best, result), 0, failure_count + 1),
                round_count + 1,
            )

        def should_continue(carry: tuple[Assessment, Array, Array]) -> Array:
            return (carry[1] < _get_failure_limit(layout)) & (carry[2] < _get_round_limit(layout))

        initial = moves.build_components(layout, problem, (start, polarity, bounds)), 0, 0
        return xp.while_loop(should_continue, run_round, initial)[0]

    results = xp.vmap(search_polarity)(np.array([1.0, 0.0, -1.0]))
    point = results.point[results.squares.argmin()]
    return component_order.order_components(layout, problem, (point, start, bounds))


def order_estimates(
    backend: Backend, options: FitOptions, estimates: Estimates, start: np.ndarray
) -> None:
    """Solve again from the ordered point wherever like components have changed labels."""
    result = estimates.solve_result
    indices = np.flatnonzero(result.is_regular)
    points = result.point[indices, : options.size]
    ordered = _order_points(backend, options, indices, points, start[indices])
    if (is_changed := (ordered != points).any(axis=1)).any():
        indices = indices[is_changed]
        moved = create_primary_attempt(options).run_on(backend, indices, ordered[is_changed])
        estimates.store_results(indices, moved, moved.is_regular)


def _order_points(
    backend: Backend, options: FitOptions, indices: np.ndarray, points: Array, start: np.ndarray
) -> np.ndarray:
    layout, points = find_layout(options), np.array(points)
    assert layout
    if not (swap_count := len(component_order.list_swaps(layout))):
        return points
    is_disordered = np.zeros(len(indices), bool)
    for part in split_range(len(indices), max(1, (1 << 20) // (swap_count * layout.size))):
        with np.errstate(all="ignore"):
            gains = component_order.find_improving_swaps(layout, points[part], start[part], np)[1]
        is_disordered[part] = (gains > 0).any(axis=1)
    if len(rows := np.flatnonzero(is_disordered)):
        stage = bind_static(component_order.order_components, layout)
        arguments = points[rows], start[rows], options.tile_bounds(len(rows))
        points[rows] = backend.map_problems(stage, indices[rows], arguments, 8, SCREENING_ROW_COUNT)
    return points


class _Search:
    """The rounds of the search. `rows` select among the data sets at `indices`."""

    def __init__(
        self, backend: Backend, options: FitOptions, indices: np.ndarray, start: np.ndarray
    ) -> None:
        layout = find_layout(options)
        assert layout
        self._backend, self._options, self._layout = backend, options, layout
        self._indices, self._start = indices, start
        self._has_swaps = bool(moves.list_unlike_pairs(layout))

    def find_points(self) -> np.ndarray:
        """Try peaks of the likely sign; where a misfit remains, of any sign and of the other."""
        rows, failure_limit = np.arange(len(self._indices)), _get_failure_limit(self._layout)
        best = self._build_components(rows, 1)
        if not self._layout.peaks:
            return best.point
        first_squares = best.squares.copy()
        self._relocate_peaks(rows, best, 1, failure_limit)
        if len(rows := np.flatnonzero(best.has_misfit)):
            _assign_rows(best, rows, self._relocate_peaks(rows, index_tree(best, rows), 0, 1))
        for polarity in (0, -1):
            if not len(rows := np.flatnonzero(best.has_misfit)):
                break
            result = self._build_components(rows, polarity)
            limit = np.maximum(first_squares[rows], 3 * best.squares[rows])
            is_new = np.abs(result.squares - best.squares[rows]) > _MIN_GAIN * result.variance
            is_promising = is_new & ~(result.squares > limit)
            rows, result = index_tree((rows, result), is_promising)
            result = self._relocate_peaks(rows, result, polarity, failure_limit)
            _assign_rows(best, *index_tree((rows, result), result.squares < best.squares[rows]))
        self._check_all_rows(best)
        return best.point

    def _check_all_rows(self, best: Assessment) -> None:
        """Relocate on more rows where those show a peak too narrow for the first sample."""
        if len(rows := np.flatnonzero(best.row_count >= _SAMPLE_SIZE)):
            result = self._run_stage(
                moves.assess_components, rows, (best.point[rows],), 8, _MAX_ROWS
            )
            is_missed = result.has_misfit & (result.misfit_share < _MAX_MISSED_SHARE)
            rows, result = index_tree((rows, result), is_missed & (result.row_count > _SAMPLE_SIZE))
            _assign_rows(best, rows, self._relocate_peaks(rows, result, 0, 1, _MAX_ROWS))

    def _build_components(self, rows: np.ndarray, polarity: float) -> Assessment:
        arguments = self._start[rows], np.full(len(rows), polarity, float)
        return self._run_stage(moves.build_components, rows, arguments, 8, _SAMPLE_SIZE)

    def _relocate_peaks(
        self,
        rows: np.ndarray,
        best: Assessment,
        polarity: float,
        failure_limit: int,
        max_rows: int = _SAMPLE_SIZE,
    ) -> Assessment:
        """Improve `best`, which has an entry for each of `rows`, in place, and return it."""
        is_doubtful = best.has_misfit | best.has_weak_peak | self._has_swaps
        active, failure_counts = np.flatnonzero(is_doubtful), np.zeros(len(rows), int)
        for _ in range(_get_round_limit(self._layout)):
            if not len(active := active[np.isfinite(best.squares[active])]):
                break
            start, polarities = self._start[rows[active]], np.full(len(active), polarity, float)
            arguments = best.point[active], start, failure_counts[active], polarities
            result = self._run_stage(moves.relocate_peaks, rows[active], arguments, 64, max_rows)
            has_gained = _has_gained(index_tree(best, active), result)
            _assign_rows(best, active, result)
            failure_counts[active] = np.where(has_gained, 0, failure_counts[active] + 1)
            is_doubtful = result.has_misfit | result.has_weak_peak | self._has_swaps
            # A weak peak is among the first to be removed, and every round tries all swaps.
            limits = np.where(result.has_misfit, failure_limit, 1)
            active = active[is_doubtful & (failure_counts[active] < limits)]
        return best

    def _run_stage(
        self,
        stage: Callable[..., Any],
        rows: np.ndarray,
        arguments: tuple,
        cost: int,
        max_rows: int,
    ) -> Assessment:
        arguments = (*arguments, self._options.tile_bounds(len(rows)))
        stage, indices = bind_static(stage, self._layout), self._indices[rows]
        with override_mode(prefers_host=True):  # compiling these stages can take a minute
            result = self._backend.map_problems(stage, indices, arguments, cost, max_rows)
        return Assessment(*map(np.array, result))


def _assign_rows(target: Assessment, rows: np.ndarray, source: Assessment) -> None:
    for values, new_values in zip(target, source, strict=True):
        values[rows] = new_values


def _has_gained(old: Assessment, new: Assessment) -> Array:
    return old.squares - new.squares > _MIN_GAIN * new.variance


def _get_failure_limit(layout: ComponentLayout) -> int:
    """Return the number of rounds without a gain in which every peak is removed once."""
    return -(-len(layout.peaks) // moves.REMOVALS_PER_ROUND)


def _get_round_limit(layout: ComponentLayout) -> int:
    return 2 * len(layout.peaks) + 4
