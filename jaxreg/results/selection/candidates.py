"""Fitting and scoring the submodels that a stepwise search on one data set considers."""

import copy
import math
from collections.abc import Sequence
from itertools import combinations
from typing import Any

import numpy as np

from jaxreg.arrays.types import Array
from jaxreg.binding.interface import BindableModel
from jaxreg.binding.means import FormulaMean
from jaxreg.binding.sample import Sample
from jaxreg.binding.solution import Solution
from jaxreg.binding.spec import NO_INITIAL_VALUES
from jaxreg.binding.validation import CompleteRows
from jaxreg.data.table import Table
from jaxreg.data.terms import Term
from jaxreg.inference.residual_tests import compute_basis
from jaxreg.inference.stages import DescribeFit, FitState, compute_whitened_scores
from jaxreg.results.analysis.influence import compute_press
from jaxreg.results.analysis.refits import Refits, create_refitter
from jaxreg.results.distribution import get_known_dispersion
from jaxreg.results.selection.search import Candidate, Terms
from jaxreg.solvers.interfaces import Status


def replace_terms[Model: BindableModel](model: Model, terms: Terms) -> Model:
    """Return a copy of `model` whose formula has only `terms`."""
    assert isinstance(model.mean, FormulaMean)
    submodel = copy.copy(model)
    object.__setattr__(submodel, "mean", FormulaMean(model.mean.formula.with_terms(terms)))
    return submodel


class Candidates:
    """Fits and caches submodels.

    If `are_nested`, a submodel is the full model with some coefficients fixed at zero, and all
    those of a step are one batch. Otherwise each is bound and fitted separately.
    """

    def __init__(self, model: BindableModel, table: Table, available: Sequence, criterion: str):
        self._model, self._criterion, rows = model, criterion, CompleteRows(table)
        self.sample = Sample(model.bind(rows.table, available, NO_INITIAL_VALUES), rows)
        design = self.sample.design
        assert design
        self.terms: Terms = design.atoms
        entries = list(zip(self.terms, design.terms, strict=True))
        self.labels = {term: label for term, (label, _) in entries}
        self.columns = {term: list(columns) for term, (_, columns) in entries}
        # A factor's coding depends on its margins, and a penalty on all columns.
        margins = {frozenset(m) for t in self.terms if t for m in combinations(t, len(t) - 1)}
        is_hierarchical = margins <= set(map(frozenset, self.terms))
        is_standard = self.sample.spec.builder.traits.is_standard_glm
        self.are_nested = is_standard and (is_hierarchical or not design.has_factors)
        self._refitter = create_refitter(self.sample, "Selection") if self.are_nested else None
        nobs = max(self.sample.observed.counts.sum(), 1)
        self._penalty = 2 if criterion == "aic" else math.log(nobs)  # for each parameter
        self._cache: dict[frozenset[Term], Candidate] = {}
        self._converged_params: dict[frozenset[Term], np.ndarray] = {}

    def fit(self, submodels: Sequence[Terms], reference: Terms = ()) -> list[Candidate]:
        """Fit the `submodels`, starting from the estimates of the submodel `reference`."""
        new = [terms for terms in submodels if terms and frozenset(terms) not in self._cache]
        is_batch = new and self.are_nested
        fitted = self._fit_batch(new, reference) if is_batch else map(self._fit_separately, new)
        self._cache |= {frozenset(candidate.terms): candidate for candidate in fitted}
        return [self._cache.get(frozenset(t), Candidate(()))._replace(terms=t) for t in submodels]

    def may_improve(self, terms: Terms, score: float) -> bool:
        """Return False if a fitted model that contains `terms` shows that they exceed `score`."""
        if self._criterion not in ("aic", "bic") or self.sample.is_linear or not self.are_nested:
            return True
        subset = frozenset(terms)
        for superset, larger in self._cache.items():
            if subset < superset and larger.score < math.inf:
                saving = self._penalty * sum(len(self.columns[term]) for term in superset - subset)
                if larger.score - saving > score + 1e-6:
                    return False
        return True

    def _fit_batch(self, submodels: list[Terms], reference: Terms) -> list[Candidate]:
        assert self._refitter
        sample, spec = self.sample, self.sample.spec
        size, auxiliary_count = spec.fit_options.size, spec.builder.auxiliary_count
        fixed_values = fix_absent_terms(size, auxiliary_count, self.columns, submodels)
        start = self._converged_params.get(frozenset(reference))
        refits, candidates = self._refitter.refit_submodels(fixed_values, start), []
        for terms, *fields in zip(submodels, *refits, strict=True):
            refit = Refits(*fields)
            if refit.status == Status.CONVERGED:
                self._converged_params[frozenset(terms)] = refit.point
            columns = [j for term in terms for j in self.columns[term]]
            candidates.append(self._score_fit(terms, sample, refit, refit.separation, columns))
        return candidates

    def _fit_separately(self, terms: Terms) -> Candidate:
        rows = self.sample.rows
        spec = replace_terms(self._model, terms).bind(rows.table, (), NO_INITIAL_VALUES)
        solution = Solution(spec, rows, NO_INITIAL_VALUES)
        result = solution.solve_result
        if not spec.builder.traits.is_standard_glm:  # penalties of two designs are not comparable
            result = result._replace(objective=result.deviance / 2)
        return self._score_fit(terms, solution, result, solution.direction, slice(None))

    def _score_fit(
        self, terms: Terms, sample: Sample, result: Any, direction: Array | None, columns: Any
    ) -> Candidate:
        if result.status >= Status.ITERATION_LIMIT or not result.dispersion >= 0:
            return Candidate(terms)
        rank, nobs, score = int(result.rank), float(result.nobs), 0.0
        if self._criterion == "adj_r2":
            score = result.deviance / (nobs - rank) if nobs > rank else math.inf
        elif self._criterion == "press":
            score = _compute_press(sample, sample.create_fit_state(result, direction), columns)
        elif self._criterion != "pvalue":
            score = _compute_misfit(sample, result, direction) + self._penalty * rank
        score = math.inf if math.isnan(score) else float(score)
        objective, dispersion = float(result.objective), float(result.dispersion)
        return Candidate(terms, score, objective, dispersion, rank, nobs)


