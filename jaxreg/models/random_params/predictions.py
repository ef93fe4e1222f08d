"""Conditional and marginal means and their limits. Arrays may have a leading axis of data sets."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from scipy.special import ndtr, ndtri

from jaxreg.arrays.types import Array, Scalar
from jaxreg.backends.interface import bind_static
from jaxreg.families.links import LINKS, Link
from jaxreg.inference.wald import compute_critical_value
from jaxreg.marginal.quadrature import create_rule
from jaxreg.models.mixed.generalized_means import (
    compute_effect_variance,
    compute_means,
)
from jaxreg.models.mixed.row_effects import RowEffects
from jaxreg.models.random_params.row_model import NODE_BATCH_SIZE, RowModel
from jaxreg.results.distribution import get_link, get_support
from jaxreg.results.predictions.intervals import compute_confidence_limits, compute_limits

_NODE_COUNTS = {1: 63, 2: 31, 3: 15}  # for each effect; more effects get a Sobol sequence
_SOBOL_SIZE, DRAW_COUNT = 4096, 1024
_MAX_INVALID_PROBABILITY = 0.01  # of effects at which the function is NaN
_BISECTION_COUNT = 36


class ResponseScale(NamedTuple):
    """What a prediction interval needs. Each broadcasts to the rows, after any axis of its own."""

    weights: Scalar
    dispersion: Scalar
    family_params: Array
    auxiliary: Array  # as in `ProblemBuilder.compute_variance_factors`


@dataclass(frozen=True)
class RowPredictions:
    """`run(method, own, common)` calls a method of each data set's `RowModel`, first with the
    arguments that have an entry for each data set, and then with those that all share."""

    builder: Any
    run: Callable[[Callable, tuple, tuple], Any]

    def compute_means(self, effects: RowEffects) -> np.ndarray:
        return compute_means(self.builder, self.run(RowModel.evaluate, (effects.modes,), ()))

    @np.errstate(all="ignore")
    def compute_marginal_means(self) -> np.ndarray:
        """Effects at which the function is NaN are left out, unless they are many."""
        rule = _create_rule(sum(len(factor.names) for factor in self.builder.factors))
        sums, totals = self.run(bind_static(_integrate_means, get_link(self.builder)), (), rule)
        return np.where(totals > 1 - _MAX_INVALID_PROBABILITY, sums / totals, np.nan)

    def compute_confidence_limits(
        self, uncertainty: Any, effects: RowEffects, level: float
    ) -> np.ndarray:
        """Linearize the function at the modes."""
        eta, columns, stderr, df = self.linearize(uncertainty, effects)
        stderr = np.sqrt(stderr**2 + compute_effect_variance(columns, effects.covariances))
        center, df = eta.ravel(), np.broadcast_to(df, eta.shape).ravel()
        scale = get_link(self.builder), get_support(self.builder)
        return compute_confidence_limits(center, stderr.ravel(), df, level, *scale).reshape(
            3, *eta.shape
        )

    def linearize(self, uncertainty: Any, effects: RowEffects) -> tuple[Array, Array, Array, Any]:
        """Return the values at the modes and their slopes in the effects, and the standard errors
        and the degrees of freedom that are due to the coefficients, which the modes follow."""
        eta, gradients, columns = self.run(RowModel.linearize, (effects.modes,), ())
        changes = np.einsum("...e,...ep->...p", columns, np.asarray(effects.slopes))
        stderr = uncertainty.propagate(gradients + changes, of_mean=True)[0]
        return eta, columns, stderr, uncertainty.propagate(gradients, of_mean=True)[1]

    @np.errstate(all="ignore")
    def compute_prediction_limits(
        self,
        linearized: tuple,
        effects: RowEffects,
        covariance: Array,
        level: float,
        scale: ResponseScale,
    ) -> np.ndarray:
        """Mix the response's distribution over the effects. Those of a known group vary around
        their modes, and those of a new group have the `covariance` of all groups.

        `linearized` is the result of `linearize`.
        """
        builder, is_new = self.builder, ~np.asarray(effects.is_known)
        eta, _, stderr, df = linearized
        covariances = effects.covariances + is_new[..., None] * is_new[..., None, :] * covariance
        variances, axes = np.linalg.eigh(np.nan_to_num(covariances))
        roots = axes * np.sqrt(np.abs(variances))[..., None, :] @ axes.mT
        scores = _draw_scores(roots.shape[-1], DRAW_COUNT)
        draws = np.moveaxis(
            self.run(RowModel.evaluate_draws, (effects.modes, roots), (scores,)), -2, 0
        )
        center, means = compute_means(builder, eta), compute_means(builder, draws)
        if builder.family.is_least_squares(builder.link):
            factors = builder.compute_variance_factors(means, scale.auxiliary)
            sd = np.sqrt(scale.dispersion * factors / scale.weights + stderr**2)
            tail = ndtr(-compute_critical_value(level, df))
            ends = [sign * _find_quantile(sign * means, sd, tail) for sign in (1, -1)]
            return np.stack([center, *ends])

        def flatten(values: Scalar) -> np.ndarray:
            return np.broadcast_to(values, eta.shape).ravel()

        errors = (compute_means(builder, eta + stderr) - compute_means(builder, eta - stderr)) / 2
        moments = np.nanmean(means, axis=0), np.sqrt(np.nanvar(means, axis=0) + errors**2), df
        shapes = np.array(list(map(flatten, scale.family_params)))
        arguments: Any = *map(flatten, moments), level, *map(flatten, scale[:2]), shapes
        limits = compute_limits(replace(builder, link=LINKS["identity"]), *arguments)
        return np.concatenate([center[None], limits[1:].reshape(2, *eta.shape)])


def _integrate_means(link: Link, model: RowModel, nodes: Array, weights: Array) -> tuple:
    return model.integrate_means(link, nodes, weights)


def _find_quantile(means: Array, sd: Array, tail: Scalar) -> np.ndarray:
    """Return the quantile of an equal mixture of the normals along the first axis."""
    is_valid = np.isfinite(means + sd)
    ends = np.where(is_valid, means + ndtri(tail) * sd, np.nan)
    lower, upper, count = np.fmin.reduce(ends), np.fmax.reduce(ends), is_valid.sum(axis=0)
    for _ in range(_BISECTION_COUNT):
        middle = (lower + upper) / 2
        is_below = np.nansum(ndtr((middle - means) / sd), axis=0) < tail * count
        lower, upper = np.where(is_below, middle, lower), np.where(is_below, upper, middle)
    return np.where(count > (1 - _MAX_INVALID_PROBABILITY) * len(means), upper, np.nan)


@cache
def _draw_scores(size: int, count: int) -> np.ndarray:
    """Return standard normal vectors, from a Sobol sequence moved to the centres of its cells."""
    from scipy.stats import qmc

    return ndtri(qmc.Sobol(size, scramble=False).random(count) + 0.5 / count)


@cache
def _create_rule(size: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the nodes and the weights that `RowModel.integrate_means` takes."""
    if size in _NODE_COUNTS:
        nodes, logs = create_rule(_NODE_COUNTS[size], size)
        weights = np.exp(logs - np.sum(nodes**2, axis=1) / 2)
    else:
        nodes, weights = _draw_scores(size, _SOBOL_SIZE), np.full(_SOBOL_SIZE, 1 / _SOBOL_SIZE)
    padding = -len(weights) % NODE_BATCH_SIZE
    nodes = np.pad(nodes, ((0, padding), (0, 0))).reshape(-1, NODE_BATCH_SIZE, size)
    return nodes, np.pad(weights, (0, padding)).reshape(-1, NODE_BATCH_SIZE)
