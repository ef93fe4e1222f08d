"""Finite differences whose steps adapt to each parameter's scale, bounds and domain.

A step proportional to the parameter fails for the centre of a narrow peak, and for a value near
zero. So three points estimate both the truncation error, from the curvature, and the rounding
error, from the size of the change. The step is revised where their sum is too large.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

_MAX_ROUNDS = 7
_MAX_STEP_RATIO = 1e4  # between two rounds
# Nominal errors, below that of a difference across a jump, which is 1/6.
_FLAT_ERROR, _JUMP_ERROR = 0.1, 0.15  # of a step that changes nothing; of a secant beside a jump
_LINEAR_STEP = 2.0**-13  # relative; the error stays small even if the function is not linear
_FORWARD_STEP, _FORWARD_TOLERANCE = 2.0**-23, 5e-7  # both relative
_MIN_FORWARD_COUNT, _CHECKED_COUNT = 32, 6  # sets


class Section(NamedTuple):
    """A function along one parameter, for a batch of sets with rows of several values each."""

    # From indices of sets and their points, to values of shape (indices, rows, size).
    evaluate: Callable[[np.ndarray, np.ndarray], np.ndarray]
    points: np.ndarray  # of shape (sets, 1, 1), or (sets, rows, 1) if each row has its own
    values: np.ndarray  # at `points`
    noise: float  # the error of the values, relative to the largest
    lower: float
    upper: float

    def compute_norms(self, changes: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Return the largest change for each point, ignoring rows whose `values` are not finite."""
        sizes = np.abs(changes)
        if not (is_finite := np.isfinite(values)).all():
            sizes = np.where(is_finite, sizes, 0)
        return sizes.max(axis=(1, 2) if self.points.shape[1] == 1 else 2, keepdims=True)

    def list_finite_sets(self) -> np.ndarray:
        return np.flatnonzero(np.isfinite(self.values).any(axis=(1, 2)))

    def select(self, indices: np.ndarray) -> "Section":
        return self._replace(
            evaluate=lambda sets, points: self.evaluate(indices[sets], points),
            points=self.points[indices],
            values=self.values[indices],
        )

    def scale_steps(self, ratio: float) -> np.ndarray:
        """Return steps of about `ratio` times the points, or `ratio` itself at zero."""
        return _round_steps(ratio * np.abs(np.where(self.points, self.points, 1)))

    def step_forward(self, indices: np.ndarray, steps: np.ndarray) -> tuple[np.ndarray, ...]:
        """Return the slopes of secants to one more point, and the norms of the values' changes."""
        points, values = self.points[indices], self.values[indices]
        moved = np.where(points + steps > self.upper, points - steps, points + steps)
        changes = self.evaluate(indices, moved) - values
        return changes / (moved - points), self.compute_norms(changes, values)


def differentiate_batch(section: Section, tolerance: float) -> np.ndarray:
    """Like `differentiate`, with one point for each set if that is accurate for a sample."""
    indices = section.list_finite_sets()
    if len(indices) < _MIN_FORWARD_COUNT or section.noise > 1e-14:
        return differentiate(section, tolerance)
    sample = section.select(indices[np.linspace(0, len(indices) - 1, _CHECKED_COUNT, dtype=int)])
    expected = differentiate(sample, tolerance)
    actual = sample.step_forward(np.arange(_CHECKED_COUNT), sample.scale_steps(_FORWARD_STEP))[0]
    errors, sizes = (sample.compute_norms(x, sample.values) for x in (actual - expected, expected))
    if np.mean(errors <= _FORWARD_TOLERANCE * sizes) < 0.8:
        return differentiate(section, tolerance)
    slopes, values = np.full(section.values.shape, np.nan), section.values[indices]
    steps = section.scale_steps(_FORWARD_STEP)[indices]
    slopes[indices], changes = section.step_forward(indices, steps)
    # A change must be well above rounding, and well below the size at which the curve bends.
    magnitudes = section.compute_norms(values, values)
    is_accurate = changes * _FORWARD_TOLERANCE > section.noise * magnitudes
    is_accurate &= changes < 8 * _FORWARD_TOLERANCE * magnitudes
    if len(indices := indices[~is_accurate.all(axis=(1, 2))]):
        slopes[indices] = differentiate(section.select(indices), tolerance)
    return slopes


