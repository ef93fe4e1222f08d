"""Refitting one data set many times, with some parameters fixed or some observations left out.

The refits differ only in their inputs, so one compiled program serves profiles, analysis of
deviance, stepwise selection and cross-validation. `fixed_values` has a row for each refit and a
column for each parameter, with NaN for a free one.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from types import ModuleType
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxreg.arrays import xp
from jaxreg.arrays.types import Array, PyTree
from jaxreg.backends.batched import BatchedBackend, plan_batch_layout, should_share_design
from jaxreg.backends.blockwise import create_backend
from jaxreg.backends.chunks import concatenate_trees
from jaxreg.backends.interface import Backend
from jaxreg.binding.batch_estimates import BatchEstimates
from jaxreg.binding.builder import require_likelihood
from jaxreg.binding.sample import Sample
from jaxreg.binding.solution import Solution
from jaxreg.binding.spec import ModelSpec
from jaxreg.core.problem import Problem
from jaxreg.errors import InputError
from jaxreg.regression.base import PredictorProblem
from jaxreg.regression.predictors import LinearPredictor
from jaxreg.results.distribution import get_link
from jaxreg.runtime import hardware
from jaxreg.runtime.operations import get_operation_id, use_operation
from jaxreg.runtime.threads import Progress, map_in_threads
from jaxreg.solvers.interfaces import Status
from jaxreg.strategies.attempts import create_primary_attempt
from jaxreg.strategies.interface import Estimates, FitOptions
from jaxreg.strategies.standard import fit_problems

_MIN_THREADED_WORK = 1 << 18  # rows × parameters × refits


class Folds(NamedTuple):
    """Row i has the units start[i] to stop[i] - 1, and unit u belongs to fold u mod count."""

    start: Array
    stop: Array
    unit_size: Array  # the number of observations in each of a row's units
    fold_count: Array

    def count_removed(self, fold: Array, xp: ModuleType) -> Array:
        """Return the number of each row's observations that belong to `fold`."""
        lower, upper = ((end - fold - 0.5) / self.fold_count for end in (self.start, self.stop))
        return self.unit_size * (xp.floor(upper) - xp.floor(lower))

    def take_rows(self, rows: Array | slice) -> "Folds":
        return Folds(self.start[rows], self.stop[rows], self.unit_size[rows], self.fold_count)


class Refits(NamedTuple):
    """The results, with one entry for each refit."""

    point: Array
    params: Array  # as reported, with NaN and infinities
    direction: Array
    status: Array
    objective: Array
    deviance: Array
    dispersion: Array
    rank: Array
    nobs: Array

    @property
    def failed_mask(self) -> Array:
        return self.status >= Status.ITERATION_LIMIT

    @property
    def separation(self) -> Array | None:
        """The direction of separation of a single refit, if it has one."""
        return self.direction if self.status == Status.SEPARATED else None


def get_fixed_values(solution: Solution, count: int = 1, fix_theta: bool = True) -> np.ndarray:
    """Return `count` copies of the solution's row of `create_fixed_values`."""
    estimates = BatchEstimates.from_estimates(solution.estimates)
    return create_fixed_values(solution.spec, estimates, fix_theta).repeat(count, axis=0)


def create_fixed_values(
    spec: ModelSpec, estimates: BatchEstimates, fix_theta: bool = True
) -> np.ndarray:
    """Return rows that fix aliased coefficients at zero and, where the covariance does, theta."""
    size, family = spec.fit_options.size, spec.builder.family
    values = np.full(estimates.point.shape, np.nan)
    values[:, :size][estimates.flagged_mask & estimates.find_aliased_mask(spec)[:, None]] = 0
    if fix_theta and family and not (family.is_robust or spec.builder.traits.is_likelihood):
        columns = slice(size, size + family.auxiliary_count)
        values[:, columns] = estimates.point[:, columns]
    return values


def get_bounds(spec: ModelSpec) -> tuple[np.ndarray, np.ndarray]:
    """Return the lower and upper bounds of the coefficients, which may be infinite."""
    options = spec.fit_options
    if options.lower is None or options.upper is None:
        return np.full(options.size, -np.inf), np.full(options.size, np.inf)
    return options.lower[: options.size], options.upper[: options.size]


@dataclass(frozen=True)
class _PrimaryStrategy:
    """The primary attempt alone. Unless it converges, its objective is only an upper bound."""

    def fit_problems(self, backend: Backend, options: FitOptions, start: Any) -> Estimates:
        indices = np.arange(backend.dataset_count)
        return Estimates(
            create_primary_attempt(options).run_on(backend, indices, start), options.size
        )


