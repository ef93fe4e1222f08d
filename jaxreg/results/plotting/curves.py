"""The values of a fitted mean along a plotted curve, with their limits."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from jaxreg.arrays.types import Array
from jaxreg.binding.solution import Solution
from jaxreg.errors import InputError
from jaxreg.results.interfaces import FitView
from jaxreg.results.plotting.groups import Grouping
from jaxreg.results.predictions.intervals import predict_limits
from jaxreg.results.predictions.new_rows import NewRows
from jaxreg.results.predictions.slopes import PredictorColumns

GRID_SIZE = 200
_CURVE_TOLERANCE = 5e-3  # of the range of the means; an ODE solver's steps depend on its times


def create_rows(solution: Solution, fixed: dict, count: int) -> NewRows:
    """Return `count` rows. Columns that are not `fixed` are the data's."""
    columns = {name: solution.table.columns[name] for name in solution.spec.builder.form.variables}
    for name, value in fixed.items():
        shape = columns[name].shape[1:]
        value = np.reshape(value, (-1, *shape) if np.size(value) > 1 else ())
        columns[name] = np.broadcast_to(value, (count, *shape)).astype(float)
    return NewRows.from_columns(solution, columns, count)


def predict_bands(fit: FitView, rows: NewRows, level: float, kind: str) -> Array:
    _, weights, counts = fit._solution.observed
    weight = np.median(weights[counts > 0])
    return predict_limits(fit._uncertainty, rows, kind, level, weight)


def compute_coupled_curves(
    fit: FitView,
    predictors: PredictorColumns,
    x: str,
    grouping: Grouping,
    level: float,
    kinds: Sequence[str],
) -> list[tuple[Array, list[Array]]]:
    """Return each group's x values and bands, for a mean that couples its rows.

    An ODE's solution is evaluated on a fine grid. A mean that changes when rows are added
    between the data's, as a recursion does, is defined only at the rows that were fitted.
    """
    x_values = predictors.columns[x].reshape(-1)
    masks: list[Any] = [group.row_mask for group in grouping.groups]
    if masks[0] is None:
        raise InputError("by must be a factor, because the mean function couples its rows.")
    if not grouping.held_names and x not in predictors.factors:
        with suppress(InputError):  # the function may accept no other row count
            if curves := _compute_fine_curves(fit, predictors, x, masks, level, kinds):
                return curves
    bands = [fit._predict_limits(None, kind, level, None) for kind in kinds]
    curves = []
    for rows in map(np.flatnonzero, masks):
        # Where other predictors change, each ascending run of x is a line of its own.
        is_run = bool(grouping.held_names) and np.mean(np.diff(x_values[rows]) < 0) < 0.3
        rows = rows if is_run else rows[np.argsort(x_values[rows], kind="stable")]
        breaks = np.flatnonzero(np.diff(x_values[rows]) < 0) + 1
        parts = [x_values[rows].astype(float), *(band[:, rows] for band in bands)]
        positions, *parts = (np.insert(part, breaks, np.nan, axis=-1) for part in parts)
        curves.append((positions, parts))
    return curves


def _compute_fine_curves(
    fit: FitView,
    predictors: PredictorColumns,
    x: str,
    masks: list[Any],
    level: float,
    kinds: Sequence[str],
) -> list[tuple[Array, list[Array]]] | None:
    """Return None unless a grid that includes the data's x values reproduces their means."""
    columns, fitted = predictors.columns, fit.fitted
    x_values, grids = columns[x].reshape(-1), []
    for times in (x_values[mask] for mask in masks):
        distinct = np.unique(times)
        # Equal steps between the data's values are fine wherever those are close together.
        steps = np.linspace(0, len(distinct) - 1, GRID_SIZE // 2)
        between = np.interp(steps, np.arange(len(distinct)), distinct)
        regular = np.linspace(distinct[0], distinct[-1], GRID_SIZE)
        grid = np.unique(np.concatenate([distinct, between, regular]))
        grids.append(grid[::-1] if (np.diff(times) <= 0).all() else grid)
    sizes = [len(grid) for grid in grids]
    first_rows = np.repeat([mask.argmax() for mask in masks], sizes)
    values = {name: column[first_rows] for name, column in columns.items()}
    rows = create_rows(fit._solution, values | {x: np.concatenate(grids)}, sum(sizes)).retrace()
    bands = [predict_bands(fit, rows, level, kind) for kind in kinds]
    parts = zip(*(np.split(band, np.cumsum(sizes[:-1]), axis=1) for band in bands), strict=True)
    curves = [(grid, list(part)) for grid, part in zip(grids, parts, strict=True)]
    for mask, (grid, (band, *_)) in zip(masks, curves, strict=True):
        order = np.argsort(grid)
        errors = np.interp(x_values[mask], grid[order], band[0, order]) - fitted[mask]
        if not np.all(np.abs(errors) <= _CURVE_TOLERANCE * np.ptp(fitted)):
            return None
    return curves
