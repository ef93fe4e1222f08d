"""Confidence intervals for the mean, and prediction intervals for a new response."""

from typing import Any

import numpy as np
from scipy.special import ndtr

from jaxreg.arrays.types import Array, Scalar
from jaxreg.backends.interface import bind_static
from jaxreg.binding.builder import ProblemBuilder
from jaxreg.binding.solution import Solution
from jaxreg.errors import InputError, check_choice, warn_fit
from jaxreg.families.builtin import FAMILIES, NegativeBinomial
from jaxreg.families.family import Family
from jaxreg.families.links import LINKS, Link
from jaxreg.inference import predictive
from jaxreg.inference.stages import compute_predictor_and_gradient
from jaxreg.inference.wald import check_finite_numbers, compute_critical_value
from jaxreg.results.distribution import get_family, get_link, get_support
from jaxreg.results.predictions.new_rows import NewRows
from jaxreg.results.uncertainty import Uncertainty
from jaxreg.runtime import hardware
from jaxreg.runtime.programs import run_program
from jaxreg.tracing.derivatives import differentiate_elementwise

_SIGNS = np.array([[-1], [1]])  # of the lower and the upper limit


def check_interval_options(kind: str, weights: Any) -> None:
    check_choice("kind", kind, ("confidence", "prediction"))
    if weights is not None and kind == "confidence":
        raise InputError("weights requires kind='prediction': the mean does not depend on it.")


@np.errstate(all="ignore")
def predict_limits(
    uncertainty: Uncertainty, rows: NewRows | None, kind: str, level: float, weights: Any
) -> np.ndarray:
    """Return the mean and its two limits, with the shape (3, rows). None means the fit's rows."""
    solution, builder = uncertainty.solution, uncertainty.solution.spec.builder
    if rows and not len(rows.complete):
        return np.full((3, rows.row_count), np.nan)
    params = solution.coefficients, solution.direction
    eta, gradients = (rows or solution).run_stage(compute_predictor_and_gradient, params)[1]
    if solution.design is not None:
        eta = np.where(uncertainty.is_inestimable(gradients, True) & np.isfinite(eta), np.nan, eta)
    stderr, df = uncertainty.propagate(gradients, of_mean=True)
    weights = resolve_new_weights(solution, rows, weights) if kind == "prediction" else None
    if weights is not None:
        weights = weights / builder.compute_variance_factors(eta, solution.solve_result.auxiliary)
    dispersion, family_params = solution.solve_result.dispersion, solution.family_params
    values = compute_limits(builder, eta, stderr, df, level, weights, dispersion, family_params)
    return rows.expand(values) if rows else values


@np.errstate(all="ignore")
def compute_limits(
    builder: ProblemBuilder,
    eta: Array,
    stderr: Array,
    df: Scalar,
    level: float,
    weights: Scalar | None,
    dispersion: Scalar,
    family_params: Array,
) -> np.ndarray:
    """Return the mean, and the limits of a new response with these `weights`, or without them the
    limits of the mean. In a batch, the last two arguments have a last axis of rows too."""
    link = get_link(builder)
    if weights is None:
        return compute_confidence_limits(eta, stderr, df, level, link, get_support(builder))
    (mean, slope), critical = invert_link(link, eta), compute_critical_value(level, df)
    arguments = mean, (slope * stderr) ** 2, dispersion / weights, family_params, critical
    return np.vstack([mean, predict_quantiles(get_family(builder), *arguments)])


@np.errstate(all="ignore")
def compute_confidence_limits(
    eta: Array, stderr: Array, df: Scalar, level: float, link: Link, support: tuple[float, float]
) -> np.ndarray:
    """Return the mean and its limits, from a Wald interval for the predictor `eta`."""
    (mean, slope), critical = invert_link(link, eta), compute_critical_value(level, df)
    shifts = (np.sign(slope) * sign * critical * stderr for sign in (-1, 1))
    limits = np.array([invert_link(link, eta + shift)[0] for shift in shifts])
    # Beyond a pole of the inverse link or outside its domain, the limit is that of the support.
    bounds = np.array(support, float)[:, None]
    is_invalid = ~(_SIGNS * (limits - mean) >= 0) & np.isfinite(stderr + mean)
    limits = np.clip(np.where(is_invalid, bounds, limits), *support)
    limits[:, (mean < bounds[0]) | (mean > bounds[1])] = np.nan
    return np.vstack([mean, limits])


def resolve_new_weights(solution: Solution, rows: NewRows | None, weights: Any) -> Scalar:
    """Return the weights of the complete `rows`: the user's, or else from the model's columns."""
    if weights is None:
        values = rows.read_weights() if rows else solution.observed.weights
    else:
        values = check_finite_numbers("weights", weights, (rows or solution).row_count)
    if values is None:
        warn_fit(
            "The new rows lack the model's weights or trials, so each is taken as 1. Add their "
            "column, or pass weights=."
        )
        return 1.0
    if np.any(values < 0):
        raise InputError("The weights of new rows cannot be negative.")
    return values[rows.complete] if rows and len(values) > 1 else values


def predict_quantiles(
    family: Family,
    mean: Array,
    mean_variance: Array,
    dispersion: Scalar,
    family_params: Array,
    critical: Array,
) -> Array:
    is_builtin = type(family) is type(FAMILIES.get(family.name))
    if is_builtin and family.name == "gaussian":
        return mean + _SIGNS * critical * np.sqrt(mean_variance + dispersion)
    if not is_builtin or family.name not in predictive.FAMILY_NAMES:
        raise InputError(
            f"A prediction interval needs the quantiles of the response, which the {family.name} "
            f"{'loss' if family.is_robust else 'family'} does not give."
        )
    if isinstance(family, NegativeBinomial):
        dispersion = family_params[0] if family.theta is None else 1 / family.theta
    elif family.name == "poisson":
        dispersion = 0.0
    arguments = mean, mean_variance, dispersion, ndtr(-critical)
    return predictive.compute_predictive_limits(family.name, *arguments)


def invert_link(link: Link, eta: np.ndarray) -> np.ndarray:
    """Return the means and their derivatives in `eta`."""
    if link is LINKS["identity"]:
        return np.stack([eta, np.ones(len(eta))])
    padded = np.resize(eta, hardware.round_up_rows(len(eta)))
    return np.asarray(run_program(bind_static(_differentiate_inverse, link), padded))[:, : len(eta)]


def _differentiate_inverse(link: Link, eta: Array) -> tuple[Array, Array]:
    return differentiate_elementwise(link.inverse, eta)
