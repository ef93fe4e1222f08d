"""Smoothing at the data's own rows: residuals, traces of the hat matrix and robustness weights."""

from types import ModuleType
from typing import NamedTuple

from jaxreg.arrays import xp
from jaxreg.arrays.types import Array
from jaxreg.core.median import compute_weighted_median
from jaxreg.models.local.neighbours import sample_rows
from jaxreg.models.local.polynomials import LocalValues
from jaxreg.models.local.smoother import Smoother

# With several predictors, fitting all n rows costs n², so larger data sets use a sample.
MAX_EXACT_ROWS, SAMPLE_SIZE = 16_384, 4096
_ROBUST_ITERATIONS = 3


class RowFit(NamedTuple):
    """L is the hat matrix. `fitted` and `leverage` cover only the sample, if one was used."""

    fitted: Array
    leverage: Array  # of one observation
    robustness: Array
    deviance: Array
    trace: Array  # of L
    df: Array  # the trace of (I − L)(I − L)ᵀ
    dispersion: Array

    @property
    def is_sampled(self) -> bool:
        return len(self.fitted) < len(self.robustness)


def fit_rows(smoother: Smoother, y: Array, may_sample: bool) -> RowFit:
    rows: Array | slice = slice(None)
    counts, ones = smoother.counts, xp.ones(len(y))
    if may_sample and len(smoother.x) > 1 and len(y) > MAX_EXACT_ROWS:
        rows, counts = sample_rows(counts, SAMPLE_SIZE)
        counts *= smoother.counts.sum() / counts.sum()
    targets, weights = smoother.x[:, rows], smoother.weights[rows]
    values = smoother.smooth(y, ones, targets, smoother.compute_radii(targets))
    deviance = _sum_counted(counts, weights * (y[rows] - values.fitted) ** 2)
    statistics = _compute_statistics(counts, weights, values, deviance)
    return RowFit(values.fitted, weights * values.unit_leverage, ones, deviance, *statistics)


def fit_rows_robustly(smoother: Smoother, y: Array, weights_only: bool = False) -> RowFit:
    """Run Cleveland's bisquare iterations. With `weights_only`, only `robustness` is valid.

    As in R, the traces are those of the first fit, and the dispersion is that of pseudo-values
    about their non-robust fit (Cleveland, Grosse and Shyu 1992).
    """
    counts, weights, ones = smoother.counts, smoother.weights, xp.ones(len(y))
    radii = smoother.compute_radii(smoother.x)

    def refit(iteration: Array, carry: tuple) -> tuple:
        robustness, response, first, final, _ = carry
        current = smoother.with_robustness(xp.where(iteration > _ROBUST_ITERATIONS, 1, robustness))
        values = current.smooth(response, ones, smoother.x, radii)
        residuals, is_final = response - values.fitted, iteration == _ROBUST_ITERATIONS
        sizes = xp.abs(residuals) * xp.where(is_final, xp.sqrt(weights), 1)
        cutoff = 6 * compute_weighted_median(sizes, counts)
        ratios = xp.where(cutoff > 0, sizes / cutoff, 0)
        bisquare = xp.where(ratios > 0.999, 0, xp.where(ratios > 0.001, (1 - ratios**2) ** 2, 1))
        slope = _sum_counted(counts, (1 - 5 * ratios**2) * xp.sqrt(robustness)) / counts.sum()
        return (
            xp.where(iteration < _ROBUST_ITERATIONS, bisquare, robustness),
            xp.where(is_final, values.fitted + robustness * residuals / slope, response),
            xp.select_tree(iteration == 0, values, first),
            xp.select_tree(is_final, values, final),
            _sum_counted(counts, weights * residuals**2),
        )

    unset, count = LocalValues(ones, ones, ones), _ROBUST_ITERATIONS + (0 if weights_only else 2)
    robustness, _, first, final, rss = xp.fori_loop(0, count, refit, (ones, y, unset, unset, 0.0))
    leverage = weights * robustness * final.unit_leverage
    deviance = _sum_counted(counts, weights * (y - final.fitted) ** 2)
    statistics = _compute_statistics(counts, weights, first, rss)
    return RowFit(final.fitted, leverage, robustness, deviance, *statistics)


def estimate_variances(
    row_fit: RowFit, smoother: Smoother, y: Array, cov: str, xp: ModuleType
) -> Array:
    """Return the variance of one observation of each row under the covariance type `cov`."""
    pooled = row_fit.dispersion / xp.where(smoother.weights > 0, smoother.weights, 1)
    if cov == "model":
        return pooled
    squares = (y - row_fit.fitted) ** 2 * xp.where(row_fit.df > 0, 1, xp.nan)
    if cov == "HC1":
        return squares * (smoother.counts.sum() / xp.maximum(row_fit.df, 1e-300))
    if cov == "HC0":
        return squares
    # A row with leverage one has no residual to estimate its variance, so it gets the pooled one.
    complement, power = 1 - row_fit.leverage, 1 if cov == "HC2" else 2
    return xp.where(complement > 1e-8, squares / xp.maximum(complement, 1e-8) ** power, pooled)


def compute_covariance(operator: Array, variances: Array, counts: Array, xp: ModuleType) -> Array:
    """Return the covariance of `operator @ y`."""
    row_variances = xp.where(counts > 0, variances / xp.where(counts > 0, counts, 1), 0)
    return operator * row_variances @ operator.T


def _compute_statistics(counts: Array, weights: Array, values: LocalValues, rss: Array) -> tuple:
    trace, total = _sum_counted(counts, weights * values.unit_leverage), counts.sum()
    df = total - 2 * trace + _sum_counted(counts, values.variance)
    df = xp.where(df > 1e-9 * total, df, 0)
    return trace, df, xp.where(df > 0, rss / df, xp.nan)


def _sum_counted(counts: Array, values: Array) -> Array:
    return xp.sum(xp.where(counts > 0, counts * values, 0))
