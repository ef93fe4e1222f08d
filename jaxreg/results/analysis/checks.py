"""Checks of a model's assumptions: functional form, variance, independence and collinearity."""

import math
import numbers
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from jaxreg.binding.pandas_labels import create_named_series
from jaxreg.binding.solution import Solution
from jaxreg.binding.spec import ModelSpec
from jaxreg.data.auxiliary_columns import read_auxiliary_column
from jaxreg.errors import InputError, check_choice
from jaxreg.inference import residual_tests
from jaxreg.inference.contrasts import normalize_vectors
from jaxreg.inference.meat import WhitenedScores
from jaxreg.inference.wald import ALTERNATIVES
from jaxreg.report.hypothesis import HypothesisTest
from jaxreg.report.types import Series
from jaxreg.results.analysis.hypotheses import create_test
from jaxreg.results.distribution import get_family
from jaxreg.solvers.interfaces import Status


def run_lack_of_fit(solution: Solution, bins: int | None, by: str | None) -> HypothesisTest:
    builder = solution.spec.builder
    if not builder.traits.is_standard_glm:
        raise InputError("A lack-of-fit test needs least squares or an unpenalized likelihood.")
    _require_residuals(solution)
    codes = _group_rows(solution, bins, by)
    explained, remainder, df = residual_tests.fit_group_effects(solution.compute_scores(), codes)
    if df < 1:
        raise InputError("The model already fits the mean of every group. Use more groups.")
    if (dispersion := get_family(builder).dispersion) is not None:
        if bins is None and _is_binary(solution) and solution.df_resid - df < df:
            raise InputError("Too few rows share their predictors for a χ² test. Give bins=.")
        return create_test("Lack of fit", explained / dispersion, df)
    if (df_resid := int(solution.df_resid) - df) < 1:
        raise InputError("No rows share their predictors, so there is no pure error. Give bins=.")
    statistic = explained / remainder * df_resid if remainder else math.inf
    return create_test("Lack of fit", statistic, df, df_resid)


def _group_rows(solution: Solution, bins: int | None, by: str | None) -> np.ndarray:
    table, variables = solution.table, solution.spec.builder.form.variables
    if by is None and bins is None:
        codes = np.zeros(solution.row_count, int)
        for name in variables:
            for column in table.columns[name].reshape(len(codes), -1).T:
                column_codes = np.unique(column, return_inverse=True)[1]
                codes = np.unique(codes * len(codes) + column_codes, return_inverse=True)[1]
        return codes
    if by is None and len(variables) == 1 and table.columns[variables[0]].ndim == 1:
        by = None if variables[0] in table.levels else variables[0]
    # Rounding to float32 merges fitted values that differ only in their last digits.
    values = _read_column(solution, by) if by else solution.describe()[1].astype(np.float32)
    if bins is None:
        return np.unique(values, return_inverse=True)[1]
    if not (isinstance(bins, numbers.Integral) and 2 <= bins <= solution.row_count):
        raise InputError(f"bins must be an integer from 2 to the number of rows, not {bins!r}.")
    fractions, counts = np.arange(1, bins) / bins, solution.observed.counts
    edges = np.quantile(values, fractions, weights=counts, method="inverted_cdf")
    return np.searchsorted(edges, values)


def run_breusch_pagan(solution: Solution, on: str | Sequence[str] | None) -> HypothesisTest:
    _require_residuals(solution)
    if _is_binary(solution):
        raise InputError("The variance of a binary response follows from its mean.")
    if on is None:
        columns = solution.compute_scores(whitened=False).jacobian
    else:
        named = (_read_column(solution, name) for name in ([on] if isinstance(on, str) else on))
        columns = np.column_stack([np.ones(solution.row_count), *named])
    counts = solution.observed.counts
    residuals = np.where(counts > 0, solution.residuals["pearson"], 0)
    statistic, df = residual_tests.compute_koenker(columns, residuals, counts)
    if not df:
        raise InputError("There is no non-constant column to test against. Name columns in on=.")
    return create_test("Breusch-Pagan test (studentized)", statistic, df)


def run_durbin_watson(
    solution: Solution, alternative: str, order: str | np.ndarray | None
) -> HypothesisTest:
    """`order` is the name of a column, or a sort key for each row."""
    check_choice("alternative", alternative, ALTERNATIVES)
    _require_residuals(solution)
    scores = solution.compute_scores()
    if scores.counts.max() > 1:
        raise InputError("The Durbin-Watson test needs rows in time order, without frequencies.")
    rows = np.flatnonzero(scores.counts)
    if order is not None:
        keys = order if isinstance(order, np.ndarray) else _read_column(solution, order)
        rows = rows[np.argsort(keys[rows], kind="stable")]
    columns, residuals = scores.weighted_jacobian[rows], solution.residuals["pearson"][rows]
    statistic, lower_tail, upper_tail = residual_tests.compute_durbin_watson(columns, residuals)
    pvalue, sign = {
        "greater": (lower_tail, "positive"),
        "less": (upper_tail, "negative"),
        "two-sided": (2 * min(lower_tail, upper_tail), "any"),
    }[alternative]
    remark = f"against {sign} autocorrelation"
    return HypothesisTest("Durbin-Watson test", "d", statistic, pvalue, remark=remark)


