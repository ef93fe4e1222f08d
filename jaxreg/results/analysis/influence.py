"""Leaving rows out: their influence on the fit, and the errors of their predictions."""

import numbers
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from jaxreg.arrays import xp
from jaxreg.backends.chunks import index_tree
from jaxreg.binding.pandas_labels import create_frame
from jaxreg.binding.sample import Sample
from jaxreg.binding.solution import Solution
from jaxreg.binding.spec import ModelSpec
from jaxreg.core.problem import Problem
from jaxreg.errors import InputError, check_choice, warn_fit
from jaxreg.families.builtin import NegativeBinomial
from jaxreg.inference import stages
from jaxreg.inference.covariance import normalize_rows
from jaxreg.inference.stages import FitState, apply_separation
from jaxreg.report.summary import Printable, Summary, format_number, render_summary
from jaxreg.report.types import DataFrame
from jaxreg.results.analysis.refits import Folds, Refits, Refitter, get_fixed_values
from jaxreg.results.distribution import get_family
from jaxreg.results.uncertainty import read_group_codes
from jaxreg.solvers.interfaces import Status

RESIDUAL_MEASURES = ("standardized", "studentized")
ROW_MEASURES = ("leverage", *RESIDUAL_MEASURES, "cooks_distance", "dffits")
_ALL_MEASURES = (*ROW_MEASURES, "dfbeta", "dfbetas")
# Returns the refitted model, its refits without each fold, and the ranks that they should have.
type RefitFolds = Callable[[Solution, Folds, np.ndarray], tuple[Sample, Refits, np.ndarray]]


def compute_press(errors: np.ndarray, weights: np.ndarray, leverage: np.ndarray) -> Any:
    """The rows are in the last axis."""
    squares = weights * (errors / _complement_leverage(leverage)) ** 2
    return np.sum(squares, axis=-1, where=weights > 0)[()]


@np.errstate(all="ignore")
def tabulate_influence(solution: Solution, exact: bool, measures: Any) -> DataFrame:
    if not (isinstance(measures, list | tuple) and measures):
        measures = _ALL_MEASURES if measures is None else [measures]
    columns, slices = list[str](), {}
    for measure in measures:
        check_choice("columns", measure, _ALL_MEASURES)
        if measure not in slices:
            is_scalar = measure in ROW_MEASURES
            names = [measure] if is_scalar else [f"{measure}[{p}]" for p in solution.spec.names]
            slices[measure] = slice(len(columns), len(columns) + len(names))
            columns += names
    table = np.empty((len(columns), solution.row_count))  # column-major, as pandas stores it
    influence = _Influence(solution, exact and not solution.is_linear)
    for measure, where in slices.items():
        table[where] = getattr(influence, measure)
        if influence.inactive_rows.size:
            table[where, influence.inactive_rows] = np.nan if measure in RESIDUAL_MEASURES else 0
    return create_frame(table.T, solution.rows.labels, tuple(columns))


def compute_row_statistics(problem: Problem, fit: FitState) -> tuple[None, tuple]:
    scores = apply_separation(problem, fit.direction).compute_scores(fit.point)
    variances = scores.jacobian.transform_columns(fit.root).compute_squared_row_norms()
    leverage = xp.where(scores.counts > 0, scores.weights * variances, 0)
    residuals = stages.compute_scaled_residuals(problem, fit)[1]
    return None, (leverage, variances, scores.slopes, scores.counts > 0, residuals)


class ResidualMeasures:
    """The residuals that depend on leverage, from `compute_row_statistics`. For a batch, the
    totals are columns with one entry for each data set."""

    def __init__(
        self, spec: ModelSpec, statistics: tuple, dispersion: Any, deviance: Any, df_resid: Any
    ) -> None:
        self._family, self._is_least_squares = (
            get_family(spec.builder),
            spec.fit_options.least_squares,
        )
        self._dispersion, self._deviance, self._df_resid = dispersion, deviance, df_resid
        self.leverage, self._predictor_variances, self._slopes, self.active_mask, residuals = (
            statistics
        )
        self._complement, self._pearson = _complement_leverage(self.leverage), residuals["pearson"]
        self._residuals = residuals["pearson" if self._family.is_robust else "deviance"]

    @property
    def standardized(self) -> np.ndarray:
        return self._residuals / np.sqrt(self._dispersion * self._complement)

    @property
    def studentized(self) -> np.ndarray:
        family = self._family
        is_known = family.dispersion is not None and not isinstance(family, NegativeBinomial)
        dispersion = self._dispersion if is_known else self._deleted_dispersions
        return np.sign(self._residuals) * np.sqrt(self._deviance_drops / dispersion)

    @cached_property
    def _deviance_drops(self) -> np.ndarray:
        return self._residuals**2 + self.leverage * self._pearson**2 / self._complement

    @cached_property
    def _deleted_dispersions(self) -> np.ndarray:
        if self._family.is_robust or (self._family.dispersion and self._is_least_squares):
            return self._dispersion
        remainder = self._deviance - self._residuals**2 / self._complement
        return np.maximum(remainder, 0) / np.where(self._df_resid > 1, self._df_resid - 1, np.nan)


