"""The stages of the search for a sum's components: adding them one by one, and relocating them.

Each takes the `ComponentLayout`, a problem, and a tuple of arguments. `start` is the user's, with
NaN for the values to search for.
"""

from itertools import combinations
from typing import NamedTuple

import numpy as np

from jaxreg.arrays import xp
from jaxreg.arrays.types import Array
from jaxreg.core.problem import Problem
from jaxreg.regression.components import Component, ComponentLayout
from jaxreg.regression.guesses import Points
from jaxreg.solvers.interfaces import SolverOptions
from jaxreg.strategies.curves.candidates import generate_candidates
from jaxreg.strategies.curves.component_fit import ComponentFitter, ResidualPeaks

REMOVALS_PER_ROUND = 3
_MAX_SPLITS = 5  # of the peaks that remain after a removal
_FINALIST_COUNT = 6
_MIN_AMPLITUDE_SCORE = 5.0  # standard errors; a weaker peak may be fitting noise
_GOLDEN_RATIO = 0.6180339887


class Assessment(NamedTuple):
    point: Array
    squares: Array  # the weighted sum of squared residuals
    variance: Array  # of a residual; at least the rounding error of the responses
    has_misfit: Array  # a window of the residuals differs significantly from zero
    has_weak_peak: Array
    misfit_share: Array  # of the rows, in the most significant window
    row_count: Array


