"""The result of a fit with separate parameters."""

import math
from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from jaxreg.binding.builder import FunctionForm, ProblemBuilder, require_likelihood
from jaxreg.binding.means import ResolvedMean
from jaxreg.binding.pandas_labels import create_frame, decode_statuses
from jaxreg.binding.solution import Solution
from jaxreg.binding.spec import NO_INITIAL_VALUES, ModelSpec, create_fit_options
from jaxreg.binding.status_messages import describe_fit_status, format_status_counts
from jaxreg.errors import FitError, InputError
from jaxreg.models.separate.fits import SeparateFits, find_undefined_groups
from jaxreg.models.separate.mean import SeparateForm, pool_params, select_leaves, separate_params
from jaxreg.report.hypothesis import HypothesisTest
from jaxreg.report.types import DataFrame
from jaxreg.results.analysis.hypotheses import create_deviance_test
from jaxreg.results.fit import Fit
from jaxreg.results.predictions.new_rows import NewRows
from jaxreg.solvers.interfaces import STATUS_NAMES, Status

_MAX_SUMMARY_GROUPS = 30


class SeparateFit(Fit):
    """A `Fit` in which some parameters have a value for each group, such as ``ec50[aspirin]``."""

    batch_type = SeparateFits

    @property
    def groups(self) -> DataFrame:
        """A row for each group: its parameters, their ``_stderr``, ``nobs`` and ``status``."""
        import pandas as pd

        form, indices = self._form, self._form.function.indices.per_group
        values = np.column_stack([self.params, self.stderr])[indices]
        names = (form.function.inner.names[j] for j in form.function.separate_indices)
        columns = tuple(name + end for name in names for end in ("", "_stderr"))
        index = pd.Index(form.groups.labels, name=form.group_column)
        table = create_frame(values.reshape(len(index), -1), index, columns)
        codes = form.groups.find_codes(self._solution.table.columns, np)[0]
        nobs = np.bincount(codes, self._solution.observed.counts, len(index)).astype(int)
        return table.assign(nobs=nobs, status=decode_statuses(self._group_statuses))

    def test_separate(self, params: str | Sequence[str] | None = None) -> HypothesisTest:
        """Test whether the groups differ, against a fit in which `params` are shared too.

        Parameters
        ----------
        params : str or list of str, optional
            By default all separate parameters.

        Returns
        -------
        HypothesisTest
            An F test if the dispersion is estimated, and otherwise a likelihood-ratio test.

        Examples
        --------
        >>> NLS(hill, separate={"ec50": "compound"}).fit(screen).test_separate().pvalue
        """
        self._uncertainty.require_model_based("The test of shared against separate")
        solution, form, names = self._solution, self._form, list(self.model.mean.separate)
        tested = names if params is None else [params] if isinstance(params, str) else list(params)
        require_likelihood(solution.spec.builder, "The test of shared against separate")
        if not (tested and all(isinstance(p, str) and select_leaves(names, [p]) for p in tested)):
            raise InputError(f"params must be among the separate ones, {names}, not {params!r}.")
        if Status.NON_FINITE in self._group_statuses:
            raise InputError("The test needs all rows, but the mean of some groups is not finite.")
        mean, result = pool_params(solution.spec.mean, form), solution.solve_result
        label = ", ".join(tested)
        if remaining := [name for name in names if not select_leaves([name], tested)]:
            mean = separate_params(mean, remaining, form.groups)
        null = Solution(self._create_spec(mean), solution.rows, NO_INITIAL_VALUES)
        if null.status >= Status.ITERATION_LIMIT:
            message = f"The fit with shared {label} failed. {describe_fit_status(null)}"
            raise FitError(message, STATUS_NAMES[null.status])
        if (df := int(result.rank - null.solve_result.rank)) < 1:
            raise InputError("The test needs at least two groups with identified parameters.")
        drop = float(2 * (null.solve_result.objective - result.objective))
        name = f"Shared against separate {label}"
        return create_deviance_test(name, solution.spec.builder, drop, df, result)

    @property
    def loglik(self) -> float:
        """The maximized log-likelihood; NaN for a quasi family, or if a group was omitted."""
        return math.nan if Status.NON_FINITE in self._group_statuses else super().loglik

    @property
    def _form(self) -> SeparateForm:
        return cast(SeparateForm, self._solution.spec.builder.form)

    def _create_spec(self, mean: ResolvedMean) -> ModelSpec:
        """Return the spec of this fit's model with another `mean`."""
        old, form = self._solution.spec.builder, cast(FunctionForm, mean.form)
        options = create_fit_options(
            len(form.names),
            old.family,
            old.link,
            form.function,
            mean.limits,
            transforms=mean.transforms,
        )
        spec = ModelSpec(mean, ProblemBuilder(form, old.family, old.link, old.weighting), options)
        return cast(ModelSpec, self.model.customize_spec(spec, self._solution.table, None))

    @property
    def _group_statuses(self) -> np.ndarray:
        result, options = self._solution.solve_result, self._solution.spec.fit_options
        indices, aliased = self._form.function.indices.per_group, result.nonidentifiable_mask
        statuses = np.full(len(indices), Status.CONVERGED, np.int8)
        for status, mask in (  # later ones take precedence
            (Status.BOUNDARY, (result.point == options.lower) | (result.point == options.upper)),
            (Status.UNIDENTIFIED, aliased),
            (Status.UNBOUNDED, result.collinear),
            (Status.NON_FINITE, aliased & result.collinear),
        ):
            statuses[mask[indices].any(axis=1)] = status
        return statuses

    @property
    def _summary_indices(self) -> list[int]:
        shared, per_group = self._form.function.indices
        return np.sort(np.append(shared, per_group[:_MAX_SUMMARY_GROUPS])).tolist()

    def _format_measures(self) -> list[str]:
        statuses, column = self._group_statuses, self._form.group_column
        line = f"{len(statuses):,} groups of {column}: {format_status_counts(statuses)}"
        if len(statuses) > _MAX_SUMMARY_GROUPS:
            line += f"; the first {_MAX_SUMMARY_GROUPS} are shown, and all are in groups"
        return [line, *super()._format_measures()]

    def _predict_means(self, rows: NewRows | None) -> np.ndarray:
        return self._mask_unidentified(rows, super()._predict_means(rows))

    def _predict_limits(self, rows: NewRows | None, *args: Any) -> np.ndarray:
        return self._mask_unidentified(rows, super()._predict_limits(rows, *args))

    def _mask_unidentified(self, rows: NewRows | None, values: np.ndarray) -> np.ndarray:
        if not (rows and len(rows.complete)):
            return values
        mask = find_undefined_groups(self._form, self._solution.solve_result.nonidentifiable_mask)
        row_mask = mask[self._form.groups.find_codes(rows.columns, np)[0]]
        return np.where(rows.expand(row_mask) == 1, np.nan, values)
