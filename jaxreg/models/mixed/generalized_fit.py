"""The result of fitting a generalized linear mixed model."""

from typing import Any

import numpy as np

from jaxreg.arrays.types import Array
from jaxreg.errors import InputError
from jaxreg.inference.stages import compute_predictor, compute_predictor_and_gradient
from jaxreg.models.mixed import generalized_means as means
from jaxreg.models.mixed.generalized_fits import GeneralizedMixedFits
from jaxreg.models.mixed.marginal_fit import MarginalFit
from jaxreg.models.mixed.marginal_slopes import JointUncertainty, SumMarginalMeans
from jaxreg.models.mixed.row_effects import slice_effects
from jaxreg.report.types import DataFrame
from jaxreg.results.distribution import get_support
from jaxreg.results.interfaces import Names
from jaxreg.results.predictions.intervals import (
    compute_confidence_limits,
    invert_link,
    resolve_new_weights,
)
from jaxreg.results.predictions.new_rows import NewRows, predict_means
from jaxreg.results.predictions.slopes import tabulate_slopes
from jaxreg.results.uncertainty import get_detail
from jaxreg.runtime import hardware
from jaxreg.runtime.programs import run_program
from jaxreg.solvers.interfaces import Status


class GeneralizedMixedFit(MarginalFit):
    """The `Fit` of a `Mixed` model with a `family` or a `link`. `params` are the fixed effects.

    They and `ratios` are conditional: they compare rows whose random effects are equal.
    """

    batch_type = GeneralizedMixedFits

    def _predict_means(self, rows: NewRows | None) -> np.ndarray:
        if rows and not len(rows.complete):
            return predict_means(rows)
        codes, columns = self._read_groups(rows)
        shifts = np.sum(columns * self._predict_row_effects(codes).modes, axis=1)
        return _expand(rows, means.compute_means(self._builder, self._compute_eta(rows) + shifts))

    def _predict_marginal_means(self, rows: NewRows | None) -> np.ndarray:
        average = self._integrate_means(self._compute_eta(rows), self._read_groups(rows)[1])
        return _expand(rows, average.mean)

    def _predict_limits(self, rows: NewRows | None, kind: str, level: float, weights: Any) -> Array:
        if rows and not len(rows.complete):
            return super()._predict_limits(rows, kind, level, weights)
        solution, (codes, columns) = self._solution, self._read_groups(rows)
        limits = means.LinearizedRows(*self._linearize_predictor(rows), columns).compute_limits(
            self._builder,
            self._uncertainty,
            self._predict_row_effects(codes, with_slopes=True),
            get_detail(solution).null,
            self.re_cov.to_numpy(),
            level,
            resolve_new_weights(solution, rows, weights) if kind == "prediction" else None,
            self.dispersion,
            solution.family_params,
        )
        return _expand(rows, limits)

    @np.errstate(all="ignore")
    def _predict_marginal_limits(self, rows: NewRows | None, level: float) -> np.ndarray:
        """Use the delta method in all parameters, on the scale of the link."""
        self._uncertainty.require_model_based("An interval with marginal=True")
        builder, gradients = self._builder, self._linearize_predictor(rows)[1]
        columns, (jacobian, root) = self._read_groups(rows)[1], self._component_sensitivity
        average, products = self._integrate_means(self._compute_eta(rows), columns), []
        for part in slice_effects(builder.factors):
            i, j = np.add(part.start, np.tril_indices(part.stop - part.start))
            products.append(columns[:, i] * columns[:, j] * np.where(i == j, 1, 2))
        of_components = average.variance_slope[:, None] * np.hstack(products)
        whitened = of_components @ (jacobian[: of_components.shape[1]] @ root)
        whitened += average.center_slope[:, None] * (gradients @ root[: gradients.shape[1]])
        padded = np.resize(average.mean, hardware.round_up_rows(len(gradients)))
        eta = np.asarray(run_program(builder.link.function, padded))[: len(gradients)]
        stderr = np.linalg.norm(whitened, axis=1) / np.abs(invert_link(builder.link, eta)[1])
        conditional_stderr, df = self._uncertainty.propagate(gradients, of_mean=True)
        stderr[np.isnan(conditional_stderr)] = np.nan
        arguments = eta, stderr, df, level, builder.link, get_support(builder)
        return _expand(rows, compute_confidence_limits(*arguments))

    def _tabulate_marginal_slopes(self, variables: Names, at: Any, level: float) -> DataFrame:
        builder, count = self._builder, len(self._builder.factors)
        has_slopes = any(factor.names != ("Intercept",) for factor in builder.factors)
        if has_slopes or not np.isfinite(builder.link.limits[0]):
            raise InputError(
                "slopes(marginal=True) needs random intercepts only, and a log, logit, probit or "
                "cloglog link. Compare the results of predict(marginal=True) instead."
            )
        self._uncertainty.require_model_based("slopes(marginal=True)")
        jacobian, root = self._component_sensitivity
        root = np.vstack([root[: len(self._names)], jacobian[:count].sum(axis=0) @ root])
        uncertainty: Any = JointUncertainty(self._uncertainty, root)
        sum_means = SumMarginalMeans(builder.link, float(self.auxiliary.iloc[:count].sum() ** 0.5))
        title = builder.form.response_name
        return tabulate_slopes(uncertainty, variables, at, level, sum_means, title)

    def _integrate_means(self, eta: np.ndarray, columns: np.ndarray) -> means.MarginalMean:
        variance = means.compute_effect_variance(columns, self.re_cov.to_numpy())
        average = means.integrate_means(self._builder, eta, variance)
        if count := np.sum(np.isnan(average.mean) & np.isfinite(eta + variance)):
            self._solution.warn(
                f"{count:,} marginal means are NaN, because under the {self._builder.link.name} "
                "link more than 1% of the effects give a mean outside the family's support."
            )
        return average

    def _read_groups(self, rows: NewRows | None) -> tuple[list[np.ndarray], np.ndarray]:
        """Return the complete rows' codes by factor, and the columns of their effects."""
        solution, groups = self._solution, self._groups
        codes = groups.codes
        variables: list[Any] = [solution.table.columns] * len(codes)
        if rows is not None:
            codes, variables = groups.encode_new_rows(rows)
        return codes, self._builder.build_columns(variables, solution.state, np)

    def _compute_eta(self, rows: NewRows | None) -> np.ndarray:
        """Return the predictor at effects of zero; NaN where it depends on aliased coefficients."""
        solution = self._solution
        params = solution.coefficients, solution.direction
        eta = (rows or solution).run_stage(compute_predictor, params)[1]
        if np.isnan(self.deviance):  # there are no estimates
            return np.full(len(eta), np.nan)
        if rows is None or solution.status != Status.UNIDENTIFIED:
            return eta
        return np.where(np.isnan(predict_means(rows)[rows.complete]), np.nan, eta)

    def _linearize_predictor(self, rows: NewRows | None) -> tuple[np.ndarray, np.ndarray]:
        params = self._solution.coefficients, self._solution.direction
        return (rows or self._solution).run_stage(compute_predictor_and_gradient, params)[1]


def _expand(rows: NewRows | None, values: np.ndarray) -> np.ndarray:
    return values if rows is None else rows.expand(values)
