"""Building the problem of an error model from columns, and explaining its statuses."""

from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import numpy as np

from jaxreg.arrays.types import Array, Scalar
from jaxreg.binding.builder import Columns, DescribeRow, ProblemBuilder
from jaxreg.binding.solution import Solution
from jaxreg.core.grouping import number_groups
from jaxreg.core.panels import find_repeated_times, link_rows, reject_repeated_times
from jaxreg.core.traits import ModelTraits
from jaxreg.errors import InputError
from jaxreg.models.error_model.correlation import Autoregressive, Correlation, Exchangeable
from jaxreg.models.error_model.problem import ErrorModelProblem, create_traits
from jaxreg.models.error_model.strategy import NEGLIGIBLE_RATIO, review_solution
from jaxreg.models.error_model.variance import ConstantVariance
from jaxreg.solvers.interfaces import Status


@dataclass(frozen=True)
class ErrorModelBuilder(ProblemBuilder):
    """The groups of a correlation are the `cluster` of its weighting."""

    variance: ConstantVariance = field(kw_only=True)
    correlation: str | None = field(kw_only=True)

    likelihood = "exact"

    @property
    def traits(self) -> ModelTraits:
        return create_traits(self.variance, self.correlation is not None)

    @property
    def auxiliary_count(self) -> int:
        return self.variance.starts.shape[1] + (self.correlation is not None)

    @property
    def auxiliary_names(self) -> tuple[str, ...]:
        sd_names = ("residual_sd",) * (self.weighting.known_sd is None)
        return (*sd_names, *self.variance.names, *("alpha",) * (self.correlation is not None))

    def report_dispersion(self, dispersion: Scalar, auxiliary: np.ndarray) -> Scalar:
        return dispersion if self.weighting.known_sd else auxiliary[..., 0] ** 2

    @np.errstate(all="ignore")
    def compute_variance_factors(self, mean: np.ndarray, auxiliary: np.ndarray) -> Scalar:
        first = int(self.weighting.known_sd is None)
        sigma, reported = auxiliary[..., :first], auxiliary[..., first:]
        reported = reported[..., : len(self.variance.names)]
        return self.variance.predict_factors(mean, sigma if first else 1.0, reported) ** 2

    def build_problem(
        self, columns: Columns, state: Any, xp: ModuleType, row_mask: Array | None = None
    ) -> ErrorModelProblem:
        """A row with a repeated time gets a NaN response, which makes the fit fail."""
        regression = self.build_regression(columns, state, xp, row_mask)
        y, labels = regression.dataset.y, regression.dataset.clusters
        active_mask = regression.dataset.active_mask
        sizes = xp.abs(y) if active_mask is None else xp.where(active_mask, xp.abs(y), 0)
        counts = regression.dataset.frequencies
        counts = xp.ones(len(y)) if counts is None else counts
        typical_mean = xp.sqrt(xp.sum(counts * sizes**2) / xp.sum(counts))
        correlation: Correlation | None = None
        if self.correlation is not None:
            codes = xp.zeros(len(y), np.int32)
            if labels is not None:
                codes = number_groups(labels, active_mask, xp)
                regression = regression.with_dataset(clusters=codes)
            if self.correlation == "exchangeable":
                correlation = Exchangeable.create(codes, active_mask, xp)
            else:
                time = self.weighting.time
                times = None if time is None else columns[time].reshape(-1)
                times, previous_rows = link_rows(codes, times, active_mask, xp)
                correlation = Autoregressive.create(times, previous_rows, xp)
                is_repeated = find_repeated_times(times, previous_rows)
                regression = regression.with_dataset(y=xp.where(is_repeated, np.nan, y))
        typical_mean = xp.asarray(xp.where(typical_mean > 0, typical_mean, 1.0))
        return ErrorModelProblem(regression, self.variance, correlation, typical_mean)

    def check_data(self, columns: Columns, state: Any, describe_row: DescribeRow) -> None:
        if self.correlation is None:
            return
        dataset = self.build_problem(columns, state, np).dataset
        groups, time = self.weighting.cluster, self.weighting.time
        if time is not None:
            reject_repeated_times(np.isnan(dataset.y), columns[time], (time, groups), describe_row)
        if dataset.clusters is None:
            return
        sizes = np.bincount(dataset.clusters, dataset.frequencies)
        if sizes.max() < 2:
            raise InputError(
                f"Every group of {groups!r} has one row, so there is no correlation to estimate."
            )
        if len(sizes) < 2 and self.correlation == "exchangeable":
            raise InputError(
                f"Column {groups!r} has one group. An exchangeable correlation needs many."
            )

    def describe_status(self, solution: Solution) -> str | None:
        result, status = solution.solve_result, solution.status
        flagged_mask = solution.estimates.flagged_mask[0]
        if status == Status.TOO_FEW_ROWS:
            return (
                f"There are too few rows: {result.nobs:g} for {len(flagged_mask)} parameters of "
                f"the mean and {self.auxiliary_count} of the error model."
            )
        if status == Status.UNIDENTIFIED and not flagged_mask.any():
            return (
                "The parameters of the error model are unidentified: the data do not determine "
                "them, or the variance function has a scale that duplicates residual_sd."
            )
        if status == Status.BOUNDARY:
            estimates = zip(self.auxiliary_names, result.auxiliary, strict=True)  # type: ignore[arg-type]
            names = [name for name, value in estimates if value == 0]
            if "alpha" in names and self.correlation == "exchangeable":
                return (
                    "The likelihood is unbounded at the lowest possible alpha, as it can be with "
                    "few groups or a parameter for each. So the fit is on the boundary alpha = 0."
                )
            return f"The optimum lies on a boundary: {' and '.join(names)} is 0." if names else None
        if status == Status.NON_FINITE:
            return self._describe_invalid_sd(solution)
        return self._describe_degeneracy(solution) if status == Status.UNBOUNDED else None

    def _describe_degeneracy(self, solution: Solution) -> str | None:
        """Explain a likelihood that has no maximum. None means that the mean is the cause."""
        review, mean = solution.run_stage(_review_rows, solution.solve_result.point)
        prefix = "The likelihood has no regular maximum, so there are no standard errors:"
        if review.has_exact_fit:
            return f"{prefix} the mean fits the data exactly."
        if review.has_singular_correlation:
            return (
                f"{prefix} the correlation tends to a limit at which its matrix is singular, as "
                "when the mean fits the differences within groups exactly."
            )
        y, _, counts = solution.observed
        rows = np.flatnonzero((np.abs(mean) <= NEGLIGIBLE_RATIO * np.abs(y).max()) & (counts > 0))
        if not (review.has_zero_sd and len(rows)):
            return None
        advice = "use variance='combined'" if y[rows].all() else "drop the rows whose response is 0"
        location = solution.rows.describe_rows(rows)
        return f"{prefix} the mean and the SD tend to 0 in {location}. To avoid that, {advice}."

    def _describe_invalid_sd(self, solution: Solution) -> str | None:
        """Explain a likelihood that is not finite at any start."""
        mean, (y, _, counts) = solution.describe()[1], solution.observed
        if not (self.traits.has_variance_function and np.isfinite(mean[counts > 0]).all()):
            return None
        omits_zeros = self.variance.vanishes_at_zero and self.correlation is None
        if len(rows := np.flatnonzero((mean == 0) & (counts > 0) & ((y != 0) | (not omits_zeros)))):
            advice = "Drop those rows" + ", or use variance='combined'" * bool(y[rows].any())
            location = solution.rows.describe_rows(rows)
            return f"The mean is 0 in {location}, where the error model has an SD of 0. {advice}."
        if self.variance.label != "custom":
            return None
        return (
            "The variance function is zero or not finite at the least-squares means, which run "
            f"from {mean[counts > 0].min():.4g} to {mean[counts > 0].max():.4g}. Check its domain, "
            "and its defaults, which are the start values."
        )


def _review_rows(problem: ErrorModelProblem, params: Array) -> tuple[Any, Array]:
    return review_solution(problem, params), problem.compute_mean(params)
