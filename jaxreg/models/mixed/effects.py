"""A mixed fit's predicted random effects, and their part in predictions and prediction errors."""

from functools import cached_property
from typing import Any, NamedTuple, cast

import numpy as np

from jaxreg.backends.interface import bind_static
from jaxreg.binding.solution import Solution
from jaxreg.binding.spec import ModelSpec
from jaxreg.inference.stages import FitState
from jaxreg.inference.wald import compute_critical_value
from jaxreg.models.mixed.builder import MixedProblemBuilder
from jaxreg.models.mixed.conditional_variance import EffectPrecision
from jaxreg.models.mixed.groups import FittedGroups
from jaxreg.models.mixed.problem import MixedProblem
from jaxreg.report.types import DataFrame
from jaxreg.results.predictions.new_rows import NewRows

_PRECISE_THETA = 7.0  # the arcsinh of an effect's SD over the errors' of about 500


class GroupedRows(NamedTuple):
    """Rows to predict, with one entry in each list for each factor."""

    codes: list[np.ndarray]  # group indices, or -1 for a group that was not fitted
    columns: list[np.ndarray]  # the random terms' columns times Λ

    def mask_new_groups(self) -> "GroupedRows":
        columns = [block * (codes >= 0)[:, None] for codes, block in zip(*self, strict=True)]
        return GroupedRows(self.codes, columns)


class EffectModes:
    """The conditional modes of the effects, and the factorization that gives their variances."""

    def __init__(
        self, modes: list[np.ndarray], precision: EffectPrecision, is_confounded: Any
    ) -> None:
        self._modes, self._precision, self._is_confounded = modes, precision, is_confounded

    def predict_contributions(self, rows: GroupedRows) -> np.ndarray:
        """Return the part of each design column and, last, of the response due to the effects."""
        factors = zip(*rows.mask_new_groups(), self._modes, strict=True)
        terms = [np.einsum("ij,ijk->ik", block, modes[codes]) for codes, block, modes in factors]
        contributions = np.sum(terms, axis=0)
        contributions[(np.max(rows.codes, axis=0) >= 0) & self._is_confounded] = np.nan
        return contributions

    def compute_variance(self, rows: GroupedRows) -> np.ndarray:
        """Return the variance of each row's effects given the data, over the error variance."""
        (codes, known), capacities = rows.mask_new_groups(), list(map(len, self._modes))
        variance = np.sum((np.hstack(rows.columns) - np.hstack(known)) ** 2, axis=1)  # new groups'
        return variance + self._precision.compute_variance(codes, known, capacities)

    def compute_limits(
        self,
        uncertainty: Any,
        rows: GroupedRows,
        mean: Any,
        gradients: Any,
        dispersion: Any,
        level: float,
        weights: Any,
    ) -> np.ndarray:
        """Return the predictions and their limits, from the population's `mean`. With `weights`
        they are for a new response, the only case in which a new group's effects widen them."""
        mean = np.where(uncertainty.is_inestimable(gradients, True), np.nan, mean)
        contributions = self.predict_contributions(rows).reshape(*mean.shape, -1)
        variance = self.compute_variance(rows.mask_new_groups() if weights is None else rows)
        variance = variance.reshape(mean.shape) + (0 if weights is None else 1 / weights)
        df = uncertainty.propagate(gradients, of_mean=True)[1]
        stderr = uncertainty.propagate(gradients - contributions[..., :-1], of_mean=True)[0]
        margin = compute_critical_value(level, df) * np.sqrt(stderr**2 + dispersion * variance)
        return mean + contributions[..., -1] + np.stack([np.zeros_like(margin), -margin, margin])


class RandomEffects(EffectModes):
    def __init__(self, solution: Solution) -> None:
        self._solution, result = solution, solution.solve_result
        builder = cast(MixedProblemBuilder, solution.spec.builder)
        self._factors = builder.factors
        stage = bind_static(compute_modes, needs_precision(solution.spec, result.point))
        self._loadings, modes, elimination = solution.map_reduce_rows(stage)[0]
        precision = EffectPrecision(elimination[0], elimination[1], builder.nested_indices)
        # The error variance is NaN if the design confounds it with the effects.
        super().__init__(modes, precision, np.isnan(cast(np.ndarray, result.auxiliary)[-1]))

    def tabulate_factor(self, index: int, covariance: np.ndarray) -> DataFrame:
        """Return one factor's best linear unbiased predictions by group, with NaN for those that
        depend on an unidentified entry of its `covariance`."""
        import pandas as pd

        labels = self.groups.labels[index]
        values = self._modes[index][: len(labels), :, -1] @ self._loadings[index].T
        if np.isnan(covariance).any():
            problem, occurrences = self._build_problem(), np.zeros_like(values)
            columns = np.abs(problem.columns[index]) * self._solution.observed.counts[:, None]
            np.add.at(occurrences, problem.codes[index], columns)
            values[occurrences @ np.isnan(covariance) > 0] = np.nan
        return pd.DataFrame(values, labels, list(self._factors[index].names))

    def compute_stderr(self, index: int) -> np.ndarray:
        """Return the conditional standard deviations of one factor's effects, by group."""
        count, variances = len(self.groups.labels[index]), []
        codes = [np.full(count, -1) for _ in self._factors]
        codes[index] = np.arange(count)
        for loading in self._loadings[index]:
            columns = [np.zeros((count, len(matrix))) for matrix in self._loadings]
            columns[index] += loading
            variances.append(self.compute_variance(GroupedRows(codes, columns)))
        return np.sqrt(self._solution.solve_result.dispersion * np.column_stack(variances))

    def group_rows(self, rows: NewRows | None) -> GroupedRows:
        """Encode the complete new `rows`, or the fitted ones. No label means a new group."""
        if rows is None:
            problem, is_active = self._build_problem(), self._solution.observed.counts > 0
            columns = list(map(np.matmul, problem.columns, self._loadings))
            return GroupedRows([np.where(is_active, codes, -1) for codes in problem.codes], columns)
        codes, variables = self.groups.encode_new_rows(rows)
        arguments = zip(self._factors, variables, self._solution.state.by_factor, strict=True)
        blocks = (factor.build_columns(columns, state, np) for factor, columns, state in arguments)
        return GroupedRows(codes, list(map(np.matmul, blocks, self._loadings)))

    @cached_property
    def groups(self) -> FittedGroups:
        return FittedGroups(self._solution, self._build_problem().codes)

    def _build_problem(self) -> MixedProblem:
        return cast(MixedProblem, self._solution.copy_problem())


def needs_precision(spec: ModelSpec, point: np.ndarray) -> bool:
    return bool(np.abs(point[..., spec.fit_options.size :]).max() > _PRECISE_THETA)


def compute_modes(is_precise: bool, problem: MixedProblem, fit: FitState) -> tuple[tuple, None]:
    problem = (problem.with_precision() if is_precise else problem).with_summary()
    covariance = problem.compute_marginal_covariance(theta := problem.split_params(fit.point)[1])
    modes = covariance.compute_modes(problem.stack_design_and_residuals(fit.point))
    return (
        problem.compute_loadings(theta),
        problem.unsort_factors(modes),
        covariance.elimination,
    ), None
