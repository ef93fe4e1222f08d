"""Building the estimating equations from the columns of a panel."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import combinations
from types import ModuleType
from typing import Any, Self, cast

import numpy as np

from jaxreg.arrays.types import Array
from jaxreg.binding.builder import Columns, ProblemBuilder
from jaxreg.binding.solution import Solution
from jaxreg.core.grouping import number_groups
from jaxreg.core.panels import find_repeated_times, link_rows, reject_repeated_times
from jaxreg.errors import InputError
from jaxreg.models.gee import correlations
from jaxreg.models.gee.autoregression import measure_lags
from jaxreg.models.gee.compact import sort_columns
from jaxreg.models.gee.correlations import Autoregressive, Estimator, Independent, Unstructured
from jaxreg.models.gee.problem import GEEProblem
from jaxreg.runtime.hardware import round_up_groups
from jaxreg.solvers.interfaces import Status

_MAX_DISTINCT_TIMES = 40  # of an unstructured correlation


@dataclass(frozen=True)
class GEEProblemBuilder(ProblemBuilder):
    correlation: correlations.WorkingCorrelation = field(kw_only=True)
    time_step: float = 1.0  # the lag at which an AR(1) correlation equals α
    times: tuple[float, ...] = ()  # the distinct ones, for an unstructured correlation

    traits, likelihood = GEEProblem.traits, None

    @property
    def auxiliary_count(self) -> int:
        return super().auxiliary_count + 1

    @property
    def embeds_data(self) -> bool:
        """Whether values of the time column are constants of the compiled programs."""
        return self.time_step != 1 or self.times != tuple(range(len(self.times)))

    @property
    def auxiliary_names(self) -> tuple[str, ...]:
        if isinstance(self.correlation, Unstructured):
            return ("scale", *(f"alpha[{s:g},{t:g}]" for s, t in combinations(self.times, 2)))
        return ("scale",) if isinstance(self.correlation, Independent) else ("scale", "alpha")

    def build_problem(
        self, columns: Columns, state: Any, xp: ModuleType, row_mask: Array | None = None
    ) -> GEEProblem:
        """A row with a repeated or unknown time gets a NaN response, which makes the fit fail."""
        regression = self.build_regression(columns, state, xp, row_mask)
        y, active_mask = regression.dataset.y, regression.dataset.active_mask
        codes = number_groups(cast(Array, regression.dataset.clusters), active_mask, xp)
        times = previous_rows = None
        if isinstance(self.correlation, Autoregressive | Unstructured):
            times = None if (time := self.weighting.time) is None else columns[time].reshape(-1)
            times, previous_rows = link_rows(codes, times, active_mask, xp)
            is_repeated = find_repeated_times(times, previous_rows)
            times, is_unknown = self.encode_times(times, xp)
            is_invalid = is_repeated | is_unknown
            y = xp.where(is_invalid if active_mask is None else is_invalid & active_mask, np.nan, y)
        regression = regression.with_dataset(y=y, clusters=codes)
        return GEEProblem(regression, self.correlation, codes, times, previous_rows)

    def encode_times(self, times: Array, xp: ModuleType) -> tuple[Array, Any]:
        """Return the times of a `Panel`, and a mask of those that the correlation lacks."""
        if not isinstance(self.correlation, Unstructured):
            return (times - times.min()) / self.time_step, False
        levels = xp.asarray(self.times)
        indices = xp.minimum(xp.searchsorted(levels, times), len(levels) - 1)
        return indices, levels[indices] != times

    def build_compact_problem(self, columns: Columns, state: Any) -> GEEProblem | None:
        return sort_columns(self, columns, state)

    def merge_capacity(self, other: Any) -> Self | None:
        capacity = max(self.correlation.group_capacity, other.correlation.group_capacity)
        merged, other = (
            replace(builder, correlation=replace(builder.correlation, group_capacity=capacity))
            for builder in (self, other)
        )
        return merged if merged == other else None

    def describe_status(self, solution: Solution) -> str | None:
        result = solution.solve_result
        if solution.status != Status.BOUNDARY or result.point[-1] == Estimator.MOMENTS:
            return None
        substitute = "a bounded estimate of the correlation"
        if not cast(Array, result.auxiliary)[1:].any():
            substitute = "the independent working correlation"
        elif isinstance(self.correlation, Unstructured):
            substitute = "an exchangeable working correlation"
        return (
            "No solution was found at which the moment estimate of the working correlation is "
            f"positive definite, so the fit uses {substitute}."
        )

    def check_data(self, columns: Columns, state: Any, locate: Callable[[int], str]) -> None:
        problem = self.build_problem(columns, state, np)
        groups, time = self.weighting.cluster, self.weighting.time
        if not problem.codes.any():
            raise InputError(f"Column {groups!r} has one group. Estimating equations need many.")
        if time and problem.times is not None:
            reject_repeated_times(
                np.isnan(problem.dataset.y), columns[time], (time, groups), locate
            )


def create_gee_builder(
    base: ProblemBuilder, name: str, columns: Columns, dataset_indices: np.ndarray | None
) -> GEEProblemBuilder:
    """Return a builder for the correlation `name`, with array sizes measured on the data.

    Where `columns` pool several data sets, `dataset_indices` gives each row's.
    """
    groups, time = columns[str(base.weighting.cluster)].reshape(-1), base.weighting.time
    is_complete, is_pooled = ~np.isnan(groups), dataset_indices is not None
    codes = number_groups(groups if is_complete.all() else groups[is_complete], None, np)
    group_count = codes.max(initial=-1) + 1
    if dataset_indices is not None:
        labels = dataset_indices[is_complete] * len(codes) + codes
        labels, codes = np.unique(labels, return_inverse=True)
        group_count = np.bincount(labels // max(len(codes), 1), minlength=1).max()
    correlation_type, capacity = correlations.CORRELATIONS[name], round_up_groups(group_count)
    builder = GEEProblemBuilder(**vars(base), correlation=correlation_type(capacity))
    if correlation_type not in (Autoregressive, Unstructured):
        return builder
    max_size = int(np.bincount(codes).max(initial=1))
    if correlation_type is Autoregressive:
        step, bin_count, is_integer = 1.0, round_up_groups(max_size - 1), True
        if time is not None:
            times = columns[time].reshape(-1)
            times = times if is_complete.all() else times[is_complete]
            step, bin_count, is_integer = measure_lags(codes, times, max_size, is_pooled)
        autoregressive = Autoregressive(capacity, bin_count, is_integer)
        return replace(builder, correlation=autoregressive, time_step=step)
    times = np.arange(1.0 * max_size) if time is None else np.unique(columns[time])
    times = times[np.isfinite(times)]
    if len(times) > _MAX_DISTINCT_TIMES:
        raise InputError(
            f"An unstructured correlation takes at most {_MAX_DISTINCT_TIMES} distinct times, but "
            f"there are {len(times):,}. Use 'ar1' or 'exchangeable'."
        )
    correlation = Unstructured(capacity, len(times))
    return replace(builder, correlation=correlation, times=tuple(times.tolist()))
