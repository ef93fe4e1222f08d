"""Satterthwaite's degrees of freedom, for a covariance that depends on variance parameters."""

import math
from functools import cached_property

import numpy as np

from jaxreg.arrays.types import Array
from jaxreg.inference import satterthwaite
from jaxreg.results.uncertainty import Uncertainty, get_detail


class SatterthwaiteUncertainty(Uncertainty):
    """Under the model's covariance, each contrast has its own degrees of freedom. They come from
    the `sensitivity` of the solution's `FitStatistics`, if it has one."""

    @property
    def has_contrast_df(self) -> bool:
        return self._uses_sensitivity or super().has_contrast_df

    def compute_joint_wald(self, values: Array, whitened: Array) -> tuple[float, int, float]:
        statistic, rank, df = super().compute_joint_wald(values, whitened)
        if not self._uses_sensitivity or math.isnan(statistic):
            return statistic, rank, df
        dfs = self._compute_contrast_df(np.linalg.svd(whitened, full_matrices=False)[2][:rank])
        return statistic, rank, float(satterthwaite.combine_dfs(dfs, np.ones(rank, bool)))

    def _compute_contrast_df(self, directions: np.ndarray) -> np.ndarray:
        if not self._uses_sensitivity:
            return super()._compute_contrast_df(directions)
        return satterthwaite.compute_contrast_df(directions, self._whitened_sensitivity)

    @property
    def _uses_sensitivity(self) -> bool:
        return self.cov_type == "model" and get_detail(self.solution).sensitivity is not None

    @cached_property
    def _inverse_root(self) -> np.ndarray:
        return satterthwaite.invert_root(self.solution.root)

    @cached_property
    def _whitened_sensitivity(self) -> np.ndarray:
        solution, sensitivity = self.solution, get_detail(self.solution).sensitivity
        assert sensitivity is not None
        dispersion = solution.solve_result.dispersion
        return satterthwaite.whiten_sensitivity(solution.root, sensitivity, dispersion)
