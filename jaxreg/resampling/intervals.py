"""Intervals from bootstrap replicates, by the rules of Davison and Hinkley (1997, chapter 5).

Replicates lie along the last axis. NaN marks a failure; infinite values count in the tails.
"""

from typing import Any, NamedTuple

import numpy as np
from scipy.special import ndtr, ndtri

from jaxreg.errors import check_choice
from jaxreg.solvers.transforms import (
    apply_transforms,
    compute_slopes,
    get_domain,
    invert_transforms,
)

METHODS = ("percentile", "basic", "normal", "bca", "studentized")
_MAX_RELATIVE_SHIFT = 0.1  # of the width; an interval whose failures could move it more is fragile


class IntervalInputs(NamedTuple):
    """`acceleration` is needed only for "bca", and the standard errors for "studentized"."""

    estimate: np.ndarray
    replicates: np.ndarray
    acceleration: np.ndarray | None = None
    stderr: np.ndarray | None = None
    replicate_stderr: np.ndarray | None = None
    degenerate: np.ndarray | np.bool_ = np.False_  # True if the scheme cannot vary it
    transforms: np.ndarray | None = None  # codes of the scales on which to form intervals

    @np.errstate(all="ignore")
    def apply_transforms(self, method: str) -> tuple["IntervalInputs", np.ndarray | None]:
        """Return the inputs on the scales where `method` forms intervals, and their codes."""
        if (codes := self.transforms) is None or method in ("percentile", "bca"):
            return self, None
        estimate, replicates = self.estimate, self.replicates
        inputs = self._replace(
            estimate=apply_transforms(estimate, codes),
            replicates=apply_transforms(replicates, codes[:, None]),
        )
        if method == "studentized":
            stderr = self.stderr / np.abs(compute_slopes(estimate, codes))
            errors = self.replicate_stderr / np.abs(compute_slopes(replicates, codes[:, None]))
            inputs = inputs._replace(stderr=stderr, replicate_stderr=errors)
        return inputs, codes

    @np.errstate(all="ignore")
    def compute_tie_tolerance(self) -> np.ndarray:
        """Return the difference below which two values are equal up to numerical error.

        Discrete data give many such replicates. The 0.99 quantile applies if most are tied.
        """
        distances = np.abs(self.replicates - self.estimate[..., None])
        ordered = _OrderStatistics(np.where(np.isinf(distances), np.nan, distances))
        levels = np.broadcast_to([0.75, 0.99], (*self.estimate.shape, 2))
        quantiles = ordered.compute_quantiles(levels)
        tolerance = quantiles @ [1e-5, 1e-9] + 4e-15 * np.abs(self.estimate)
        return np.where(np.isfinite(tolerance), tolerance, 0)

    @np.errstate(all="ignore")
    def count_below_estimate(self) -> np.ndarray:
        """Count the replicates below the estimate. One that ties with it counts as half."""
        tolerance = self.compute_tie_tolerance()
        below_count = np.sum(self.replicates < (self.estimate - tolerance)[..., None], axis=-1)
        at_most_count = np.sum(self.replicates <= (self.estimate + tolerance)[..., None], axis=-1)
        return np.where(np.isinf(self.estimate), below_count, (below_count + at_most_count) / 2)

    @np.errstate(all="ignore")
    def compute_pivots(self) -> np.ndarray:
        """Return the studentized replicates. An infinite estimate stays in its tail."""
        shift = self.replicates - self.estimate[..., None]
        shift = np.where(np.abs(shift) <= self.compute_tie_tolerance()[..., None], 0, shift)
        return np.where(np.isinf(shift) | (shift == 0), shift, shift / self.replicate_stderr)


class Interval(NamedTuple):
    lower: np.ndarray
    upper: np.ndarray
    lower_mcse: np.ndarray
    upper_mcse: np.ndarray
    failed: np.ndarray
    lower_worst: np.ndarray  # if every failed replicate were in that tail
    upper_worst: np.ndarray
    fragile: np.ndarray


def check_method(method: str) -> str:
    method = method.lower() if isinstance(method, str) else method
    check_choice("method", method, METHODS)
    return method


