"""Narrow peaks and fast waves in the residuals of long data, which a sample of rows would miss."""

from typing import Any, NamedTuple

import numpy as np

from jaxreg.arrays import xp
from jaxreg.arrays.types import Array
from jaxreg.core.problem import Problem
from jaxreg.families.row_derivatives import compute_information, compute_slope
from jaxreg.regression.problem import get_regression
from jaxreg.strategies.curves.problems import get_curve, get_predictor_columns

MIN_ROW_COUNT = 100  # the usual candidates resolve all features of fewer rows
_MAX_BIN_COUNT = 1 << 16
_MAX_PREDICTOR_COUNT = 3
_WIDTH_POWERS = np.array([1, 1, 1, -1, 2, -2])  # of a width, a rate, a variance and a precision


class Feature(NamedTuple):
    centres: Array  # one for each predictor
    widths: Array  # one for each predictor; its whole range if the residuals have no peak
    rate: Array  # of a wave along the first predictor, in radians; NaN if there is none
    is_significant: Array


def compute_ranges(problem: Problem) -> Array:
    """Return the predictors' minima and maxima, in two rows."""
    x, is_counted = _stack_predictors(problem), problem.dataset.counts > 0
    low = xp.min(x, 1, where=is_counted, initial=xp.inf)
    return xp.stack([low, xp.max(x, 1, where=is_counted, initial=-xp.inf)])


def compute_moments(problem: Problem) -> Array:
    """Return the weighted sums of the powers 0, 1 and 2 of each predictor above its minimum."""
    x = _stack_predictors(problem) - compute_ranges(problem)[0][:, None]
    sums = [problem.dataset.apply_weights(row**power).sum() for row in x for power in range(3)]
    return xp.stack(sums)


def bin_residuals(problem: Problem, arguments: tuple[Array, Array]) -> tuple[Array, None]:
    """Given the point and the ranges, return the sums of the Pearson residuals' powers 0, 1 and 2,
    for each predictor and each of equal bins of its range."""
    (point, (low, high)), dataset = arguments, problem.dataset
    if problem.traits.is_likelihood:  # the rows of a missed peak have a low density
        weights, slopes = xp.ones(dataset.row_count), get_curve(problem).evaluate(point)
    else:
        family, rows = get_regression(problem).family, get_regression(problem).compute_rows(point)
        weights, slopes = compute_information(family, rows), compute_slope(family, rows)
    weights, slopes = dataset.apply_weights(weights), dataset.apply_weights(slopes)
    residuals = xp.where(weights > 0, slopes / xp.sqrt(weights), 0)
    powers = xp.column_stack([1.0 * (weights > 0), residuals, residuals**2])
    bin_count = min(1 << (dataset.row_count - 1).bit_length(), _MAX_BIN_COUNT)
    shares = xp.nan_to_num((_stack_predictors(problem) - low[:, None]) / (high - low)[:, None])
    bins = xp.clip(shares * bin_count, 0, bin_count - 1).astype(int)
    return xp.stack([xp.segment_sum(powers, codes, bin_count).T for codes in bins]), None


def find_feature(sums: Array, ranges: Array, is_periodic: bool, xp: Any) -> Feature:
    """Find the strongest feature in the result of `bin_residuals`, for any leading axes."""
    low, extent = ranges[..., 0, :], ranges[..., 1, :] - ranges[..., 0, :]
    bin_count, row_count = sums.shape[-1], sums[..., 0, :].sum(axis=-1)
    mean, mean_square = (sums[..., power, :].sum(axis=-1) / row_count for power in (1, 2))
    threshold = (2 * np.log(bin_count) + 16) * (mean_square - mean**2)  # of a squared normal score
    rate = xp.full(mean.shape[:-1], np.nan)
    if is_periodic:
        centred = sums[..., 0, 1, :] - mean[..., :1] * sums[..., 0, 0, :]
        spectrum = xp.abs(xp.fft.rfft(centred, 4 * bin_count)) ** 2
        is_wave = 2 * spectrum.max(axis=-1) / row_count[..., 0] > threshold[..., 0]
        rate = xp.where(is_wave, spectrum.argmax(axis=-1) * np.pi / 2 / extent[..., 0], np.nan)

    best_score, centres, widths = threshold, low + extent / 2, extent
    while bin_count >= 16:
        scores = _score_bins(sums, xp)
        is_better = scores.max(axis=-1) > best_score
        best_score = xp.where(is_better, scores.max(axis=-1), best_score)
        bin_centres = low + (scores.argmax(axis=-1) + 0.5) * extent / bin_count
        centres = xp.where(is_better, bin_centres, centres)
        widths = xp.where(is_better, extent / bin_count, widths)
        sums, bin_count = sums[..., ::2] + sums[..., 1::2], bin_count // 2
    return Feature(centres, widths, rate, (widths < extent / 20).any(axis=-1) | (rate > 0))


