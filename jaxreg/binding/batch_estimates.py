"""The stored results of a batch, and their conversion to the inputs of resampling."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from jaxreg.binding.spec import ModelSpec
from jaxreg.core.problem import Problem
from jaxreg.resampling.preparation import SourceFit
from jaxreg.solvers.interfaces import Status
from jaxreg.strategies.interface import Estimates

_SEPARATION_STEP = 40  # puts separated rows within e⁻⁴⁰ of their limits


class BatchEstimates(NamedTuple):
    """Each array has one entry for each data set."""

    params: np.ndarray
    stderr: np.ndarray
    df: np.ndarray  # of each parameter's test
    status: np.ndarray
    point: np.ndarray  # finite, and with the auxiliary parameters
    dispersion: np.ndarray
    deviance: np.ndarray
    nobs: np.ndarray
    auxiliary: np.ndarray
    dropped: np.ndarray
    rank: np.ndarray
    objective: np.ndarray
    direction: np.ndarray  # of separation, or zeros
    flagged_mask: np.ndarray  # as in `Estimates`
    nonidentifiable_mask: np.ndarray  # as in `SolveResult`
    node_count: np.ndarray  # likewise, or zero

    @classmethod
    def from_estimates(cls, estimates: Estimates) -> "BatchEstimates":
        result, params, status = estimates.solve_result, estimates.params, estimates.status
        point, df = result.point, np.broadcast_to(result.df.reshape(len(params), -1), params.shape)
        scalars = (result.dispersion, result.deviance, np.nan_to_num(result.nobs, posinf=0))
        auxiliary = point[:, :0] if result.auxiliary is None else result.auxiliary
        dropped = np.zeros(params.shape, bool) if result.dropped is None else result.dropped
        masks = estimates.flagged_mask, result.nonidentifiable_mask[:, : params.shape[1]]
        nodes = np.zeros(len(params), np.int16) if result.node_count is None else result.node_count
        rest = (dropped, result.rank, result.objective, estimates.direction, *masks, nodes)
        return cls(params, result.stderr, df, status, point, *scalars, auxiliary, *rest)

    @classmethod
    def allocate(cls, count: int, spec: ModelSpec, has_empty: bool) -> "BatchEstimates":
        """Return estimates to be overwritten. If `has_empty`, they begin as those of no rows."""
        size, builder = spec.fit_options.size, spec.builder
        params, stderr, df = np.empty((3, count, size))
        status, nobs = np.full(count, Status.TOO_FEW_ROWS, np.int8), np.zeros(count, int)
        point = np.empty((count, size + builder.auxiliary_count))
        dispersion, deviance, rank, objective = np.empty((4, count))
        auxiliary = np.empty((count, len(builder.auxiliary_names)))
        if has_empty:
            for values in (params, stderr, df, dispersion, deviance, rank, objective, auxiliary):
                values[...] = np.nan
        dropped, *masks = np.zeros((3, count, size), bool)
        scalars = (dispersion, deviance, nobs)
        nodes = np.zeros(count, np.int16)
        rest = (dropped, rank, objective, np.zeros((count, size)), *masks, nodes)
        return cls(params, stderr, df, status, point, *scalars, auxiliary, *rest)

    @property
    def df_resid(self) -> np.ndarray:
        return self.nobs - self.rank

    @property
    def coefficients(self) -> np.ndarray:
        """Finite values that reproduce each fit, with zero for aliased columns."""
        return self.point[:, : self.params.shape[1]]

    def find_aliased_mask(self, spec: ModelSpec) -> np.ndarray:
        """Return, for each data set, `Solution.drops_aliased_columns` if it is unidentified."""
        drops_columns = self.dropped.any(axis=1) | (spec.design is not None)
        return drops_columns & (self.status == Status.UNIDENTIFIED)

    def store(self, indices: np.ndarray, chunk: "BatchEstimates") -> None:
        """Copy `chunk` to the data sets at `indices`, which are in increasing order."""
        is_contiguous = indices[-1] - indices[0] + 1 == len(indices)  # a slice copies faster
        where = slice(indices[0], indices[-1] + 1) if is_contiguous else indices
        for target, values in zip(self, chunk, strict=True):
            if target is not self.direction or values.any():  # unwritten zeros take no memory
                target[where] = values

    def create_source_fit(
        self, index: int, problem: Problem, stream: np.ndarray, fixed: np.ndarray | None = None
    ) -> SourceFit:
        point, dispersion, dropped = self.point[index], self.dispersion[index], self.dropped[index]
        if (status := int(self.status[index])) == Status.SEPARATED:
            point = point.copy()
            point[: len(dropped)] += _SEPARATION_STEP * self.direction[index]
        return SourceFit(problem, point, dispersion, status, dropped, stream, fixed)


@dataclass(frozen=True)
class BatchSourceFits(Sequence):
    """Each data set's `SourceFit`, built on demand, or None if its fit failed."""

    estimates: BatchEstimates
    get_spec: Callable[[int], ModelSpec]  # by row count; the other functions take an index
    get_columns: Callable[[int], Mapping[str, np.ndarray]]
    get_stream: Callable[[int], np.ndarray]
    fixed_mask: np.ndarray | None = None
    strata: Callable[[int], np.ndarray] | None = None

    def __len__(self) -> int:
        return len(self.estimates.status)

    def __getitem__(self, index: Any) -> Any:
        if self.estimates.status[index] >= Status.ITERATION_LIMIT:
            return None
        columns = dict(self.get_columns(index))
        complete_rows: Any = slice(None)
        if masks := [np.isnan(values) for values in columns.values() if np.isnan(values.sum())]:
            complete_rows = sum(mask.reshape(len(mask), -1).any(axis=1) for mask in masks) == 0
            columns = {name: values[complete_rows] for name, values in columns.items()}
        spec, stream = self.get_spec(len(next(iter(columns.values())))), self.get_stream(index)
        state = spec.builder.learn_state(spec.mean.constants, columns, np)
        problem = spec.builder.build_problem(columns, state, np)
        source = self.estimates.create_source_fit(index, problem, stream, self.fixed_mask)
        return source._replace(strata=self.strata and self.strata(index)[complete_rows])
