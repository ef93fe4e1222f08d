"""Choosing among equal optima, such as two exponentials swapped or a width's two signs."""

from functools import cache
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from jaxreg.arrays import xp
from jaxreg.arrays.types import Array, Scalar
from jaxreg.core.problem import Problem
from jaxreg.regression.problem import RegressionProblem
from jaxreg.runtime.lanes import is_any_lane_set
from jaxreg.strategies.curves.point_maps import map_points
from jaxreg.strategies.curves.problems import get_curve, sum_squares_about_mean, to_least_squares

MAX_RELABELLED_PARAMS = 8  # nonlinear ones
# Sums of squared changes of a curve, relative to its sum of squares about its mean.
_MAX_REFLECTION_ERROR = 0.25
_REVERSAL_RANGE = (2, 50)  # a location near zero changes it less, and a rate of decay more


class _ImageSearch(NamedTuple):
    point: Array  # the best labelling so far
    images: Array
    errors: Array  # of the images; zero for one with the same curve
    has_moved: Scalar = True
    rounds: Scalar = 0


def relabel_params(linear: tuple[int, ...], problem: Problem, arguments: tuple) -> Array:
    """Return the image of `point` with the lowest `compute_label_cost` and the same curve.

    An image swaps nonlinear parameters or changes their signs, and solves for the `linear` ones.
    """
    has_images = 0 < len(arguments[0]) - len(linear) <= MAX_RELABELLED_PARAMS
    return _search_images(linear, problem, arguments)[0].point if has_images else arguments[0]


def compare_images(
    linear: tuple[int, ...], problem: Problem, arguments: tuple
) -> tuple[Array, Array]:
    """Return the result of `relabel_params`, and its reflection, which is NaN if it has none.

    A reflection is an image in which the sign of a parameter without a start value reverses the
    curve, and the `linear` parameters nearly restore it. An asymmetric sigmoid has one, with its
    two bends exchanged, and a second optimum near it.
    """
    point, reference, _ = arguments
    reflection = xp.full(len(point), xp.nan, float)
    nonlinear = tuple(j for j in range(len(point)) if j not in linear)
    if not (linear and 0 < len(nonlinear) <= MAX_RELABELLED_PARAMS):
        return relabel_params(linear, problem, arguments), reflection
    (point, images, errors, *_), target = _search_images(linear, problem, arguments)
    signs, min_error = _list_symmetries(nonlinear, len(point))[1], _MAX_REFLECTION_ERROR
    weights = target.dataset.apply_weights(xp.ones_like(target.dataset.y))
    variation = sum_squares_about_mean(target.dataset.y, weights) / 2  # as the objective has it
    for row, index in zip(np.flatnonzero((signs < 0).sum(axis=1) == 1), nonlinear, strict=True):
        error = errors[row] / variation
        change = target.compute_objective(point * signs[row]) / variation
        is_reversed = (change > _REVERSAL_RANGE[0]) & (change < _REVERSAL_RANGE[1])
        is_closer = is_reversed & (error > 0) & (error < min_error) & xp.isnan(reference[index])
        reflection = xp.where(is_closer, images[row], reflection)
        min_error = xp.where(is_closer, error, min_error)
    return point, reflection