def sample_at_feature(problem: Problem, feature: Feature, size: int, xp: Any) -> Problem:
    """Return a weighted sample of `size` rows, in three equal parts: rows at the feature; rows
    with extreme responses, as at the peaks that are already fitted; and arbitrary rows."""
    dataset = problem.dataset
    if dataset.row_count <= size or not problem.is_rowwise:
        return problem
    counts = xp.ones(dataset.row_count) if dataset.frequencies is None else dataset.frequencies
    is_inside = is_counted = counts > 0
    vectors = (x for column in _list_columns(problem) for x in column.reshape(len(column), -1).T)
    for index, x in zip(range(len(feature.centres)), vectors, strict=False):
        is_inside = is_inside & (xp.abs(x - feature.centres[index]) <= 3 * feature.widths[index])
    y = xp.where(is_counted, dataset.y, 0)
    deviations = is_counted * xp.abs(y - y.sum() / is_counted.sum())
    extremes = (deviations / xp.maximum(deviations.max(), 1e-300)) ** 4
    shares = sum(part / xp.maximum(part.sum(), 1) for part in (is_inside, extremes, is_counted))
    probabilities = xp.minimum(shares * (size / 3), 1)
    totals = xp.cumsum(probabilities)
    # A regular stride would give each frequency aliases.
    draws = np.arange(size) + np.random.default_rng(0).random(size)
    rows = xp.searchsorted(totals, xp.minimum(draws, totals[-1]))
    frequencies = xp.where(draws < totals[-1], counts[rows] / probabilities[rows], 0)
    return problem.map_rows(lambda values: values[rows]).with_frequencies(frequencies)


def move_to_feature(points: Array, feature: Feature) -> Array:
    """Replace most entries of `points` by the feature's location or by a function of its width."""
    kind, predictor_draw, power_draw, offset = np.random.default_rng(3).random((4, *points.shape))
    predictor = (predictor_draw * len(feature.centres)).astype(int)
    centres, widths = feature.centres[predictor], feature.widths[predictor]
    scales = (widths * 10 ** (offset - 0.8)) ** _WIDTH_POWERS[(power_draw * 6).astype(int)]
    points = xp.where(kind < 0.85, xp.where(kind < 0.8, scales, xp.log(scales)), points)
    return xp.where(kind < 0.35, centres + (offset - 0.5) * widths, points)


def _list_columns(problem: Problem) -> tuple[Array, ...]:
    """Return the first few predictors. A density without any has only its responses."""
    return (get_predictor_columns(problem) or get_curve(problem).columns)[:_MAX_PREDICTOR_COUNT]


def _stack_predictors(problem: Problem) -> Array:
    rows = xp.concatenate([column.reshape(len(column), -1).T for column in _list_columns(problem)])
    return rows[:_MAX_PREDICTOR_COUNT].astype(float)


def _score_bins(sums: Array, xp: Any) -> Array:
    """Return each bin's sum of products of distinct residuals, divided by its row count.

    One outlier adds nothing to it. Nor does a smooth misfit, since the local mean is subtracted.
    """
    padded = xp.pad(sums[..., :2, :], [(0, 0)] * (sums.ndim - 1) + [(3, 3)])
    neighbours: Any = sum(padded[..., first : first + sums.shape[-1]] for first in (0, 1, 5, 6))
    neighbour_count = xp.maximum(neighbours[..., 0, :], 1)
    mean = neighbours[..., 1, :] / neighbour_count
    count, total, squares = (sums[..., power, :] for power in range(3))
    products = (total - count * mean) ** 2 - (squares - 2 * mean * total + count * mean**2)
    # The error of the local mean inflates the products.
    scores = products / xp.maximum(count, 1) / (1 + count / neighbour_count)
    return xp.where(neighbours[..., 0, :] > 0, scores, 0)