class _Influence(ResidualMeasures):
    """Computes each measure on demand, from the effects of deleting one observation of each row.

    The effects are R's one-step approximations, along the deviance residual, unless `exact`.
    """

    def __init__(self, solution: Solution, exact: bool) -> None:
        statistics, result = (
            solution.map_rows(compute_row_statistics, solution.root),
            solution.solve_result,
        )
        super().__init__(
            solution.spec, statistics, result.dispersion, result.deviance, solution.df_resid
        )
        self._solution, self.inactive_rows = solution, np.flatnonzero(~self.active_mask)
        if exact:
            self._refit_without_rows()

    @property
    def cooks_distance(self) -> np.ndarray:
        return self._squared_distances / (self._solution.solve_result.rank * self._dispersion)

    @property
    def dffits(self) -> np.ndarray:
        sizes = np.abs(self._fit_changes)
        return np.sign(self._pearson) * sizes / np.sqrt(self._deleted_dispersions)

    @cached_property
    def dfbeta(self) -> np.ndarray:
        self._param_changes[self._solution.estimates.flagged_mask[0]] = np.nan
        return self._param_changes

    @property
    def dfbetas(self) -> np.ndarray:
        scaled = self.dfbeta / normalize_rows(self._solution.root, np)[1][:, None]
        return np.divide(scaled, np.sqrt(self._deleted_dispersions), out=scaled)

    @cached_property
    def _step_lengths(self) -> np.ndarray:
        ratios = np.where(self._pearson != 0, self._residuals / self._pearson, 1)
        return self._slopes / self._complement * ratios

    @cached_property
    def _param_changes(self) -> np.ndarray:
        changes = self._solution.root @ self._solution.compute_scores().jacobian.T
        return np.multiply(changes, self._step_lengths, out=changes)

    @cached_property
    def _squared_distances(self) -> np.ndarray:
        """The squared norms of `_param_changes`, in the metric of the information."""
        return self._predictor_variances * (self._slopes / self._complement) ** 2

    @cached_property
    def _fit_changes(self) -> np.ndarray:
        """The change in each row's predictor, over its unscaled standard error."""
        return np.sqrt(self._predictor_variances) * self._step_lengths

    def _refit_without_rows(self) -> None:
        """Set the cached effects to their exact values."""
        solution, scores = self._solution, self._solution.compute_scores(whitened=False)
        folds, rows = _assign_folds(scores.counts, None), np.flatnonzero(scores.counts > 0)
        refits = _refit_folds(solution, folds, folds.start[rows], fix_theta=True)
        failed_mask = _find_failures(refits, solution.solve_result.rank)
        changes = np.zeros(scores.jacobian.shape)
        changes[rows] = solution.estimates.params - refits.params
        changes[rows[failed_mask]] = np.nan
        steps = np.where(solution.estimates.flagged_mask[0], 0, changes)
        distances = np.sum((steps @ np.linalg.qr(scores.weighted_jacobian, "r").T) ** 2, axis=1)
        distances[np.isinf(steps).any(axis=1)] = np.inf  # only this row prevented separation
        drops, dispersions = np.full((2, len(changes)), np.nan)
        drops[rows] = np.maximum(solution.solve_result.deviance - refits.deviance, 0)
        dispersions[rows] = np.where(failed_mask, np.nan, refits.dispersion)
        if self._family.is_robust:
            drops = solution.residuals["pearson"] ** 2 / self._complement
        stderr = np.where(self._predictor_variances > 0, np.sqrt(self._predictor_variances), np.inf)
        self._fit_changes = np.einsum("ij,ij->i", scores.jacobian, steps) / stderr
        self._param_changes, self._squared_distances = changes.T, distances
        self._deviance_drops, self._deleted_dispersions = drops, dispersions


@dataclass(frozen=True)
class CrossValidation(Printable):
    """The out-of-sample prediction errors, from `Fit.cross_validate`.

    Attributes
    ----------
    folds : int
        The number of folds.
    press, rmse : float
        The weighted sum of squared errors, and the root of their weighted mean.
    deviance : float
        The sum over all rows. Under least squares it equals `press`.
    predictions : array
        One for each row that was fitted.
    """

    folds: int
    press: float
    rmse: float
    deviance: float
    predictions: np.ndarray = field(repr=False)

    def _create_summary(self, max_rows: int | None) -> Summary:
        values = {"PRESS": self.press, "RMSE": self.rmse, "Deviance": self.deviance}
        columns = {title: [format_number(value)] for title, value in values.items()}
        return render_summary(["Cross-validation"], [f"{self.folds:,} folds"], columns, [])


