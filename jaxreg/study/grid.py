"""The cells of a study, and the true and null parameter values in each."""

import itertools
import math
import numbers
import re
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np

from jaxreg.binding import option_values
from jaxreg.core.parameters import ParameterLayout
from jaxreg.data.column_lookup import as_mapping, is_column, is_table
from jaxreg.errors import InputError
from jaxreg.study.measures import COLUMNS
from jaxreg.tracing.lazy_evaluation import get_signature

Cell = Mapping[str, Any]
MAX_CELL_COUNT = 100_000
_LIMIT_TEXT = f"the limit of {MAX_CELL_COUNT:,} cells. Use fewer values, or split the study."
_RESERVED_NAMES = {"method", "param", "rep", "estimate", "stderr", "status", *COLUMNS}


def read_grid(grid: Any) -> list[Cell]:
    """Return every combination of a dict of lists, or the rows of a table or list of dicts."""
    cells: list[Cell]
    if isinstance(grid, list | tuple):
        _check_cell_count(len(grid))
    if grid is None or isinstance(grid, Mapping):
        axes = {name: _read_axis(name, values) for name, values in (grid or {}).items()}
        _check_cell_count(math.prod(map(len, axes.values())))
        cells = [dict(zip(axes, row, strict=True)) for row in itertools.product(*axes.values())]
    elif isinstance(grid, list | tuple) and all(isinstance(cell, Mapping) for cell in grid):
        cells = [{name: _as_python(value) for name, value in cell.items()} for cell in grid]
    elif is_table(grid):
        axes = {name: _read_axis(name, values) for name, values in as_mapping(grid).items()}
        cells = [dict(zip(axes, row, strict=True)) for row in zip(*axes.values(), strict=True)]
    else:
        raise InputError("grid must be a dict of lists, such as {'n': [20, 100]}, or a table.")
    if not cells or any(cell.keys() != cells[0].keys() for cell in cells):
        raise InputError("The grid needs at least one cell, and the same names in all.")
    for name in _RESERVED_NAMES.intersection(cells[0]):
        raise InputError(f"The grid cannot use the name {name!r}, a column of the results.")
    return cells


def format_cell_key(cell: Cell) -> str:
    """Return text that is the same for equal cells in every process. It seeds their draws."""
    return repr(sorted((name, format_value(value)) for name, value in cell.items()))


def format_value(value: Any) -> str:
    """Return canonical text: the same for 20 and 20.0, and the name of a function."""
    if is_number(value):
        return repr(float(value))
    if isinstance(value, list | tuple | np.ndarray | jax.Array):
        items = np.asarray(value).tolist() if hasattr(value, "ndim") else value
        return repr(list(map(format_value, items))) if np.iterable(items) else format_value(items)
    if hasattr(value, "dist") and hasattr(value, "kwds"):  # a frozen SciPy distribution
        texts = [*map(repr, value.args), *(f"{name}={item!r}" for name, item in value.kwds.items())]
        return f"{value.dist.name}({', '.join(texts)})"
    return getattr(value, "__qualname__", None) or re.sub(r" at 0x\w+", "", str(value))


def list_objects(cell: Cell) -> list[Any]:
    """Return the values that `format_value` does not determine, such as functions."""

    def is_literal(value: Any) -> bool:
        if isinstance(value, list | tuple):
            return all(map(is_literal, value))
        return isinstance(value, numbers.Real | str | None)

    return [value for _, value in sorted(cell.items()) if not is_literal(value)]


def is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def evaluate_values(cell: Cell, role: str, values: Any) -> dict[str, float]:
    """Return values by flat name. A function gets the grid values it names, or else the cell."""
    if callable(values):
        arguments = get_signature(values).parameters
        if any(argument.kind == argument.VAR_KEYWORD for argument in arguments.values()):
            values = values(**cell)
        elif len(arguments) == 1 and cell.keys().isdisjoint(arguments):
            values = values(dict(cell))
        else:
            values = values(**{name: value for name, value in cell.items() if name in arguments})
    flat: dict[str, float] = {}
    for name, value in check_values(role, values).items():
        array = option_values.read_finite_floats(f"{role}[{name!r}]", value)
        flat.update(zip(ParameterLayout(((name, array.shape),)).names, array.ravel(), strict=True))
    return flat


def check_values(role: str, values: Any) -> Any:
    """Validate `truth` or `null`. Return a function of the cell unchanged, and else a dict."""
    if not (values is None or callable(values) or hasattr(values, "keys")):
        raise InputError(f"{role} must map parameters to values, not {values!r}.")
    return values if callable(values) else dict({} if values is None else values)


def _check_cell_count(count: int) -> None:
    if count > MAX_CELL_COUNT:
        size = f"{count:,}" if count < 10**15 else f"about 1e{math.log10(count):.0f}"
        raise InputError(f"The grid has {size} cells, more than {_LIMIT_TEXT}")


def _read_axis(name: str, values: Any) -> list[Any]:
    if is_column(values) or getattr(values, "shape", None):
        _check_cell_count(len(values))
    values = np.asarray(values) if is_column(values) else values
    values = values.tolist() if hasattr(values, "tolist") else values
    is_iterable = isinstance(values, Iterable) and not isinstance(values, str)
    values = list(itertools.islice(values, MAX_CELL_COUNT + 1)) if is_iterable else [values]
    if len(values) > MAX_CELL_COUNT:
        raise InputError(f"grid[{name!r}] has more values than {_LIMIT_TEXT}")
    if not values:
        raise InputError(f"grid[{name!r}] has no values.")
    return [_as_python(value) for value in values]


def _as_python(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else value
