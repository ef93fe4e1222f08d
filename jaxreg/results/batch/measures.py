"""Fitted values, residuals and measures of fit, for a chunk of data sets."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from jaxreg.arrays import xp
from jaxreg.arrays.types import Array
from jaxreg.backends.interface import bind_static
from jaxreg.binding.batch_solution import FittedChunk, FittedDataset
from jaxreg.binding.spec import create_fit_options
from jaxreg.inference import stages
from jaxreg.inference.meat import WhitenedScores
from jaxreg.regression.problem import RegressionProblem
from jaxreg.results.analysis import checks
from jaxreg.results.analysis.influence import (
    RESIDUAL_MEASURES,
    ResidualMeasures,
    compute_row_statistics,
)
from jaxreg.results.batch.uncertainty import ChunkUncertainty


class Description(NamedTuple):
    """By data set and, except for the last two fields, by row."""

    y: Array
    fitted: Array
    weights: Array  # precision weights, times any trials
    counts: Array  # zero outside `row_mask`
    row_mask: Array
    log_likelihood: Array
    constant_deviance: Array

    @property
    def total_weights(self) -> Array:
        return np.where(self.counts > 0, self.weights * self.counts, 0)


def describe_chunk(chunk: FittedChunk) -> Description:
    return chunk.run_stage(_describe_dataset)


def _describe_dataset(dataset: FittedDataset, *_: None) -> Description:
    data = dataset.problem.dataset
    ones = xp.ones(data.row_count)
    total_weight = xp.sum(data.apply_weights(ones))
    mean_response = xp.sum(data.apply_weights(data.y)) / total_weight
    fit = dataset.fit._replace(total_weight=total_weight, mean_response=mean_response)
    totals, fitted = stages.DescribeFit("model")(dataset.problem, fit)
    assert fitted is not None
    weights = ones if data.weights is None else data.weights
    return Description(data.y, fitted, weights, data.counts, dataset.row_mask, *totals[:2])


def compute_null_deviance(chunk: FittedChunk) -> np.ndarray:
    """As `Solution.null_deviance`."""
    spec, design = chunk.spec, chunk.spec.design
    if design is None or (design.has_intercept and not design.has_offset):
        return describe_chunk(chunk).constant_deviance
    family, size = spec.builder.family, spec.fit_options.size
    family_params = chunk.estimates.point[
        :, size : size + (family.auxiliary_count if family else 0)
    ]
    intercepts = np.full(len(family_params), np.nan if design.has_intercept else 0)
    options = create_fit_options(1, family, spec.builder.link)
    options = options.fix_params(np.full(1, np.nan), family_params.shape[1])
    fixed_values, slots = np.column_stack([intercepts, family_params]), np.arange(len(intercepts))
    return chunk.refit(slots, options, fixed_values, None, _build_null_problem).deviance


def _build_null_problem(problem: Any) -> RegressionProblem:
    regression, ones = problem.to_regression(), xp.ones((problem.dataset.row_count, 1))
    return regression.with_predictor(replace(regression.predictor, blocks=(ones,), layout="tiled"))


def compute_residuals(uncertainty: ChunkUncertainty, kind: str) -> tuple[Array, Array]:
    """Return any `kind` of residuals but "response", and the mask of complete rows."""
    if kind not in RESIDUAL_MEASURES:
        residuals, row_mask = run_row_stage(uncertainty.chunk, stages.compute_scaled_residuals)
        return residuals[kind], row_mask
    measures, row_mask = measure_residuals(uncertainty)
    return np.where(measures.active_mask, getattr(measures, kind), np.nan), row_mask


def measure_residuals(uncertainty: ChunkUncertainty) -> tuple[ResidualMeasures, Array]:
    """Return the leverages and the residuals that depend on them, and the mask of complete rows."""
    chunk, estimates = uncertainty.chunk, uncertainty.estimates
    statistics, row_mask = run_row_stage(chunk, compute_row_statistics, uncertainty.root)
    totals = (estimates.dispersion, estimates.deviance, estimates.df_resid)
    return ResidualMeasures(chunk.spec, statistics, *(t[:, None] for t in totals)), row_mask


def compute_vif(uncertainty: ChunkUncertainty, adjusted: bool) -> np.ndarray:
    chunk, estimates = uncertainty.chunk, uncertainty.estimates
    undefined_mask = estimates.nonidentifiable_mask | estimates.flagged_mask
    arguments = compute_scores(chunk), uncertainty.root, undefined_mask, estimates.status
    return checks.compute_inflation_factors(chunk.spec, *arguments, adjusted)


def compute_condition_number(chunk: FittedChunk, scaled: bool) -> np.ndarray:
    values = checks.compute_jacobian_condition(compute_scores(chunk), scaled)
    return np.where(chunk.estimates.nonidentifiable_mask.any(axis=1), np.inf, values)


def compute_scores(chunk: FittedChunk) -> WhitenedScores:
    """As `Solution.compute_scores`, without whitening."""
    size = chunk.spec.fit_options.size
    identity = np.broadcast_to(np.eye(size), (len(chunk.indices), size, size))
    return run_row_stage(chunk, stages.compute_whitened_scores, identity)[0]


def run_row_stage(chunk: FittedChunk, stage: Any, root: Array | None = None) -> tuple[Any, Array]:
    """Return the arrays by row of a stage of `inference.stages`, and the mask of complete rows."""
    return chunk.run_stage(bind_static(_map_rows, stage), root)


def _map_rows(stage: Any, dataset: FittedDataset, root: Array | None, _: None) -> tuple:
    return stage(dataset.problem, dataset.fit._replace(root=root))[1], dataset.row_mask
