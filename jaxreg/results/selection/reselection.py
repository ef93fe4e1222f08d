"""Repeating a stepwise search on every data set of a batch, such as the resamples of a fit.

All searches advance in lockstep. The submodels of one step are one batch of fits, in which the
coefficients of absent terms are fixed at zero.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from jaxreg.arrays import xp
from jaxreg.arrays.types import Array, PyTree
from jaxreg.backends.batched import BatchedBackend
from jaxreg.backends.chunks import index_tree
from jaxreg.backends.interface import bind_static
from jaxreg.core.problem import Problem
from jaxreg.data.terms import Term
from jaxreg.regression.problem import RegressionProblem
from jaxreg.resampling.preparation import compute_information_root
from jaxreg.results.distribution import get_known_dispersion
from jaxreg.results.selection.candidates import fix_absent_terms
from jaxreg.results.selection.search import Candidate, StepwiseSearch, Terms
from jaxreg.solvers.interfaces import Status
from jaxreg.strategies.interface import Estimates, FitOptions
from jaxreg.strategies.standard import fit_problems


@dataclass(frozen=True)
class Reselection:
    """A search without its data, so that it is cheap to send to an executor's workers."""

    search: StepwiseSearch  # with terms as tuples of integers, which hash faster than atoms
    columns: dict[Term, list[int]]
    criterion: str
    fit_options: FitOptions  # of the full model, with bounds

    def __call__(self, backend: BatchedBackend) -> BatchedBackend:
        """Return the backend with each problem restricted to the terms that its search selects."""
        indices = np.arange(backend.dataset_count)
        return _restrict_batch(backend, indices, self.select_terms(backend))

    def select_terms(self, backend: BatchedBackend) -> np.ndarray:
        """Return the fixed values of the submodel selected for each data set."""
        search, active = self.search, list(range(backend.dataset_count))
        current = self._fit_submodels(backend, [(i, search.first) for i in active])
        visited = [{frozenset(search.first)} for _ in active]
        while active:
            moves = {i: search.list_moves(current[i].terms, visited[i]) for i in active}
            fitted = iter(self._fit_submodels(backend, [(i, t) for i in active for t in moves[i]]))
            active = []
            for i, submodels in moves.items():
                if step := search.choose_step(current[i], [next(fitted) for _ in submodels]):
                    current[i] = step[0]
                    visited[i].add(frozenset(step[0].terms))
                    active.append(i)
        return self.build_fixed_values([candidate.terms for candidate in current])

    def build_fixed_values(self, submodels: list[Terms]) -> np.ndarray:
        auxiliary_count = self.search.builder.auxiliary_count
        return fix_absent_terms(self.fit_options.size, auxiliary_count, self.columns, submodels)

    def _fit_submodels(self, backend: BatchedBackend, pairs: list[tuple[int, Terms]]) -> list:
        candidates, capacity = list[Candidate](), backend.layout.capacity
        for start in range(0, len(pairs), capacity):
            indices, chunk = zip(*pairs[start : start + capacity], strict=True)
            fixed_values = self.build_fixed_values(list(chunk))
            batch = _restrict_batch(backend, np.array(indices), fixed_values)
            estimates = fit_problems(batch, self.fit_options, None)
            result, scores = estimates.solve_result, self._compute_scores(batch, estimates)
            is_valid = (result.status < Status.ITERATION_LIMIT) & (result.dispersion >= 0)
            is_valid &= np.isnan(fixed_values[:, : self.fit_options.size]).any(axis=1)
            scores = np.where(is_valid & ~np.isnan(scores), scores, np.inf)
            fields = scores, result.objective, result.dispersion, result.rank, result.nobs
            candidates += map(Candidate, chunk, *(values.tolist() for values in fields))
        return candidates

    @np.errstate(all="ignore")
    def _compute_scores(self, batch: BatchedBackend, estimates: Estimates) -> np.ndarray:
        result, indices = estimates.solve_result, np.arange(batch.dataset_count)
        if self.criterion == "pvalue":
            return np.zeros(batch.dataset_count)
        if self.criterion == "adj_r2":
            return result.deviance / np.maximum(result.nobs - result.rank, 0)
        if self.criterion == "press":
            return batch.map_problems(_compute_press, indices, result.point, 1)
        if (dispersion := get_known_dispersion(self.search.builder)) is not None:
            misfit = 2 * result.objective / dispersion
        elif self.fit_options.least_squares:
            misfit = result.nobs * np.log(result.deviance + 1e-300)
        else:
            totals = result.point, result.deviance
            misfit = batch.map_problems(_compute_misfit, indices, totals, 1)
        return misfit + (2 if self.criterion == "aic" else np.log(result.nobs)) * result.rank


def _build_restricted(factory: Callable, shared: PyTree, inputs: tuple[PyTree, Array]) -> Problem:
    return factory(shared, inputs[0]).fix_params(inputs[1])


def _restrict_batch(backend: BatchedBackend, indices: Array, fixed_values: Array) -> BatchedBackend:
    padded = np.minimum(np.arange(backend.layout.capacity), len(indices) - 1)
    pool = index_tree(backend.pool, indices[padded]), fixed_values[padded]
    factory = bind_static(_build_restricted, backend.problem_factory)
    return replace(backend, problem_factory=factory, pool=pool, dataset_count=len(indices))


def _compute_misfit(problem: RegressionProblem, inputs: tuple[Array, Array]) -> Array:
    """Return minus twice the log-likelihood, given the parameters and the deviance."""
    dataset = problem.dataset
    total_weight = xp.sum(dataset.apply_weights(xp.ones(dataset.row_count)))
    return -2 * problem.compute_log_likelihood(*inputs, dataset.counts.sum(), total_weight)


def _compute_press(problem: RegressionProblem, params: Array) -> Array:
    assert problem.fixed_values is not None
    fixed_mask = ~xp.isnan(problem.split_params(problem.fixed_values)[0])
    root = compute_information_root(problem, params, fixed_mask)
    scores = problem.compute_scores(params)
    variances = scores.jacobian.transform_columns(root).compute_squared_row_norms()
    complement = 1 - scores.weights * variances
    errors = problem.dataset.y - problem.compute_mean(params)
    errors = errors / xp.where(complement > 1e-8, complement, xp.nan)
    return xp.sum(problem.dataset.apply_weights(errors**2))
