"""One data set under one model, validated and placed on a backend."""

from collections.abc import Iterator
from functools import cache, cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from jaxreg.arrays.types import PyTree
from jaxreg.backends.blockwise import create_backend, exceeds_one_block
from jaxreg.backends.chunks import concatenate_trees
from jaxreg.backends.compact import CompactBackend
from jaxreg.backends.interface import Stage, find_design
from jaxreg.backends.row_blocks import BlockBuilder
from jaxreg.backends.single import SingleBackend
from jaxreg.backends.solve_task import SolveResult
from jaxreg.backends.width_buckets import join_design_blocks
from jaxreg.binding.builder import Columns, FormulaForm, ProblemBuilder
from jaxreg.binding.spec import ModelSpec
from jaxreg.binding.validation import CompleteRows, check_columns, check_design
from jaxreg.core.problem import Problem
from jaxreg.data.design import Design, check_design_fits
from jaxreg.data.expressions import list_variables
from jaxreg.data.table import Table
from jaxreg.errors import warn_fit
from jaxreg.inference.stages import FitState
from jaxreg.linalg import FEW_COLUMNS
from jaxreg.runtime.hardware import round_up_rows

_MAX_INDEXED_ROWS = 256


class Observations(NamedTuple):
    y: np.ndarray
    weights: np.ndarray  # precision weights, times any trials
    counts: np.ndarray


class Sample:
    """A blockwise or compact backend reads the caller's arrays in each pass, so every method
    that starts a pass first verifies that they are unchanged."""

    message_prefix = ""  # names the data set in warnings, if it is one of a batch

    def __init__(self, spec: ModelSpec, rows: CompleteRows) -> None:
        self.spec, self.rows, self.row_count = spec, rows, rows.table.row_count
        builder, size, columns = spec.builder, spec.fit_options.size, rows.table.columns
        form, is_splittable = builder.form, builder.is_splittable
        if isinstance(form, FormulaForm):
            check_design_fits(form.design, self.row_count)
        self.is_blockwise = is_splittable and exceeds_one_block(self.row_count, size)
        self.state = builder.learn_state(spec.mean.constants, columns, np)
        check_columns(builder, rows, self.state)
        self.compact_problem = compact = builder.build_compact_problem(columns, self.state)
        is_large = self.is_blockwise or compact is not None
        # Small data are copied. Of large data only the clusters are, which covariances keep.
        rows.snapshot.detach([builder.weighting.cluster or ""] if is_large else None)
        build = partial(_build_rows, builder, columns, self.state, self.is_blockwise)
        create = partial(create_backend, build, self.row_count, size, form.rowwise, is_splittable)
        if is_splittable and self.row_count <= _MAX_INDEXED_ROWS:
            create = partial(_create_small_backend, build, self.row_count, size)
        self._backend: SingleBackend = (
            create()
            if compact is None
            else CompactBackend(compact, create, rows.snapshot.verify, self.row_count, size)
        )
        if self.design and (is_large or not self._backend.has_finite_design):
            assert isinstance(form, FormulaForm)
            check_design(form, rows, self.state)
        if compact is None:
            builder.check_data(columns, self.state, rows.describe_row)

    @property
    def design(self) -> Design | None:
        return self.spec.design

    @property
    def is_linear(self) -> bool:
        return self.spec.is_linear

    def warn(self, message: str) -> None:
        warn_fit(self.message_prefix + message)

    @property
    def table(self) -> Table:
        """The complete rows as they were when fitted."""
        self.rows.snapshot.verify()
        return self.rows.table

    @cached_property
    def observed(self) -> Observations:
        builder, design = self.spec.builder, self.design
        names = list_variables(design.response_tree) if design else (builder.form.response_name,)
        self.rows.snapshot.verify(names=[*names, *builder.weighting.columns])
        parts = []
        for rows in self._backend.list_blocks():
            dataset = self._backend.build_problem(rows).dataset
            arrays = (dataset.y, dataset.weights, dataset.frequencies)
            parts.append([np.ones(dataset.row_count) if a is None else a for a in arrays])
        return Observations(*concatenate_trees(parts))

    @property
    def response(self) -> tuple[np.ndarray, np.ndarray]:
        """The response, and each row's weight times its frequency."""
        y, weights, counts = self.observed
        return y, weights * counts

    def copy_problem(self, rows: slice | np.ndarray = slice(None)) -> Problem:
        """Return the problem of these `rows`. It shares no memory with the caller's data."""
        if not self.is_blockwise:
            return self._backend.build_problem(rows)
        columns = self.rows.snapshot.copy_rows(rows)
        return _build_rows(self.spec.builder, columns, self.state, True, slice(None))

    def get_build_function(self) -> BlockBuilder:
        """Return `copy_problem` without its copies and checks, for use within one operation."""
        self.rows.snapshot.verify()
        return self._backend.build_problem

    def iterate_blocks(self) -> Iterator[Problem]:
        """Yield the problem in blocks of rows that fit in memory."""
        return map(self.get_build_function(), self._backend.list_blocks())

    def run_stage(self, stage: Stage, inputs: PyTree) -> tuple[PyTree, PyTree]:
        """Return a stage's sums over rows, and its arrays with one entry for each row."""
        self.rows.snapshot.verify()
        return self._backend.map_reduce_rows(stage, inputs)

    def create_fit_state(
        self, result: SolveResult, direction: np.ndarray | None, root: np.ndarray | None = None
    ) -> FitState:
        """Return the inputs of the stages that describe a fit."""
        return FitState(result.point, direction, root, result.deviance, result.nobs, *self._totals)

    @cached_property
    def _totals(self) -> tuple[np.ndarray, np.ndarray]:
        """The total weight, and the weighted mean of the response."""
        y, weights = self.response
        return weights.sum(), np.sum(weights * y) / weights.sum()


def _create_small_backend(build: BlockBuilder, row_count: int, param_count: int) -> SingleBackend:
    """Like `create_backend`, but it builds the padding as rows, which saves copying the problem."""
    indices, row_mask = _create_padding(row_count)
    problem = build(indices)
    counts = problem.dataset.frequencies
    problem = problem.with_dataset(frequencies=row_mask * (1 if counts is None else counts))
    problem = join_design_blocks(problem) if find_design(problem) else problem
    return SingleBackend(problem, row_count, param_count)


@cache
def _create_padding(row_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return row indices that repeat the last row, and a mask that is 0.0 for the repeats."""
    slots = np.arange(round_up_rows(row_count))
    return np.minimum(slots, row_count - 1), (slots < row_count).astype(float)


def _build_rows(
    builder: ProblemBuilder, columns: Columns, state: PyTree, is_blockwise: bool, rows: Any
) -> Problem:
    problem = builder.build_problem({name: columns[name][rows] for name in columns}, state, np)
    design = find_design(problem) if is_blockwise else None
    return join_design_blocks(problem) if design and len(design.blocks) > FEW_COLUMNS else problem