def fix_absent_terms(size: int, extra_count: int, columns: dict, submodels: list[Terms]) -> Array:
    """Return for each submodel zero at the coefficients that it lacks, and NaN elsewhere."""
    fixed_values = np.full((len(submodels), size + extra_count), np.nan)
    fixed_values[:, :size] = 0
    for row, terms in zip(fixed_values, submodels, strict=True):
        row[[j for term in terms for j in columns[term]]] = np.nan
    return fixed_values


def _compute_misfit(sample: Sample, result: Any, direction: np.ndarray | None) -> float:
    """Return minus twice the log-likelihood, up to a constant."""
    if (dispersion := get_known_dispersion(sample.spec.builder)) is not None:
        return float(2 * result.objective / dispersion)
    if sample.spec.fit_options.least_squares:
        y, weights = sample.response
        floor = 1e-28 * float(weights @ y**2) + 1e-300  # so that all exact fits tie
        return float(result.nobs * math.log(max(result.deviance, floor)))
    totals = sample.run_stage(DescribeFit("model"), sample.create_fit_state(result, direction))[0]
    return float(-2 * totals.log_likelihood)


def _compute_press(sample: Sample, state: FitState, columns: list[int] | slice) -> float:
    fitted = sample.run_stage(DescribeFit("model"), state)[1]
    identity = np.eye(sample.spec.fit_options.size)
    scores = sample.run_stage(compute_whitened_scores, state._replace(root=identity))[1]
    basis = compute_basis(scores.jacobian[:, columns] * scores.root_weights[:, None])
    y, weights = sample.response
    leverage = np.sum(basis**2, axis=1) / np.maximum(scores.counts, 1)
    return compute_press(y - fitted, weights, leverage)
