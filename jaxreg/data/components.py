"""Principal components and factor scores, as transforms of a formula."""

from types import ModuleType
from typing import Any

import numpy as np

from jaxreg.arrays.types import Array

_MIN_LOG_UNIQUENESS = np.log(0.005)  # as in R's factanal
_MAX_ITERATIONS = 1000


def learn_components(x: Array, counts: Array, xp: ModuleType, k: int, scale: bool) -> tuple:
    center, scales, moments = _compute_moments(x, counts, xp, scale)
    values, vectors = _compute_eigenpairs(moments, k, xp)
    # Beyond the rank only rounding error is left: return an aliased zero column.
    return center, vectors * (values > 1e-14 * values[0]) / scales[:, None]


def learn_factors(x: Array, counts: Array, xp: ModuleType, k: int, scale: bool) -> tuple:
    """Return the means and Thomson's score weights for unrotated maximum-likelihood loadings."""
    center, scales, correlation = _compute_moments(x, counts, xp, scale)

    def decompose(logs: Array) -> tuple[Array, Array]:
        roots = xp.exp(logs / 2)
        return _compute_eigenpairs(correlation / roots / roots[:, None], len(logs), xp)

    def is_residual(values: Array) -> Array:
        return (np.arange(len(values)) >= k) | (values < 1)

    def compute_loss(values: Array) -> Array:
        return xp.sum(is_residual(values) * (values - xp.log(xp.maximum(values, 1e-12)) - 1))

    def run_step(state: tuple) -> tuple:
        """Take a Fisher scoring step in the log uniquenesses (Jöreskog 1967), with backtracking."""
        logs, step_size, _, count = state
        values, vectors = decompose(logs)
        vectors = vectors * is_residual(values)
        gradient = vectors**2 @ (1 - values)
        is_free = (logs > _MIN_LOG_UNIQUENESS) | (gradient < 0)
        information = (vectors @ vectors.T) ** 2 * is_free * is_free[:, None]
        information = information + 1e-9 * xp.eye(len(logs))
        step = xp.linalg.solve(information, gradient * is_free)
        trial = logs - step_size * step / xp.maximum(xp.abs(step).max(), 1)
        trial = xp.maximum(trial, _MIN_LOG_UNIQUENESS)
        is_better = compute_loss(decompose(trial)[0]) <= compute_loss(values) + 1e-14 * values[0]
        step_size = xp.where(is_better, xp.minimum(2 * step_size, 1), step_size / 4)
        return xp.where(is_better, trial, logs), step_size, xp.abs(trial - logs).max(), count + 1

    def should_continue(state: tuple) -> Array:
        return (state[2] > 1e-9) & (state[3] < _MAX_ITERATIONS)

    inverse = xp.linalg.pinv(correlation, hermitian=True)
    uniquenesses = (1 - k / 2 / len(scales)) / xp.maximum(inverse.diagonal(), 1)
    state = (xp.maximum(xp.log(uniquenesses), _MIN_LOG_UNIQUENESS), np.float64(1), np.float64(1), 0)
    if xp is np:
        while should_continue(state):
            state = run_step(state)
    else:
        state = xp.while_loop(should_continue, run_step, state)
    values, vectors = decompose(state[0])
    loadings = xp.exp(state[0] / 2)[:, None] * vectors * xp.sqrt(xp.maximum(values - 1, 0))
    return center, inverse @ loadings[:, :k] / scales[:, None]


def compute_component_scores(x: Array, state: tuple, xp: ModuleType, *options: Any) -> Array:
    return (x - state[0]) @ state[1]


def fix_signs(vectors: Array, decay: float, xp: ModuleType) -> Array:
    """Return eigenvectors with signs that do not depend on the LAPACK build.

    Their entries are positive on average, under weights that fall by the factor `decay`.
    """
    return vectors * xp.where(decay ** np.arange(len(vectors)) @ vectors < 0, -1, 1)


def _compute_moments(x: Array, counts: Array, xp: ModuleType, scale: bool) -> tuple[Array, ...]:
    counts = counts.min(1)
    center = counts @ x / counts.sum()
    moments = (x - center).T @ ((x - center) * counts[:, None]) / xp.maximum(counts.sum() - 1, 1)
    moments = xp.nan_to_num(moments)
    scales = xp.sqrt(moments.diagonal()) if scale else xp.ones(len(center))
    scales = xp.where(scales > 1e-14 * xp.abs(center), scales, np.inf) if scale else scales
    return center, scales, moments / scales / scales[:, None]


def _compute_eigenpairs(matrix: Array, k: int, xp: ModuleType) -> tuple[Array, Array]:
    """Return the k largest eigenvalues and their eigenvectors."""
    values, vectors = xp.linalg.eigh(matrix)
    values, vectors = values[::-1][:k], vectors[:, ::-1][:, :k]
    return values, fix_signs(vectors, 0.9, xp)