def _search_images(
    linear: tuple[int, ...], problem: Problem, arguments: tuple
) -> tuple[_ImageSearch, RegressionProblem]:
    """Return the last state of the search, and the problem whose objective gives its errors."""
    point, reference, bounds = arguments
    is_nonlinear = ~np.isin(np.arange(len(point)), linear)
    orders, signs = _list_symmetries(tuple(np.flatnonzero(is_nonlinear)), len(point))
    squares, is_periodic = to_least_squares(problem), get_curve(problem).function.periodic
    target = squares.with_dataset(y=squares.predictor.evaluate(point))
    magnitude = target.compute_convergence_scale().magnitude
    tolerance = 1e-9 * squares.compute_objective(point) + 1e-22 * magnitude

    def compute_cost(points: Array, current: Array) -> Array:
        """A phase is shifted by π to make its amplitude positive."""
        negative_count = xp.sum((points < 0) & ~is_nonlinear & xp.isnan(reference), axis=-1)
        cost = compute_label_cost(points, current, is_nonlinear, reference, xp)
        return cost + 0.005 * is_periodic * negative_count

    def project_image(image: Array) -> tuple[Array, Array]:
        """Return it with the linear parameters solved for, and its distance from the curve."""
        image = target.project_params(image, linear)
        is_feasible = xp.all(bounds.clip(image) == image)
        return image, xp.where(is_feasible, target.compute_objective(image), xp.inf)

    def improve_point(search: _ImageSearch) -> _ImageSearch:
        point = search.point
        images = point[orders] * signs
        if is_periodic:
            masks = np.eye(len(point), dtype=bool)[is_nonlinear]
            phases = [(point + shift) % (2 * np.pi) for shift in (0, np.pi)]
            images = xp.concatenate([images, *(xp.where(masks, phase, point) for phase in phases)])
        max_cost, needed_mask = compute_cost(point, point) - 1e-9, None
        if not is_periodic:  # then solving changes a cost only through a linear parameter's start
            has_linear_start = xp.any(xp.isfinite(reference) & ~is_nonlinear)
            is_reflection = (signs < 0).sum(axis=1) == 1
            needed_mask = (
                (compute_cost(images, point) < max_cost) | has_linear_start | is_reflection
            )
        images, errors = map_points(project_image, images, needed_mask=needed_mask)
        errors = errors if needed_mask is None else xp.where(needed_mask, errors, xp.inf)
        errors = xp.where(errors <= tolerance, 0, errors)
        costs = xp.where(errors == 0, compute_cost(images, point), xp.inf)
        is_better = costs.min() < max_cost
        point = xp.select_tree(is_better, images[costs.argmin()], point)
        return _ImageSearch(point, images, errors, is_any_lane_set(is_better), search.rounds + 1)

    image_count = len(orders) + 2 * is_periodic * int(is_nonlinear.sum())
    initial = _ImageSearch(point, xp.zeros((image_count, len(point))), xp.zeros(image_count))
    final = xp.while_loop(lambda s: s.has_moved & (s.rounds < 8), improve_point, initial)
    return final, target


def compute_label_cost(
    points: Array, current: Scalar, is_nonlinear: np.ndarray, reference: Array, xp: Any
) -> Array:
    """Return the distance of `points` from `reference`, the user's start, on a log scale.

    Where the reference is NaN, the cost favours positive parameters, and smaller ones first.
    """
    has_reference = xp.isfinite(reference) & (reference != 0)
    log_ratio = xp.log(xp.maximum(xp.abs(points / reference), 1e-300))
    distance = xp.where(has_reference, log_ratio**2 + 10 * (points * reference < 0), 0)
    if not is_nonlinear.any():
        return xp.sum(distance, axis=-1)
    size = xp.tanh(xp.round(xp.arcsinh(10 * points / xp.abs(current)), 3) / 10)
    convention = (points < 0) + xp.nan_to_num(size) * 0.25 ** np.cumsum(is_nonlinear)
    return xp.sum(distance + xp.where(is_nonlinear & ~has_reference, 1e-2 * convention, 0), axis=-1)


@cache
def _list_symmetries(nonlinear: tuple[int, ...], size: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the orders and signs for one or two swaps, and for one or two changes of sign."""
    pairs = list(combinations(nonlinear, 2))
    swaps = [[pair] for pair in pairs]
    swaps += [[a, b] for a, b in combinations(pairs, 2) if not set(a) & set(b)]
    flips = [(j,) for j in nonlinear] + pairs
    orders = np.tile(np.arange(size), (len(swaps) + len(flips), 1))
    signs = np.ones(orders.shape)
    for order, swapped_pairs in zip(orders, swaps, strict=False):
        for a, b in swapped_pairs:
            order[[a, b]] = b, a
    for sign, flipped in zip(signs[len(swaps) :], flips, strict=True):
        sign[list(flipped)] = -1
    return orders, signs