def differentiate_linear(section: Section) -> np.ndarray:
    """Return the slopes of a function that is linear in the parameter, from one more point."""
    slopes, indices = np.full(section.values.shape, np.nan), section.list_finite_sets()
    steps = section.scale_steps(_LINEAR_STEP)[indices]
    for _ in range(_MAX_ROUNDS):
        if not len(indices):
            break
        slopes[indices], changes = section.step_forward(indices, steps)
        values = section.values[indices]
        ratios = section.compute_norms(values, values) / changes
        is_lost = ratios * section.noise > 1e-9  # in the rounding of the values
        larger = np.minimum(steps * ratios * 1e-4, 1e8 * np.maximum(steps, 1e-8))
        larger = _round_steps(np.minimum(larger, (section.upper - section.lower) / 2))
        # A parameter that still has no effect at a large step has none at all.
        is_lost &= (larger > steps) & (np.isfinite(ratios) | (steps < 1e6))
        steps, is_pending = np.where(is_lost, larger, steps), is_lost.any(axis=(1, 2))
        indices, steps = indices[is_pending], steps[is_pending]
    return slopes


class _Search(NamedTuple):
    """The state of the search for each point's step."""

    steps: np.ndarray
    sides: np.ndarray  # 0 for central differences, or the sign of both offsets
    noise: np.ndarray  # absolute
    best_errors: np.ndarray  # relative, of the slopes so far
    best_sizes: np.ndarray  # of the changes that gave them
    shrunk_bends: np.ndarray  # the last second difference if the step then shrank, or else NaN
    is_active: np.ndarray


def differentiate(section: Section, tolerance: float) -> np.ndarray:
    """Return the slopes, to a relative `tolerance` if the noise of the function permits it."""
    slopes, indices = np.full(section.values.shape, np.nan), section.list_finite_sets()
    points, values = section.points[indices], section.values[indices]
    tolerance = max(tolerance, 20 * section.noise ** (2 / 3))
    unit_step = 0.3 * section.noise ** (1 / 3)
    steps = _limit_steps(section, points, section.scale_steps(unit_step)[indices])
    noise, zeros = section.noise * section.compute_norms(values, values), np.zeros(points.shape)
    search = _Search(steps, zeros, noise, zeros + np.inf, zeros, zeros + np.nan, zeros == 0)
    for _ in range(_MAX_ROUNDS):
        if not len(indices):
            break
        sides = np.where(points - search.steps < section.lower, 1, search.sides)
        search = search._replace(sides=np.where(points + search.steps > section.upper, -1, sides))
        estimates, bends, secants = _compute_differences(section, indices, points, values, search)
        bends = 2 * search.steps**2 * section.compute_norms(bends, values)
        sizes = np.maximum(search.steps * section.compute_norms(estimates, values), bends)
        search = _revise_noise(search, bends, 1e-4 * noise / section.noise)
        errors, ratios = _estimate_errors(search.noise, sizes, bends, section.noise)
        # A large second difference that did not fall with the step is a jump, on one of the sides.
        if (is_jump := (bends > search.shrunk_bends / 2) & (errors > _JUMP_ERROR)).any():
            gentler = np.where(np.abs(secants[0]) < np.abs(secants[1]), *secants)
            estimates = np.where(is_jump, gentler, estimates)
            errors = np.where(is_jump, _JUMP_ERROR, errors)
        is_better = search.is_active & (errors < search.best_errors)
        slopes[indices] = (
            estimates if is_better.all() else np.where(is_better, estimates, slopes[indices])
        )
        if not (is_active := search.is_active & ~(errors <= tolerance)).any():
            break
        steps, sides = search.steps * ratios, search.sides
        steps = np.where(sizes == 0, np.maximum(steps, unit_step), steps)
        if (is_outside := ~np.isfinite(sizes)).any():  # of the function's domain
            left, right = (np.isfinite(section.compute_norms(side, values)) for side in secants)
            is_turned = is_outside & (sides == 0) & (left != right)
            sides = np.where(is_turned, np.where(right, 1, -1), np.where(is_outside, 0, sides))
            steps = np.where(is_outside, search.steps * np.where(is_turned, 1, 1e-3), steps)
        steps = _limit_steps(section, points, steps)
        is_active &= is_outside | (np.abs(np.log2(steps / search.steps)) > 1)
        search = _Search(
            np.where(is_active, steps, search.steps),
            sides,
            search.noise,
            np.where(is_better, errors, search.best_errors),
            np.where(is_better, sizes, search.best_sizes),
            np.where(steps < search.steps / 4, bends, np.nan),
            is_active,
        )
        mask = is_active.any(axis=(1, 2))
        indices, points, values, noise = indices[mask], points[mask], values[mask], noise[mask]
        search = _Search(*(field[mask] for field in search))
    return slopes


