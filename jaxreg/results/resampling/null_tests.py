"""Bootstrap and permutation tests of a fit's coefficients."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from jaxreg.binding.batch_estimates import BatchEstimates
from jaxreg.binding.pandas_labels import create_frame
from jaxreg.binding.solution import Solution
from jaxreg.binding.spec import NO_INITIAL_VALUES, ModelSpec
from jaxreg.binding.status_messages import describe_fit_status, format_status_counts
from jaxreg.errors import FitError, InputError
from jaxreg.report.summary import Printable, Summary, format_number, format_pvalue, render_summary
from jaxreg.resampling import hypotheses
from jaxreg.resampling.hypotheses import compute_likelihood_ratio, compute_wald
from jaxreg.resampling.preparation import get_row_counts, number_clusters
from jaxreg.resampling.scheme_selection import CASE_SCHEMES, Scheme, has_additive_errors
from jaxreg.results.analysis.refits import get_bounds
from jaxreg.results.analysis.terms import describe_conditioning, read_null_values
from jaxreg.results.distribution import has_robust_loss
from jaxreg.results.resampling.replicates import ResamplingRun
from jaxreg.solvers.interfaces import STATUS_NAMES, Status


@dataclass(frozen=True, eq=False, repr=False)
class ResamplingTest(Printable):
    """The result of `Fit.bootstrap_test` or `Fit.permutation_test`.

    Attributes
    ----------
    statistic : float
    pvalue, pvalue_mcse : float
        The p-value and its Monte Carlo standard error.
    failed : int
        The number of replicates without a statistic. The p-value uses the others.
    pvalue_range : (float, float)
        The p-value if none of the failed replicates were as extreme as the data, and if all were.
    replicates : array
        The statistic of each replicate.
    seed : int
    """

    statistic: float
    pvalue: float
    pvalue_mcse: float
    failed: int
    pvalue_range: tuple[float, float]
    replicates: np.ndarray
    seed: int
    _text: tuple[list[str], str, list[str]] = field(repr=False)  # heading, statistic, notes

    def summary(self) -> Summary:
        """Return the printout."""
        heading, name, notes = self._text
        columns = {
            "Statistic": [format_number(self.statistic, 4)],
            "p": [format_pvalue(self.pvalue)],
            "MC error": [format_number(self.pvalue_mcse, 2)],
        }
        if self.failed:
            low, high = map(format_pvalue, self.pvalue_range)
            notes = [*notes, f"{self.failed:,} have no statistic; with them p is {low} to {high}"]
        values = np.array([[self.statistic, self.pvalue, self.pvalue_mcse]])
        table = create_frame(values, (name,), ("statistic", "pvalue", "pvalue_mcse"))
        return render_summary(heading, [name], columns, notes, table)

    def __repr__(self) -> str:
        heading, name, (_, *remarks) = self._text
        result = f"{name} = {self.statistic:.4g}, p = {self.pvalue:.4g}"
        return f"<{heading[0]}: {'; '.join([result, *remarks])}>"


def read_null(solution: Solution, null: Any) -> np.ndarray:
    """Return each coefficient's value under the hypothesis `null`, or NaN."""
    if null is None or callable(null):
        raise InputError("State the hypothesis by names that are zero, or values such as {'x': 1}.")
    values, (lower, upper) = read_null_values(solution, null), get_bounds(solution.spec)
    if (is_outside := (values < lower) | (values > upper)).any():
        name = solution.spec.names[is_outside.argmax()]
        raise InputError(f"The value of {name!r} is outside its bounds.")
    return values


def restrict_spec(spec: ModelSpec, null: np.ndarray) -> ModelSpec:
    fit_options = spec.fit_options.fix_params(null, spec.builder.auxiliary_count)
    return replace(spec, fit_options=fit_options)


def choose_likelihood_type(spec: ModelSpec, cov: str, scheme: Scheme) -> str | None:
    """Return `builder.likelihood` to test by the likelihood ratio, or None to test by Wald.

    Where the model's variance is assumed, the ratio is more accurate and exists under separation.
    """
    is_least_squares = spec.fit_options.least_squares or has_robust_loss(spec.builder)
    is_valid = cov == "model" and not is_least_squares and scheme.name not in CASE_SCHEMES
    return spec.builder.likelihood if is_valid else None


def choose_permutation(run: ResamplingRun, null: np.ndarray) -> Scheme:
    spec = run.uncertainty.solution.spec
    mixes_clusters = run.clusters is not None and run.source.strata is None
    if run.uncertainty.cov_type.startswith("HAC") or mixes_clusters:
        raise InputError(
            "Dependent rows cannot be exchanged. Use bootstrap_test, or name the clusters as "
            "strata= to permute within them."
        )
    if has_additive_errors(spec.builder.family):
        return Scheme("shuffled_residuals")
    if spec.fit_options.function is None and not np.nan_to_num(null).any():
        return Scheme("shuffled_columns", tested=tuple(np.flatnonzero(null == 0).tolist()))
    raise InputError(
        "In a GLM, permutation tests that columns of a formula have no effect. For other "
        "hypotheses use bootstrap_test."
    )


