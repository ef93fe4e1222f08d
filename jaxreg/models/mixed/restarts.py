"""Initial values from which a mixed model's criterion may reach a lower minimum."""

from collections.abc import Callable
from functools import cache, reduce

import numpy as np

from jaxreg.arrays import xp
from jaxreg.arrays.types import Array
from jaxreg.models.mixed.elimination import CrossProducts, TermWidths, index_lambda_entries
from jaxreg.profiled.line_scans import find_other_basins

type ScanLine = tuple[Array, Array, Array]  # Λ at each probe, their coordinates, the minimum's
# Standard deviations over the errors': a geometric grid up to `_GRID_END`, then a few large ones.
_GRID_STEPS, _GRID_END, _FAR_PROBES = np.linspace(0, 1, 7), 8.0, np.array([25.0, 100.0, 600.0])
_FAR_FRACTIONS = np.array([0.03, 0.25, 2.0])  # of the largest one, which may mask the others
_CORRELATIONS = np.array([-0.98, -0.8, -0.4, -0.1, -0.01, 0.01, 0.1, 0.4, 0.8, 0.98])
_IMBALANCE_THRESHOLDS = 0.008 * 1.2 ** np.arange(12)  # each adds a restart off the lines


def propose_restarts(
    criterion: Callable,
    theta: Array,
    products: CrossProducts,
    widths: TermWidths,
    leading_level: int,
    is_precise: bool,
) -> Array:
    """Return values of `theta` as rows, with NaN in those that are not worth a solve.

    `leading_level` is the index of the level that has the most effects.
    """
    diagonal_mask, entries = _describe_entries(widths)[1], xp.sinh(theta)
    min_sd = 0.15 * xp.rsqrt(xp.maximum(compute_max_group_size(products), 1))
    lines = _build_sd_lines(entries, widths, min_sd)
    if is_precise:
        lines += _build_correlation_lines(entries, widths)
    points, grids, positions = map(xp.stack, zip(*lines, strict=True))
    stacks = [level.zr for level in products.levels] + (products.dense.zd if products.dense else [])
    cost = sum(stack.size for stack in stacks)
    restarts = find_other_basins(criterion, theta, (xp.arcsinh(points), grids, positions), cost)
    # A zero on the diagonal is a stationary point, which the solver would not leave.
    restarts = xp.where(diagonal_mask & (xp.abs(restarts) < min_sd), min_sd, restarts)
    if len(theta) == 1:
        return restarts
    is_needed = _measure_imbalance(products, leading_level) > _IMBALANCE_THRESHOLDS
    # An integer power, so that the same values recur after a restart, and can be skipped.
    scale = xp.exp(3 * xp.floor(xp.log(xp.maximum(xp.abs(entries).max(), 1)) / 3))
    scattered = xp.arcsinh(scale * _draw_entries(widths))
    return xp.concatenate([restarts, xp.where(is_needed[:, None], scattered, xp.nan)])


def _build_sd_lines(entries: Array, term_widths: TermWidths, min_sd: Array) -> list[ScanLine]:
    """Return a line that scales each row of Λ, and one that scales all of them."""
    row_indices, diagonal_mask = _describe_entries(term_widths)
    masks = [row_indices == row for row in range(row_indices.max() + 1)]
    sds = [xp.linalg.norm(mask * entries) for mask in masks]
    max_sd, lines = xp.stack(sds).max(), []
    far_probes = xp.maximum(_FAR_PROBES, _FAR_FRACTIONS * max_sd)
    grid = xp.append(min_sd * (_GRID_END / min_sd) ** _GRID_STEPS, far_probes)
    if len(masks) > 1:
        masks, sds = [*masks, row_indices >= 0], [*sds, max_sd]
    for mask, sd in zip(masks, sds, strict=True):
        direction = xp.where(sd > 1e-3 * min_sd, entries / sd, diagonal_mask)
        lines.append((xp.where(mask, grid[:, None] * direction, entries), grid, sd))
    return lines


def _build_correlation_lines(entries: Array, term_widths: TermWidths) -> list[ScanLine]:
    """Return lines that rotate each entry off the diagonal of Λ against its row's diagonal.

    In a row of large norm, the criterion is too flat in a small entry for the solver to move it.
    """
    (row_indices, diagonal_mask), lines = _describe_entries(term_widths), []
    for index in np.flatnonzero(~diagonal_mask):
        diagonal = np.flatnonzero(diagonal_mask)[row_indices[index]]
        norm = xp.sqrt(entries[index] ** 2 + entries[diagonal] ** 2)
        directions = np.zeros((len(_CORRELATIONS), len(row_indices)))
        directions[:, [index, diagonal]] = np.c_[_CORRELATIONS, np.sqrt(1 - _CORRELATIONS**2)]
        points = xp.where(directions != 0, norm * directions, entries)
        lines.append((points, xp.asarray(_CORRELATIONS), entries[index] / norm))
    return lines


def _measure_imbalance(products: CrossProducts, leading_level: int) -> Array:
    """Return a measure of how much a few groups differ from the rest in their ZᵀZ.

    With several variance parameters, minima off the scanned lines arise where such groups favour
    different values. The measure is the fourth power of the coefficient of variation over the
    number of groups, for the leading factor or, if larger, for the effects of all others.
    """

    def measure_factor(grams: Array, copies: Array) -> Array:
        count = copies.sum()
        mean = copies @ grams / count
        return (copies @ xp.sum((grams - mean) ** 2, axis=1) / (count * mean @ mean)) ** 2 / count

    levels = list(products.levels)
    zz, _, copies, _ = levels.pop(leading_level)
    leading = measure_factor(zz.reshape(len(zz), -1), copies)
    others = [
        (xp.diagonal(zz, axis1=1, axis2=2).ravel(), xp.repeat(copies, zz.shape[1]))
        for zz, _, copies, _ in levels
    ]
    if products.dense is not None:
        others.append((products.dense.dd.diagonal(), products.dense.copies))
    if not others:
        return leading
    squares, copies = map(xp.concatenate, zip(*others, strict=True))
    return xp.maximum(leading, measure_factor(squares[:, None], copies))


@cache
def _draw_entries(term_widths: TermWidths) -> np.ndarray:
    """Return reproducible entries of Λ, with scattered SDs and strong correlations."""
    row_indices, diagonal_mask = _describe_entries(term_widths)
    rng, draws = np.random.default_rng(0), []
    for _ in _IMBALANCE_THRESHOLDS:
        entries = rng.normal(size=len(row_indices))
        entries = np.where(diagonal_mask, 0.3 * np.abs(entries), entries)
        sds = np.exp(rng.uniform(np.log(0.1), np.log(_GRID_END), row_indices.max() + 1))
        draws.append(entries * (sds / np.sqrt(np.bincount(row_indices, entries**2)))[row_indices])
    return np.array(draws)


def compute_max_group_size(products: CrossProducts) -> Array:
    """Return the largest squared norm of an effect's column, roughly the rows of a group."""
    sizes = [level.zz.max() for level in products.levels]
    sizes += [products.dense.dd.diagonal().max()] if products.dense else []
    return reduce(xp.maximum, sizes)


@cache
def _describe_entries(term_widths: TermWidths) -> tuple[np.ndarray, np.ndarray]:
    """Return each parameter's row of Λ, counted over all factors, and whether it is diagonal."""
    rows, columns = np.nonzero(index_lambda_entries(sum(term_widths, ())) >= 0)
    return rows, rows == columns
