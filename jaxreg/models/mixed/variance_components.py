"""Variance components with Wald, profile and bootstrap intervals."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np
from scipy.special import ndtri

from jaxreg.arrays import xp
from jaxreg.arrays.types import Array
from jaxreg.errors import check_choice
from jaxreg.inference.stages import apply_separation
from jaxreg.models.mixed.builder import GroupedProblemBuilder
from jaxreg.profiled.problem import differentiate_twice
from jaxreg.solvers.interfaces import QuadraticModel
from jaxreg.strategies.interface import FitOptions
from jaxreg.tracing.staging import traced

_MAX_DISTANCE = 1e3  # in standard errors; a profile limit beyond it is infinite
_FEASIBILITY_TOLERANCE = 1e-4  # in log-likelihood


class Expansion(NamedTuple):
    """Minus the log-likelihood to second order, and the components to first order."""

    objective: Array
    gradient: Array
    hessian: Array
    components: Array  # as in `Fit.auxiliary`
    jacobian: Array


class ComponentLikelihood(Protocol):
    """A hashable description of a model's likelihood, in parameters that set its components."""

    def read_params(self, point: Array, dispersion: Array) -> np.ndarray:
        """Return those parameters, given a solver's results. The last axis is theirs."""

    def get_bounds(self, options: FitOptions) -> tuple[Any, Any]:
        """Return their lower and upper bounds, which may be scalars."""

    def __call__(self, problem: Any, params: Array, direction: Array | None) -> Expansion: ...


@dataclass(frozen=True)
class MarginalLikelihood:
    """That of a `MarginalProblem`, in its own parameters."""

    node_count: int = 1  # the least to use

    def read_params(self, point: Array, dispersion: Array) -> np.ndarray:
        return np.asarray(point)

    def get_bounds(self, options: FitOptions) -> tuple[Any, Any]:
        return (-np.inf, np.inf) if options.lower is None else (options.lower, options.upper)

    def __call__(self, problem: Any, params: Array, direction: Array | None) -> Expansion:
        problem = replace(problem, node_count=max(problem.node_count, self.node_count))
        problem = apply_separation(problem, direction)
        derivatives: QuadraticModel = problem.precompute().compute_derivatives(
            params, True, False, False
        )
        return Expansion(*derivatives, *_linearize(_compute_marginal_components, problem, params))


@dataclass(frozen=True)
class LinearLikelihood:
    """That of a `MixedProblem`, in theta and the logarithm of the error variance."""

    coefficient_count: int
    is_precise: bool

    def read_params(self, point: Array, dispersion: Array) -> np.ndarray:
        theta = point[..., self.coefficient_count :]
        return np.concatenate([theta, np.log(dispersion)[..., None]], axis=-1)

    def get_bounds(self, options: FitOptions) -> tuple[Any, Any]:
        return -np.inf, np.inf

    def __call__(self, problem: Any, params: Array, direction: Array | None) -> Expansion:
        problem = (problem.with_precision() if self.is_precise else problem).with_summary()
        derivatives = _differentiate_linear_criterion(problem, params)
        return Expansion(*derivatives, *_linearize(_compute_linear_components, problem, params))


@traced
def _differentiate_linear_criterion(problem: Any, params: Array) -> QuadraticModel:
    def compute_criterion(params: Array) -> Array:
        fit = problem.fit_conditional(params[:-1])
        ratio = fit.error_variance * xp.exp(-params[-1])
        return fit.objective + problem.summary.df / 2 * (ratio - 1 - xp.log(ratio))

    return differentiate_twice(compute_criterion, params)


def _compute_linear_components(problem: Any, params: Array) -> Array:
    roots = problem.compute_loadings(params[:-1])
    entries = [(root @ root.T)[np.tril_indices(len(root))] for root in roots]
    return xp.append(xp.concatenate(entries), 1) * xp.exp(params[-1])


def _compute_marginal_components(problem: Any, params: Array) -> Array:
    return problem.compute_components(params)


@traced
def _linearize(function: Callable, problem: Any, params: Array) -> tuple[Array, Array]:
    return function(problem, params), jax.jacfwd(function, 1)(problem, params)


