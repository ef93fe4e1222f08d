"""Average slopes of the mean over random intercepts, such as a trial's risk difference."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxreg.arrays import xp
from jaxreg.arrays.types import Array
from jaxreg.families.links import Link
from jaxreg.models.mixed.generalized_means import NODES, WEIGHTS
from jaxreg.regression.predictors import Predictor
from jaxreg.results.uncertainty import Uncertainty
from jaxreg.tracing.derivatives import differentiate_elementwise


@dataclass(frozen=True)
class SumMarginalMeans:
    """A `SumMeans` whose gradient ends with the derivative in the intercepts' total variance."""

    link: Link
    sd: float

    def __call__(self, predictor: Predictor, params: Array, weights: Array) -> Array:
        grid, mask = predictor.evaluate(params)[:, None] + self.sd * NODES, weights > 0
        pair = differentiate_elementwise(self.link.inverse, grid)
        means, slopes = (xp.where(mask[:, None], weights[:, None] * values, 0) for values in pair)
        gradient = predictor.compute_jacobian(params, mask).rmatvec(slopes @ WEIGHTS)
        of_variance = xp.sum(slopes @ (WEIGHTS * NODES / (2 * self.sd or np.inf)))
        return xp.append(gradient, xp.stack([of_variance, xp.sum(means @ WEIGHTS)]))


class JointUncertainty:
    """What `tabulate_slopes` needs of an `Uncertainty`, for the gradients of `SumMarginalMeans`.

    `root` is that of the covariance of the coefficients and the total variance.
    """

    def __init__(self, uncertainty: Uncertainty, root: np.ndarray) -> None:
        self.solution, self._uncertainty, self._root = uncertainty.solution, uncertainty, root

    def is_inestimable(self, gradients: np.ndarray, of_mean: bool) -> np.ndarray:
        return self._uncertainty.is_inestimable(gradients[:, :-1], of_mean)

    def propagate(self, gradients: np.ndarray, of_mean: bool) -> tuple[np.ndarray, Any]:
        conditional, df = self._uncertainty.propagate(gradients[:, :-1], of_mean)
        stderr = np.linalg.norm(gradients @ self._root, axis=1)
        return np.where(np.isnan(conditional), np.nan, stderr), df