def run_overdispersion(solution: Solution) -> HypothesisTest:
    family, counts = get_family(solution.spec.builder), solution.observed.counts
    if family.dispersion is None and not getattr(family, "quasi", False):
        raise InputError("This model estimates its dispersion, so it cannot be overdispersed.")
    if _is_binary(solution):
        raise InputError("Binary responses cannot show overdispersion. Use lack_of_fit(bins=10).")
    _require_residuals(solution)
    df, squares = solution.df_resid, counts * solution.residuals["pearson"] ** 2
    statistic = np.sum(squares[counts > 0]) / (family.dispersion or 1)
    test = create_test("Overdispersion", statistic, int(df), symbol="Pearson chi-squared")
    return replace(test, remark=f"ratio {statistic / df:.3f}")


def compute_vif(solution: Solution, adjusted: bool) -> Series:
    spec, scores = solution.spec, solution.compute_scores(whitened=False)
    undefined_mask = solution.solve_result.nonidentifiable_mask[: len(spec.names)]
    undefined_mask = undefined_mask | solution.estimates.flagged_mask[0]
    arguments = scores, solution.root, undefined_mask, solution.status, adjusted
    return create_named_series(
        compute_inflation_factors(spec, *arguments), tuple(list_vif_terms(spec))
    )


def list_vif_terms(spec: ModelSpec) -> dict[str, list[int]]:
    """Return the indices of each term but the intercept; for a function, of each parameter."""
    if (design := spec.design) is None:
        return {name: [j] for j, name in enumerate(spec.names)}
    return {label: list(indices) for label, indices in design.terms[design.has_intercept :]}


@np.errstate(all="ignore")
def compute_inflation_factors(
    spec: ModelSpec,
    scores: WhitenedScores,
    root: Any,
    undefined_mask: Any,
    status: Any,
    adjusted: bool,
) -> np.ndarray:
    """Fox and Monette (1992): det V_term · det I_term, with I centered if there is an intercept.

    The arrays may have a leading axis of data sets.
    """
    columns, terms = scores.weighted_jacobian, list_vif_terms(spec)
    if spec.design is not None and spec.design.has_intercept:
        ones = columns[..., :1]
        columns = columns - ones * (ones.mT @ columns / (ones.mT @ ones))
    factors = np.empty((*root.shape[:-2], len(terms)))
    substitute = np.where(status == Status.UNIDENTIFIED, np.inf, np.nan)
    for index, indices in enumerate(terms.values()):
        blocks = root[..., indices, :].mT, columns[..., indices]
        diagonals = (np.linalg.qr(block, "r").diagonal(0, -2, -1) for block in blocks)
        log_factor = sum(2 * np.log(np.abs(values)).sum(axis=-1) for values in diagonals)
        factor = np.exp(np.minimum(log_factor / (2 * len(indices) if adjusted else 1), 700))
        factors[..., index] = np.where(
            undefined_mask[..., indices].any(axis=-1), substitute, factor
        )
    return factors


def compute_condition_number(solution: Solution, scaled: bool) -> float:
    if solution.solve_result.nonidentifiable_mask.any():
        return math.inf
    return float(compute_jacobian_condition(solution.compute_scores(whitened=False), scaled))


def compute_jacobian_condition(scores: WhitenedScores, scaled: bool) -> np.ndarray:
    """The `scores` may have a leading axis of data sets."""
    factor = np.nan_to_num(np.linalg.qr(scores.weighted_jacobian, "r"))
    return np.linalg.cond(normalize_vectors(factor.mT)[0] if scaled else factor)


def _read_column(solution: Solution, name: str) -> np.ndarray:
    values = read_auxiliary_column(solution.table, name)
    if values.dtype == object or values.size != len(values) or np.isnan(values).any():
        raise InputError(f"Column {name!r} must hold one number in each row of the fit.")
    return values.reshape(-1)


def _is_binary(solution: Solution) -> bool:
    y, weights, counts = solution.observed
    is_bernoulli = ((weights == 1) & ((y == 0) | (y == 1)))[counts > 0].all()
    return get_family(solution.spec.builder).support == (0, 1) and bool(is_bernoulli)


def _require_residuals(solution: Solution) -> None:
    if solution.df_resid < 2 or not solution.solve_result.deviance > 0:
        raise InputError("The fit is exact, or has under two residual degrees of freedom.")
