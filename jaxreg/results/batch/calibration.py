"""Inverse prediction and effective doses for all data sets of a batch."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxreg.arrays import xp
from jaxreg.arrays.types import Array
from jaxreg.backends.interface import bind_static
from jaxreg.binding.batch_solution import BatchSolution, FittedDataset
from jaxreg.binding.pandas_labels import create_frame
from jaxreg.errors import InputError, warn_fit
from jaxreg.inference.curve_scan import NODE_COUNT
from jaxreg.inference.inversion import Outcome
from jaxreg.report.types import DataFrame, Index
from jaxreg.results.batch.predictions import ChunkRows, linearize_predictor
from jaxreg.results.batch.uncertainty import ChunkUncertainty
from jaxreg.results.predictions.calibration import COLUMNS, compute_range, read_query
from jaxreg.results.predictions.new_rows import NewRows


def tabulate_inversions(fits: Any, *arguments: Any) -> DataFrame:
    """Return the table for a `Fits`, by data set and target. `arguments` are for `read_query`."""
    representative = fits._create_representative()
    query = read_query(representative._solution, representative._read_new_rows, *arguments)

    def solve_chunk(uncertainty: ChunkUncertainty) -> np.ndarray:
        ranges = uncertainty.chunk.run_stage(bind_static(_compute_range, query.predictor))
        return query.solve(_ChunkPredictions(fits, uncertainty), ranges)

    case_count, target_count = query.targets.shape
    row_count = case_count * NODE_COUNT * (1 + target_count // 16)
    results = fits._collect(solve_chunk, (query.targets.size, 4), row_count=row_count)
    if messages := query.describe_failures(outcomes := results[..., 3]):
        has_failed = ((outcomes > Outcome.SOLVED) & ~np.isnan(query.targets.ravel())).any(axis=1)
        subject = f"Estimates are NaN in {has_failed.sum():,} of {len(results):,} data sets."
        warn_fit(" ".join([subject, *messages.values(), fits._name_datasets(has_failed)]).strip())
    index = _create_product_index(fits.status.index, query.index)
    table = create_frame(results[..., :3].reshape(-1, 3), index, COLUMNS)
    return table.rename_axis(columns=query.predictor)


def check_common_origin(solution: BatchSolution, name: str) -> None:
    """Raise unless all solved data sets have the same lowest value in the time column `name`."""
    stage = bind_static(_compute_range, name)
    origins = np.concatenate(solution.map_chunks(lambda chunk: chunk.run_stage(stage)[:, 0]))
    if np.ptp(origins):
        raise InputError(
            f"The mean function takes its first {name} as the initial time, which ranges from "
            f"{origins.min():g} to {origins.max():g} over the data sets. Use a constant initial "
            "time in the function, or predict from fits[key]."
        )


@dataclass(frozen=True)
class _ChunkPredictions:
    """The `Predictions` of a chunk, through the hooks of a `Fits`."""

    fits: Any
    uncertainty: ChunkUncertainty

    def compute_means(self, rows: NewRows, name: str, x: np.ndarray) -> np.ndarray:
        return self.fits._predict_means(self.uncertainty, self._convert_rows(rows, name, x))

    def compute_limits(self, rows: NewRows, name: str, x: np.ndarray, *options: Any) -> np.ndarray:
        chunk_rows = self._convert_rows(rows, name, x)
        values = self.fits._predict_limits(self.uncertainty, chunk_rows, *options)
        return np.moveaxis(values[1:], 0, -1)

    def linearize(self, rows: NewRows, name: str, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return linearize_predictor(self.uncertainty.chunk, self._convert_rows(rows, name, x))

    def propagate(self, gradients: np.ndarray) -> tuple[Any, Any, Any]:
        is_inestimable = self.uncertainty.is_inestimable(gradients, of_mean=True)
        return *self.uncertainty.propagate(gradients, of_mean=True), is_inestimable

    def _convert_rows(self, rows: NewRows, name: str, x: np.ndarray) -> ChunkRows:
        converted = self.fits._convert_rows(rows)
        common = {key: values for key, values in converted.common.items() if key != name}
        return converted._replace(common=common, own={name: x})


def _compute_range(name: str, dataset: FittedDataset, arguments: None, common: None) -> Array:
    return compute_range(dataset.columns[name], dataset.problem.dataset.counts > 0, xp)


def _create_product_index(keys: Index, inner: Index) -> Index:
    """Either index may have several levels, and `inner` may have duplicates."""
    import pandas as pd

    parts = keys.repeat(len(inner)), inner[np.tile(np.arange(len(inner)), len(keys))]
    levels = [part.get_level_values(level) for part in parts for level in range(part.nlevels)]
    return pd.MultiIndex.from_arrays(levels)
