"""The fallback for a mean function: QR solves, a global search, and a final diagnosis."""

from typing import Any

import numpy as np

from jaxreg.arrays.types import Array
from jaxreg.backends.chunks import index_tree
from jaxreg.backends.interface import SCREENING_ROW_COUNT, Backend, bind_static
from jaxreg.backends.solve_task import SolveResult
from jaxreg.solvers.interfaces import Status
from jaxreg.solvers.newton import NewtonSolver
from jaxreg.solvers.step_rules import LevenbergMarquardt
from jaxreg.strategies import attempts
from jaxreg.strategies.curves import components, degenerate_shapes, features, multistart, waves
from jaxreg.strategies.curves.clear_optima import find_clear_fits
from jaxreg.strategies.curves.diagnosis import classify_convergence
from jaxreg.strategies.curves.limits import report_limits
from jaxreg.strategies.curves.review import (
    DISTANT_PROBES,
    STANDARD_PROBES,
    OptimumDiagnostics,
    review_optima,
    shrink_mean,
    solve_from_reflections,
)
from jaxreg.strategies.designs.geometry import BARRIER_WEIGHTS, Adjustment
from jaxreg.strategies.interface import Estimates, FitOptions, has_usable_data, needs_fallback

_MUTATION_ROUNDS = 4


