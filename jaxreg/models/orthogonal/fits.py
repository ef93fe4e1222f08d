"""The result of fitting many data sets with errors in the predictors."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from jaxreg.arrays.types import Array
from jaxreg.backends.interface import bind_static
from jaxreg.binding.batch_solution import FittedDataset
from jaxreg.results.batch.measures import compute_residuals
from jaxreg.results.batch.predictions import ChunkRows, run_on_rows
from jaxreg.results.batch.uncertainty import ChunkUncertainty
from jaxreg.results.fits import Fits
from jaxreg.results.predictions.new_rows import NewRows


class OrthogonalFits(Fits):
    """The `Fits` of a model with `x_sd`."""

    def _compute_errors(self, uncertainty: ChunkUncertainty) -> tuple[Array, Array]:
        distances = compute_residuals(uncertainty, "pearson")[0]
        return distances, self._describe(uncertainty.chunk).counts

    def _convert_rows(self, rows: NewRows) -> ChunkRows:
        fit: Any = self._create_representative()
        return super()._convert_rows(rows)._replace(model_inputs=fit._read_new_x_sd(rows))

    def _predict_limits(
        self,
        uncertainty: ChunkUncertainty,
        rows: ChunkRows,
        kind: str,
        level: float,
        weights: Any = 1.0,
    ) -> Array:
        """A new response also varies by the slope times the error of its predictors."""
        if kind != "prediction":
            return super()._predict_limits(uncertainty, rows, kind, level, weights)
        chunk, x_sd, builder = uncertainty.chunk, rows.model_inputs, self._batch.spec.builder
        if not (rows.common or rows.own):
            columns = builder.weighting.x_sd_columns  # type: ignore[attr-defined]
            x_sd = chunk.run_stage(bind_static(_get_columns, tuple(columns.items())))
        if x_sd:
            indices = tuple(map(builder.form.variables.index, x_sd))
            slopes = run_on_rows(chunk, bind_static(_compute_slopes, indices), rows)
            weights = 1 / add_predictor_variances(np.divide(1, weights), slopes, x_sd.values())
        return super()._predict_limits(uncertainty, rows, kind, level, weights)


def add_predictor_variances(variances: Any, slopes: Iterable, deviations: Iterable) -> Array:
    pairs = zip(slopes, deviations, strict=True)
    return variances + sum(np.where(sd == 0, 0, slope * sd) ** 2 for slope, sd in pairs)


def _get_columns(names: tuple, dataset: FittedDataset, *_: None) -> dict[str, Array]:
    return {key: dataset.columns[name].reshape(-1) for key, name in names}


def _compute_slopes(indices: tuple[int, ...], problem: Any, params: tuple, _: None) -> list:
    return problem.predictor.differentiate_columns(params[0], indices)[1]
