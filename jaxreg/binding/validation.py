"""Checks on the values of one data set, with errors that name the column and the row."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from jaxreg.arrays.types import PyTree
from jaxreg.binding.builder import DescribeRow, FormulaForm, ProblemBuilder
from jaxreg.binding.spec import ModelSpec
from jaxreg.data.design import check_design_fits
from jaxreg.data.observations import OBSERVED_COLUMN
from jaxreg.data.snapshot import ColumnSnapshot
from jaxreg.data.syntax import prefix_errors
from jaxreg.data.table import Table, describe_row
from jaxreg.errors import FitError, InputError, format_list
from jaxreg.families.family import Family

_BLOCK_SIZE = 1 << 19  # entries of the design that are built at once
_MAX_CHECKED_DATASETS = 200


class CompleteRows:
    """A table without its incomplete rows, and the map back to the original rows."""

    def __init__(self, table: Table, keep_levels: bool = False) -> None:
        self.snapshot = ColumnSnapshot(dict(table.columns))
        self.dropped = table.find_missing_rows(self.snapshot.finite_names)
        self._index, self._original_row_count = table.index, table.row_count
        if len(self.dropped) == table.row_count:
            empty = [name for name, values in table.columns.items() if np.isnan(values).all()]
            cause = f"column {empty[0]!r} is empty" if empty else "every row has a missing value"
            raise FitError(f"There are no rows to fit: {cause}.", "too_few_rows")
        if len(self.dropped):
            self.table = table.take(self._original_indices, keep_levels)  # a copy
            self.snapshot = ColumnSnapshot(self.table.columns, self.table.columns.keys())
        else:
            self.table = table.replace(columns=self.snapshot.columns)

    @cached_property
    def _original_indices(self) -> np.ndarray:
        return np.delete(np.arange(self._original_row_count), self.dropped)

    @property
    def labels(self) -> Any:
        """The table's labels of the complete rows, or else their original indices."""
        return self._original_indices if self._index is None else self.table.index

    @property
    def dropped_positions(self) -> np.ndarray:
        """The positions of the user's rows, or in a raveled image, that the fit does not use."""
        if (layout := self.table.layout) is None:
            return self.dropped
        is_unused = np.ones(self._original_row_count, bool)
        is_unused[self._original_indices] = self.table.columns.get(OBSERVED_COLUMN, 1) == 0
        return np.flatnonzero(is_unused.reshape(layout.component_count, -1).all(axis=0))

    def describe_row(self, row: int) -> str:
        position = int(self._original_indices[row])
        return describe_row(position, self._index, self.table.layout, self._original_row_count)

    def describe_rows(self, rows: Sequence[int] | np.ndarray) -> str:
        return format_list(rows, 5, self.describe_row)


def check_any_dataset(
    spec: ModelSpec, get_table: Callable[[int], Table], labels: Any, noun: str
) -> None:
    """Raise an error if all sampled data sets are invalid. If only some are, they get a status."""
    errors = []
    for index in np.unique(np.linspace(0, len(labels) - 1, _MAX_CHECKED_DATASETS).astype(int)):
        try:
            check_rows(spec, CompleteRows(get_table(index), keep_levels=True))
            return
        except FitError:
            continue
        except InputError as error:
            errors.append(InputError(f"{noun} {labels[index]}: {error}"))
    if errors:
        raise errors[0]


def check_rows(spec: ModelSpec, rows: CompleteRows) -> PyTree:
    """Run all checks on one data set, and return the state that the builder learns from it."""
    builder, columns = spec.builder, rows.table.columns
    check_columns(builder, rows, state := builder.learn_state(spec.mean.constants, columns, np))
    if isinstance(builder.form, FormulaForm):
        check_design(builder.form, rows, state)
    builder.check_data(columns, state, rows.describe_row)
    return state


