"""Inverse prediction and effective doses. `targets` have the shape (curves, values)."""

from collections.abc import Callable
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from jaxreg.inference.curve_scan import NODE_COUNT, CurveFunction, CurveScan, find_roots
from jaxreg.inference.wald import compute_critical_value
from jaxreg.solvers.transforms import IDENTITY, LOG, add_margins

_STENCIL_OFFSETS, _STENCIL_WEIGHTS = np.array([-2, -1, 1, 2]), np.array([1, -8, 8, -1]) / 12


class Outcome(IntEnum):
    SOLVED = 0
    UNREACHED = 1  # the curve never takes the value
    AMBIGUOUS = 2  # it takes the value more than once
    NO_SPAN = 3  # it lacks an asymptote, or has the same value at both ends
    UNDETERMINED = 4  # the dose depends on a parameter that is divergent or unidentified


class Inversion(NamedTuple):
    estimate: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    outcome: np.ndarray


@np.errstate(all="ignore")
def invert_intervals(
    scan: CurveScan, compute_limits: CurveFunction, targets: np.ndarray, is_linear: bool
) -> Inversion:
    """Return the x at which the mean is each target, and the range around it over which the
    interval from `compute_limits`, with the shape (2, curves, points), contains the target.

    If `is_linear` in the parameters, the set of such x is exact. Where it then consists of two
    half-lines, as Fieller's can, the range is the whole domain.
    """
    estimate, cells, outcome = _solve_means(scan, targets, scan.create_mask(*scan.branch_ends))
    nearest = _find_nearest_nodes(scan, targets) if outcome.any() else cells
    is_solved = outcome == Outcome.SOLVED
    # Each array now holds the left sides, followed by the right sides.
    origins = np.tile(np.where(is_solved, estimate, scan.get_nodes(nearest)), 2)
    starts = np.hstack([np.where(is_solved, cells + 1 - side, nearest) for side in (0, 1)])
    outward, doubled = np.repeat([-1, 1], targets.shape[1]), np.tile(targets, 2)
    ends, domain = (np.where(outward < 0, *pair) for pair in (scan.ends, scan.limits))

    def compute_excess(x: np.ndarray) -> np.ndarray:
        lower, upper = compute_limits(x)
        excess = np.maximum(lower - doubled, doubled - upper)
        return np.where(excess == 0, -1e-300, excess)  # the limits of counts are step functions

    origins = np.where(np.isnan(origins), scan.get_nodes(scan.center), origins)
    lower, upper = compute_limits(origins)
    slack = 1e-9 * abs(doubled) * np.tile(is_solved, 2)
    is_inside = (lower - slack <= doubled) & (doubled <= upper + slack)
    is_inside &= np.tile(outcome != Outcome.AMBIGUOUS, 2) & scan.is_defined
    inner, outer, is_open = origins, origins, is_inside.copy()
    distance, max_distances = 0, outward * (ends - starts)  # in nodes
    near = far = np.zeros_like(starts)  # those distances of `inner` and `outer`
    while (is_active := is_open & (distance < max_distances)).any():
        distance = max(distance + 1, int(1.5 * distance))
        indices = starts + outward * np.minimum(distance, max_distances)
        outer = np.where(is_active, scan.get_nodes(indices), outer)
        is_open &= ~(is_active & (compute_excess(outer) > 0))  # a NaN is due to overflow
        inner = np.where(is_open, outer, inner)
        far = np.where(is_active, np.minimum(distance, max_distances), far)
        near = np.where(is_open, far, near)
    # Root finding would not converge in a bracket of many decades, so bisect it on the nodes first.
    while (is_active := (far - near > 1) & (abs(outer) > 1e6 * abs(inner))).any():
        x = np.where(
            is_active, scan.get_nodes(starts + outward * (middle := (near + far) // 2)), inner
        )
        is_outside = is_active & (compute_excess(x) > 0)
        outer, far = np.where(is_outside, x, outer), np.where(is_outside, middle, far)
        is_active &= ~is_outside
        inner, near = np.where(is_active, x, inner), np.where(is_active, middle, near)
    limits = np.where(
        is_open, domain, find_roots(compute_excess, inner, outer, is_inside & ~is_open)
    )
    if is_linear and is_open.any():
        includes_end = ~(compute_excess(scan.get_nodes(ends)) > 0)
        is_opposite_open = np.roll(is_open, targets.shape[1], axis=1)
        limits = np.where(is_opposite_open & includes_end, domain, limits)
    lower, upper = np.split(limits, 2, axis=1)
    return Inversion(estimate, lower, upper, outcome)


@np.errstate(all="ignore")
def compute_effective_doses(
    scan: CurveScan,
    compute_gradients: CurveFunction,
    propagate: Callable[[np.ndarray], tuple[np.ndarray, ...]],
    fractions: np.ndarray,
    level: float,
) -> Inversion:
    """Return the x at `fractions` of the change in the mean from one end to the other.

    The interval is Wald's, in log(x) if the curve begins at zero. `compute_gradients` adds an axis
    of parameters, and `propagate` turns gradients into standard errors, degrees of freedom, and a
    mask of the inestimable functions.
    """
    ends, has_span, is_dose = _find_span(scan)
    first, last = (scan.get_means(end) for end in ends)
    targets = np.where(has_span, first + fractions * (last - first), np.nan)
    estimate, cells, outcome = _solve_means(scan, targets, scan.create_mask(*ends), False)
    x = np.where(outcome == Outcome.SOLVED, estimate, scan.get_nodes(scan.center))
    # Adjacent nodes may nearly coincide, so the step is from those beyond them.
    step = 1e-4 * (scan.get_nodes(cells + 2) - scan.get_nodes(cells - 1))
    step = np.where(is_dose, np.minimum(step, 1e-3 * x), step)
    stencil = (x[..., None] + step[..., None] * _STENCIL_OFFSETS).clip(*scan.bounds[..., None])
    slopes = scan.compute_means(stencil.reshape(len(x), -1)).reshape(stencil.shape)
    slopes = slopes @ _STENCIL_WEIGHTS / (stencil @ _STENCIL_WEIGHTS)

    # Differentiate mean(x) = (1 − fraction)·first + fraction·last implicitly.
    gradients = compute_gradients(np.hstack([x, *map(scan.get_nodes, ends)]))
    weights = fractions[..., None]
    shifts = (1 - weights) * gradients[:, -2:-1] + weights * gradients[:, -1:] - gradients[:, :-2]
    stderr, df, is_inestimable = propagate(shifts / slopes[..., None])
    # A curve that jumps at zero has a root there, where all its gradients vanish.
    is_inestimable = is_inestimable | (is_dose & (scan.get_nodes(cells) == 0) & (estimate < 1e-90))
    outcome = np.where(is_inestimable & (outcome == Outcome.SOLVED), Outcome.UNDETERMINED, outcome)
    estimate = np.where(is_inestimable, np.nan, estimate)
    margin, codes = compute_critical_value(level, df) * stderr, np.where(is_dose, LOG, IDENTITY)
    lower, upper = (add_margins(estimate, sign * margin, codes) for sign in (-1, 1))
    has_no_span = ~has_span & scan.is_defined
    return Inversion(estimate, lower, upper, np.where(has_no_span, Outcome.NO_SPAN, outcome))


def _solve_means(
    scan: CurveScan, targets: np.ndarray, mask: np.ndarray, prefers_dense: bool = True
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the solutions among the nodes in `mask`, the index of the node left of each, and the
    `Outcome`. If `prefers_dense`, a solution within the data's range excludes those beyond it."""
    is_above = scan.means[:, None] > targets[..., None]
    crossings = (is_above[..., 1:] != is_above[..., :-1]) & (mask[:, 1:] & mask[:, :-1])[:, None]
    if prefers_dense:
        dense = crossings & (scan.dense_mask[:, 1:] & scan.dense_mask[:, :-1])[:, None]
        crossings = np.where(dense.any(axis=2, keepdims=True), dense, crossings)
    counts, cells = np.count_nonzero(crossings, axis=2), crossings.argmax(axis=2)
    outcome = np.select([counts == 0, counts > 1], [Outcome.UNREACHED, Outcome.AMBIGUOUS])
    brackets = scan.get_nodes(cells), scan.get_nodes(cells + 1)
    estimate = find_roots(lambda x: scan.compute_means(x) - targets, *brackets, counts == 1)
    return estimate, cells, outcome


def _find_nearest_nodes(scan: CurveScan, targets: np.ndarray) -> np.ndarray:
    """Return the index of the highest or the lowest mean, for targets beyond all of them."""
    means = np.where(scan.create_mask(*scan.branch_ends), scan.means, np.nan)
    center = scan.get_means(scan.center)
    highest, lowest = (
        _find_onset(scan, means, reduce(means, axis=1, keepdims=True), 1e-9)
        for reduce in (np.fmax.reduce, np.fmin.reduce)
    )
    return np.where(targets > center, highest, lowest)


def _find_onset(
    scan: CurveScan, means: np.ndarray, value: np.ndarray, tolerance: float
) -> np.ndarray:
    """Return the innermost index where `means` equal `value`, as gradients overflow further out."""
    is_equal = abs(means - value) <= tolerance * abs(value - scan.get_means(scan.center))
    return np.where(is_equal, abs(scan.indices - scan.center), NODE_COUNT).argmin(axis=1)[:, None]


def _find_span(scan: CurveScan) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the indices of the curve's ends, whether they exist, and whether the left is at zero.

    An end is a finite bound or else an asymptote. Without one on the left, doses begin at zero.
    """
    (first, last), (left_bound, right_bound) = scan.branch_ends, np.isfinite(scan.bounds)
    has_right = right_bound | (last == scan.ends[1]) & scan.has_plateau(last, -1)
    has_left = left_bound | (first == scan.ends[0]) & scan.has_plateau(first, 1)
    has_left &= left_bound | (scan.limits[0] != 0)
    zero = np.maximum((scan.nodes < 0).sum(axis=1, keepdims=True), first)
    is_dose = ~has_left & ~(scan.dense_mask & (scan.nodes < 0)).any(axis=1, keepdims=True)
    is_dose &= (scan.get_nodes(zero) == 0) | (zero == scan.ends[0]) & scan.has_plateau(zero, 1)
    first = np.where(is_dose, zero, first)
    means = np.where(scan.create_mask(first, last), scan.means, np.nan)
    values = scan.get_means(first), scan.get_means(last)
    variation = np.fmax.reduce(abs(means - values[0]), axis=1, keepdims=True)
    has_span = (has_left | is_dose) & has_right & (abs(values[1] - values[0]) > 1e-6 * variation)
    ends = [
        np.where(is_bound, end, _find_onset(scan, means, value, 1e-13))
        for end, value, is_bound in zip(
            (first, last), values, (left_bound, right_bound), strict=True
        )
    ]
    return np.stack(ends), has_span & scan.is_defined, is_dose | (scan.bounds[0] >= 0)
