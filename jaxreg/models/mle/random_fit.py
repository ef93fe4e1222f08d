"""The results of a log-density with random parameters."""

from typing import Any, ClassVar

import numpy as np

from jaxreg.arrays.types import Array
from jaxreg.models.mixed.group_plots import RandomEffectsPlots
from jaxreg.models.mixed.marginal_fit import MarginalFit
from jaxreg.models.mle.fit import DensityPlots, MLEFit
from jaxreg.models.mle.fits import MLEFits
from jaxreg.models.random_params.fit import RandomParamsFit
from jaxreg.models.random_params.fits import RandomParamsFits
from jaxreg.models.random_params.predictions import RowPredictions
from jaxreg.results.batch.predictions import ChunkRows
from jaxreg.results.batch.uncertainty import ChunkUncertainty
from jaxreg.results.fit import Fit
from jaxreg.results.predictions.new_rows import NewRows


class RandomDensityFits(RandomParamsFits, MLEFits):
    """The `Fits` of an `MLE` with `random` parameters."""

    def residuals(self, kind: str = "response") -> Any:
        """Return the response, or its first column, minus `fitted`."""
        return MLEFits.residuals(self, kind)

    def _predict_marginal_means(self, uncertainty: ChunkUncertainty, rows: ChunkRows) -> Array:
        self._require_mean("A prediction")
        return super()._predict_marginal_means(uncertainty, rows)


class _RandomDensityPlots(RandomEffectsPlots, DensityPlots):  # type: ignore[misc]
    """The plots that need the mean raise an error without one."""


class RandomDensityFit(RandomParamsFit, MLEFit):
    """The `Fit` of an `MLE` with `random` parameters."""

    batch_type = RandomDensityFits
    _capabilities = MarginalFit._capabilities & MLEFit._capabilities
    _missing_reasons: ClassVar = {**MLEFit._missing_reasons, **MarginalFit._missing_reasons}

    def residuals(self, kind: str = "response") -> np.ndarray:
        """Return the response, or its first column, minus `fitted`."""
        if kind != "response":
            return MLEFit.residuals(self, kind)  # raises
        return super().residuals(kind)

    def simulate_responses(self, reps: int, seed: int | None = None) -> np.ndarray:
        """As for a `Mixed` model, of the first response. It needs the model's `sample`."""
        if self._form.sampler is None:
            self.bootstrap(reps, "parametric")  # raises
        return super().simulate_responses(reps, seed)

    @property
    def plot(self) -> RandomEffectsPlots:
        """The plots of an `MLE`, and `random_effects`, `groups` and `predictive_check`."""
        return _RandomDensityPlots(self)

    def _predict_limits(self, rows: NewRows | None, kind: str, level: float, weights: Any) -> Array:
        if kind == "prediction":
            return MLEFit._predict_limits(self, rows, kind, level, weights)  # raises
        return super()._predict_limits(rows, kind, level, weights)

    def _create_predictions(self, *arguments: Any, **options: Any) -> RowPredictions:
        self._require_mean("A fitted value or a prediction")
        return super()._create_predictions(*arguments, **options)

    def _contains_distribution(self, other: Fit) -> bool:
        return isinstance(other, MLEFit)