def _compute_differences(
    section: Section, indices: np.ndarray, points: np.ndarray, values: np.ndarray, search: _Search
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the slope and half the curvature of a parabola through three points, and the slopes
    of the secants to the two new points."""
    steps, sides = search.steps, search.sides
    moved = points + steps * np.stack([np.where(sides, sides, -1), np.where(sides, 2 * sides, 1)])
    results = section.evaluate(np.tile(indices, 2), moved.reshape(-1, *points.shape[1:]))
    offsets = moved - points  # exact, unlike the intended steps
    secants = (results.reshape(2, *values.shape) - values) / offsets
    bends = (secants[1] - secants[0]) / (offsets[1] - offsets[0])
    return secants[0] - bends * offsets[0], bends, secants


def _revise_noise(search: _Search, bends: np.ndarray, limits: np.ndarray) -> _Search:
    """A small second difference that did not fall with the step is noise, and not curvature."""
    is_noise = (bends > search.shrunk_bends / 4) & (bends < limits)
    if not is_noise.any():
        return search
    noise = np.where(is_noise, np.maximum(search.noise, bends / 2), search.noise)
    floors = np.minimum(noise / search.best_sizes, _FLAT_ERROR)
    return search._replace(noise=noise, best_errors=np.fmax(search.best_errors, floors))


def _estimate_errors(
    noise: np.ndarray, sizes: np.ndarray, bends: np.ndarray, relative_noise: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the relative errors of the slopes, and the factors of the steps that minimize them."""
    rounding = np.where(sizes == 0, np.inf, noise / sizes)
    has_bend = bends > 4 * noise
    truncation = np.where(has_bend, (bends / sizes) ** 2 / 6, 0)
    # At a kink the truncation error does not fall, so the rounding error limits the shrinking.
    balanced = np.maximum(np.cbrt(rounding / (2 * truncation)), np.minimum(1e5 * rounding, 1))
    ratios = np.where(has_bend, balanced, rounding / relative_noise ** (2 / 3))
    errors = np.where(np.isfinite(sizes), np.minimum(rounding, _FLAT_ERROR) + truncation, np.inf)
    return errors, np.clip(ratios, 1 / _MAX_STEP_RATIO, _MAX_STEP_RATIO)


def _limit_steps(section: Section, points: np.ndarray, steps: np.ndarray) -> np.ndarray:
    largest = np.minimum(0.1 * np.maximum(np.abs(points), 1), (section.upper - section.lower) / 4)
    return _round_steps(np.maximum(np.minimum(steps, largest), 4 * np.spacing(np.abs(points))))


def _round_steps(steps: np.ndarray) -> np.ndarray:
    """Round down to powers of two, so that rows with equal parameters can share a call."""
    return np.ldexp(0.5, np.frexp(steps)[1])
