"""Formulas that `Fit` and `Fits` share. Arguments may have a leading axis of data sets."""

import numpy as np

from jaxreg.arrays.types import Array, Scalar
from jaxreg.binding.builder import ProblemBuilder
from jaxreg.binding.spec import ModelSpec
from jaxreg.families.builtin import NegativeBinomial
from jaxreg.results.distribution import get_known_dispersion, has_robust_loss


def count_parameters(builder: ProblemBuilder, rank: Scalar) -> Scalar:
    """An estimated dispersion counts as a parameter."""
    return rank + builder.auxiliary_count + (get_known_dispersion(builder) is None)


def compute_aic(loglik: Scalar, parameter_count: Scalar) -> Scalar:
    return -2 * loglik + 2 * parameter_count


@np.errstate(all="ignore")
def compute_bic(loglik: Scalar, parameter_count: Scalar, nobs: Scalar) -> Array:
    return -2 * loglik + np.log(nobs) * parameter_count


def uses_correlation(spec: ModelSpec) -> bool:
    """Return True if `r2` is the squared correlation of the response with the fitted values."""
    is_least_squares = spec.fit_options.least_squares or has_robust_loss(spec.builder)
    return spec.fit_options.function is not None and is_least_squares


@np.errstate(all="ignore")
def compute_deviance_r2(deviance: Scalar, null_deviance: Scalar) -> Array:
    return 1 - np.divide(deviance, null_deviance)


@np.errstate(all="ignore")
def adjust_r2(spec: ModelSpec, r2: Scalar, nobs: Scalar, df_resid: Scalar) -> Array:
    total_df = nobs - spec.builder.form.has_constant
    return np.where(df_resid == 0, np.nan, 1 - np.divide((1 - r2) * total_df, df_resid))


@np.errstate(all="ignore")
def compute_squared_correlation(y: Array, fitted: Array, weights: Array) -> Array:
    """The rows are in the last axis."""
    y, fitted = (np.where(weights > 0, values, 0) for values in (y, fitted))
    weights = weights / weights.sum(axis=-1, keepdims=True)
    y, fitted = (v - np.sum(weights * v, axis=-1, keepdims=True) for v in (y, fitted))
    pairs = (y, fitted), (y, y), (fitted, fitted)
    moments = [np.einsum("...i,...i->...", weights * first, second) for first, second in pairs]
    return moments[0] ** 2 / moments[1] / moments[2]


@np.errstate(all="ignore")
def compute_theta(spec: ModelSpec, point: Array) -> Array:
    if not isinstance(family := spec.builder.family, NegativeBinomial):
        raise AttributeError("Only a negative binomial fit has a theta.")
    if family.theta is None:
        return 1 / np.abs(point[..., spec.fit_options.size])
    return np.full(point.shape[:-1], family.theta)


@np.errstate(all="ignore")
def compute_theta_stderr(theta: Scalar, shape_information: Array) -> Array:
    """`shape_information` is empty if theta is given, and else that of its reciprocal."""
    information = shape_information[..., 0] if shape_information.shape[-1] else np.nan
    return np.where(np.isinf(theta), np.nan, np.square(theta) / np.sqrt(information))


@np.errstate(over="ignore")
def compute_ratios(factor: float, estimates: Array, limits: Array) -> dict[str, Array]:
    """Return the columns of `Fit.ratios`. `limits` has the two sides in its last axis."""
    logs = factor * np.stack([estimates, limits[..., 0], limits[..., 1]])
    names = ("ratio", "lower", "upper", "percent", "percent_lower", "percent_upper")
    return dict(zip(names, [*np.exp(logs), *100 * np.expm1(logs)], strict=True))
