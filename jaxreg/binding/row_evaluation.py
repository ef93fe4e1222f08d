"""Tracing a function so that each row can have its own parameter values, as `formulas=` needs.

A function that takes all rows at once, as an ODE solver takes its output times, is called for one
row at a time. That is valid only if it gives the same means, which is checked on some of the data.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from jaxreg.arrays.types import Array
from jaxreg.binding.examples import ExampleSource
from jaxreg.binding.mean_function import ColumnTypes, Trace, trace_mean
from jaxreg.binding.signature import Signature
from jaxreg.core.parameters import ParameterLayout, Shapes
from jaxreg.data.observations import COMPONENT_COLUMN
from jaxreg.data.table import Table
from jaxreg.errors import InputError
from jaxreg.regression.predictors import NonlinearPredictor
from jaxreg.runtime.programs import run_program

_MIN_PROBE_ROWS, _MAX_PROBE_ROWS = 3, 12
_TOLERANCE = 1e-3  # relative; an ODE solver's steps depend on its output times


def trace_by_row(
    signature: Signature,
    shapes: Shapes,
    types: ColumnTypes,
    examples: ExampleSource,
    predictors: Sequence[str],
) -> Trace:
    """Return a row-wise trace of a function that may need the first of `predictors` in order."""
    time = next((name for name in predictors if name != COMPONENT_COLUMN), None)
    columns = _select_probe_rows(signature, examples.table, time)

    def trace_rows(count: int) -> Trace:
        rows = {name: x[:count] for name, x in zip(signature.columns, columns, strict=True)}
        source = replace(examples, table=Table(rows))
        return trace_mean(signature, shapes, types, count, source)

    try:
        (function, constants), joint = trace_rows(1), trace_rows(len(columns[0]))
    except InputError as error:
        raise _create_error(signature, "fails on fewer rows") from error
    by_row = replace(function, rowwise=True)
    layout = ParameterLayout(shapes)
    params = layout.flatten({**signature.start, **getattr(examples.start_shapes, "start", {})})
    # At a start of zero, a term that couples the rows could vanish.
    params = np.where(np.nan_to_num(params) == 0, np.linspace(0.4, 0.7, layout.size), params)
    pair = NonlinearPredictor(by_row, constants, columns), NonlinearPredictor(*joint, columns)
    actual, expected = map(np.asarray, run_program(_evaluate_predictors, pair, params))
    if not (np.isfinite(expected).all() and np.ptp(expected) > 0):
        raise _create_error(
            signature, "takes all rows at once, and is constant or NaN at the start"
        )
    if not np.abs(actual - expected).max() <= _TOLERANCE * np.ptp(expected):
        raise _create_error(signature, "gives a row a value that depends on the other rows")
    return by_row, constants


def _select_probe_rows(signature: Signature, table: Table, time: str | None) -> tuple[Array, ...]:
    """Return the function's columns for the longest series of rows in which `time` increases."""
    names = [name for name in signature.columns if name != COMPONENT_COLUMN]
    matrices = [table.columns[name].reshape(table.row_count, -1) for name in names]
    rows = np.flatnonzero(np.all([np.isfinite(values).all(axis=1) for values in matrices], axis=0))
    times = rows if time is None else matrices[names.index(time)][rows, 0]
    series = np.cumsum(np.diff(times, prepend=np.inf) <= 0)
    selected = rows[series == np.bincount(series, minlength=1).argmax()]
    if len(selected) < _MIN_PROBE_ROWS:
        selected = rows[np.unique(times, return_index=True)[1]]
    if len(selected) < 2:
        raise _create_error(signature, "takes all rows at once")
    rows = selected[np.unique(np.linspace(0, len(selected) - 1, _MAX_PROBE_ROWS).astype(int))]
    if len(names) == len(signature.columns):
        return tuple(table.columns[name][rows] for name in names)
    components = np.arange(np.nanmax(table.columns[COMPONENT_COLUMN]) + 1)
    tiled = np.tile(rows, len(components))
    return components.repeat(len(rows)), *(table.columns[name][tiled] for name in names)


def _evaluate_predictors(predictors: tuple[NonlinearPredictor, ...], params: Array) -> list[Array]:
    return [predictor.evaluate(params) for predictor in predictors]


def _create_error(signature: Signature, cause: str) -> InputError:
    return InputError(
        f"formulas gives each row its own {', '.join(signature.formulas)}, so the {signature.noun} "
        f"must compute each row by itself, but it {cause}. Start an ODE from a constant time such "
        "as t0=0, and give start values; or use separate= for a value in each group."
    )
