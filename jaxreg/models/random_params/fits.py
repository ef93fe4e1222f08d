"""The result of fitting a function with random parameters to many data sets."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxreg.arrays import xp
from jaxreg.arrays.types import Array, PyTree
from jaxreg.backends.chunks import index_tree, split_range
from jaxreg.backends.interface import bind_static
from jaxreg.binding.batch_solution import FittedChunk, FittedDataset
from jaxreg.errors import check_choice
from jaxreg.models.mixed.components import assemble_covariance
from jaxreg.models.mixed.marginal_fits import RESIDUAL_KINDS, MarginalFits
from jaxreg.models.random_params.predictions import DRAW_COUNT, ResponseScale, RowPredictions
from jaxreg.models.random_params.row_model import RowModel
from jaxreg.results.batch import predictions
from jaxreg.results.batch.predictions import ChunkRows
from jaxreg.results.batch.uncertainty import ChunkUncertainty
from jaxreg.solvers.interfaces import Status

_MAX_DRAWN_VALUES = 1 << 21  # held at once for prediction intervals


class RandomParamsFits(MarginalFits):
    """The `Fits` of a function with `random` parameters."""

    def residuals(self, kind: str = "response") -> Any:
        """Return the residuals of a `kind` that a single fit has, laid out as `fitted` is."""
        check_choice("kind", kind, RESIDUAL_KINDS)
        builder = self._builder
        if kind == "response" or not builder.traits.has_variance_function:
            return super().residuals(kind)

        def compute(chunk: FittedChunk) -> tuple[Array, Array]:
            (y, fitted, weights, _, row_mask, *_), estimates = (
                self._describe(chunk),
                chunk.estimates,
            )
            variances = builder.compute_variance_factors(fitted, estimates.auxiliary) / weights
            if kind == "standardized":
                variances *= builder.report_dispersion(estimates.dispersion, estimates.auxiliary)[
                    :, None
                ]
            return np.where(y == fitted, 0, (y - fitted) / np.sqrt(variances)), row_mask

        return self._label_rows(self._solution.collect_rows(compute))

    def _predict_means(self, uncertainty: ChunkUncertainty, rows: ChunkRows) -> Array:
        effects = self._predict_row_effects(uncertainty.chunk, rows)
        means = _create_predictions(uncertainty.chunk, rows).compute_means(effects)
        return _mask_inestimable(uncertainty, rows, means)

    def _predict_marginal_means(self, uncertainty: ChunkUncertainty, rows: ChunkRows) -> Array:
        means = _create_predictions(uncertainty.chunk, rows).compute_marginal_means()
        return _mask_inestimable(uncertainty, rows, means)

    def _predict_limits(
        self,
        uncertainty: ChunkUncertainty,
        rows: ChunkRows,
        kind: str,
        level: float,
        weights: Any = 1.0,
    ) -> Array:
        chunk, estimates, builder = uncertainty.chunk, uncertainty.estimates, self._builder
        effects = self._predict_row_effects(chunk, rows, uncertainty.root)
        all_rows = _create_predictions(chunk, rows)
        if kind == "confidence":
            return all_rows.compute_confidence_limits(uncertainty, effects, level)
        linearized, (count, row_count) = (
            all_rows.linearize(uncertainty, effects),
            effects.modes.shape[:2],
        )
        weights = np.broadcast_to(weights, (count, row_count))
        dispersion = builder.report_dispersion(estimates.dispersion, estimates.auxiliary)[:, None]
        shapes = estimates.point[:, len(chunk.spec.names) :][:, : builder.family.auxiliary_count]
        covariances = assemble_covariance(builder.factors, estimates.auxiliary)[1][:, None]
        parts = []
        for part in split_range(count, max(_MAX_DRAWN_VALUES // (DRAW_COUNT * row_count), 1)):
            scale = ResponseScale(
                weights[part],
                dispersion[part],
                shapes[part].T[..., None],
                estimates.auxiliary[part],
            )
            arguments = index_tree((linearized, effects, covariances), part)
            selected = _create_predictions(chunk, rows, np.arange(count)[part])
            parts.append(selected.compute_prediction_limits(*arguments, level, scale))
        return np.concatenate(parts, axis=1)


def _create_predictions(chunk: FittedChunk, rows: ChunkRows, slots: Any = None) -> RowPredictions:
    builder, columns = (
        chunk.spec.builder,
        rows.own if slots is None else index_tree(rows.own, slots),
    )

    def run_method(method: Callable, own: tuple, common: tuple) -> PyTree:
        stage = bind_static(_run_method, method, rows.form or builder.form)
        return chunk.run_stage(stage, (columns, own), (rows.common, rows.state, common), slots)

    return RowPredictions(builder, run_method)


def _run_method(method: Callable, form: Any, dataset: FittedDataset, own: Any, common: Any) -> Any:
    columns = {**(common[0] or {}), **(own[0] or {})} or dataset.columns
    predictor = form.build_predictor(
        columns, dataset.form_state if common[1] is None else common[1], xp
    )
    problem: Any = dataset.problem
    return method(RowModel(problem, dataset.fit.point, predictor), *own[1], *common[2])


def _mask_inestimable(uncertainty: ChunkUncertainty, rows: ChunkRows, values: Array) -> Array:
    if rows.common is None or not (uncertainty.estimates.status == Status.UNIDENTIFIED).any():
        return values
    return np.where(np.isnan(predictions.predict_means(uncertainty, rows)), np.nan, values)
