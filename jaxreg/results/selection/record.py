"""What a fit keeps of the search that selected it, so that resampling can repeat the search."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from jaxreg.backends.batched import BatchedBackend, plan_batch_layout
from jaxreg.binding.builder import ProblemBuilder
from jaxreg.binding.interface import BindableModel
from jaxreg.binding.sample import Sample
from jaxreg.binding.solution import Solution
from jaxreg.binding.spec import NO_INITIAL_VALUES, ModelSpec
from jaxreg.core.problem import Problem
from jaxreg.errors import InputError
from jaxreg.results.analysis.refits import Folds, LinearRefitter, Refitter, remove_fold
from jaxreg.results.selection.reselection import Reselection


@dataclass(frozen=True)
class Selection:
    model: BindableModel  # the full model
    spec: ModelSpec
    fixed_values: np.ndarray  # which restrict it to the selected terms
    reselection: Reselection | None  # None unless `Candidates.are_nested`

    def get_reselection(self) -> Reselection:
        if self.reselection is None:
            raise InputError(
                "Resampling a selected fit repeats the selection, which is unsupported with "
                "firth=True and for a formula with factors that lacks its intercept or a margin. "
                "To hold the selected terms fixed, resample fit.model.fit(data)."
            )
        return self.reselection

    def embed_solution(self, solution: Solution) -> Solution:
        """Return the selected fit as one of the full model, with other coefficients at zero."""
        fit_options = self.get_reselection().fit_options.fix_params(self.fixed_values, 0)
        free_mask = tuple(np.isnan(self.fixed_values).tolist())
        builder = _SubmodelBuilder(**vars(self.spec.builder), free_mask=free_mask)
        spec = replace(self.spec, builder=builder, fit_options=fit_options)
        return Solution(spec, solution.rows, NO_INITIAL_VALUES)

    def refit_folds(self, solution: Solution, folds: Folds, labels: np.ndarray) -> tuple:
        """Select and fit without each fold. The ranks are those of the selections on all rows."""
        reselection, sample = self.get_reselection(), Sample(self.spec, solution.rows)
        size, row_count = self.spec.fit_options.size, sample.row_count
        layout = plan_batch_layout(len(labels) * len(reselection.columns), row_count, size, False)
        shared, parts = (sample.copy_problem(), folds), []
        for start in range(0, len(labels), layout.capacity):
            chunk = labels[start : start + layout.capacity].astype(float)
            batch = BatchedBackend(remove_fold, shared, chunk, len(chunk), layout, row_count * size)
            parts.append(reselection.select_terms(batch))
        fixed_values = np.concatenate(parts)
        ranks = LinearRefitter(sample).refit(fixed_values[:, :size]).rank
        return sample, Refitter(sample, folds).refit(fixed_values, None, labels), ranks


@dataclass(frozen=True)
class _SubmodelBuilder(ProblemBuilder):
    """Its problems count only free parameters, so the full model may have more than the rows."""

    free_mask: tuple[bool, ...] = field(kw_only=True)

    def build_problem(self, *arguments: Any, **options: Any) -> Problem:
        problem = super().build_problem(*arguments, **options)
        return problem.fix_params(np.where(self.free_mask, np.nan, 0))