@np.errstate(all="ignore")
def compute_finite_moments(replicates: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and standard deviation of the finite values, even if squares overflow."""
    finite_mask = np.isfinite(replicates)
    count = np.where(finite_mask.sum(-1) > 1, finite_mask.sum(-1), np.nan)
    mean = np.where(finite_mask, replicates, 0).sum(-1) / count
    deviations = np.where(finite_mask, replicates - mean[..., None], 0)
    largest = np.abs(deviations).max(-1)
    deviations /= np.where(largest > 0, largest, 1)[..., None]
    return mean, largest * np.sqrt(np.einsum("...i,...i", deviations, deviations) / (count - 1))


@np.errstate(all="ignore")
def compute_interval(inputs: IntervalInputs, level: float, method: str) -> Interval:
    inputs, codes = inputs.apply_transforms(method)
    estimate, values = inputs.estimate[..., None], inputs.replicates
    tails = np.broadcast_to(0.5 + level * np.array([-0.5, 0.5]), (*values.shape[:-1], 2))
    if method == "normal":
        values = np.where(np.isinf(values), np.nan, values)
    ordered = _OrderStatistics(inputs.compute_pivots() if method == "studentized" else values)
    variance, worst_tails = tails * (1 - tails), tails
    if method == "bca":
        tails, variance, worst_tails = _adjust_tails(inputs, ordered, tails)
    limits, worst = ordered.compute_quantiles(tails), ordered.compute_worst_case(worst_tails)
    # The spread of the quantile follows from that of its rank, over two standard errors each way.
    margin = 2 * np.sqrt(variance / ordered.count)
    high, low = (ordered.compute_quantiles(tails + shift) for shift in (margin, -margin))
    mcse = (high - low) / 4
    is_extreme = np.minimum(tails, 1 - tails) * (ordered.count + 1) < 1 - 1e-8
    mcse = np.where(is_extreme | np.isinf(limits), np.nan, mcse)
    if method in ("basic", "studentized"):
        stderr: Any = inputs.stderr  # else mypy takes minutes over NumPy's overloads
        center, scale = (2 * estimate, 1) if method == "basic" else (estimate, stderr[..., None])
        limits, worst = center - scale * limits[..., ::-1], center - scale * worst[..., ::-1]
        mcse = scale * mcse[..., ::-1]
    elif method == "normal":
        shift = worst - limits
        limits, mcse = _compute_normal_limits(estimate, values, tails)
        worst = limits + shift
    failed = values.shape[-1] - ordered.count[..., 0]
    max_shift = np.where(worst == limits, 0, np.abs(worst - limits)).max(-1)
    width = np.where(np.isfinite(limits).all(-1), np.diff(limits)[..., 0], 0)
    width = np.where(width > 0, width, 2 * np.abs(limits - estimate).min(-1))
    if codes is not None:
        limits, worst = (invert_transforms(values, codes[:, None]) for values in (limits, worst))
        mcse = mcse * np.abs(compute_slopes(limits, codes[:, None]))
    changes_sign = (np.sign(worst) != np.sign(limits)).any(-1)
    failed = np.where(inputs.degenerate, 0, failed)
    is_sensitive = changes_sign | ~(max_shift <= _MAX_RELATIVE_SHIFT * width)
    fragile = (failed > 0) & ~np.isnan(inputs.estimate) & is_sensitive
    limits, mcse, worst = (np.moveaxis(pair, -1, 0) for pair in (limits, mcse, worst))
    return Interval(limits[0], limits[1], mcse[0], mcse[1], failed, worst[0], worst[1], fragile)


@np.errstate(all="ignore")
def compute_interval_pvalue(inputs: IntervalInputs, value: np.ndarray, method: str) -> np.ndarray:
    """Return one minus the confidence level at which `value` is a limit of the interval."""
    inputs, codes = inputs.apply_transforms(method)
    if codes is not None:
        value = apply_transforms(np.clip(value, *get_domain(codes)), codes)
    estimate, values = inputs.estimate, inputs.replicates
    if method == "normal":
        mean, sd = compute_finite_moments(values)
        return 2 * ndtr(-np.abs(2 * estimate - mean - value) / sd)
    tolerance = inputs.compute_tie_tolerance()
    if method == "studentized":
        values, value = inputs.compute_pivots(), (estimate - value) / inputs.stderr
        tolerance = tolerance / inputs.stderr
    elif method == "basic":
        value = 2 * estimate - value
    count = np.count_nonzero(~np.isnan(values), axis=-1)
    value = np.broadcast_to(value, estimate.shape)[..., None]
    # The k-th smallest excludes a value when fewer than k replicates reach it.
    below = ((values <= value + tolerance[..., None]).sum(-1) + 1) / (count + 1)
    above = ((values >= value - tolerance[..., None]).sum(-1) + 1) / (count + 1)
    if method == "bca":
        bias = ndtri(inputs.count_below_estimate() / count)
        shifts = ndtri(np.stack([below, 1 - above])) - bias
        damping = 1 + inputs.acceleration * shifts
        is_valid = np.isfinite(shifts) & (damping > 0)
        low, high = np.where(is_valid, shifts / damping, np.sign(shifts) * np.inf) - bias
        below, above = ndtr(low), ndtr(-high)
    pvalue = np.minimum(2 * np.minimum(below, above), 1)
    return np.where(np.isnan(value[..., 0]) | (count < 2), np.nan, pvalue)


class _OrderStatistics:
    def __init__(self, replicates: np.ndarray) -> None:
        self.values = np.sort(replicates, axis=-1)
        self.count = np.count_nonzero(~np.isnan(replicates), axis=-1, keepdims=True)

    def compute_quantiles(self, probabilities: np.ndarray) -> np.ndarray:
        return self._interpolate(probabilities, self.count, 0)

    def compute_worst_case(self, tails: np.ndarray) -> np.ndarray:
        """Return the lower quantile with the failures at −∞, and the upper with them at +∞."""
        total = self.values.shape[-1]
        return self._interpolate(tails, total, (total - self.count) * np.array([1, 0]))

    @np.errstate(all="ignore")
    def _interpolate(self, probabilities: np.ndarray, count: Any, skip: Any) -> np.ndarray:
        """Interpolate between ranks on the normal scale (eq. 5.8), after `skip` values of −∞."""
        ranks = np.clip(np.round((count + 1) * probabilities, 8), 1, count)
        below = np.clip(np.floor(np.nan_to_num(ranks)).astype(int), 1, np.maximum(count - 1, 1))
        score, low, high = (ndtri(rank / (count + 1)) for rank in (ranks, below, below + 1))
        fraction = (score - low) / (high - low)
        left, right = self._get_values(below - 1 - skip), self._get_values(below - skip)
        blended = np.where(left == right, left, (1 - fraction) * left + fraction * right)
        result = np.where(fraction == 0, left, np.where(fraction == 1, right, blended))
        return np.where((self.count < 2) | np.isnan(ranks), np.nan, result)

    def _get_values(self, indices: np.ndarray) -> np.ndarray:
        clipped = np.clip(indices, 0, self.values.shape[-1] - 1)
        values = np.take_along_axis(self.values, clipped, -1)
        return np.where(indices < 0, -np.inf, np.where(indices >= self.count, np.inf, values))


def _adjust_tails(inputs: IntervalInputs, ordered: _OrderStatistics, tails: np.ndarray) -> tuple:
    """Return the adjusted tail probabilities, `reps` times their variance, and the worst case."""
    assert inputs.acceleration is not None
    acceleration, total = inputs.acceleration[..., None], ordered.values.shape[-1]
    below_count = inputs.count_below_estimate()[..., None]

    def adjust(fraction: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        bias = ndtri(fraction)
        shifted = bias + ndtri(tails)
        damping = 1 - acceleration * shifted
        score = np.where(damping > 0, bias + shifted / damping, shifted * np.inf)
        score = np.where(np.isfinite(bias + acceleration), score, np.nan)
        return ndtr(score), np.exp((bias**2 - score**2) / 2) * (1 + damping**-2)

    fraction = below_count / ordered.count
    adjusted, slope = adjust(fraction)
    cov = np.minimum(adjusted, fraction) - adjusted * fraction
    variance = adjusted * (1 - adjusted) + slope**2 * fraction * (1 - fraction) - 2 * slope * cov
    worst = adjust((below_count + (total - ordered.count) * np.array([1, 0])) / total)[0]
    return adjusted, np.maximum(variance, 0), worst


def _compute_normal_limits(estimate: np.ndarray, values: np.ndarray, tails: np.ndarray) -> tuple:
    """Return limits centered on the bias-corrected estimate, and their Monte Carlo errors."""
    mean, sd = (moment[..., None] for moment in compute_finite_moments(values))
    scores, normal = (values - mean) / sd, ndtri(tails)
    count = np.count_nonzero(~np.isnan(values), axis=-1, keepdims=True)
    skewness, kurtosis = (np.nansum(scores**k, -1, keepdims=True) / count for k in (3, 4))
    variance = 1 - normal * skewness + normal**2 * np.maximum(kurtosis - 1, 0) / 4
    return 2 * estimate - mean + normal * sd, sd * np.sqrt(np.maximum(variance, 0) / count)
