"""The result of fitting a model with separate parameters to many data sets."""

from typing import Any

import numpy as np

from jaxreg.arrays.types import Array
from jaxreg.binding.batch_solution import FittedChunk
from jaxreg.results.batch.measures import Description
from jaxreg.results.batch.predictions import ChunkRows
from jaxreg.results.batch.uncertainty import ChunkUncertainty
from jaxreg.results.fits import Fits


class SeparateFits(Fits):
    """The `Fits` of a model with ``separate=``."""

    def _describe(self, chunk: FittedChunk) -> Description:
        """A data set has no likelihood if its fit omitted a group."""
        described = super()._describe(chunk)
        has_all_rows = described.counts.sum(axis=1) == chunk.estimates.nobs
        log_likelihood = np.where(has_all_rows, described.log_likelihood, np.nan)
        return described._replace(log_likelihood=log_likelihood)

    def _predict_means(self, uncertainty: ChunkUncertainty, rows: ChunkRows) -> Array:
        return _mask_unidentified(
            uncertainty.chunk, rows, super()._predict_means(uncertainty, rows)
        )

    def _predict_limits(self, uncertainty: ChunkUncertainty, rows: ChunkRows, *args: Any) -> Array:
        limits = super()._predict_limits(uncertainty, rows, *args)
        return _mask_unidentified(uncertainty.chunk, rows, limits)


def _mask_unidentified(chunk: FittedChunk, rows: ChunkRows, values: Array) -> Array:
    form: Any = chunk.spec.builder.form
    group_mask = find_undefined_groups(form, chunk.estimates.nonidentifiable_mask)
    if not (group_mask.any() and rows.common):
        return values
    return np.where(group_mask[:, form.groups.find_codes(rows.common, np)[0]], np.nan, values)


def find_undefined_groups(form: Any, nonidentifiable_mask: Array) -> Array:
    """A group with unidentified parameters has no mean at new rows. If shared parameters are
    unidentified too, the model is only redundant, and still predicts."""
    shared, per_group = form.function.indices
    is_redundant = nonidentifiable_mask[..., shared].any(axis=-1, keepdims=True)
    return nonidentifiable_mask[..., per_group].any(axis=-1) & ~is_redundant
