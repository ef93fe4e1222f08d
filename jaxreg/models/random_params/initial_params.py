"""Start values from the groups' own fits, each of which the prior shrinks toward the pooled fit.

The pooled fit counts the variation between groups as error, so its dispersion can be too large by
orders of magnitude. A few rounds of the iterated two-stage method (Steimer et al. 1984) repair that
at the cost of the modes alone. A group with too few rows for a fit of its own stays near the prior.
"""

from typing import Any, NamedTuple

import numpy as np

from jaxreg import linalg
from jaxreg.arrays import xp
from jaxreg.arrays.types import Array
from jaxreg.marginal.integrand import Integrand, index_loadings

_MODE_TOLERANCE = 1e-2
_MAX_ROUNDS = 12
_MAX_LOG_CHANGE = 0.3  # of the dispersion or an effect's SD, in the last round


class _Moments(NamedTuple):
    """Sums over clusters, of which `first` and `second` are moments of the spherical effects."""

    cluster_count: Array
    first: Array
    second: Array
    effect_df: Array  # the effective number of effects
    dispersion_slope: Array  # the loss's derivatives in its last parameter
    dispersion_curvature: Array


def refine_initial_params(problem: Any, params: Array) -> Array:
    """Return `params` with the dispersion and, under one factor, the effects' moments updated."""

    def run_round(state: tuple) -> tuple:
        params, _, count = state
        updated, change = _update_params(problem, params)
        is_valid = xp.isfinite(updated).all()
        return xp.where(is_valid, updated, params), xp.where(is_valid, change, 0), count + 1

    def is_running(state: tuple) -> Array:
        return (state[1] > _MAX_LOG_CHANGE) & (state[2] < _MAX_ROUNDS)

    return xp.while_loop(is_running, run_round, (params, xp.ones(()), xp.zeros((), int)))[0]


def _update_params(problem: Any, params: Array) -> tuple[Array, Array]:
    """Return the parameters after one round, and the largest change of a scale's logarithm."""
    moments, change = problem.sum_over_clusters(_compute_moments, params), xp.zeros(())
    fixed, entries = params[: -problem.loading_count], params[-problem.loading_count :]
    if problem.has_dispersion:  # the loss is about (n·log φ + deviance / φ) / 2
        half_deviance = moments.dispersion_curvature
        half_count = half_deviance + moments.dispersion_slope
        shift = xp.log(half_deviance / xp.maximum(half_count - moments.effect_df / 2, 0.5))
        fixed, change = xp.append(fixed[:-1], fixed[-1] + shift), xp.abs(shift)
    if len(problem.random.codes) > 1:
        return xp.append(fixed, entries), change

    # A parameter with a formula, or with a fixed value, keeps the pooled estimate.
    scales, targets = problem.scales, problem.random.targets
    selection = np.equal.outer(np.array(targets), scales.indices) & scales.plain_mask
    selection = np.pad(selection, ((0, 0), (0, len(fixed) - len(scales.indices))))
    if problem.fixed_values is not None:
        selection = xp.isnan(problem.fixed_values[: len(fixed)]) & selection
    loadings = problem.compute_loadings(params)
    mean = xp.where(selection.any(axis=1), loadings @ moments.first / moments.cluster_count, 0)
    fixed = scales.invert_params(scales.transform_params(fixed) + mean @ (1.0 * selection))

    # Each correlation starts from zero, since a start near ±1 would be close to a saddle point.
    variances = linalg.get_diagonal(loadings @ moments.second @ loadings.T) / moments.cluster_count
    deviations, (rows, columns) = (
        xp.sqrt(variances - mean**2),
        index_loadings(problem.random.block_widths),
    )
    growth = xp.max(xp.log(deviations / linalg.get_diagonal(loadings)))
    return xp.append(fixed, deviations[rows] * (rows == columns)), xp.maximum(change, 3 * growth)


def _compute_moments(integrand: Integrand) -> _Moments:
    mode, hessian = integrand.find_mode(_MODE_TOLERANCE)
    slope = curvature = xp.zeros(())
    if integrand.loss.auxiliary_count:
        _, first, second = integrand.differentiate(mode)
        slope, curvature = xp.sum(first[-1]), xp.sum(second[-1, -1])
    if integrand.cluster.indices is not None:
        return _Moments(xp.ones(()), mode[:0], mode[:0], xp.sum(mode**2), slope, curvature)
    covariance = hessian.factor().select_inverse(None)[:, :, 0]
    effect_df = len(mode) - xp.sum(linalg.get_diagonal(covariance))
    second = mode * mode[:, None] + covariance
    return _Moments(xp.ones(()), mode, second, effect_df, slope, curvature)
