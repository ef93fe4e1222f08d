"""The result of fitting a generalized linear mixed model to many data sets."""

from typing import Any

import numpy as np

from jaxreg.arrays import xp
from jaxreg.arrays.types import Array
from jaxreg.backends.interface import bind_static
from jaxreg.binding.batch_solution import FittedChunk, FittedDataset
from jaxreg.inference.stages import compute_predictor
from jaxreg.models.mixed import generalized_means as means
from jaxreg.models.mixed.components import assemble_covariance
from jaxreg.models.mixed.marginal_builder import GeneralizedMixedBuilder
from jaxreg.models.mixed.marginal_fits import MarginalFits
from jaxreg.results.batch import predictions
from jaxreg.results.batch.predictions import ChunkRows
from jaxreg.results.batch.uncertainty import ChunkUncertainty
from jaxreg.solvers.interfaces import Status


class GeneralizedMixedFits(MarginalFits):
    """The `Fits` of a `Mixed` model with a `family` or a `link`."""

    def _predict_means(self, uncertainty: ChunkUncertainty, rows: ChunkRows) -> Array:
        effects = self._predict_row_effects(uncertainty.chunk, rows)
        shifts = np.sum(self._build_columns(uncertainty.chunk, rows) * effects.modes, axis=2)
        return means.compute_means(self._builder, _compute_eta(uncertainty, rows) + shifts)

    def _predict_marginal_means(self, uncertainty: ChunkUncertainty, rows: ChunkRows) -> Array:
        chunk, eta = uncertainty.chunk, _compute_eta(uncertainty, rows)
        arguments = self._build_columns(chunk, rows), self._get_covariances(chunk)
        variance = means.compute_effect_variance(*arguments)
        return means.integrate_means(self._builder, eta, variance).mean

    def _predict_limits(
        self,
        uncertainty: ChunkUncertainty,
        rows: ChunkRows,
        kind: str,
        level: float,
        weights: Any = 1.0,
    ) -> Array:
        chunk, estimates, builder = uncertainty.chunk, uncertainty.estimates, self._builder
        eta, gradients = predictions.linearize_predictor(chunk, rows)
        shapes = estimates.point[:, gradients.shape[2] :][:, : builder.family.auxiliary_count]
        return means.LinearizedRows(
            eta, gradients, self._build_columns(chunk, rows)
        ).compute_limits(
            builder,
            uncertainty,
            self._predict_row_effects(chunk, rows, uncertainty.root),
            uncertainty.detail.null,
            self._get_covariances(chunk),
            level,
            weights if kind == "prediction" else None,
            builder.report_dispersion(estimates.dispersion, estimates.auxiliary)[:, None],
            shapes.T[..., None],
        )

    def _build_columns(self, chunk: FittedChunk, rows: ChunkRows) -> np.ndarray:
        variables = rows.model_inputs and [groups.variables for groups in rows.model_inputs]
        return chunk.run_stage(bind_static(_build_columns, chunk.spec.builder), None, variables)

    def _get_covariances(self, chunk: FittedChunk) -> np.ndarray:
        """Return each data set's covariance of all effects, with an axis for its rows."""
        return assemble_covariance(self._builder.factors, chunk.estimates.auxiliary)[1][:, None]


def _build_columns(
    builder: GeneralizedMixedBuilder, dataset: FittedDataset, _: None, variables: Any
) -> Array:
    variables = variables or [dataset.columns] * len(builder.factors)
    return builder.build_columns(variables, dataset.form_state, xp)


def _compute_eta(uncertainty: ChunkUncertainty, rows: ChunkRows) -> np.ndarray:
    """Return the predictor at effects of zero; NaN where it depends on aliased coefficients."""
    eta = predictions.run_on_rows(uncertainty.chunk, _compute_predictor, rows)
    eta = np.where(np.isnan(uncertainty.estimates.deviance)[:, None], np.nan, eta)  # no estimates
    if rows.common is None or not (uncertainty.estimates.status == Status.UNIDENTIFIED).any():
        return eta
    return np.where(np.isnan(predictions.predict_means(uncertainty, rows)), np.nan, eta)


def _compute_predictor(problem: Any, params: tuple, _: None) -> Array:
    return compute_predictor(problem, params)[1]
