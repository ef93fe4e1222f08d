"""Builds the problem of one data set of a batch under a trace, where invalid data cannot raise."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from jaxreg.arrays import xp
from jaxreg.arrays.types import Array, PyTree
from jaxreg.binding.builder import Columns, FormulaForm, ProblemBuilder
from jaxreg.core.problem import Problem


class SharedInputs(NamedTuple):
    """What all data sets of a batch have in common."""

    constants: PyTree
    columns: Columns
    row_mask: Array | None = None  # false on padding, which repeats a real row


@dataclass(frozen=True)
class ColumnProblemFactory:
    """The `ProblemFactory` of a batch. Invalid rows get a NaN response, and so fail the fit."""

    builder: ProblemBuilder
    has_missing: bool  # rows with NaN are missing or padding, and do not count
    has_shared_design: bool

    def __call__(self, shared: SharedInputs, dataset_columns: Columns) -> Problem:
        builder = self.builder
        columns, row_mask, invalid_masks = self.mask_missing_rows(shared, dataset_columns)
        state = builder.learn_state(shared.constants, columns, xp, row_mask)
        problem: Any = builder.build_problem(columns, state, xp, row_mask)
        invalid_masks += [mask for _, mask, _ in builder.weighting.find_violations(columns)]
        if isinstance(builder.form, FormulaForm):
            if self.has_missing:  # a row that does not count must not spread its NaN
                blocks = problem.predictor.blocks
                invalid_masks.append(_reduce_any(~xp.isfinite(block) for block in blocks))
                blocks = tuple(xp.where(xp.isfinite(block), block, 0) for block in blocks)
                problem = problem.with_predictor(replace(problem.predictor, blocks=blocks))
            problem = problem.with_layout("shared" if self.has_shared_design else "own")
        if not invalid_masks:
            return problem
        is_invalid = _reduce_any(invalid_masks)
        is_invalid = is_invalid if row_mask is None else is_invalid & row_mask
        y, counts = problem.dataset.y, problem.dataset.frequencies
        counts = None if counts is None else xp.where(is_invalid, 1, counts)
        return problem.with_dataset(y=xp.where(is_invalid, xp.nan, y), frequencies=counts)

    def mask_missing_rows(
        self, shared: SharedInputs, dataset_columns: Columns
    ) -> tuple[Columns, Array | None, list[Array]]:
        """Return the columns without NaN, the mask of complete rows, and masks of invalid rows."""
        columns, row_mask = {**shared.columns, **dataset_columns}, shared.row_mask
        if not self.has_missing:
            return columns, row_mask, []
        is_complete = ~_reduce_any(xp.isnan(values) for values in columns.values())
        row_mask = is_complete if row_mask is None else row_mask & is_complete
        invalid_masks = [_reduce_any(xp.isinf(values) for values in columns.values())]
        if not self.builder.form.rowwise:  # its rows cannot be left out under a trace
            invalid_masks, row_mask = [*invalid_masks, ~row_mask], xp.ones_like(row_mask)
        columns = {name: _fill_missing(values) for name, values in columns.items()}
        return columns, row_mask, invalid_masks


def _reduce_any(masks: Iterable[Array]) -> Array:
    """Return for each row whether any of its entries is true in any of the `masks`."""
    counts: Any = sum(mask.reshape(len(mask), -1).any(axis=1) for mask in masks)
    return counts > 0


def _fill_missing(values: Array) -> Array:
    """Replace NaN by another row's value. No other column is read, so a shared one stays shared."""
    is_nan = xp.isnan(values)
    return xp.where(is_nan, xp.max(xp.where(xp.isfinite(values), values, -1e300), axis=0), values)
