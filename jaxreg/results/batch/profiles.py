"""Profile intervals for all data sets of a batch."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxreg.binding.batch_estimates import BatchEstimates
from jaxreg.binding.batch_solution import BatchSolution, FittedChunk
from jaxreg.errors import warn_fit
from jaxreg.results.analysis.profile_limits import BaseProfiler
from jaxreg.results.analysis.refits import create_refit_options
from jaxreg.results.batch.measures import compute_scores
from jaxreg.results.batch.uncertainty import ChunkUncertainty


def compute_profile_limits(
    solution: BatchSolution,
    create_uncertainty: Callable[[FittedChunk], ChunkUncertainty],
    indices: Sequence[int],
    level: float,
    mask: Any = True,
) -> np.ndarray:
    """Return the limits of the data sets that `mask` selects, by parameter and side."""
    use_chi_squared = getattr(solution.batch.model, "profiles_at_chi_squared", False)
    has_failed, has_better = np.zeros((2, solution.dataset_count), bool)

    def compute_limits(chunk: FittedChunk) -> np.ndarray:
        profiler = _ChunkProfiler(create_uncertainty(chunk), use_chi_squared)
        limits = profiler.compute_limits(indices, level)
        has_failed[chunk.indices] = profiler.failed_mask.any(axis=1)
        has_better[chunk.indices] = ~np.isnan(profiler.better_points).all(axis=1)
        return limits

    limits = solution.collect(compute_limits, (len(indices), 2), mask)
    if has_failed.any():
        names = solution.describe_datasets(np.flatnonzero(has_failed))
        warn_fit(f"Refits failed along the profiles of {names}, so a limit is NaN.")
    if has_better.any():
        names = solution.describe_datasets(np.flatnonzero(has_better))
        warn_fit(
            f"A profile found a better optimum than the fit's for {names}. The profile of "
            "fits[key] gives its values."
        )
    return limits


class _ChunkProfiler(BaseProfiler):
    def __init__(self, uncertainty: ChunkUncertainty, use_chi_squared: bool) -> None:
        super().__init__(uncertainty.chunk.spec, uncertainty.estimates, use_chi_squared)
        self._uncertainty, self._chunk = uncertainty, uncertainty.chunk

    def _refit(
        self, slots: np.ndarray, fixed_values: np.ndarray, starts: Any, uses_fallback: bool
    ) -> BatchEstimates:
        options = create_refit_options(self._spec, uses_fallback)
        return self._chunk.refit(slots, options, fixed_values, starts)

    def _get_roots(self) -> np.ndarray:
        return self._uncertainty.root

    def _compute_column_scales(self) -> np.ndarray:
        return np.abs(compute_scores(self._chunk).jacobian).max(axis=1)