class NonlinearFallback:
    """Runs fallback attempts. Each replaces the `estimates` of the data sets that it improves."""

    def __init__(
        self, backend: Backend, options: FitOptions, estimates: Estimates, user_start: np.ndarray
    ) -> None:
        self._backend, self._options, self._user_start = backend, options, user_start
        self._estimates, self._best = estimates, estimates.solve_result

    def run_attempts(self, indices: np.ndarray, start: np.ndarray) -> None:
        """Improve the fits at `indices`, whose primary attempt began at `start`."""
        backend, options, best = self._backend, self._options, self._best
        indices = indices[has_usable_data(best.status[indices])]
        indices = degenerate_shapes.solve_on_bounds(backend, options, self._estimates, indices)
        has_peaks = components.has_peaks(options)  # then the first start came from a full search
        can_search = options.size <= multistart.MAX_SEARCH_PARAMS and not has_peaks
        is_guessed = np.isnan(self._user_start[indices]).any(axis=1) & can_search
        failed = indices[needs_fallback(best.status[indices]) & ~is_guessed]
        on_edge = self._solve_with_barrier(failed, start[failed])
        failed = revised = np.setdiff1d(failed, on_edge)
        primary_ends = best.point[failed]
        if len(failed):  # the primary attempt may have drifted, so these begin at the start again
            self._keep_better(failed, self._solve_by_qr(failed, start[failed]), is_forced=True)
        if can_search:
            revised = self._search_globally(failed, indices[is_guessed], start)
        elif (mask := ~best.is_regular[failed]).any():
            self._keep_better(failed[mask], self._solve_by_qr(failed[mask], primary_ends[mask]))
        if has_peaks:
            irregular = failed[~best.is_regular[failed]]
            self._search_components(irregular[np.isfinite(self._user_start[irregular]).any(axis=1)])
        # For a density, only the scores show a ridge reliably.
        suspect = revised[(~best.is_regular | best.flat | options.is_density)[revised]]
        suspect = degenerate_shapes.solve_on_bounds(backend, options, self._estimates, suspect)
        if options.can_reach_edge and len(suspect):
            stage, points = bind_static(shrink_mean, options.linear), self._get_points(suspect)
            interior = backend.map_problems(stage, suspect, points, 2, SCREENING_ROW_COUNT)
            unsolved = np.setdiff1d(suspect, self._solve_with_barrier(suspect, interior))
            self._solve_with_barrier(unsolved, start[unsolved])
        if len(suspect := np.union1d(suspect, on_edge)):
            classify_convergence(backend, options, self._estimates, suspect)
            unbounded = suspect[best.status[suspect] == Status.UNBOUNDED]
            unbounded = degenerate_shapes.flag_equal_rates(
                backend, options, self._estimates, unbounded
            )
            if len(unbounded):
                report_limits(backend, options, self._estimates, unbounded)

    def _search_globally(
        self, failed: np.ndarray, guessed: np.ndarray, start: np.ndarray
    ) -> np.ndarray:
        """Search where QR failed or a guess is implausible. Return the indices to diagnose."""
        arguments = self._backend, self._options, guessed, self._best, self._user_start
        guessed = guessed[~find_clear_fits(*arguments)]
        review = self._review_optima(guessed, self._backend)
        if len(guessed):
            self._repeat_from_candidates(guessed, review, start)
            self._try_reflections(guessed, review)
        is_regular, sample = self._best.is_regular[guessed], self._options.pilot_sample
        is_conclusive = is_regular & review.is_plausible & (not self._options.function.periodic)
        is_typical = review.resembles_sample(sample, self._best.objective[guessed])
        is_accepted = is_conclusive | is_regular & is_typical
        self._relabel_optima(guessed[is_accepted], index_tree(review, is_accepted))
        searched = np.union1d(failed[~self._best.is_regular[failed]], guessed[~is_accepted])
        self._search_and_mutate(searched)
        folded = self._fold_aliases(np.union1d(searched, guessed))
        revised = np.unique(np.concatenate([failed, searched, folded]))
        self._relabel_optima(revised, self._review_optima(revised, self._backend))
        # A review of all rows would have detected a missing feature as a pattern.
        min_rows = np.where(is_conclusive, SCREENING_ROW_COUNT, features.MIN_ROW_COUNT)
        is_long = review.row_count >= min_rows
        return np.union1d(revised, self._search_features(guessed[is_long], review.ranges[is_long]))

    def _search_components(self, indices: np.ndarray) -> None:
        if len(indices):
            reference = self._user_start[indices]
            starts = components.search_again(self._backend, self._options, indices, reference)
            has_gained = self._keep_better(indices, self._solve_with_fallback(indices, starts))
            self._estimates.searched[indices[has_gained]] = True

    def _search_and_mutate(self, indices: np.ndarray) -> None:
        backend, options, best = self._backend, self._options, self._best
        for round_index in range(1 + _MUTATION_ROUNDS * (options.nonlinear_count > 2)):
            if mutates := round_index > 0:
                is_patternless = self._review_optima(indices, backend).is_patternless
                indices = indices[~(is_patternless & best.is_regular[indices])]
            if not len(indices):
                return
            points, reference = self._get_points(indices), self._user_start[indices]
            starts = multistart.search_starts(backend, options, indices, points, reference, mutates)
            # An unfinished primary attempt is one of the candidates, and no result in itself.
            is_unfinished = needs_fallback(best.status[indices]) & np.isnan(reference).any(axis=1)
            result = self._solve_with_fallback(indices, starts)
            has_gained = self._keep_better(indices, result, is_unfinished & (not mutates))
            self._estimates.searched[indices[has_gained]] = True
            indices = indices[has_gained] if mutates else indices

    def _search_features(self, indices: np.ndarray, ranges: np.ndarray) -> np.ndarray:
        """Search at peaks and waves in the residuals of all rows. Return the improved indices."""
        backend, options, improved = self._backend, self._options, indices[:0]
        for _ in range(options.nonlinear_count // 2 + 1):  # once for each component of the curve
            if not len(indices):
                break
            arguments = (self._best.point[indices], ranges)
            sums = backend.sum_over_rows(features.bin_residuals, indices, arguments)
            with np.errstate(all="ignore"):
                feature = features.find_feature(sums, ranges, options.function.periodic, np)
            mask = feature.is_significant
            indices, ranges, feature = index_tree((indices, ranges, feature), mask)
            if not len(indices):
                break
            row_count, budget = multistart.SEARCH_ROW_COUNT, multistart.FEATURE_BUDGET
            sample = backend.sample_rows(features.sample_at_feature, indices, feature, row_count)
            points, reference = self._get_points(indices), self._user_start[indices]
            starts = multistart.search_starts(
                sample, options, indices, points, reference, True, budget, feature
            )
            has_gained = self._keep_better(indices, self._solve_with_fallback(indices, starts))
            indices, ranges = indices[has_gained], ranges[has_gained]
            self._fold_aliases(indices)
            self._relabel_optima(indices, self._review_optima(indices, sample))
            improved = np.union1d(improved, indices)
        return improved

    def _fold_aliases(self, indices: np.ndarray) -> np.ndarray:
        """Return the indices that had a frequency above the Nyquist limit."""
        if not (self._options.function.periodic and len(indices)):
            return indices[:0]
        stage = bind_static(waves.fold_aliases, self._options.linear)
        points, is_free = self._get_points(indices), np.isnan(self._user_start[indices])
        starts = self._backend.map_problems(stage, indices, (points, is_free), 8)
        is_folded = (starts != points).any(axis=1)
        if len(indices := indices[is_folded]):
            result = self._solve_with_fallback(indices, starts[is_folded])
            is_kept = waves.fits_as_well(result, index_tree(self._best, indices))
            self._estimates.store_results(indices, result, is_kept & result.is_regular)
        return indices

    def _solve_with_barrier(self, indices: np.ndarray, starts: np.ndarray) -> np.ndarray:
        """Ordinary steps stall where a mean reaches an end of the support, but steps under a
        decreasing barrier do not. Return the indices that reach an optimum this way."""
        if not (self._options.can_reach_edge and (count := len(indices))):
            return indices[:0]
        solver = NewtonSolver(step_rule=LevenbergMarquardt(), use_qr=True)
        attempt = attempts.Attempt(self._options, solver, 300)
        for weight in BARRIER_WEIGHTS:
            adjustment = Adjustment(None, np.full(count, weight), np.full(count, -1))
            result = attempt.run_on(self._backend, indices, starts, adjustment)
            starts = result.point
        is_kept = result.objective < self._best.objective[indices] + 1e-6
        is_kept &= result.distance < 1e-3
        result.status[result.status != Status.BOUNDARY] = Status.NEEDS_FALLBACK  # to be diagnosed
        self._estimates.store_results(indices, result, is_kept)
        return indices[is_kept & ~result.nonidentifiable_mask.any(axis=1) & ~result.flat]

    def _review_optima(self, indices: np.ndarray, backend: Backend) -> OptimumDiagnostics:
        points, reference = self._best.point[indices], self._user_start[indices]
        sample = self._options.pilot_sample
        probes = STANDARD_PROBES if sample is None or sample.moments is None else DISTANT_PROBES
        return review_optima(backend, self._options, indices, points, reference, probes)

    def _repeat_from_candidates(
        self, indices: np.ndarray, review: OptimumDiagnostics, start: np.ndarray
    ) -> None:
        """Refit without the pilot's optima where they left doubt. Update `review` and `start`."""
        backend, options, best = self._backend, self._options, self._best
        if options.pilot_sample is None:
            return
        is_typical = review.resembles_sample(options.pilot_sample, best.objective[indices])
        is_doubtful = ~(best.is_regular[indices] & is_typical)
        if len(indices := indices[is_doubtful]):
            start[indices] = starts = multistart.choose_candidates(
                backend, options, indices, self._user_start[indices]
            )
            result = attempts.create_primary_attempt(options).run_on(backend, indices, starts)
            self._estimates.store_results(indices, result)
            review.overwrite(is_doubtful, self._review_optima(indices, backend))

    def _try_reflections(self, indices: np.ndarray, review: OptimumDiagnostics) -> None:
        """Replace the fits whose reflections lead to better optima, and update `review`."""
        if np.isnan(review.reflection[:, 0]).all():
            return
        backend, fits = self._backend, index_tree(self._best, indices)
        if improved := solve_from_reflections(backend, self._options, indices, fits, review):
            rows, result = improved
            self._estimates.store_results(indices[rows], result)
            review.overwrite(rows, self._review_optima(indices[rows], backend))

    def _relabel_optima(self, indices: np.ndarray, review: OptimumDiagnostics) -> None:
        mask = (review.relabelled != self._get_points(indices)).any(axis=1)
        if (mask := mask & self._best.is_regular[indices]).any():
            result = self._solve_with_fallback(indices[mask], review.relabelled[mask])
            self._keep_better(indices[mask], result)

    def _solve_with_fallback(self, indices: np.ndarray, starts: np.ndarray) -> SolveResult:
        attempt = attempts.create_primary_attempt(self._options)
        result = attempt.run_on(self._backend, indices, starts)
        if (failed := needs_fallback(result.status)).any():
            result.overwrite(failed, self._solve_by_qr(indices[failed], starts[failed]))
        return result

    def _solve_by_qr(self, indices: np.ndarray, starts: np.ndarray) -> SolveResult:
        """Run the fallback attempts in turn, each on the data sets that are still unfinished."""
        first_attempt, *later_attempts = attempts.list_fallback_attempts(self._options)
        result = first_attempt.run_on(self._backend, indices, starts)
        unfinished = (Status.ITERATION_LIMIT, Status.STALLED)
        rows = np.flatnonzero(np.isin(result.status, unfinished))
        for attempt in later_attempts:
            if not len(rows):
                break
            latest = attempt.run_on(self._backend, indices[rows], result.point[rows])
            # If both kinds of step stall at the same objective, another attempt would too.
            is_futile = ~attempts.improves_on(latest, result.objective[rows])
            is_futile &= result.status[rows] == Status.STALLED
            latest.iterations[:] += result.iterations[rows]
            result.overwrite(rows, latest)
            rows = rows[np.isin(latest.status, unfinished) & ~is_futile]
        return result

    def _keep_better(self, indices: Array, result: SolveResult, is_forced: Any = False) -> Array:
        """Store `result` where it is better, or regular and tied. Return where it is better."""
        with np.errstate(invalid="ignore"):
            gain = self._best.objective[indices] - result.objective
        has_gained, is_tied = gain > result.resolution, gain >= -result.resolution
        is_kept = is_forced | has_gained | is_tied & result.is_regular
        self._estimates.store_results(indices, result, is_kept)
        return has_gained

    def _get_points(self, indices: np.ndarray) -> np.ndarray:
        return self._best.point[indices, : self._options.size]