@np.errstate(all="ignore")
def invert_information(hessian: Array, fixed_mask: Array, floor: float = 0.0) -> np.ndarray:
    """Return a root of the inverse, for any leading axes. Directions without information are left
    out, unless `floor` raises the eigenvalues of the scaled `hessian`."""
    diagonal = np.abs(np.diagonal(hessian, axis1=-2, axis2=-1))
    scales = np.where((diagonal > 0) & ~fixed_mask, diagonal**-0.5, 0)[..., None]
    eigenvalues, axes = np.linalg.eigh(np.nan_to_num(scales * hessian * scales.mT))
    eigenvalues = np.maximum(eigenvalues, floor)
    return scales * axes * np.where(eigenvalues > 1e-12, eigenvalues**-0.5, 0)[..., None, :]


class ComponentTable:
    """The entries of `Fit.auxiliary` that the model estimates, on the user's `scale`."""

    def __init__(self, builder: GroupedProblemBuilder, scale: str) -> None:
        check_choice("scale", scale, ("variance", "sd"))
        names, entries, offset = builder.auxiliary_names, [], 0
        for factor in builder.factors:
            blocks = [index for index, block in enumerate(factor.blocks) for _ in block]
            rows, columns = np.tril_indices(len(blocks))
            diagonal = offset + np.flatnonzero(rows == columns)
            for index, (row, column) in enumerate(zip(rows, columns, strict=True), offset):
                if blocks[row] == blocks[column]:
                    entries.append((index, diagonal[row], diagonal[column]))
            offset += len(rows)
        entries += [(index,) * 3 for index in range(offset, len(names))]
        # Each entry's index in `auxiliary`, and for a covariance those of its two variances
        self._indices, self._first, self._second = np.array(entries).T
        self.names = [names[index] for index in self._indices]
        is_variance = np.array([name.startswith("var(") for name in self.names])
        self._is_positive = is_variance | np.equal(self.names, "dispersion")
        self._is_sd = is_variance & (scale == "sd")
        self._is_correlation = (self._first != self._indices) & (scale == "sd")
        if scale == "sd":
            prefixes = {"var(": "sd(", "cov(": "cor("}
            self.names = [prefixes.get(name[:4], name[:4]) + name[4:] for name in self.names]

    def convert_components(self, auxiliary: Array) -> np.ndarray:
        return self._take_roots(self._linearize_entries(auxiliary)[0])

    @np.errstate(all="ignore")
    def compute_wald_columns(
        self, auxiliary: Array, jacobian: Array, root: Array, level: float
    ) -> dict[str, np.ndarray]:
        """Intervals are formed for log variances and Fisher's z. None exists on a boundary."""
        values, gradients = self._linearize_entries(auxiliary)
        stderr = np.linalg.norm(gradients @ jacobian @ root, axis=-1)
        is_regular = auxiliary[..., self._first] * auxiliary[..., self._second] != 0
        is_regular &= ~(self._is_correlation & (np.abs(values) > 1 - 1e-8))
        stderr = np.where(is_regular & np.isfinite(values), stderr, np.nan)
        limits = []
        for margin in (sign * ndtri((1 + level) / 2) * stderr for sign in (-1, 1)):
            fisher = np.tanh(np.arctanh(values) + margin / (1 - values**2))
            choices = values * np.exp(margin / values), fisher
            limit = np.select([self._is_positive, self._is_correlation], choices, values + margin)
            limits.append(self._take_roots(limit))
        estimates = self._take_roots(values)
        stderr = np.where(self._is_sd, stderr / (2 * estimates), stderr)
        return {"estimate": estimates, "stderr": stderr, "lower": limits[0], "upper": limits[1]}

    def compute_profile_limits(
        self, profile: "ComponentProfile", auxiliary: np.ndarray, level: float
    ) -> np.ndarray:
        """Return the lower and the upper limits, with NaN where a search failed."""
        estimates = self._linearize_entries(auxiliary)[0]
        limits, cutoff = np.full((2, len(estimates)), np.nan), ndtri((1 + level) / 2)
        for j in np.argsort(self._is_correlation, kind="stable"):
            bounds = (0 if self._is_positive[j] else -np.inf, np.inf)
            if not np.isfinite(
                auxiliary[[self._indices[j], self._first[j], self._second[j]]]
            ).all():
                continue
            if self._is_correlation[j]:
                bounds, variances = (-1, 1), (self._first[j], self._second[j])
                if (limits[0, np.isin(self._indices, variances)] == 0).any():
                    limits[:, j] = bounds  # at a variance of zero, all correlations fit equally
                    continue
            for side, sign in enumerate((-1, 1)):
                is_at_bound = (
                    sign * (estimates[j] - bounds[side]) >= -1e-8 * self._is_correlation[j]
                )
                arguments = partial(self._linearize_entry, j), sign, cutoff, bounds[side]
                limits[side, j] = bounds[side] if is_at_bound else profile.find_limit(*arguments)
        return self._take_roots(limits)

    def _linearize_entry(self, index: int, auxiliary: Array) -> tuple[Array, Array]:
        values, gradients = self._linearize_entries(auxiliary)
        return values[index], gradients[index]

    @np.errstate(all="ignore")
    def _linearize_entries(self, auxiliary: Array) -> tuple[np.ndarray, np.ndarray]:
        """Return the entries, with variances for SDs, and their gradients in `auxiliary`."""
        identity, mask = np.eye(auxiliary.shape[-1]), self._is_correlation
        first, second = (np.where(mask, auxiliary[..., i], 1) for i in (self._first, self._second))
        scales = (first * second) ** -0.5
        values, gradients = (
            auxiliary[..., self._indices] * scales,
            scales[..., None] * identity[self._indices],
        )
        for variances, indices in ((first, self._first), (second, self._second)):
            gradients -= np.where(mask, values / (2 * variances), 0)[..., None] * identity[indices]
        return np.where(mask, np.clip(values, -1, 1), values), gradients

    def _take_roots(self, values: Array) -> np.ndarray:
        return np.where(self._is_sd, np.sqrt(np.abs(values)), values)


