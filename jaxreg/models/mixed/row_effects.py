"""The predicted effects of a marginal fit, by row. Arrays have a leading axis of data sets."""

from collections.abc import Sequence
from itertools import accumulate, combinations_with_replacement
from typing import Any, NamedTuple

import numpy as np

from jaxreg.arrays import xp
from jaxreg.arrays.types import Array
from jaxreg.inference.stages import FitState, apply_separation, compute_scaled_residuals
from jaxreg.models.mixed.builder import Factor
from jaxreg.regression.predictors import LinearPredictor

_STEP = 1e-4  # in standard errors


class RowEffects(NamedTuple):
    """The effects of each row's groups given the data. Those of a new group are zero."""

    modes: Array  # (data set, row, effect)
    covariances: Array  # (data set, row, effect, effect), at the estimated parameters
    slopes: Array | None  # of the modes in the coefficients, which are on the last axis
    is_known: Array | None = None  # like `modes`

    def select_groups(
        self, factors: Sequence[Factor], fitted_codes: Sequence[Array], codes: Sequence[Array]
    ) -> "RowEffects":
        """Return the effects of rows with these `codes`, where -1 stands for a new group.

        The covariance of two crossed groups that share no fitted row is taken as zero.
        """
        parts, datasets = slice_effects(factors), np.arange(len(self.modes))[:, None]
        shape = (*codes[0].shape, self.modes.shape[2])
        modes, covariances, is_known = (
            np.zeros(shape),
            np.zeros((*shape, shape[2])),
            np.zeros(shape),
        )
        slopes = None if self.slopes is None else np.zeros((*shape, self.slopes.shape[3]))
        for i, j in combinations_with_replacement(range(len(parts)), 2):
            rows = _find_rows((fitted_codes[i], fitted_codes[j]), (codes[i], codes[j]))
            mask, first, second = (rows >= 0)[..., None], parts[i], parts[j]
            block = np.where(mask[..., None], self.covariances[datasets, rows, first, second], 0)
            covariances[..., first, second], covariances[..., second, first] = block, block.mT
            if i == j:
                modes[..., first] = np.where(mask, self.modes[datasets, rows, first], 0)
                is_known[..., first] = mask
            if i == j and slopes is not None and self.slopes is not None:
                slopes[:, :, first] = np.where(
                    mask[..., None], self.slopes[datasets, rows, first], 0
                )
        return RowEffects(modes, covariances, slopes, is_known > 0)


def slice_effects(factors: Sequence[Factor]) -> list[slice]:
    """Return each factor's part of the effects."""
    stops = accumulate(len(factor.names) for factor in factors)
    return [slice(stop - len(f.names), stop) for f, stop in zip(factors, stops, strict=True)]


def predict_row_effects(problem: Any, fit: FitState) -> tuple[None, RowEffects]:
    """The stage of a `MarginalProblem`. It computes `slopes` only if `fit` has a root."""
    problem, point = apply_separation(problem, fit.direction), fit.point
    modes, covariances = problem.predict_effects(point)
    if fit.root is None:
        return None, RowEffects(modes, covariances, None)

    def compute_difference(shift: Array) -> Array:
        return problem.predict_effects(point + shift)[0] - modes

    # A difference costs one more search for the modes, and no trace of that search.
    steps = _STEP * xp.sqrt(xp.sum(fit.root**2, axis=1))
    shifts = steps[:, None] * np.eye(len(steps), len(point))
    differences = xp.map_sequentially(compute_difference, shifts).transpose(1, 2, 0)
    return None, RowEffects(modes, covariances, differences / xp.where(steps > 0, steps, 1))


def compute_conditional_residuals(problem: Any, fit: FitState) -> tuple[None, dict[str, Array]]:
    """The stage `compute_scaled_residuals` of a `MarginalRegression`, at the predicted effects."""
    problem = apply_separation(problem, fit.direction)
    coefficients, auxiliary = problem.split_params(fit.point)
    is_counted = (problem.dataset.counts > 0)[:, None]
    effects = xp.where(is_counted, problem.predict_effects(fit.point)[0], 0)
    predictor = LinearPredictor((problem.add_effects(coefficients, effects)[:, None],), None, False)
    point = xp.append(1.0, auxiliary[: problem.family.auxiliary_count])
    regression = problem.regression.with_predictor(predictor)
    return compute_scaled_residuals(regression, FitState(point, None, None))


def _find_rows(fitted: tuple[Array, Array], new: tuple[Array, Array]) -> np.ndarray:
    """Return for each pair of `new` codes a row of its data set with the same pair, or -1."""
    (count, row_count), datasets = fitted[0].shape, np.arange(len(fitted[0]))[:, None]
    known, keys = (
        np.where(
            (first < 0) | (second < 0), -1, (datasets * row_count + first) * row_count + second
        )
        for first, second in (fitted, new)
    )
    known, rows = np.unique(known.reshape(count * row_count), return_index=True)
    indices = np.minimum(np.searchsorted(known, keys), len(known) - 1)
    return np.where((known[indices] == keys) & (keys >= 0), rows[indices] % row_count, -1)
