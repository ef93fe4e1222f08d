"""The result of fitting many data sets with a variance function or a correlation."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, cast

import numpy as np

from jaxreg.arrays import xp
from jaxreg.arrays.types import Array, PyTree
from jaxreg.backends.chunks import index_tree
from jaxreg.backends.interface import bind_static
from jaxreg.binding.batch_estimates import BatchEstimates
from jaxreg.binding.batch_solution import BatchStage, FittedChunk, FittedDataset
from jaxreg.binding.builder import ProblemBuilder
from jaxreg.binding.spec import ModelSpec, create_fit_options
from jaxreg.models.error_model.builder import ErrorModelBuilder
from jaxreg.models.error_model.decorrelated import (
    create_linear_problem,
    create_plain_spec,
    decorrelate_rows,
)
from jaxreg.models.error_model.problem import ErrorModelProblem
from jaxreg.regression.predictors import LinearPredictor
from jaxreg.report.types import DataFrame, Series
from jaxreg.results.batch.hypotheses import TestValues, count_free_params
from jaxreg.results.batch.mirroring import mirrors
from jaxreg.results.batch.uncertainty import ChunkUncertainty, SatterthwaiteChunkUncertainty
from jaxreg.results.fits import Fits
from jaxreg.solvers.interfaces import Status


class ErrorModelFits(Fits):
    """The `Fits` of `NLS` or `OLS` with `variance` or `correlation`."""

    uncertainty_type = SatterthwaiteChunkUncertainty

    @property
    @mirrors()
    def auxiliary_stderr(self) -> DataFrame:
        """The model-based standard errors of `auxiliary`."""

        def compute(uncertainty: ChunkUncertainty) -> Array:
            root = uncertainty.root * np.sqrt(uncertainty.estimates.dispersion)[:, None, None]
            return uncertainty.chunk.run_stage(_compute_stderr, root)

        names = self._batch.spec.builder.auxiliary_names
        stderr = self._collect(compute, (len(names),)) if names else np.empty((len(self), 0))
        stderr[self._estimates.status == Status.UNBOUNDED] = np.nan
        return self._labels.label_vectors(stderr, names)

    @property
    @mirrors()
    def r2(self) -> Series:
        """The squared correlation of the response with the fitted values."""
        return self._label_scalars(self._squared_correlation, "r2")

    def _check_leverage(self) -> None:
        """The decorrelated rows always have one."""

    def _decorrelate(self, uncertainty: ChunkUncertainty) -> ChunkUncertainty:
        return _DecorrelatedUncertainty(uncertainty)

    def _test_constant(self) -> Series:
        if self._batch.spec.design is not None:
            return super()._test_constant()
        return self._tabulate_test(lambda each: _run_constant_test(each.chunk))["pvalue"]


def _compute_stderr(dataset: FittedDataset, root: Array, _: None) -> Array:
    problem = cast(ErrorModelProblem, dataset.problem)
    return problem.compute_auxiliary_stderr(dataset.fit.point, root)


def _run_constant_test(chunk: FittedChunk) -> TestValues:
    """Test by the likelihood ratio, mapped to F as is exact for a linear model.

    A constant mean has a constant variance, so the variance function's parameters are tested too.
    """
    spec, estimates, options = chunk.spec, chunk.estimates, chunk.spec.fit_options
    builder = cast(ErrorModelBuilder, spec.builder)
    strategy: Any = options.strategy
    strategy = replace(strategy, least_squares=create_fit_options(1, builder.family, builder.link))
    assert options.lower is not None
    assert options.upper is not None
    lower = np.append(-np.inf, options.lower[options.size :])
    upper = np.append(np.inf, options.upper[options.size :])
    null_options = replace(
        strategy.least_squares,
        strategy=strategy,
        lower=lower,
        upper=upper,
        least_squares=options.least_squares,
    )
    variance_count, fixed_values = (
        builder.variance.starts.shape[1],
        np.full((len(chunk.indices), len(lower)), np.nan),
    )
    if builder.weighting.known_sd is None:  # they would duplicate the residual SD
        fixed_values[:, 1 : 1 + variance_count] = builder.variance.starts[0]
    null = chunk.refit(
        np.arange(len(fixed_values)), null_options, fixed_values, None, _set_constant_mean
    )
    ratio, count = 2 * (null.objective - estimates.objective), count_free_params(spec)
    ratio = np.where(null.status < Status.ITERATION_LIMIT, ratio, np.nan)
    if builder.weighting.known_sd is not None:
        return ratio, max(count - 1, 1), np.inf
    df_resid = estimates.nobs - count - builder.auxiliary_count
    return np.expm1(ratio / estimates.nobs) * df_resid, max(count - 1 + variance_count, 1), df_resid


def _set_constant_mean(problem: ErrorModelProblem) -> ErrorModelProblem:
    return problem.with_predictor(
        LinearPredictor((xp.ones(problem.dataset.row_count),), None, True)
    )


@dataclass(frozen=True)
class _DecorrelatedChunk(FittedChunk):
    """The counterpart of `DecorrelatedSolution`. It cannot be refitted."""

    fixed_mask: np.ndarray

    @cached_property
    def spec(self) -> ModelSpec:
        return create_plain_spec(self.fitter.spec)

    @cached_property
    def estimates(self) -> BatchEstimates:
        estimates = index_tree(self.solution.estimates, self.indices)
        if self.spec.builder.weighting.known_sd is not None:
            return estimates
        df_resid = np.where(estimates.df_resid > 0, estimates.df_resid, np.nan)
        return estimates._replace(dispersion=estimates.deviance / df_resid)

    def run_stage(
        self, stage: BatchStage, arguments: PyTree = None, common: PyTree = None, slots: Any = None
    ) -> PyTree:
        assert slots is None
        stage = bind_static(_run_decorrelated, self.spec.builder, stage)
        return super().run_stage(stage, (self.fixed_mask, arguments), common)


class _DecorrelatedUncertainty(ChunkUncertainty):
    def __init__(self, source: ChunkUncertainty) -> None:
        chunk, fixed_mask = source.chunk, ~source.root.any(axis=2)
        fields = chunk.solution, chunk.indices, chunk.fitter, chunk.layout, chunk.pool
        super().__init__(_DecorrelatedChunk(*fields, chunk.has_missing, fixed_mask), "model")

    @cached_property
    def root(self) -> np.ndarray:
        return self.chunk.run_stage(_get_root)


def _run_decorrelated(
    builder: ProblemBuilder,
    stage: BatchStage,
    dataset: FittedDataset,
    arguments: tuple,
    common: Any,
) -> PyTree:
    problem, (fixed_mask, arguments) = cast(ErrorModelProblem, dataset.problem), arguments
    root, rows = decorrelate_rows(problem, (dataset.fit.point, fixed_mask))
    fit = dataset.fit._replace(point=xp.zeros(len(fixed_mask)), root=root)
    return stage(
        dataset._replace(problem=create_linear_problem(builder, *rows), fit=fit), arguments, common
    )


def _get_root(dataset: FittedDataset, *_: None) -> Array:
    return dataset.fit.root
