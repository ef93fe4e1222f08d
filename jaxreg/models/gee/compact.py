"""Estimating equations on one sorted copy of the columns, from which each strip builds its rows."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np

from jaxreg import linalg
from jaxreg.arrays import xp
from jaxreg.arrays.types import Array, Scalar
from jaxreg.backends.compact import allocate_zeros
from jaxreg.binding.builder import Columns
from jaxreg.core.grouping import number_groups
from jaxreg.core.problem import STATIC
from jaxreg.data.expressions import list_variables
from jaxreg.models.gee.correlations import Autoregressive, Unstructured
from jaxreg.models.gee.problem import GEEProblem
from jaxreg.models.gee.strips import MIN_STRIP_COUNT, STRIP_SIZE, StripPlan, plan_strips
from jaxreg.runtime import hardware
from jaxreg.solvers.interfaces import ConvergenceScale, QuadraticModel

_SAMPLE_SIZE = 2048  # rows


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SortedColumns:
    builder: Any = field(metadata=STATIC)  # a `GEEProblemBuilder` with a strip's group capacity
    strip_size: int = field(metadata=STATIC)
    state: Any
    columns: dict[str, Array]  # the active rows by group and time, then padding
    codes: Array
    offsets: Array  # as in `StripPlan`, then padding
    strip_count: Array

    def build_strip(self, index: Array) -> GEEProblem:
        builder, start, indices = self.builder, self.offsets[index], xp.arange(self.strip_size)
        columns, codes = jax.tree.map(
            lambda values: xp.dynamic_slice_in_dim(values, start, self.strip_size),
            (self.columns, self.codes),
        )
        mask, times, previous_rows = indices < self.offsets[index + 1] - start, None, None
        codes = xp.where(mask, codes - codes[0], 0)
        columns = {builder.weighting.cluster: codes} | columns
        regression = builder.build_regression(columns, self.state, xp, mask)
        if isinstance(builder.correlation, Autoregressive | Unstructured):
            has_previous = xp.append(False, codes[1:] == codes[:-1]) & mask
            previous_rows = xp.where(has_previous, indices - 1, -1)
            times = 1.0 * indices
            if (time := builder.weighting.time) is not None:
                times = columns[time].reshape(-1)
            elif isinstance(builder.correlation, Unstructured):  # otherwise only lags matter
                times -= xp.cummax(xp.where(has_previous, 0, indices))
            times = builder.encode_times(times, xp)[0]
        regression = regression.with_dataset(clusters=codes)
        return GEEProblem(regression, builder.correlation, codes, times, previous_rows)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class CompactGEEProblem(GEEProblem):
    """Its own rows are a sample, for start values. All sums pass over `source`."""

    source: SortedColumns = field(kw_only=True)

    def sum_strips[Tree](self, function: Callable[[GEEProblem], Tree]) -> Tree:
        @xp.jit  # so that it is traced once, not again for its shapes
        def evaluate_strip(index: Array) -> Tree:
            return function(linalg.apply_optimization_barrier(self.source.build_strip(index)))

        def add_strip(index: Array, total: Tree) -> Tree:
            return jax.tree.map(xp.add, total, evaluate_strip(index))

        count = self.source.strip_count
        zeros = jax.tree.map(xp.zeros_like, xp.eval_shape(evaluate_strip, 0 * count))
        return xp.fori_loop(0 * count, count, add_strip, zeros)

    def compute_convergence_scale(self) -> ConvergenceScale:
        return self.sum_strips(GEEProblem.compute_convergence_scale)

    def get_independent_objective(self) -> Any:
        return _IndependentObjective(self)


class _IndependentObjective:
    """The regression of all strips, for `NewtonSolver`. Start values come from the sample."""

    def __init__(self, problem: CompactGEEProblem) -> None:
        self._sample, self._sum_strips = problem.to_regression(), problem.sum_strips

    def __getattr__(self, name: str) -> Any:
        return getattr(self._sample, name)

    def compute_convergence_scale(self) -> ConvergenceScale:
        return self._sum_strips(lambda strip: strip.regression.compute_convergence_scale())

    def compute_derivatives(
        self, params: Array, observed: bool, factored: bool, convex: Scalar
    ) -> QuadraticModel:
        arguments = params, observed, factored, convex
        return self._sum_strips(lambda strip: strip.regression.compute_derivatives(*arguments))


def sort_columns(builder: Any, columns: Columns, state: Any) -> GEEProblem | None:
    """Return the compact problem of a `GEEProblemBuilder`, or None if there would be few strips
    or a time is invalid."""
    groups, time = builder.weighting.cluster, builder.weighting.time
    size = hardware.choose_block_rows(len(builder.form.names), row_count := len(columns[groups]))
    size = size if hardware.is_on_accelerator() else min(size, STRIP_SIZE)
    if isinstance(builder.correlation, Unstructured):  # which has a matrix for each group
        size //= 4
    if row_count < MIN_STRIP_COUNT * size:
        return None
    mask = builder.build_dataset(columns, state, np).active_mask
    codes = number_groups(columns[groups].reshape(-1), mask, np)
    is_timed = time and isinstance(builder.correlation, Autoregressive | Unstructured)
    plan = plan_strips(codes, mask, columns[time].reshape(-1) if is_timed else None, size)
    if plan is None:
        return None
    design, count = builder.form.design, plan.offsets[-1]
    variables = {*design.predictor_variables, *list_variables(design.response_tree)}
    variables |= {builder.weighting.weights, time if is_timed else None}
    codes = _copy_sorted(codes, plan)
    copies = {name: _copy_sorted(x, plan) for name, x in columns.items() if name in variables}
    if is_timed:
        times, is_same_group = (
            copies[time][:count].reshape(-1),
            codes[1:count] == codes[: count - 1],
        )
        if not np.isfinite(times).all() or (is_same_group & (times[1:] == times[:-1])).any():
            return None
    offsets = np.zeros(2 * len(codes) // plan.size + 2, int)
    offsets[: len(plan.offsets)] = plan.offsets
    correlation = replace(builder.correlation, group_capacity=plan.group_capacity)
    builder, strip_count = (
        replace(builder, correlation=correlation),
        np.array(len(plan.offsets) - 1),
    )
    source = SortedColumns(builder, plan.size, state, copies, codes, offsets, strip_count)
    rows = np.linspace(0, count - 1, _SAMPLE_SIZE).astype(int)
    sample = {groups: codes[rows]} | {name: values[rows] for name, values in copies.items()}
    regression = builder.build_regression(sample, state, np)
    return CompactGEEProblem(regression, correlation, codes[rows], None, None, source=source)


def _copy_sorted(values: np.ndarray, plan: StripPlan) -> np.ndarray:
    """Return the rows in the plan's order. The last is repeated to fill a strip, and zeros follow
    up to a length that similar data sets share."""
    count = int(plan.offsets[-1])
    length = hardware.round_up_rows(count) + plan.size
    result = allocate_zeros((length, *values.shape[1:]), values.dtype)
    for start in range(0, count, plan.size):
        rows = slice(start, min(start + plan.size, count))
        result[rows] = values[rows if isinstance(plan.order, slice) else plan.order[rows]]
    result[count : count + plan.size] = result[count - 1]
    return result
