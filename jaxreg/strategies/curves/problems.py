"""What the search needs beyond the `Problem` interface, of a regression or of a density."""

from typing import Protocol, cast

from jaxreg.arrays import xp
from jaxreg.arrays.types import Array
from jaxreg.core.problem import Problem
from jaxreg.regression.predictors import NonlinearPredictor
from jaxreg.regression.problem import RegressionProblem


class _CurveProblem(Protocol):
    predictor: NonlinearPredictor
    response_count: int  # only of a density, whose first columns are its responses

    def to_least_squares(self) -> RegressionProblem: ...


def get_curve(problem: Problem) -> NonlinearPredictor:
    """Return the mean function or the log-density, bound to the problem's columns."""
    return cast(_CurveProblem, problem).predictor


def to_least_squares(problem: Problem) -> RegressionProblem:
    """Return a weighted least-squares problem with the same curve."""
    return cast(_CurveProblem, problem).to_least_squares()


def get_predictor_columns(problem: Problem) -> tuple[Array, ...]:
    """Return the curve's columns, except for the responses of a density."""
    first = cast(_CurveProblem, problem).response_count if problem.traits.is_likelihood else 0
    return get_data_columns(problem)[first:]


def get_data_columns(problem: Problem) -> tuple[Array, ...]:
    """Return the curve's columns, except for one that selects among several components."""
    return get_curve(problem).columns[problem.dataset.components is not None :]


def sum_squares_about_mean(values: Array, weights: Array) -> Array:
    """Rows of zero weight may hold NaN."""
    values = xp.where(weights > 0, values, 0)
    return xp.sum(weights * (values - xp.sum(weights * values) / xp.sum(weights)) ** 2)
