"""The frequencies of a periodic curve, whatever the units and the form of its parameters."""

from dataclasses import replace

import numpy as np

from jaxreg.arrays import xp
from jaxreg.arrays.types import Array, Scalar
from jaxreg.backends.solve_task import SolveResult
from jaxreg.core.problem import Problem
from jaxreg.regression.predictors import NonlinearPredictor
from jaxreg.strategies.curves.features import compute_ranges
from jaxreg.strategies.curves.problems import get_curve, to_least_squares
from jaxreg.tracing.operands import collect_phases
from jaxreg.tracing.staging import traced


def has_frequencies(problem: Problem) -> bool:
    """Return True for a row-wise periodic mean function whose first predictor is a real vector."""
    function = get_curve(problem).function
    if problem.traits.is_likelihood or not (function.periodic and function.rowwise):
        return False
    return bool(function.column_types[0] == ((), "float64"))


def assign_frequencies(problem: Problem, points: Array, rate: Scalar) -> Array:
    """Give half of `points` the angular `rate`, or if that is NaN, any that the rows resolve."""
    low, high = compute_ranges(problem)[:, 0]
    extent, draws = high - low, np.random.default_rng(4).random(points[::2].shape)
    nyquist_rate = np.pi * xp.sum(problem.dataset.counts > 0) / extent
    rates = xp.where(xp.isnan(rate), draws * nyquist_rate, rate + (draws - 0.5) * np.pi / extent)

    def assign_rates(point: Array, rates: Array) -> Array:
        steps, powers = _measure_phase_steps(problem, point, extent)
        return xp.where(steps < xp.inf, point * (rates * extent / steps) ** (1 / powers), point)

    return points.at[::2].set(xp.vmap(assign_rates)(points[::2], rates))


def fold_aliases(linear: tuple[int, ...], problem: Problem, arguments: tuple) -> Array:
    """Return a start with the `is_free` frequencies below the Nyquist limit, or `point` itself."""
    point, is_free = arguments
    if not has_frequencies(problem):
        return point
    squares = to_least_squares(problem)
    x = xp.sort(xp.where(squares.dataset.counts > 0, get_curve(squares).columns[0], xp.inf))
    gaps = xp.diff(x)
    is_gap = (gaps > 1e-12 * xp.abs(x[1:])) & (gaps < xp.inf)
    spacing = xp.sort(xp.where(is_gap, gaps, xp.inf))[is_gap.sum() // 2]
    steps, powers = _measure_phase_steps(squares, point, spacing)
    is_aliased = is_free & (steps > np.pi * (1 + 1e-6)) & (steps < xp.inf)
    ratios = xp.abs((steps + np.pi) % (2 * np.pi) - np.pi) / steps
    folded = xp.where(is_aliased, point * ratios ** (1 / powers), point)
    # Folding also changes the phases, which are among the other parameters.
    is_shifted = np.eye(len(point), dtype=bool) & ~(steps < xp.inf)
    shifted = [xp.where(is_shifted, shift, folded) for shift in np.arange(1, 7) * np.pi / 3]
    starts = xp.concatenate([folded[None], xp.where(is_shifted, -folded, folded), *shifted])
    starts = xp.vmap(lambda start: squares.project_params(start, linear))(starts)
    objectives = xp.nan_to_num(xp.vmap(squares.compute_objective)(starts), nan=xp.inf)
    return xp.where(is_aliased.any(), starts[objectives.argmin()], point)


def fits_as_well(folded: SolveResult, alias: SolveResult) -> Array:
    """On a nearly regular grid an alias can fit better, but not by three standard errors."""
    return folded.objective <= alias.objective + 4.5 * alias.dispersion + alias.resolution


def _measure_phase_steps(problem: Problem, point: Array, spacing: Array) -> tuple[Array, Array]:
    """For each parameter, return the step over `spacing` of the slowest phase that it scales, or
    infinity, and the power of the parameter in that step."""
    first, curve = xp.argmax(problem.dataset.counts > 0), get_curve(problem)
    x, *others = (xp.stack([column[first]] * 2) for column in curve.columns)
    curve = replace(curve, columns=(x + np.arange(2) * spacing, *others))
    doubled = point * (1 + np.eye(len(point) + 1, len(point), -1))
    steps = xp.abs(xp.vmap(lambda params: _compute_phase_steps(curve, params))(doubled))
    powers = xp.log2(steps[1:] / steps[0])
    scaled_steps = xp.where(xp.isfinite(powers) & (xp.abs(powers) > 0.4), steps[0], xp.inf)
    is_slowest = scaled_steps.argmin(axis=1)[:, None] == np.arange(steps.shape[1])
    return scaled_steps.min(axis=1), xp.sum(xp.where(is_slowest, powers, 0), axis=1)


@traced
def _compute_phase_steps(curve: NonlinearPredictor, point: Array) -> Array:
    """Return the change of each phase between the curve's two rows."""
    phases = collect_phases(curve.evaluate, point)
    steps = [(phase[1] - phase[0]).ravel() for phase in phases if np.shape(phase)[:1] == (2,)]
    return xp.concatenate([xp.zeros(1), *steps])
