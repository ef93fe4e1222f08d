"""Start values for generalized linear models."""

import math

from jaxreg import linalg
from jaxreg.arrays import xp
from jaxreg.arrays.types import Array
from jaxreg.families.family import Family
from jaxreg.regression.base import FamilyProblem
from jaxreg.regression.predictors import LinearPredictor

_MAX_SCORING_COLUMNS = 1000  # the Gram matrix of more would cost as much as a whole fit


def compute_initial_params(problem: FamilyProblem, coefficients: Array | None) -> Array:
    """Return the coefficients, then the family's shape as estimated from the residuals."""
    if coefficients is None:
        coefficients = _compute_scoring_start(problem)
    if not problem.family.auxiliary_count:
        return coefficients
    dataset, eta = problem.dataset, problem.predictor.evaluate(coefficients)
    rows = problem.create_rows(eta, xp.zeros(problem.auxiliary_count))
    counts = dataset.replace(weights=None).apply_weights(xp.ones(dataset.row_count))
    return xp.append(coefficients, problem.family.compute_initial_shape(rows, counts))


def compute_constant_start(problem: FamilyProblem) -> Array:
    """Return the intercept that gives about the mean response, and zero for other coefficients."""
    predictor, dataset = problem.predictor, problem.dataset
    assert isinstance(predictor, LinearPredictor)
    total = xp.sum(dataset.apply_weights(xp.ones(dataset.row_count)))
    mean = xp.sum(dataset.apply_weights(dataset.y)) / total
    level = problem.link.function(shrink_from_edges(problem.family, mean, total))
    level -= xp.sum(dataset.apply_weights(problem.offset)) / total
    zeros = xp.zeros(predictor.column_count)
    return zeros.at[0].set(xp.where(xp.isfinite(level), level, 0)) if predictor.intercept else zeros


def shrink_from_edges(family: Family, y: Array, weights: Array) -> Array:
    """Move `y` off the ends of the family's support, where the link may be infinite."""
    low, high = family.support
    if not family.has_edges:
        return y
    if math.isinf(high):
        return y + 0.1 / weights
    return (weights * y + (low + high) / 2) / (weights + 1)


def _compute_scoring_start(problem: FamilyProblem) -> Array:
    """Return one Fisher scoring step from mean = y, or the constant model if that fits better."""
    predictor, link, fixed_values = problem.predictor, problem.link, problem.fixed_values
    assert isinstance(predictor, LinearPredictor)
    size = predictor.column_count
    if problem.family.is_least_squares(link):  # the first Newton step gives the solution
        return xp.zeros(size)

    constant = compute_constant_start(problem)
    if link.limits == (0, 1) and problem.dataset.weights is None and predictor.offset is None:
        return constant  # a single binary response carries too little information to improve on it
    if size > _MAX_SCORING_COLUMNS and predictor.intercept and fixed_values is None:
        return constant

    design, working = predictor.compute_jacobian(None), problem.to_least_squares().dataset
    weights, target = working.apply_weights(xp.ones(working.row_count)), working.y - problem.offset
    gram, products = design.compute_gram(weights), design.rmatvec(weights * target)
    if fixed_values is None:
        scored = linalg.solve_normal_equations(gram, products, 1e-5)
    else:
        free_mask = xp.isnan(fixed_values := fixed_values[:size])
        free_gram = gram * free_mask * free_mask[:, None]
        scored = linalg.solve_normal_equations(free_gram, products, 1e-5)
        scored, constant = (xp.where(free_mask, free, fixed_values) for free in (scored, constant))

    def compute_deviance(coefficients: Array) -> Array:
        value = problem.compute_deviance(xp.append(coefficients, xp.zeros(problem.auxiliary_count)))
        return xp.where(xp.isnan(value), xp.inf, value)

    return xp.where(compute_deviance(scored) <= compute_deviance(constant), scored, constant)