def build_components(layout: ComponentLayout, problem: Problem, arguments: tuple) -> Assessment:
    """Fit the background and the peaks that have a location, then add the other peaks in turn.

    The gaps between peaks can be fitted as dips, so all are first held to one sign: `polarity`
    times that of `_guess_sign`. A `polarity` of 0 leaves the signs free.
    """
    start, polarity, bounds = arguments
    fitter = ComponentFitter(layout, problem, bounds)
    peak_count, centre_masks = len(layout.peaks), fitter.centre_masks
    defaults = xp.where(fitter.is_linear, 0, fitter.factors)
    is_peak = np.ones(peak_count, bool)
    defaults = fitter.place_peaks(defaults, is_peak, fitter.low, fitter.extent / 20)
    point, free_mask = fitter.switch_off(xp.where(xp.isnan(start), defaults, start), is_peak)
    point = _place_backgrounds(fitter, point, free_mask, start)
    if not peak_count:
        return _assess_point(fitter, point)

    is_off = xp.any(xp.isnan(start) & centre_masks, axis=1)
    point = xp.where(xp.isnan(start) | ~centre_masks.any(axis=0), point, start)
    point, free_mask = fitter.switch_off(point, is_off)

    fitter.bounds = _restrict_signs(fitter, polarity * _guess_sign(fitter, point), start)

    def size_located_peaks(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        centres, widths = fitter.get_centres(point), fitter.extent / np.array([150, 50, 20, 8])
        points = xp.vmap(lambda width: fitter.place_peaks(point, ~is_off, centres, width))(widths)
        points = xp.where(xp.isnan(start), points, start)
        return fitter.refine_best(points, free_mask, 8)[0], xp.zeros((), bool)

    point = xp.while_loop(lambda carry: carry[1], size_located_peaks, (point, ~is_off.all()))[0]
    # A peak with narrow bounds goes first, before another takes its location.
    lower, upper = _get_centre_bounds(fitter)
    priorities = xp.minimum(upper, fitter.high) - xp.maximum(lower, fitter.low)

    def add_peak(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        point, is_off = carry
        selected = np.arange(peak_count) == xp.where(is_off, priorities, xp.inf).argmin()
        points = _propose_locations(fitter, point, is_off, selected, 1)
        free_mask = fitter.switch_off(point, is_off & ~selected)[1]
        return fitter.refine_best(points, free_mask, 5)[0], is_off & ~selected

    point = xp.while_loop(lambda carry: carry[1].any(), add_peak, (point, is_off))[0]
    return _assess_point(fitter, fitter.refine(point, np.ones(layout.size, bool), 10)[0])


def assess_components(layout: ComponentLayout, problem: Problem, arguments: tuple) -> Assessment:
    """Refine a point on the rows of `problem`, and assess the result."""
    point, bounds = arguments
    fitter = ComponentFitter(layout, problem, bounds)
    return _assess_point(fitter, fitter.refine(point, np.ones(layout.size, bool), 3)[0])


def relocate_peaks(layout: ComponentLayout, problem: Problem, arguments: tuple) -> Assessment:
    """Return the best of the point and its neighbours, in which one peak is removed and added
    elsewhere, two unlike peaks change locations, or the background is placed again.

    The least important peaks are removed first, and the next ones after each `failure_count`.
    Unless `polarity` is 0, amplitudes keep their common sign.
    """
    point, start, failure_count, polarity, bounds = arguments
    fitter, peak_count = ComponentFitter(layout, problem, bounds), len(layout.peaks)
    all_free, identity = np.ones(layout.size, bool), np.eye(peak_count, dtype=bool)
    sign = xp.sign(xp.sum(xp.where(fitter.amplitude_masks.any(axis=0), xp.sign(point), 0)))
    fitter.bounds = _restrict_signs(fitter, xp.abs(polarity) * sign, start)

    def remove_peak(selected: Array) -> tuple[Array, Array]:
        return fitter.refine(*fitter.switch_off(point, selected), 6)

    reduced, squares = xp.vmap(remove_peak)(identity)
    # A peak that is still at the user's start stays there.
    offsets = xp.abs(fitter.get_centres(point) - fitter.get_centres(start))
    is_held = (offsets < fitter.get_widths(point)) & fitter.centre_masks.any(axis=1)
    is_held &= (squares - fitter.evaluate(point).squares) * fitter.row_count > 25 * squares
    ranks = failure_count * REMOVALS_PER_ROUND + np.arange(min(REMOVALS_PER_ROUND, peak_count))
    removed = xp.argsort(xp.where(is_held, xp.inf, squares))[ranks % peak_count]

    def reinsert_peak(index: Array) -> Array:
        selected, base = np.arange(peak_count) == index, reduced[index]
        shares = (np.arange(3) / 3 + (failure_count * peak_count + index) * _GOLDEN_RATIO) % 1
        lower, upper = (end[index] for end in _get_centre_bounds(fitter))
        lower, upper = xp.maximum(lower, fitter.low), xp.minimum(upper, fitter.high)
        width = fitter.get_widths(point).mean()
        place = xp.vmap(lambda centre: fitter.place_peaks(base, selected, centre, width))
        proposals = _propose_locations(fitter, base, selected, selected, _MAX_SPLITS)
        points = xp.concatenate([proposals, place(lower + shares * (upper - lower))])
        return xp.where(is_held[index], point, points)

    candidates = [xp.vmap(reinsert_peak)(removed).reshape(-1, layout.size)]
    candidates += [_swap_peaks(fitter, point, *pair)[None] for pair in list_unlike_pairs(layout)]
    for component in layout.backgrounds:
        candidates.append(_propose_backgrounds(fitter, point, all_free, [component], start, 3))
    refine_briefly = xp.vmap(lambda candidate: fitter.refine(candidate, all_free, 7))
    points, squares = refine_briefly(xp.concatenate(candidates))
    # Many candidates return to the current optimum, and would crowd out those still descending.
    current = fitter.evaluate(point).squares
    is_repeat = xp.abs(squares - current) * fitter.row_count < 0.2 * current
    finalists = points[xp.argsort(xp.where(is_repeat, xp.inf, squares))[:_FINALIST_COUNT]]
    finalists = xp.concatenate([point[None], finalists])
    return _assess_point(fitter, fitter.refine_best(finalists, all_free, 20)[0])


def list_unlike_pairs(layout: ComponentLayout) -> list[tuple[int, int]]:
    """Return the pairs of movable peaks whose exchange may change the curve."""
    peaks = enumerate(layout.peaks)
    movable = [(index, peak) for index, peak in peaks if peak.list_indices("location")]
    return [
        (i, j)
        for (i, first), (j, second) in combinations(movable, 2)
        if (first.function_id, first.names) != (second.function_id, second.names)
        or not (first.is_complete and first.list_indices("amplitude"))
    ]


def _assess_point(fitter: ComponentFitter, point: Array) -> Assessment:
    size, row_count = len(point), fitter.row_count
    windows, variances = fitter.scan_residuals(point, np.ones(size, bool))
    squares, scores = fitter.evaluate(point).squares, xp.abs(windows.scores)
    variance = (squares - scores.max()) / xp.maximum(row_count - size - 1, 1)
    variance = xp.maximum(variance, 1e-20 * xp.sum(fitter.weights * fitter.y**2))
    has_misfit = ~(scores.max() < (2 * xp.log(row_count * 1.0) + 3) * variance)
    has_misfit |= xp.any((point == 0) & fitter.amplitude_masks.any(axis=0))  # it may be a dip
    is_strong = point**2 > _MIN_AMPLITUDE_SCORE**2 * variance * variances
    is_weak = ~(is_strong & (variances > 0)) & fitter.amplitude_masks.any(axis=0)
    share = xp.asarray(windows.lengths)[scores.argmax()] / row_count
    return Assessment(point, squares, variance, has_misfit, xp.any(is_weak), share, row_count)


def _guess_sign(fitter: ComponentFitter, point: Array) -> Array:
    """Return -1 if the residuals of the background alone are highest at the ends, as with dips."""
    point, free_mask = fitter.switch_off(point, np.ones(len(fitter.layout.peaks), bool))
    residuals = fitter.linearize(fitter.solve_linear(point, free_mask))[0]
    is_end = xp.abs((fitter.x - fitter.low) / fitter.extent - 0.5) > 0.42
    end_mean = xp.sum(fitter.weights * is_end * residuals) / xp.sum(fitter.weights * is_end)
    return xp.where(xp.sum(fitter.weights * (residuals - end_mean)) < 0, -1, 1)


def _restrict_signs(fitter: ComponentFitter, sign: Array, start: Array) -> SolverOptions:
    """Return bounds that give amplitudes this `sign`, unless a start or bound has the other."""
    bounds, is_amplitude = fitter.bounds, fitter.amplitude_masks.any(axis=0)
    lower = xp.full(len(start), -xp.inf) if bounds.lower is None else bounds.lower
    upper = xp.full(len(start), xp.inf) if bounds.upper is None else bounds.upper
    signs = xp.where(xp.abs(start) > 0, xp.sign(start), sign) * is_amplitude
    lower = xp.where((signs > 0) & (upper > 0), xp.maximum(lower, 0), lower)
    return bounds._replace(
        lower=lower, upper=xp.where((signs < 0) & (lower < 0), xp.minimum(upper, 0), upper)
    )


def _get_centre_bounds(fitter: ComponentFitter) -> tuple[Array, Array]:
    masks, bounds = fitter.centre_masks, fitter.bounds
    if bounds.lower is None:
        return xp.full(len(masks), -xp.inf), xp.full(len(masks), xp.inf)
    lower = xp.max(xp.where(masks, bounds.lower, -xp.inf), axis=1)
    return lower, xp.min(xp.where(masks, bounds.upper, xp.inf), axis=1)


def _propose_locations(
    fitter: ComponentFitter, point: Array, is_off: Array, selected: Array, split_count: int
) -> Array:
    """Return points with the `selected` peak at a maximum or a minimum of the residuals, or as one
    half of another peak. The `split_count` peaks with the largest residuals are split."""
    windows = fitter.scan_residuals(point, fitter.switch_off(point, is_off)[1])[0]
    lower, upper = (end[selected.argmax()] for end in _get_centre_bounds(fitter))
    is_outside = (windows.centres < lower) | (windows.centres > upper)
    locations = [windows.find_strongest(sign, is_outside) for sign in (1, -1)]
    if split_count > 1:
        for sign, (centre, width) in zip((1, -1), locations.copy(), strict=True):
            is_near = xp.abs(windows.centres - centre) < 1.5 * (width + windows.widths)
            locations.append(windows.find_strongest(sign, is_outside | is_near))
    points = xp.stack([fitter.place_peaks(point, selected, *location) for location in locations])
    if len(selected) == 1:
        return points

    centres, widths = fitter.get_centres(point), fitter.get_widths(point)
    misfits = xp.where(is_off, -1, _measure_misfits(windows, centres, widths))
    indices = xp.argsort(-misfits)[: min(split_count, len(selected) - 1)]

    def split_peak(index: Array, offset: float, scales: tuple[float, float]) -> Array:
        shift = offset * widths[index] * xp.where(selected, 1, -1)
        new_widths = widths[index] * xp.where(selected, *scales)
        is_moved = selected | (np.arange(len(selected)) == index) & ~is_off
        return fitter.place_peaks(point, is_moved, centres[index] + shift, new_widths)

    parts = [points, xp.vmap(lambda index: split_peak(index, 0.6, (0.7, 0.7)))(indices)]
    if split_count > 1:  # a narrow peak on a broad one
        parts.append(xp.vmap(lambda index: split_peak(index, 0.05, (2.0, 0.7)))(indices[:2]))
    return xp.concatenate(parts)


def _measure_misfits(windows: ResidualPeaks, centres: Array, widths: Array) -> Array:
    """Return the largest score of a window within each peak."""
    is_inside = xp.abs(windows.centres - centres[:, None]) < 2 * widths[:, None]
    return xp.max(xp.where(is_inside, xp.abs(windows.scores), 0), axis=1)


def _swap_peaks(fitter: ComponentFitter, point: Array, first: int, second: int) -> Array:
    order = np.arange(len(fitter.layout.peaks))
    selected = np.isin(order, [first, second])
    order[[first, second]] = second, first
    centres, widths = fitter.get_centres(point)[order], fitter.get_widths(point)[order]
    return fitter.place_peaks(point, selected, centres, widths)


def _place_backgrounds(
    fitter: ComponentFitter, point: Array, free_mask: Array, start: Array
) -> Array:
    """Fit each nonlinear background component to the residuals of those before it."""
    if not (components := fitter.layout.backgrounds):
        return point
    # Even a component that is off needs parameters at which it is finite.
    point = _propose_backgrounds(fitter, point, free_mask, list(components), start, 1)[0]
    masks = fitter.layout.create_masks(components)
    for index, component in enumerate(components):
        is_off = masks[index + 1 :].any(axis=0) & fitter.is_linear
        point, mask = xp.where(is_off, 0, point), free_mask & ~is_off
        points = point[None]
        if len(components) > 1:
            points = _propose_backgrounds(fitter, point, mask, [component], start, 3)
        point = fitter.refine_best(points, mask, 6)[0]
    return point


def _propose_backgrounds(
    fitter: ComponentFitter,
    point: Array,
    free_mask: Array,
    components: list[Component],
    start: Array,
    count: int,
) -> Array:
    """Return the best `count` of many points that differ in these `components`."""
    mask = fitter.layout.create_masks(components).any(axis=0)
    has_rules = all(component.rule for component in components)
    size = len(point)
    draws = generate_candidates(fitter.problem, 16 if has_rules else 64, size, fitter.bounds, True)
    residuals = fitter.linearize(xp.where(mask & fitter.is_linear, 0, point))[0]
    data = Points(fitter.x, xp.where(xp.isfinite(residuals), residuals, fitter.y), fitter.weights)
    for component in components:
        indices = component.map_names()
        for name, value in component.rule(data).items() if component.rule else ():
            if name in indices:
                draws = draws.at[0, indices[name]].set(value)
    points = fitter.bounds.clip(xp.where(mask & xp.isnan(start), draws, point))
    points = xp.vmap(lambda candidate: fitter.solve_linear(candidate, free_mask))(points)
    squares = xp.vmap(lambda candidate: fitter.evaluate(candidate).squares)(points)
    return points[xp.argsort(squares)[:count]]