def check_columns(builder: ProblemBuilder, rows: CompleteRows, state: PyTree) -> None:
    """Check the weights, the frequencies, the designs of parameters and the response."""
    columns, describe_row = rows.table.columns, rows.describe_row
    for name, is_invalid, rule in builder.weighting.find_violations(columns):
        if is_invalid.any():
            row = int(is_invalid.argmax())
            value = columns[name][row].item()
            raise InputError(f"Column {name!r} is {value:g} in {describe_row(row)}. {rule}")
    for index, entry in enumerate(builder.form.designs or ()):
        with prefix_errors(f"In formulas[{entry.parameter!r}]: "):
            check_design_fits(entry.design, rows.table.row_count)
            check_design(FormulaForm(entry.design), rows, state.transforms[index])
    subject, family = f"The response {builder.form.response_name!r}", builder.family
    y, trials = builder.form.read_response(columns, state, np)
    if trials is None:
        _check_response(subject, y, family, describe_row)
    elif family is None or family.support != (0, 1):
        raise InputError(
            f"{subject} has two columns, which are read as successes and failures and need a "
            "binomial family. For many data sets use fit_many."
        )
    elif not (is_valid := np.isfinite(y) & (y >= 0) & (y <= trials)).all():
        row = int(is_valid.argmin())
        raise InputError(
            f"{subject} is ({y[row]:g}, {trials[row] - y[row]:g}) in {describe_row(row)}. "
            "Successes and failures cannot be negative."
        )


def check_design(form: FormulaForm, rows: CompleteRows, state: PyTree) -> None:
    """Check that the design matrix and the offset are finite, one block of rows at a time."""
    step = max(_BLOCK_SIZE // len(form.design.names), 1)
    for first_row in range(0, rows.table.row_count, step):
        window = {name: values[first_row:][:step] for name, values in rows.table.columns.items()}
        predictor, first_column = form.build_predictor(window, state, np), 0
        offsets = () if predictor.offset is None else (predictor.offset,)
        input_ids = set(map(id, window.values()))  # input columns are known to be finite
        for block in (*predictor.blocks, *offsets):
            matrix = block.reshape(len(block), -1)
            if id(block) not in input_ids and not np.isfinite(matrix).all():
                row, column = np.argwhere(~np.isfinite(matrix))[0]
                name = [*form.design.names, "offset(...)"][first_column + column]
                location = rows.describe_row(first_row + row)
                raise InputError(_explain_non_finite_term(name, matrix, row, column, location))
            first_column += matrix.shape[1]


def _explain_non_finite_term(name: str, matrix: Any, row: int, column: int, location: str) -> str:
    if np.isnan(matrix[:, column]).all() and name.startswith("s("):
        return (
            f"The smooth {name.rpartition('[')[0]} has fewer distinct values than its "
            f"k = {matrix.shape[1] + 1}. Lower k, or make it a plain term."
        )
    if np.isnan(matrix[:, column]).all() and name.startswith("te("):
        return (
            f"A margin of {name.rpartition('[')[0]} has fewer distinct values than its k. Lower k."
        )
    if np.isnan(matrix[:, column]).all() and name.startswith("ns("):
        return (
            f"The term {name} is undefined: its argument is constant, or a knot is not strictly "
            "inside the range of the data. Move the knots, or give boundary_knots."
        )
    has_others = np.count_nonzero(~np.isfinite(matrix[:, column])) > 1
    advice = "Other rows have no finite value either. Drop them" if has_others else "Drop that row"
    value = matrix[row, column]
    return f"The term {name} is {value:g} in {location}. {advice} or change the transform."


def _check_response(subject: str, y: Any, family: Family | None, describe_row: DescribeRow) -> None:
    low, high = float(y.min()), float(y.max())
    if 0 < (magnitude := max(-low, high)) < math.inf and not 1e-140 < magnitude < 1e140:
        raise InputError(f"{subject} reaches {magnitude:g}, too extreme to square. Rescale it.")
    is_valid: Any = np.isfinite if family is None else family.is_in_support
    if math.isfinite(low) and math.isfinite(high) and is_valid(low) and is_valid(high):
        return
    row = int((np.isfinite(y) & is_valid(y)).argmin())
    advice = "Drop that row or change the transform."
    advice = _describe_support(family) if family and np.isfinite(y[row]) else advice
    raise InputError(f"{subject} is {y[row]:g} in {describe_row(row)}. {advice}")


def _describe_support(family: Family) -> str:
    low, high = family.support
    if (low, high) == (0, 1):
        return (
            f"The {family.name} family needs values from 0 to 1. For counts, give successes and "
            "failures, as in cbind(successes, failures)."
        )
    limits = f"above {low:g}" if family.open_below else f"of at least {low:g}"
    limits += f" and at most {high:g}" if math.isfinite(high) else ""
    return f"The {family.name} family needs values {limits}. Correct it or choose another family."
