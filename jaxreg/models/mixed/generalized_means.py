"""The means of a generalized linear mixed model and their limits, for one data set or a chunk."""

from typing import Any, NamedTuple

import numpy as np

from jaxreg.arrays.types import Array, Scalar
from jaxreg.binding.builder import ProblemBuilder
from jaxreg.inference.wald import compute_critical_value
from jaxreg.models.mixed.row_effects import RowEffects
from jaxreg.results.distribution import get_family, get_link, get_support
from jaxreg.results.predictions.intervals import (
    compute_confidence_limits,
    invert_link,
    predict_quantiles,
)

# The trapezoid rule. Unlike Gauss–Hermite's, it stays accurate for a logit with an SD of 10.
NODES = np.linspace(-10.5, 10.5, 141)
WEIGHTS = np.exp(-(NODES**2) / 2) / np.exp(-(NODES**2) / 2).sum()
_ANGLES = np.linspace(0, np.pi / 2, 13)
_MAX_COUNT = 1e12  # the quantile functions of counts are slow or fail beyond it
_CHUNK_SIZE = 4096  # rows
_MAX_INVALID_PROBABILITY = 0.01  # of effects at which the mean lies outside the family's support


class MarginalMean(NamedTuple):
    """The expectation of the mean over a normal predictor, and its derivatives."""

    mean: Array
    center_slope: Array  # the derivative of `mean` in the predictor's expectation
    variance_slope: Array  # and in its variance, unless that is zero


def compute_means(builder: ProblemBuilder, eta: Array) -> np.ndarray:
    return invert_link(get_link(builder), eta.ravel())[0].reshape(eta.shape)


def compute_effect_variance(columns: Array, covariance: Array) -> np.ndarray:
    """Return the variance that effects with this `covariance` add to each row's predictor."""
    return np.maximum(np.einsum("...e,...ef,...f->...", columns, covariance, columns), 0)


@np.errstate(all="ignore")
def integrate_means(builder: ProblemBuilder, eta: Array, variance: Array) -> MarginalMean:
    """Where a link does not confine the mean to the support, condition on its lying there."""
    (low, high), shape = get_support(builder), eta.shape
    eta, sd, results = eta.reshape(-1, 1), np.sqrt(variance).reshape(-1, 1), np.empty((3, eta.size))
    for start in range(0, eta.size, _CHUNK_SIZE):
        rows = slice(start, start + _CHUNK_SIZE)
        grid = eta[rows] + sd[rows] * NODES
        means, slopes = invert_link(get_link(builder), grid.ravel()).reshape(2, *grid.shape)
        is_valid = np.isfinite(means) & (low <= means) & (means <= high)
        total = (is_valid @ WEIGHTS)[:, None]
        weights = np.where(total > 1 - _MAX_INVALID_PROBABILITY, is_valid * WEIGHTS / total, np.nan)
        means, slopes = np.where(is_valid, means, 0), np.where(is_valid, slopes, 0)
        curvatures = np.where(sd[rows] > 0, slopes * NODES / (2 * sd[rows]), 0)
        results[:, rows] = np.sum(weights * [means, slopes, curvatures], axis=2)
    return MarginalMean(*results.reshape(3, *shape))


class LinearizedRows(NamedTuple):
    """Rows to predict. Arrays may have a leading axis of data sets."""

    eta: Array  # at effects of zero
    gradients: Array  # of `eta` in the coefficients
    columns: Array  # of the effects

    @np.errstate(all="ignore")
    def compute_limits(
        self,
        builder: ProblemBuilder,
        uncertainty: Any,
        effects: RowEffects,
        null_space: Array,
        covariance: Array,
        level: float,
        weights: Scalar | None,
        dispersion: Scalar,
        family_params: Array,
    ) -> np.ndarray:
        """Return the conditional means and their limits. With `weights` they are for a new
        response, the only case in which the `covariance` of a new group's effects widens them.

        The last four arguments broadcast to `eta`, with a first axis for `family_params`.
        """
        eta, gradients, columns = self
        assert effects.slopes is not None
        assert effects.is_known is not None
        eta = np.where(uncertainty.is_inestimable(gradients, True) & np.isfinite(eta), np.nan, eta)
        eta = eta + np.sum(columns * effects.modes, axis=-1)
        changes = np.einsum("...e,...ep->...p", columns, effects.slopes)
        if null_space.any():  # complete the entries of aliased coefficients, which have no variance
            diagonal = np.diagonal(null_space, axis1=-2, axis2=-1)[..., None, :]
            changes -= np.where(diagonal != 0, changes @ null_space / diagonal, 0)
        stderr, df = (
            uncertainty.propagate(g, of_mean=True) for g in (gradients + changes, gradients)
        )
        variance = stderr[0] ** 2 + compute_effect_variance(columns, effects.covariances)

        def flatten(values: Scalar) -> np.ndarray:
            return np.broadcast_to(values, eta.shape).ravel()

        if weights is not None:
            variance += compute_effect_variance(np.where(effects.is_known, 0, columns), covariance)
        predictor = flatten(eta), flatten(np.sqrt(variance)), flatten(df[1]), level
        limits = compute_confidence_limits(*predictor, get_link(builder), get_support(builder))
        if weights is not None:
            shapes = np.array(list(map(flatten, family_params)))
            limits[1:] = _predict_mixture(
                builder, *predictor, flatten(dispersion / weights), shapes
            )
        return limits.reshape(3, *eta.shape)


def _predict_mixture(
    builder: ProblemBuilder,
    eta: Array,
    sd: Array,
    df: Array,
    level: float,
    dispersion: Array,
    family_params: Array,
) -> np.ndarray:
    """Return the limits of a response whose predictor is normal, by the first-order reliability
    method: its extremes over a circle in the normal scores of the predictor and of its own error.

    That is exact if the two add on some scale, and needs no integral for each trial value.
    """
    family, link, critical = (
        get_family(builder),
        get_link(builder),
        compute_critical_value(level, df),
    )
    lower, upper = list[Array](), list[Array]()
    for angle in _ANGLES:
        ends = compute_confidence_limits(eta, sd * np.cos(angle), df, level, link, family.support)
        for side, (mean, candidates) in enumerate(zip(ends[1:], (lower, upper), strict=True)):
            is_huge = mean > (_MAX_COUNT if family.dispersion else np.inf)
            arguments = 0 * eta, dispersion, family_params, critical * np.sin(angle)
            quantiles = predict_quantiles(family, np.where(is_huge, np.nan, mean), *arguments)[side]
            is_limit = is_huge | np.isin(mean, family.support)
            candidates.append(np.where(is_limit, mean, quantiles))
    return np.stack([np.min(lower, axis=0), np.max(upper, axis=0)])
