"""The rules of a stepwise search: which submodels to try next, and which of them to take."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from jaxreg.binding.builder import ProblemBuilder
from jaxreg.data.terms import Term
from jaxreg.results.analysis.hypotheses import create_deviance_test
from jaxreg.results.analysis.terms import is_marginal

type Terms = tuple[Term, ...]


class Candidate(NamedTuple):
    """A fitted submodel. A lower `score` is better, and a failed fit has an infinite one."""

    terms: Terms
    score: float = math.inf
    objective: float = math.nan
    dispersion: float = math.nan
    rank: int = 0
    nobs: float = math.nan


type Step = tuple[Candidate, float]  # with the p-value of the term that was added or removed


@dataclass(frozen=True)
class StepwiseSearch:
    builder: ProblemBuilder
    terms: Terms  # of the full model
    first: Terms  # of the initial model
    kept: Terms  # which are never removed
    direction: str
    thresholds: tuple[float, float] | None  # the p-values to enter and to remove, if they decide

    def list_moves(self, terms: Terms, visited: set[frozenset[Term]]) -> list[Terms]:
        """Return the submodels one term away from `terms` that have not been `visited`."""
        present, margins = set(terms), self._margins
        required = set(self.kept).union(*(margins[term] for term in terms))
        removals = [terms[:i] + terms[i + 1 :] for i, t in enumerate(terms) if t not in required]
        additions = [(*terms, t) for t in self.terms if t not in present and margins[t] <= present]
        moves = {"forward": additions, "backward": removals, "both": removals + additions}
        return [move for move in moves[self.direction] if frozenset(move) not in visited]

    def choose_step(self, current: Candidate, neighbors: list[Candidate]) -> Step | None:
        """Return the step to one of `neighbors`, or None if the search ends at `current`."""
        neighbors = [model for model in neighbors if model.score < math.inf]
        smaller = [model for model in neighbors if len(model.terms) < len(current.terms)]
        if equivalent := [model for model in smaller if model.rank == current.rank]:
            return equivalent[-1], math.nan  # the removed term was aliased
        neighbors = [model for model in neighbors if model.rank != current.rank]
        if self.thresholds is None or math.isinf(current.score):
            best = min(neighbors, key=lambda model: model.score, default=current)
            return (best, self._test_pair(current, best)[0]) if best.score < current.score else None
        tests = {model: self._test_pair(current, model) for model in neighbors}
        removal = max(smaller, key=tests.__getitem__, default=None)
        if removal and tests[removal][0] > self.thresholds[1]:
            return removal, tests[removal][0]
        larger = (model for model in neighbors if model not in smaller)
        addition = min(larger, key=tests.__getitem__, default=None)
        if addition and tests[addition][0] < self.thresholds[0]:
            return addition, tests[addition][0]
        return None

    def _test_pair(self, *pair: Candidate) -> tuple[float, float]:
        """Return the p-value, and a tie-breaker for p-values that underflow."""
        small, large = sorted(pair, key=lambda model: model.rank)
        drop, df = 2 * (small.objective - large.objective), large.rank - small.rank
        return create_deviance_test("", self.builder, drop, df, large).pvalue, -drop / df

    @cached_property
    def _margins(self) -> dict[Term, set[Term]]:
        return {term: {t for t in self.terms if is_marginal(t, [term])} for term in self.terms}
