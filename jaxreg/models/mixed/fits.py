"""The result of fitting a linear mixed model to many data sets."""

from typing import Any, cast

import numpy as np

from jaxreg.arrays.types import Array
from jaxreg.binding.batch_solution import FittedChunk, FittedDataset
from jaxreg.errors import check_choice
from jaxreg.models.mixed.base_fits import RandomEffectsFits
from jaxreg.models.mixed.batch_effects import ChunkEffects, NewGroups
from jaxreg.models.mixed.effects import needs_precision
from jaxreg.models.mixed.identification import find_changed_variances
from jaxreg.models.mixed.problem import MixedProblem
from jaxreg.models.mixed.variance_components import LinearLikelihood
from jaxreg.report.types import Series
from jaxreg.results.batch.measures import Description
from jaxreg.results.batch.mirroring import create_single_fit_error, mirrors
from jaxreg.results.batch.predictions import ChunkRows, linearize_predictor
from jaxreg.results.batch.uncertainty import ChunkUncertainty, SatterthwaiteChunkUncertainty
from jaxreg.solvers.interfaces import Status


class MixedChunkUncertainty(SatterthwaiteChunkUncertainty):
    """The counterpart of `MixedUncertainty`."""

    @property
    def matrix(self) -> np.ndarray:
        mask = self._find_undetermined(np.broadcast_to(np.eye(self.root.shape[1]), self.root.shape))
        return np.where(mask[:, None] | mask[..., None], np.nan, super().matrix)

    def propagate(self, gradients: np.ndarray, of_mean: bool | None) -> tuple[Array, Array]:
        stderr, df = super().propagate(gradients, of_mean)
        return np.where(self._find_undetermined(gradients), np.nan, stderr), df

    def compute_joint_wald(self, values: Array, gradients: Array) -> tuple[Array, Array, Array]:
        statistic, rank, df = super().compute_joint_wald(values, gradients)
        return np.where(self._find_undetermined(gradients).any(axis=1), np.nan, statistic), rank, df

    def _find_undetermined(self, gradients: np.ndarray) -> np.ndarray:
        mask = np.zeros(gradients.shape[:2], bool)
        slots = np.flatnonzero(self.estimates.status == Status.UNIDENTIFIED)
        if self.cov_type == "model" and len(slots):
            mask[slots] = self.chunk.run_stage(_find_undetermined, gradients[slots], None, slots)
        return mask


def _find_undetermined(dataset: FittedDataset, gradients: Array, _: None) -> Array:
    problem = cast(MixedProblem, dataset.problem).with_summary()
    changes = problem.find_null_directions().coefficients
    return find_changed_variances(changes, gradients @ problem.summary.basis)


class MixedFits(RandomEffectsFits):
    """The `Fits` of a linear `Mixed` model."""

    uncertainty_type = MixedChunkUncertainty

    @property
    @mirrors()
    def dispersion(self) -> Series:
        """The error variance, or NaN if the design confounds it with the random effects."""
        return self._label_scalars(self._estimates.auxiliary[:, -1], "dispersion")

    @mirrors()
    def residuals(self, kind: str = "response") -> Any:
        """Return the response less `fitted`: as it is, ``"pearson"`` or ``"standardized"``."""
        check_choice("kind", kind, ("response", "pearson", "standardized"))

        def compute(chunk: FittedChunk) -> tuple[Array, Array]:
            described = self._describe(chunk)
            precision = 1 if kind == "response" else described.weights
            variance = chunk.estimates.auxiliary[:, -1:] if kind == "standardized" else 1
            return (described.y - described.fitted) * np.sqrt(
                precision / variance
            ), described.row_mask

        return self._label_rows(self._solution.collect_rows(compute))

    def _describe(self, chunk: FittedChunk) -> Description:
        described = super()._describe(chunk)
        return described._replace(fitted=described.fitted + _predict_effects(chunk, None))

    def _get_likelihood(self, chunk: FittedChunk) -> LinearLikelihood:
        is_precise = needs_precision(chunk.spec, chunk.estimates.point)
        return LinearLikelihood(chunk.spec.fit_options.size, is_precise)

    def _predict_marginal_means(self, uncertainty: ChunkUncertainty, rows: ChunkRows) -> Array:
        return super()._predict_means(uncertainty, rows)

    def _predict_means(self, uncertainty: ChunkUncertainty, rows: ChunkRows) -> Array:
        effects = _predict_effects(uncertainty.chunk, rows.model_inputs)
        return super()._predict_means(uncertainty, rows) + effects

    def _predict_limits(
        self,
        uncertainty: ChunkUncertainty,
        rows: ChunkRows,
        kind: str,
        level: float,
        weights: Any = 1.0,
    ) -> Array:
        if any(factor.level is None for factor in self._builder.factors):  # a dense block
            raise create_single_fit_error("predict_interval")
        effects = ChunkEffects(uncertainty.chunk, rows.model_inputs)
        linearized = linearize_predictor(uncertainty.chunk, rows)
        dispersion = uncertainty.estimates.dispersion[:, None]
        weights = weights if kind == "prediction" else None
        return effects.compute_limits(
            uncertainty, effects.rows, *linearized, dispersion, level, weights
        )


def _predict_effects(chunk: FittedChunk, new_groups: list[NewGroups] | None) -> np.ndarray:
    effects = ChunkEffects(chunk, new_groups)
    return effects.predict_contributions(effects.rows)[:, -1].reshape(effects.shape)