def create_refit_options(spec: ModelSpec, uses_fallback: bool = True) -> FitOptions:
    """Return the options of refits in which any parameter may be fixed."""
    options = spec.fit_options
    if not options.dense:
        raise InputError(
            f"Refitting takes Newton steps, which are not the default for {options.size:,} "
            "parameters. Fit with solver='newton' or 'gauss_newton'."
        )
    strategy = options.strategy if uses_fallback else _PrimaryStrategy()
    options = replace(options, optimizer=None, is_reported=False, strategy=strategy)
    return options.fix_params(np.full(options.size, np.nan), spec.builder.auxiliary_count)


def get_linear_predictor(problem: Problem) -> LinearPredictor:
    assert isinstance(problem, PredictorProblem)  # every problem of a formula is
    assert isinstance(problem.predictor, LinearPredictor)
    return problem.predictor


def remove_fold(shared: tuple[Problem, Folds], fold: Array) -> Problem:
    problem, folds = shared
    return problem.with_frequencies(problem.dataset.counts - folds.count_removed(fold, xp))


def create_refitter(sample: Sample, feature: str) -> "Refitter | LinearRefitter":
    """Return a refitter whose objectives are comparable, or raise an error about `feature`."""
    require_likelihood(sample.spec.builder, feature)
    return LinearRefitter(sample) if sample.is_linear else Refitter(sample)


class Refitter:
    """Refits iteratively: in batches, or one at a time if the data set is large."""

    def __init__(self, sample: Sample, folds: Folds | None = None) -> None:
        self._fit_options, self._size = (
            create_refit_options(sample.spec),
            sample.spec.fit_options.size,
        )
        self._sample, self._operation_id = sample, get_operation_id()
        zeros = np.zeros(sample.row_count)
        self._folds = folds or Folds(zeros, zeros, zeros, np.ones(()))

    def refit(
        self,
        fixed_values: Array,
        initial_params: Array | None = None,
        folds: Array | None = None,
        uses_fallback: bool = True,
    ) -> Refits:
        """Refit for each row of `fixed_values`, without the corresponding one of `folds`."""
        count, size, sample = len(fixed_values), self._size, self._sample
        fold_indices = np.zeros(count) if folds is None else np.asarray(folds, float)
        is_full_model = bool(np.isnan(fixed_values[:, :size]).all())
        options = self._fit_options if uses_fallback else create_refit_options(sample.spec, False)
        options = replace(options, is_reported=is_full_model)
        if sample.is_blockwise:  # each refit already uses all cores
            chunks, workers = [range(i, i + 1) for i in range(count)], 1
        else:
            shared, layout = self._batch
            if count * sample.row_count * size < _MIN_THREADED_WORK:
                layout = layout._replace(workers=1)
            chunks, workers = layout.split_into_chunks(count), layout.workers

        def refit_chunk(chunk: range) -> Refits:
            starts = None if initial_params is None else initial_params[chunk, :size]
            if sample.is_blockwise:
                values = fixed_values[chunk.start]
                backend = self._create_blockwise_backend(values, fold_indices[chunk.start])
                estimates = fit_problems(backend, options.fix_params(values, 0), starts)
            else:
                indices = np.minimum(chunk.start + np.arange(layout.capacity), count - 1)
                inputs = fixed_values[indices], fold_indices[indices]
                work = shared[0].dataset.row_count * size
                batch = BatchedBackend(_build_refit, shared, inputs, len(chunk), layout, work)
                estimates = fit_problems(batch, options, starts)
            progress.advance(len(chunk))
            result = estimates.solve_result
            statistics = (getattr(result, name) for name in Refits._fields[3:])
            return Refits(result.point, estimates.params, estimates.direction, *statistics)

        with use_operation(self._operation_id), Progress(count, None) as progress:
            parts = map_in_threads(refit_chunk, chunks, workers)
        return concatenate_trees(parts)

    def refit_submodels(self, fixed_values: Array, reference: Array | None) -> Refits:
        """Start each submodel from its best match to the predictor of the `reference` params."""
        sample, size = self._sample, self._size
        builder = sample.spec.builder
        is_bounded = builder.family is not None and np.isfinite(get_link(builder).limits[0])
        if sample.is_blockwise or self._fit_options.can_reach_edge or not is_bounded:
            return self.refit(fixed_values)  # the match could lie outside the family's range
        params = sample.run_stage(_compute_start, None)[0] if reference is None else reference
        starts = self._linear_refitter.match_predictor(fixed_values[:, :size], params[:size])
        return self.refit(fixed_values, starts)

    @cached_property
    def _linear_refitter(self) -> "LinearRefitter":
        return LinearRefitter(self._sample)

    @cached_property
    def _batch(self) -> tuple[PyTree, hardware.BatchLayout]:
        """The inputs that all refits share, and the layout of their batches."""
        sample, size, builder = self._sample, self._size, self._sample.spec.builder
        row_count = sample.row_count
        padded = hardware.round_up_batch_rows(row_count) if builder.form.rowwise else row_count
        problem = sample.copy_problem().pad_rows(padded)
        shares_design = bool(sample.design and builder.family) and should_share_design(padded, size)
        folds = self._folds.take_rows(np.minimum(np.arange(padded), row_count - 1))
        folds.unit_size[row_count:] = 0
        layout = plan_batch_layout(256, padded, size, shares_design)
        if not hardware.is_on_accelerator():  # most batches have only one or two dozen refits
            layout = layout._replace(width=min(layout.width, 8), capacity=min(layout.capacity, 256))
        shared = (problem.with_layout("shared") if shares_design else problem, folds)
        return jax.device_put(shared) if padded * size > 1 << 14 else shared, layout

    def _create_blockwise_backend(self, fixed_values: Array, fold: Array) -> PyTree:
        sample, build_block = self._sample, self._sample.get_build_function()

        def build_problem(rows: slice) -> Problem:
            removed = self._folds.take_rows(rows).count_removed(fold, np)
            problem = build_block(rows).with_frequencies(sample.observed.counts[rows] - removed)
            return problem.fix_params(fixed_values)

        return create_backend(build_problem, sample.row_count, self._size, True)


