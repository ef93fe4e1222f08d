"""The batch for several responses whose standard deviations are estimated."""

from typing import Any

import numpy as np

from jaxreg.arrays.types import Array
from jaxreg.binding.batch_solution import FittedDataset
from jaxreg.data.observations import COMPONENT_COLUMN
from jaxreg.report.types import DataFrame
from jaxreg.results.batch.predictions import ChunkRows
from jaxreg.results.batch.uncertainty import ChunkUncertainty
from jaxreg.results.fits import Fits
from jaxreg.results.responses.unavailable import reject_member

UNITS_REASON = (
    "it would add squared errors of responses with different estimated SDs. Give known_sd, or use "
    "aic to compare models"
)


class MultiResponseFits(Fits):
    """The `Fits` that corresponds to `MultiResponseFit`."""

    press = property(reject_member("press", UNITS_REASON))

    @property
    def residual_sd(self) -> DataFrame:
        """Each response's standard deviation, by maximum likelihood."""
        return self._labels.label_vectors(self._estimates.auxiliary, self.model.mean.y.names)

    def residuals(self, kind: str = "response") -> Any:
        """Pearson and deviance residuals are divided by their response's `residual_sd`."""
        values = super().residuals(kind)
        if kind not in ("pearson", "deviance"):
            return values
        scales = np.sqrt((self.deviance / self.nobs).to_numpy())
        sizes = self._batch.datasets.count_complete_rows()
        return values / np.asarray(self._label_rows(scales.repeat(sizes)))

    @property
    def _parameter_count(self) -> Array:
        return self._estimates.rank + np.isfinite(self._estimates.auxiliary).sum(axis=1)

    def _predict_limits(
        self,
        uncertainty: ChunkUncertainty,
        rows: ChunkRows,
        kind: str,
        level: float,
        weights: Any = 1.0,
    ) -> Array:
        if kind == "prediction":
            chunk, estimates = uncertainty.chunk, uncertainty.estimates
            factors = (estimates.deviance / estimates.nobs)[:, None] / estimates.auxiliary**2
            assert self._batch.datasets.layout
            factors = factors[:, list(self._batch.datasets.layout.response_indices)]
            columns = {**(rows.common or {}), **(rows.own or {})}
            codes = columns[COMPONENT_COLUMN] if columns else chunk.run_stage(_read_components)
            codes = np.atleast_2d(codes).astype(int).clip(0, factors.shape[1] - 1)
            weights = weights * np.take_along_axis(factors, codes, axis=1)
        return super()._predict_limits(uncertainty, rows, kind, level, weights)


def _read_components(dataset: FittedDataset, *_: None) -> Array | None:
    return dataset.problem.dataset.components
