"""Measure how often 95% Wald intervals cover the truth, under each error model.

Run ``python -m benchmarks.coverage [--reps 2000] [part of a case's name ...]``. It fails if any
coefficient's coverage is outside 93% to 97%. A fit without an interval counts as a miss.
"""

import argparse
import sys
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

import jaxreg as jr
from benchmarks import orthogonal

ROW_COUNT, LIMITS = 200, (0.93, 0.97)
CURVE, LINE = {"top": 10.0, "half": 2.0}, {"Intercept": 2.0, "x": 0.8}
X = np.tile(np.linspace(0.25, 10, 5 * 8).reshape(5, 8).T.ravel(), ROW_COUNT // 40)
IRREGULAR_TIMES = np.cumsum(np.random.default_rng(0).uniform(0.2, 1.8, ROW_COUNT))

type Generate = Callable[[np.random.Generator, int], dict[str, np.ndarray]]


class CoverageCase(NamedTuple):
    name: str
    model: Any
    generate: Generate  # (rng, reps) -> the columns of `fit_many`, responses of shape (reps, rows)
    truth: Mapping[str, float]


def saturation(x, top, half):
    return top * x / (half + x)


def compute_sd_factor(mean, rate=0.1):
    return jnp.exp(rate * mean)


def generate_columns(
    mean: np.ndarray,
    sd: np.ndarray | float,
    correlation: np.ndarray,
    columns: dict[str, np.ndarray],
    rng: np.random.Generator,
    reps: int,
) -> dict[str, np.ndarray]:
    noise = rng.normal(size=(reps, ROW_COUNT)) @ np.linalg.cholesky(correlation).T
    return {"x": X, "y": mean + sd * noise, **columns}


def create_case(
    name: str,
    compute_sd: Callable[[np.ndarray], Any] = lambda mean: 0.5,
    alpha: float = 0.0,
    group_size: int | None = None,
    times: np.ndarray | None = None,
    is_linear: bool = False,
    **options: Any,
) -> CoverageCase:
    """Return a case whose errors are drawn from their dense covariance matrix."""
    rows, columns = np.arange(ROW_COUNT), {}
    groups = rows // (group_size or ROW_COUNT)
    if group_size is not None:
        columns["group"], options["groups"] = groups, "group"
    if times is not None:
        columns["time"], options["time"] = times, "time"
    times = rows if times is None else times
    lags = np.abs(times - times[:, None])
    lags = np.minimum(lags, 1) if options.get("correlation") == "exchangeable" else lags
    correlation = alpha**lags * (groups == groups[:, None])
    if is_linear:
        model, truth, mean = jr.OLS("y ~ x", **options), LINE, LINE["Intercept"] + LINE["x"] * X
    else:
        model, truth, mean = jr.NLS(saturation, **options), CURVE, saturation(X, **CURVE)
    generate = partial(generate_columns, mean, compute_sd(mean), correlation, columns)
    return CoverageCase(name, model, generate, truth)


def compute_two_saturations(x, top, half):
    return saturation(x, top, half), top / (half + x) / 100


def generate_two_responses(rng: np.random.Generator, reps: int) -> dict[str, np.ndarray]:
    """The second response is 100 times more precise, and is missing in half of the rows."""
    first, second = compute_two_saturations(X, **CURVE)
    noise, is_missing = rng.normal(size=(2, reps, ROW_COUNT)), rng.random((reps, ROW_COUNT)) < 0.5
    second = np.where(is_missing, np.nan, second + 0.005 * noise[1])
    return {"x": X, "first": first + 0.5 * noise[0], "second": second}


CASES = [
    CoverageCase(
        "two responses",
        jr.NLS(compute_two_saturations, y=["first", "second"]),
        generate_two_responses,
        CURVE,
    ),
    create_case("power", lambda mean: 0.2 * mean**0.7, variance="power"),
    create_case("power, OLS", lambda mean: 0.2 * mean**0.7, is_linear=True, variance="power"),
    create_case("proportional", lambda mean: 0.2 * mean, variance="proportional"),
    create_case("combined", lambda mean: np.hypot(0.3, 0.1 * mean), variance="combined"),
    create_case("function", lambda mean: 0.2 * np.exp(0.2 * mean), variance=compute_sd_factor),
    create_case("ar1, 20 groups", alpha=0.7, group_size=10, correlation="ar1"),
    create_case("ar1, one series, OLS", alpha=0.8, is_linear=True, correlation="ar1"),
    create_case("ar1, negative", alpha=-0.5, correlation="ar1"),
    create_case("ar1, irregular times", alpha=0.6, times=IRREGULAR_TIMES, correlation="ar1"),
    create_case("exchangeable, 40 groups", alpha=0.5, group_size=5, correlation="exchangeable"),
    create_case(
        "exchangeable, 10 groups, OLS",
        alpha=0.5,
        group_size=20,
        is_linear=True,
        correlation="exchangeable",
    ),
    create_case(
        "power and ar1",
        lambda mean: 0.2 * mean**0.7,
        alpha=0.6,
        group_size=10,
        variance="power",
        correlation="ar1",
    ),
    CoverageCase("errors in x", orthogonal.MODEL, orthogonal.simulate, orthogonal.TRUTH),
]


def measure_coverage(case: CoverageCase, reps: int, seed: int) -> tuple[np.ndarray, int]:
    """Return the coverage of each coefficient, and the number of fits that did not converge."""
    with warnings.catch_warnings(action="ignore", category=jr.FitWarning):
        fits = case.model.fit_many(**case.generate(np.random.default_rng(seed), reps))
    limits, truth = fits.confint(), case.truth.items()
    covered = [
        limits.xs(name, level="param").eval(f"lower <= {value} <= upper") for name, value in truth
    ]
    return np.mean(covered, axis=1), int(np.sum(fits.status != "converged"))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--reps", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=1)
    arguments, failure_count = parser.parse_args(), 0
    print("| Error model | Coverage by coefficient | Not converged |\n|---|---|---|")
    for case in CASES:
        if any(name in case.name for name in arguments.names or [""]):
            coverage, count = measure_coverage(case, arguments.reps, arguments.seed)
            failure_count += np.any((coverage < LIMITS[0]) | (coverage > LIMITS[1]))
            figures = ", ".join(f"{value:.1%}" for value in coverage)
            print(f"| {case.name} | {figures} | {count} |", flush=True)
    return int(failure_count > 0)


if __name__ == "__main__":
    sys.exit(main())
