"""M-estimation: regression with a loss that bounds the influence of outliers."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, ClassVar

import jax
import numpy as np

from jaxreg.arrays import xp
from jaxreg.arrays.types import Array, Scalar
from jaxreg.binding.builder import ProblemBuilder
from jaxreg.core.median import compute_weighted_median
from jaxreg.core.problem import FitStatistics, Scores
from jaxreg.core.traits import ModelTraits
from jaxreg.errors import InputError
from jaxreg.families.builtin import GAUSSIAN
from jaxreg.families.family import Family, Rows
from jaxreg.families.row_derivatives import compute_loss_derivatives
from jaxreg.regression.problem import RegressionProblem
from jaxreg.regression.wrapper import RegressionWrapper
from jaxreg.runtime.programs import run_program
from jaxreg.solvers.interfaces import ConvergenceScale

# Each is a function of the residual divided by the threshold.
_LOSSES: dict[str, Callable[[Array], Array]] = {
    "huber": lambda u: xp.where(xp.abs(u) <= 1, u**2 / 2, xp.abs(u) - 0.5),
    "soft_l1": lambda u: u**2 / (xp.sqrt(1 + u**2) + 1),
    "cauchy": lambda u: xp.log1p(u**2) / 2,
}
# Thresholds, in standard deviations, that give 95% efficiency under normal errors.
_TUNING_CONSTANTS = {"huber": 1.345, "soft_l1": 1.287, "cauchy": 2.385}
_NORMAL_MAD = 0.6744897501960817


@dataclass(frozen=True, repr=False)
class RobustLoss(Family):
    """Its shape parameter is the threshold: fixed, or set from the residuals in each solve."""

    threshold: float | None = None
    stops_gradient: bool = True  # derivatives treat the threshold as a constant
    is_robust: ClassVar[bool] = True

    def serialize(self) -> dict[str, Any]:
        return super().serialize() | {"threshold": self.threshold, "rigid": self.stops_gradient}

    @property
    def auxiliary_count(self) -> int:
        return 1

    def compute_half_deviance(self, rows: Rows) -> Array:
        shape = xp.stop_gradient(rows.shape[0]) if self.stops_gradient else rows.shape[0]
        threshold = shape / xp.sqrt(xp.where(rows.weights > 0, rows.weights, 1))
        return threshold**2 * _LOSSES[self.name]((rows.y - rows.eta) / threshold)

    def compute_information(self, rows: Rows) -> Array:
        """Return the weights of steps: the loss's curvature, or a tenth of IRLS's if larger."""
        _, slope, curvature = compute_loss_derivatives(self, rows)
        return xp.fmax(curvature, 0.1 * xp.minimum(slope / (rows.eta - rows.y), 1))

    def compute_initial_shape(self, rows: Rows, frequencies: Array) -> Array:
        if self.threshold is not None:
            return xp.full(1, self.threshold)
        median_residual = compute_weighted_median(_compute_abs_residuals(rows), frequencies)
        return self.compute_threshold(median_residual, rows, frequencies)[None]

    def compute_threshold(self, median_residual: Array, rows: Rows, frequencies: Array) -> Array:
        # Most rows may be fitted exactly, and a threshold at rounding error would never converge.
        median_y = compute_weighted_median(xp.abs(rows.y) * xp.sqrt(rows.weights), frequencies)
        scale = xp.maximum(median_residual / _NORMAL_MAD, 1e-9 * median_y + 1e-140)
        return _TUNING_CONSTANTS[self.name] * scale


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class RobustRegression(RegressionWrapper):
    """A regression whose family is a `RobustLoss`. Inference uses the loss's curvature, ψ′."""

    traits: ClassVar[ModelTraits] = ModelTraits(is_row_additive=True)

    @property
    def loss(self) -> RobustLoss:
        assert isinstance(self.family, RobustLoss)
        return self.family

    def compute_convergence_scale(self) -> ConvergenceScale:
        return self.cap_magnitude(self.regression.compute_convergence_scale())

    def cap_magnitude(self, convergence_scale: ConvergenceScale) -> ConvergenceScale:
        """Keep an outlier, however large, from setting the size of rounding errors."""
        dataset = self.dataset
        squares = dataset.y**2 * (1 if dataset.weights is None else dataset.weights)
        median = compute_weighted_median(squares, dataset.counts)
        cap = 1e4 * convergence_scale.observation_count * median
        return replace(convergence_scale, magnitude=xp.minimum(convergence_scale.magnitude, cap))

    def compute_merit(self, params: Array, objective: Array) -> Array:
        """Objectives at different thresholds cannot be compared; the thresholds themselves can."""
        if self.loss.threshold is not None:
            return objective
        threshold = self.compute_initial_params(params[:-1])[-1]
        return xp.where(objective < xp.inf, threshold**2, xp.inf)

    def to_least_squares(self) -> RegressionProblem:
        """Return least squares with little weight on outlying responses, to find starts with."""
        y, weights, counts = self.dataset.y, self.dataset.weights, self.dataset.counts
        centre = compute_weighted_median(y, counts)
        distances = xp.sort(xp.where(counts > 0, xp.abs(y - centre), -1), descending=True)
        spread = distances[xp.sum(counts > 0) // 5]  # a fifth of the rows exceed it
        spread = xp.where(spread > 0, 3 * spread, xp.inf)
        y = xp.clip(y, centre - 10 * spread, centre + 10 * spread)
        weights = (1 if weights is None else weights) / (1 + ((y - centre) / spread) ** 6)
        return replace(self.regression, family=GAUSSIAN).with_dataset(y=y, weights=weights)

    def estimate_scale(
        self, params: np.ndarray, row_count: int, map_chunks: Callable[..., Iterable]
    ) -> np.ndarray:
        """On the host, set the threshold from all rows of a large data set that `self` samples."""
        if self.loss.threshold is not None:
            return params
        residuals, all_counts, stop = np.empty(row_count), None, 0
        for _, (values, counts) in map_chunks(_collect_abs_residuals, params):
            values, counts = values[counts > 0], counts[counts > 0]
            rows = slice(stop, stop := stop + len(values))
            residuals[rows] = values
            if (counts != 1).any():
                all_counts = np.ones(row_count) if all_counts is None else all_counts
                all_counts[rows] = counts
        if all_counts is None:
            median: Any = np.median(residuals[:stop], overwrite_input=True)
        else:
            median = compute_weighted_median(residuals[:stop], all_counts[:stop], np)
        return np.asarray(run_program(_set_threshold, self, params, median))

    def compute_estimating_equations(self, params: Array) -> Array:
        """Return the values that are zero at the estimate. The last is the threshold's equation."""
        regression = replace(self.regression, family=replace(self.loss, stops_gradient=False))
        gradient = regression.compute_gradient(params)
        return gradient.at[-1].set((params - self.compute_initial_params(params[:-1]))[-1])

    def compute_scores(self, params: Array) -> Scores:
        rows = self.compute_rows(params)
        curvatures = compute_loss_derivatives(self.family, rows)[2]
        return self.regression.create_scores(params, rows, curvatures)

    def compute_statistics(
        self, params: Array, step: Array, observed: bool, factored: bool
    ) -> FitStatistics:
        jacobian = self.predictor.compute_jacobian(params[:-1], self.dataset.active_mask)
        curvatures = compute_loss_derivatives(self.family, self.compute_rows(params))[2]
        curvatures = xp.maximum(curvatures, 0) if factored else curvatures
        information = self.compute_curvature(jacobian, curvatures, factored)
        return FitStatistics(pearson=self.sum_loss_moments(params), information=information)

    def sum_loss_moments(self, params: Array) -> Array:
        """Return the sums of 1, ψ′, ψ′² and ψ², which `compute_pearson` takes."""
        rows, counts = self.compute_rows(params), self.dataset.counts
        _, slopes, curvatures = compute_loss_derivatives(self.family, rows)
        terms = (1, curvatures, curvatures**2, rows.weights * slopes**2)
        return xp.stack([xp.sum(xp.where(counts > 0, counts * term, 0)) for term in terms])

    def compute_pearson(self, sums: Array, coefficient_count: Scalar) -> Array:
        """Huber's (1981, section 7.6) second form: κ·Σψ²/(n − p) / mean ψ′ · (Σψ′JᵀJ)⁻¹."""
        nobs, curvatures, squared_curvatures, squared_slopes = sums
        correction = 1 + coefficient_count * (squared_curvatures / curvatures**2 - 1 / nobs)
        return correction * squared_slopes * nobs / curvatures


class RobustProblemBuilder(ProblemBuilder):
    traits = RobustRegression.traits
    likelihood = None
    no_likelihood_reason = "a robust loss has none"

    def build_problem(self, *args: Any, **kwargs: Any) -> RobustRegression:
        return RobustRegression(self.build_regression(*args, **kwargs))


def choose_loss(loss: str | None, scale: float | None, has_known_sd: bool) -> Family:
    """Return the family for the options `loss` and `loss_scale` of `NLS`."""
    if loss is None or loss == "linear":  # SciPy's name for least squares
        if scale is not None:
            raise InputError("loss_scale needs a robust loss.")
        return replace(GAUSSIAN, dispersion=1.0) if has_known_sd else GAUSSIAN
    if not isinstance(loss, str) or loss not in _LOSSES:
        names = ", ".join(map(repr, _LOSSES))
        raise InputError(f"loss must be one of {names} or None, not {loss!r}.")
    if scale is not None and not (isinstance(scale, Real) and 0 < scale < math.inf):
        raise InputError(f"loss_scale must be a positive number, not {scale!r}.")
    threshold = float(scale) if scale else _TUNING_CONSTANTS[loss] if has_known_sd else None
    return RobustLoss(loss, GAUSSIAN.variance, GAUSSIAN.deviance, threshold=threshold)


def _compute_abs_residuals(rows: Rows) -> Array:
    return xp.abs(rows.y - rows.eta) * xp.sqrt(rows.weights)


def _collect_abs_residuals(block: RobustRegression, params: Array) -> tuple[None, Any]:
    return None, (_compute_abs_residuals(block.compute_rows(params)), block.dataset.counts)


def _set_threshold(sample: RobustRegression, params: Array, median_residual: Array) -> Array:
    rows, counts = sample.compute_rows(params), sample.dataset.counts
    return params.at[-1].set(sample.loss.compute_threshold(median_residual, rows, counts))