class ComponentProfile:
    """The likelihood around its optimum, in coordinates whose unit is about one standard error.

    A profile limit is the extreme value of a component within a contour of the likelihood. So one
    constrained optimization finds it, although no component is a parameter of the problem.
    """

    def __init__(self, expand: Callable[[Array], Expansion], center: Array, bounds: tuple) -> None:
        optimum, self._bounds = expand(center), bounds
        self._root = root = invert_information(optimum.hessian, np.equal(*bounds), 0.01)
        self._center, self._minimum = center, optimum.objective

        @lru_cache(4)
        def expand_cached(key: bytes) -> Expansion:
            return expand(np.clip(center + root @ np.frombuffer(key), *bounds))

        self._expand = lambda x: expand_cached(x.tobytes())

    @np.errstate(all="ignore")
    def find_limit(self, linearize: Callable, sign: int, cutoff: float, bound: float) -> float:
        """`linearize` maps the components to a value and its gradient."""
        from scipy.optimize import minimize

        def evaluate(x: np.ndarray) -> tuple[float, np.ndarray]:
            expansion = self._expand(x)
            value, gradient = linearize(expansion.components)
            return -sign * value, -sign * gradient @ expansion.jacobian @ self._root

        def compute_slack(x: np.ndarray) -> float:
            slack = cutoff**2 / 2 + self._minimum - self._expand(x).objective
            return float(slack / cutoff) if math.isfinite(slack) else -1e6

        # At a variance of zero all gradients vanish, so the first direction is taken beside it.
        offset = 0.02 * np.sin(1.0 + np.arange(len(self._center)))
        gradient = evaluate(offset)[1]
        start = offset - cutoff / 2 * gradient / np.linalg.norm(gradient)
        if not np.isfinite(start).all():
            return math.nan
        scale = max(np.linalg.norm(gradient), np.linalg.norm(evaluate(start)[1]))
        contour = {"type": "ineq", "fun": compute_slack}
        contour["jac"] = lambda x: -np.nan_to_num(self._expand(x).gradient) @ self._root / cutoff
        result = minimize(
            lambda x: tuple(part / scale for part in evaluate(x)),
            start,
            jac=True,
            method="SLSQP",
            bounds=[(-_MAX_DISTANCE, _MAX_DISTANCE)] * len(start),
            constraints=[contour, *self._list_bound_constraints()],
            options={"ftol": 1e-7, "maxiter": 100},
        )
        slack, limit = cutoff * compute_slack(result.x), -sign * evaluate(result.x)[0]
        if not (result.success and slack > -_FEASIBILITY_TOLERANCE):
            return math.nan
        is_far = np.abs(result.x).max() > 0.99 * _MAX_DISTANCE
        is_at_bound = abs(limit - bound) < 1e-4 * scale
        return bound if is_at_bound or (is_far and slack > _FEASIBILITY_TOLERANCE) else float(limit)

    def _list_bound_constraints(self) -> list[Any]:
        from scipy.optimize import LinearConstraint

        lower, upper = (end - self._center for end in self._bounds)
        mask = (np.isfinite(lower) | np.isfinite(upper)) & self._root.any(axis=1)
        return [LinearConstraint(self._root[mask], lower[mask], upper[mask])] if mask.any() else []