def run_test(
    run: ResamplingRun, null: np.ndarray, scheme: Scheme, reps: int, alternative: str
) -> ResamplingTest:
    uncertainty, source, seed = run.uncertainty, run.source, run.seed
    solution, cov_type, tested_mask = uncertainty.solution, uncertainty.cov_type, ~np.isnan(null)
    alternative = hypotheses.check_alternative(alternative, tested_count := int(tested_mask.sum()))
    likelihood = choose_likelihood_type(solution.spec, cov_type, scheme)
    if scheme.name not in CASE_SCHEMES:
        fixed_values = np.where(source.aliased & ~tested_mask, 0, null)
        restricted = _fit_restricted(solution, fixed_values).estimates
        estimates = BatchEstimates.from_estimates(restricted)
        null_source = estimates.create_source_fit(0, source.problem, source.stream, tested_mask)
        source = null_source._replace(strata=source.strata, aliased=source.aliased)
    if likelihood:
        observed = compute_likelihood_ratio(solution.estimates, restricted, null, likelihood)
    else:
        differences = (solution.estimates.params - null)[:, tested_mask]
        cov = uncertainty.matrix[np.ix_(tested_mask, tested_mask)]
        observed = compute_wald(differences, uncertainty.stderr[None, tested_mask], cov[None])
    is_exact_fit = np.isinf(observed[0]) and solution.status == Status.CONVERGED
    if not (np.isfinite(observed[0]) or is_exact_fit):
        raise InputError(
            f"The test has no statistic: a tested coefficient has no {cov_type} standard error "
            f"(the fit is {STATUS_NAMES[solution.status]}), or there are too few clusters."
        )
    if scheme == Scheme("wild") and run.clusters is not None:
        count = number_clusters(run.clusters, get_row_counts(source.problem))[1]
        if count < 32 and 2**count <= reps:  # enumerating all sign patterns is cheaper
            scheme, reps = replace(scheme, enumerated=True), 2**count
    measure = hypotheses.ReplicateStatistic(null, cov_type, likelihood)
    resampler = run.create_resampler(scheme, source)
    values, status = resampler.run(reps, measure, hypotheses.MISSING_STATISTIC)
    result = hypotheses.compute_pvalue(observed, values, alternative, scheme.enumerated)
    pvalue, mcse, failed, low, high = (value.item() for value in result)
    if failed:
        solution.warn(
            f"{failed:,} of {reps:,} replicates have no statistic. With them the p-value lies "
            f"between {low:.3g} and {high:.3g}."
        )
    runs = f"all {status.size:,} sign patterns" if scheme.enumerated else f"seed {seed}"
    details = f"{_describe_scheme(scheme)}; {runs}; alternative: {alternative}"
    terms = (f"{solution.spec.names[j]} = {null[j]:.15g}" for j in np.flatnonzero(tested_mask))
    kind = "Permutation" if scheme.name.startswith("shuffled") else f"Bootstrap ({scheme.name})"
    heading = [f"{kind} test of {', '.join(terms)}", details]
    names = ("Likelihood ratio", "Signed root of the likelihood ratio")
    name = (names if likelihood else (f"Wald ({cov_type})", f"t ({cov_type})"))[tested_count == 1]
    remark = describe_conditioning(solution, tested_mask)
    notes = [f"Replicates: {format_status_counts(status)}", *[remark] * bool(remark)]
    text = heading, name, notes
    return ResamplingTest(observed.item(), pvalue, mcse, failed, (low, high), values[0], seed, text)


def _fit_restricted(solution: Solution, null: np.ndarray) -> Solution:
    spec = restrict_spec(solution.spec, null)
    if spec.fit_options.function is not None:
        start = np.where(np.isnan(null), solution.coefficients, null)
        spec = replace(spec, mean=spec.mean._replace(start=start[None]))
    restricted = Solution(spec, solution.rows, NO_INITIAL_VALUES)
    if restricted.status >= Status.ITERATION_LIMIT:
        cause = describe_fit_status(restricted)
        message = f"The model cannot be fitted under the hypothesis. {cause}"
        raise FitError(message, STATUS_NAMES[restricted.status])
    return restricted


def _describe_scheme(scheme: Scheme) -> str:
    if scheme.name in CASE_SCHEMES:
        return "Centred on the estimate"
    return {
        "shuffled_residuals": "Residuals of the restricted fit permuted (Freedman and Lane)",
        "shuffled_columns": "Tested columns permuted, given the others",
        "wild": f"{scheme.multipliers.capitalize()} multipliers on the restricted fit",
    }.get(scheme.name, "Drawn from the restricted fit")
