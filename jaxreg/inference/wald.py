"""Wald tests and intervals. Infinite degrees of freedom give the normal distribution."""

import numbers

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import stdtr, stdtrit

from jaxreg.arrays.types import Array, Scalar
from jaxreg.errors import InputError, check_choice
from jaxreg.solvers.transforms import add_margins, compute_differences

ALTERNATIVES = ("two-sided", "less", "greater")


def check_level(level: object) -> float:
    if not (isinstance(level, numbers.Real) and 0 < float(level) < 1):
        raise InputError(f"level must lie between 0 and 1, such as 0.95, not {level!r}.")
    return float(level)


def check_finite_numbers(name: str, value: ArrayLike, count: int) -> np.ndarray:
    """Return the argument `name` as a vector of one finite number, or of `count`."""
    array = np.ravel(float(value) if isinstance(value, numbers.Real) else value)
    if not (array.dtype.kind in "fiu" and len(array) in (1, count) and np.isfinite(array).all()):
        alternative = f", or {count} of them" * (count > 1)
        raise InputError(f"{name} must be a finite number{alternative}, not {value!r}.")
    return array.astype(float)


def compute_critical_value(level: float, df: Scalar) -> Array:
    distinct, inverse = np.unique(df, return_inverse=True)  # the quantile function is slow
    return stdtrit(distinct, (1 + check_level(level)) / 2)[inverse].reshape(np.shape(df))


def compute_two_sided_pvalue(statistic: Array, df: Scalar) -> Array:
    return 2 * stdtr(df, -np.abs(statistic))


def compute_wald_columns(
    estimates: Array,
    stderr: Array,
    df: Scalar,
    level: float,
    null: Scalar = 0.0,
    alternative: str = "two-sided",
    transforms: Array | None = None,
) -> dict[str, Array]:
    """Return the tests and the intervals that invert them, which may be one-sided.

    With the codes `transforms`, both are formed on those scales and reported on the natural one.
    """
    check_choice("alternative", alternative, ALTERNATIVES)
    with np.errstate(all="ignore"):
        statistic = compute_differences(estimates, null, transforms) / stderr
    if alternative == "two-sided":
        pvalue = compute_two_sided_pvalue(statistic, df)
        margin = compute_critical_value(level, df) * stderr
    else:
        pvalue = stdtr(df, statistic if alternative == "less" else -statistic)
        margin = stdtrit(df, check_level(level)) * stderr
    below = margin + (np.inf if alternative == "less" else 0)
    above = margin + (np.inf if alternative == "greater" else 0)
    return {
        "estimate": estimates,
        "stderr": stderr,
        "statistic": statistic,
        "df": np.broadcast_to(df, estimates.shape).astype(float),
        "pvalue": pvalue,
        "lower": add_margins(estimates, -below, transforms),
        "upper": add_margins(estimates, above, transforms),
    }