def cross_validate(
    solution: Solution, folds: Any, seed: int | None, reselect: RefitFolds | None
) -> CrossValidation:
    """Implement `Fit.cross_validate`. `reselect` repeats the selection that chose the model."""
    y, weights, counts = solution.observed
    assignment, labels = _read_folds(solution, folds, seed)
    means, squares, deviances = np.zeros((3, len(y)))
    if folds is None and solution.is_linear and reselect is None:
        leverage = solution.compute_scores().leverage
        errors = (y - solution.describe()[1]) / _complement_leverage(leverage)
        _warn_of_failures(np.isnan(errors[counts > 0]))
        means, squares = counts * (y - errors), counts * weights * errors**2
        deviances = squares
    else:
        for removed, mean, deviance in _predict_folds(solution, assignment, labels, reselect):
            rows = np.flatnonzero(removed)
            # The observations of a row are identical, so leave-one-out refits only one of them.
            repeats = counts[rows] if folds is None else removed[rows]
            means[rows] += repeats * mean[rows]
            squares[rows] += repeats * weights[rows] * (y[rows] - mean[rows]) ** 2
            deviances[rows] += repeats * deviance[rows]
    press, total = float(squares[counts > 0].sum()), float(deviances[counts > 0].sum())
    fold_count = int(counts.sum()) if folds is None else len(labels)
    rmse = (press / float(weights @ counts)) ** 0.5
    predictions = means / np.where(counts > 0, counts, np.nan)
    return CrossValidation(fold_count, press, rmse, total, predictions)


def _complement_leverage(leverage: np.ndarray) -> np.ndarray:
    """Return 1 - leverage; NaN for a row whose fit depends only on its own response."""
    return np.where(leverage > 1 - 1e-8, np.nan, 1 - leverage)


def _assign_folds(counts: np.ndarray, rng: np.random.Generator | None) -> Folds:
    """Return one fold for each observation. With `rng`, they follow the rows in random order."""
    order = np.arange(len(counts)) if rng is None else rng.permutation(len(counts))
    stops = np.empty(len(counts))
    stops[order] = np.cumsum(counts[order])
    return Folds(stops - counts, stops, np.ones(len(counts)), counts.sum())


def _refit_folds(solution: Solution, folds: Folds, labels: np.ndarray, fix_theta: bool) -> Refits:
    fixed_values = get_fixed_values(solution, len(labels), fix_theta)
    is_separated = solution.status == Status.SEPARATED
    initial_params = None if is_separated else np.tile(solution.coefficients, (len(labels), 1))
    return Refitter(solution, folds).refit(fixed_values, initial_params, labels)


def _find_failures(refits: Refits, rank: np.ndarray) -> np.ndarray:
    """Return a mask of the refits that failed or have less than `rank`, and warn of them."""
    _warn_of_failures(failed_mask := refits.failed_mask | (refits.rank < rank))
    return failed_mask


def _read_folds(solution: Solution, folds: Any, seed: int | None) -> tuple[Folds, np.ndarray]:
    """Return the assignment of the rows to folds, and the labels of the folds to leave out."""
    counts, nobs = solution.observed.counts, int(solution.observed.counts.sum())
    if folds is None:
        assignment = _assign_folds(counts, None)
        return assignment, assignment.start[counts > 0]
    if isinstance(folds, numbers.Integral):
        if not 2 <= int(folds) <= nobs:
            raise InputError(f"folds must be from 2 to the {nobs:,} observations, not {folds}.")
        if not (seed is None or (isinstance(seed, numbers.Integral) and seed >= 0)):
            raise InputError(f"seed must be a non-negative integer, not {seed!r}.")
        assignment = _assign_folds(counts, np.random.default_rng(seed))
        return assignment._replace(fold_count=np.array(float(folds))), np.arange(int(folds))
    codes = read_group_codes(solution, folds).astype(float)
    if len(labels := np.unique(codes[counts > 0])) < 2:
        raise InputError("Cross-validation needs at least two folds, but all labels are equal.")
    return Folds(codes, codes + 1, counts, codes.max() + 1), labels


def _predict_folds(
    solution: Solution, folds: Folds, labels: np.ndarray, reselect: RefitFolds | None
) -> Iterator[tuple[np.ndarray, ...]]:
    """Yield for each fold: the counts that it removes, and every row's mean and deviance."""
    sample: Sample = solution
    if reselect is None:
        refits, rank = _refit_folds(solution, folds, labels, False), solution.solve_result.rank
    else:
        sample, refits, rank = reselect(solution, folds, labels)
    for index, has_failed in enumerate(_find_failures(refits, rank)):
        refit = index_tree(refits, index)
        params = refit.point * (np.nan if has_failed else 1), refit.separation
        errors = sample.run_stage(stages.compute_prediction_errors, params)[1]
        yield folds.count_removed(labels[index], np), *errors


def _warn_of_failures(failed_mask: np.ndarray) -> None:
    if failed_mask.any():
        warn_fit(
            f"Of {len(failed_mask):,} refits, {failed_mask.sum():,} failed or lose a coefficient, "
            "as when all rows of a level are left out. The results that depend on them are NaN."
        )