def _compute_start(problem: Problem, inputs: None) -> tuple[Array, None]:
    return problem.compute_initial_params(None), None


def _build_refit(shared: tuple[Problem, Folds], inputs: tuple[Array, Array]) -> Problem:
    return remove_fold(shared, inputs[1]).fix_params(inputs[0])


class LinearRefitter:
    """Solves every least-squares submodel from one QR factor of [X y], without iteration."""

    def __init__(self, sample: Sample) -> None:
        factor = np.zeros((0, sample.spec.fit_options.size + 1))
        for block in sample.iterate_blocks():
            predictor, dataset = get_linear_predictor(block), block.dataset
            y = dataset.y if predictor.offset is None else dataset.y - predictor.offset
            rows = np.column_stack([*predictor.blocks, y])
            for weights in (dataset.weights, dataset.frequencies):
                rows *= 1 if weights is None else np.sqrt(weights)[:, None]
            factor = np.linalg.qr(np.concatenate([factor, rows]), "r")
        factor = np.pad(factor, ((0, factor.shape[1] - len(factor)), (0, 0)))
        scales = np.abs(factor[:, :-1]).max(axis=0)
        self._scales = np.where(scales > 0, scales, 1)
        self._design, self._y = factor[:, :-1] / self._scales, factor[:, -1]
        self._nobs = sample.observed.counts.sum()

    def match_predictor(self, fixed_values: Array, coefficients: Array) -> Array:
        """Return, for each submodel, the coefficients that best match those of the argument."""
        target = self._design @ (coefficients * self._scales)
        return self._solve_submodels(fixed_values, target)[0] / self._scales

    def refit(self, fixed_values: Array, initial_params: Array | None = None) -> Refits:
        params, rank = self._solve_submodels(fixed_values, self._y)
        deviance = np.sum((self._y - params @ self._design.T) ** 2, axis=1)
        params, nobs = params / self._scales, np.full(len(fixed_values), self._nobs)
        dispersion = deviance / np.where(nobs > rank, nobs - rank, np.nan)
        is_too_wide = np.isnan(fixed_values).sum(axis=1) > nobs
        status = np.where(is_too_wide, Status.TOO_FEW_ROWS, Status.CONVERGED)
        statistics = deviance / 2, deviance, dispersion, rank, nobs
        return Refits(params, params, 0 * params, status, *statistics)

    refit_submodels = refit

    def _solve_submodels(self, fixed_values: Array, y: Array) -> tuple[Array, Array]:
        from scipy.linalg.lapack import dgelsy  # pivoted QR; `lstsq` spends longer on its checks

        params, rank = np.nan_to_num(fixed_values) * self._scales, np.zeros(len(fixed_values), int)
        targets = y - params @ self._design.T
        for index, free_mask in enumerate(np.isnan(fixed_values)):
            if count := np.count_nonzero(free_mask):
                pivots, lwork = np.zeros(count, np.int32), 70 * (count + 2)
                result = dgelsy(self._design[:, free_mask], targets[index], pivots, 1e-12, lwork)
                params[index, free_mask], rank[index] = result[1][:count], result[3]
        return params, rank
