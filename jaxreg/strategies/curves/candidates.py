"""Candidate values for a curve's parameters, spread over the scales that the data suggest."""

from functools import cache

import numpy as np

from jaxreg.arrays import xp
from jaxreg.arrays.types import Array
from jaxreg.core.dataset import Dataset
from jaxreg.core.problem import Problem
from jaxreg.solvers.interfaces import SolverOptions
from jaxreg.strategies.curves.problems import get_curve, get_data_columns

# A rate is about 1/x, an exponent about 1, a location or width about x.
_POWERS_OF_X = np.array([0, -1, 1] * 6 + [-2, 2, -2, -3])


def generate_candidates(
    problem: Problem, count: int, size: int, bounds: SolverOptions, has_amplitude: bool
) -> Array:
    """Return `count` rows of `size` parameters, from fixed draws, so that a fit is deterministic.

    The units of the response matter little if the curve `has_amplitude`: a linear parameter.
    """
    kind, x_draw, decade, sign, quantile, column_draw, y_draw = _draw_hypercubes(count, size)
    low, high, min_size, observed_x = _describe_predictors(problem, quantile, column_draw)
    max_size, is_counted = xp.maximum(xp.abs(low), xp.abs(high)), problem.dataset.counts > 0
    x_scale = xp.where((kind < 0.75) | (high == low), max_size, high - low)
    # Doses spread over many decades, and so may their scale.
    x_scale = xp.where(kind > 0.85, max_size * (min_size / max_size) ** quantile, x_scale)
    y_scale = xp.max(xp.where(is_counted, xp.abs(problem.dataset.y), 0))
    fraction = 0.04 if has_amplitude else 0.25
    y_power = np.where(y_draw < fraction, 1, np.where(y_draw > 1 - fraction, -1, 0))
    x_power = _POWERS_OF_X[(x_draw * len(_POWERS_OF_X)).astype(int)]
    log_scale = x_power * _log_or_zero(x_scale) + y_power * _log_or_zero(y_scale)
    values: Array = np.where(sign < 0.75, 1, -1) * xp.exp(log_scale + (decade - 0.5) * np.log(1e3))
    values = xp.where(kind < 0.1, low + quantile * (high - low), values)
    values = xp.where((kind >= 0.1) & (kind < 0.2), observed_x * (1 + (decade - 0.5) / 4), values)
    if get_curve(problem).function.periodic:  # frequencies that the rows can resolve, and phases
        nyquist_rate = np.pi * xp.sum(is_counted) / (high - low)
        values = xp.where((kind >= 0.2) & (kind < 0.5), quantile * nyquist_rate, values)
        values = xp.where((kind >= 0.5) & (kind < 0.75), quantile * 2 * np.pi, values)
    if problem.traits.is_likelihood:
        values = _insert_moments(problem.dataset, values)
    return _move_within_bounds(values, decade, bounds)


def draw_mutation_mask(count: int, size: int, linear: tuple[int, ...]) -> np.ndarray:
    """Return, for each candidate, a mask of two or three nonlinear parameters to redraw."""
    keys = np.random.default_rng(1).random((count, size)) + np.isin(np.arange(size), linear)
    return keys.argsort(axis=1).argsort(axis=1) < 2 + (np.arange(count)[:, None] % 3 == 0)


def _insert_moments(dataset: Dataset, values: Array) -> Array:
    """A density has no amplitude to solve for, and most points lie outside its domain. So half of
    the candidates consist mostly of typical effects, probabilities, locations and scales."""
    weights = dataset.counts / xp.sum(dataset.counts)
    y = xp.where(weights > 0, dataset.y, 0)
    mean = weights @ y
    deviation = xp.sqrt(weights @ (y - mean) ** 2)
    logs = _log_or_zero(xp.stack([mean, deviation]))
    typical = xp.stack([0.0, 0.5, 1.0, deviation, mean, *logs, mean - deviation, mean + deviation])
    (count, size), generator = values.shape, np.random.default_rng(2)
    choices = generator.choice(9, (count, size), p=np.array([7, 3, 3, 5, 3, 1, 1, 1, 1]) / 25)
    is_replaced = (generator.random((count, size)) < 0.8) & (np.arange(count)[:, None] % 2 == 0)
    choices[:8:2], is_replaced[:8:2] = np.arange(4)[:, None], True
    # All zeros except for one scale, which is usually the last parameter.
    for row, j in zip(range(8, count // 2, 2), reversed(range(size)), strict=False):
        choices[row], is_replaced[row] = 3 * (np.arange(size) == j), True
    return xp.where(is_replaced, typical[choices], values)


@cache
def _draw_hypercubes(count: int, size: int) -> np.ndarray:
    """Return seven Latin hypercube samples."""
    ordered = np.broadcast_to((np.arange(count)[:, None] + 0.5) / count, (7, count, size))
    return np.random.default_rng(0).permuted(ordered, axis=1)


def _describe_predictors(problem: Problem, row_draw: Array, column_draw: Array) -> tuple:
    """Return, for each draw, a predictor's range, smallest nonzero size, and value in one row."""
    x = xp.column_stack([column.reshape(len(column), -1) for column in get_data_columns(problem)])
    is_counted = (problem.dataset.counts > 0)[:, None]
    column = (column_draw * x.shape[1]).astype(int)
    low = xp.min(x, 0, where=is_counted, initial=xp.inf)
    high = xp.max(x, 0, where=is_counted, initial=-xp.inf)
    min_size = xp.min(xp.abs(x), 0, where=is_counted & (x != 0), initial=xp.inf)
    ranks = xp.cumsum(is_counted[:, 0])
    rows = xp.searchsorted(ranks, (np.arange(16) + 0.5) / 16 * ranks[-1], method="compare_all")
    return low[column], high[column], min_size[column], x[rows][(row_draw * 16).astype(int), column]


def _log_or_zero(value: Array) -> Array:
    return xp.log(xp.where((value > 0) & (value < xp.inf), value, 1))


def _move_within_bounds(values: Array, uniforms: np.ndarray, bounds: SolverOptions) -> Array:
    """Reflect values into a half-line, and spread those outside an interval over it."""
    if (lower := bounds.lower) is None or (upper := bounds.upper) is None:
        return values
    reflected = xp.where(values < lower, lower + xp.abs(values), upper - xp.abs(values))
    replaced = xp.where(upper - lower < xp.inf, lower + uniforms * (upper - lower), reflected)
    return xp.where((values < lower) | (values > upper), replaced, values)
