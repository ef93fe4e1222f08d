"""Fit awkward designs with `GEE` and with geepack, and count the failures of each.

A fit fails if it raises an error, does not converge, or has no solution with a positive definite
moment estimate of the correlation. Run with `python -m benchmarks.sweeps.gee`; it needs R.
"""

import sys
import warnings
from typing import Any

import numpy as np
import pandas as pd

import jaxreg as jr
from benchmarks.sweeps.harness import Design, fit_in_r, generate_designs, parse_arguments

# geepack can loop forever once its iterates are NaN, so each fit runs in a child with a timeout.
_GEEPACK = """local({ library(geepack); function(table, options) {
  family <- switch(options$family, gaussian = gaussian(), binomial = binomial(),
                   poisson = poisson(), gamma = Gamma("log"))
  job <- parallel::mcparallel({
    fit <- geeglm(y ~ x + arm, family, table, id = group, waves = visit,
                  corstr = options$correlation,
                  control = geese.control(epsilon = 1e-8, maxit = 1000))
    list(params = unname(coef(fit)), stderr = sqrt(diag(fit$geese$vbeta)),
         alpha = I(unname(fit$geese$alpha)), code = fit$geese$error)
  }, silent = TRUE)
  result <- parallel::mccollect(job, wait = FALSE, timeout = 5)[[1]]
  if (is.null(result)) { tools::pskill(job$pid, tools::SIGKILL); parallel::mccollect(job) }
  if (is.list(result)) result else list(error = "no result")
}})"""
_OUTCOMES = ("solved", "inadmissible", "no result")
_TOLERANCE = 1e-3  # in standard errors


def generate_design(rng: np.random.Generator) -> Design:
    """Few and unequal groups, skewed predictors, odd units and staggered enrolment."""
    correlation = str(rng.choice(["exchangeable", "ar1", "unstructured"], p=[0.5, 0.3, 0.2]))
    family = str(rng.choice(["gaussian", "binomial", "poisson", "gamma"], p=[0.4, 0.25, 0.25, 0.1]))
    group_count = int(rng.choice([6, 8, 8, 12, 20, 40]))
    if correlation == "unstructured":
        sizes = rng.integers(2, 5, 2 * group_count)
    else:
        sizes = np.clip(rng.lognormal(1.6, rng.choice([0.3, 1.0]), group_count), 1, 60).astype(int)
    group = np.repeat(np.arange(len(sizes)), sizes)
    visit = np.concatenate([np.arange(1, size + 1) for size in sizes])
    x = rng.lognormal(0, 1, len(group)) if rng.random() < 0.5 else rng.normal(size=len(group))
    x, arm = (x - x.mean()) / x.std(), group % 2
    strength = rng.choice([0, 0.05, 0.3, 0.9])
    errors = rng.normal(size=len(group))
    if correlation == "ar1":
        for row in np.flatnonzero(visit > 1):
            errors[row] = strength * errors[row - 1] + np.sqrt(1 - strength**2) * errors[row]
    else:
        shared = rng.normal(size=len(sizes))[group]
        errors = np.sqrt(strength) * shared + np.sqrt(1 - strength) * errors
    predictor = 0.3 * x + 0.2 * arm
    y = {
        "gaussian": (predictor + errors) * 10.0 ** rng.integers(-3, 4),
        "binomial": 1.0 * (predictor + errors > 0.2),
        "poisson": 1.0 * rng.poisson(np.exp(0.8 + predictor + 0.5 * errors)),
        "gamma": np.exp(predictor + 0.6 * errors) * 10.0 ** rng.integers(-3, 4),
    }[family]
    time = (visit + rng.integers(0, 7000, len(sizes))[group]) * rng.choice([1, 0.25, 86400])
    columns = {"group": group, "visit": visit, "time": time, "arm": arm, "y": y}
    table = pd.DataFrame(columns | {"x": x * 10.0 ** rng.integers(-3, 4)})
    return Design(table, {"family": family, "correlation": correlation})


def fit_design(design: Design) -> tuple[str, Any]:
    """Return the outcome of `GEE`, and its fit."""
    family, correlation = design.options["family"], design.options["correlation"]
    link, time = "log" if family == "gamma" else None, "time" if correlation == "ar1" else "visit"
    model = jr.GEE("y ~ x + arm", family, link, groups="group", time=time, correlation=correlation)
    try:
        with warnings.catch_warnings(action="ignore", category=jr.FitWarning):
            fit = model.fit(design.table)
    except jr.FitError:
        return "no result", None
    return {"converged": "solved", "boundary": "inadmissible"}.get(fit.status, "no result"), fit


def classify_reference(design: Design, result: dict[str, Any]) -> str:
    """Return the outcome of geepack, which does not check its correlation matrix."""
    if "error" in result or result["code"]:
        return "no result"
    alpha, stderr = (np.array(result[name], float) for name in ("alpha", "stderr"))
    if not np.isfinite([*alpha, *stderr]).all():
        return "no result"
    size = design.table["visit"].max()
    lags = np.abs(np.subtract.outer(*[np.arange(size)] * 2))
    matrix = alpha[0] ** (lags if design.options["correlation"] == "ar1" else lags > 0)
    if design.options["correlation"] == "unstructured":
        matrix[np.triu_indices(size, 1)] = alpha
    return "solved" if np.linalg.eigvalsh(matrix, "U")[0] > 1e-6 else "inadmissible"


def main() -> int:
    arguments = parse_arguments(__doc__)
    designs = generate_designs(generate_design, arguments.seed, arguments.count)
    records = []
    for design, reference in zip(designs, fit_in_r(_GEEPACK, designs), strict=True):
        (outcome, fit), expected = fit_design(design), classify_reference(design, reference)
        difference = np.nan
        if outcome == expected == "solved":
            errors = [fit.params - reference["params"], fit.stderr - reference["stderr"]]
            difference = np.max(np.abs(errors) / reference["stderr"])
        records.append(design.options | {"GEE": outcome, "geepack": expected, "error": difference})
    table = pd.DataFrame(records)
    counts = pd.crosstab(table["GEE"], table["geepack"])
    print(counts.reindex(index=_OUTCOMES, columns=_OUTCOMES, fill_value=0), end="\n\n")
    failures = (table[["GEE", "geepack"]] != "solved").sum()
    print(f"Failures in {len(table)} designs: {failures.to_dict()}")
    different = table["error"] > _TOLERANCE
    print(f"Solved by both, but over {_TOLERANCE} standard errors apart: {different.sum()}")
    worse = different | (table["geepack"] == "solved") & (table["GEE"] != "solved")
    if worse.any():
        print(table[worse])
    return int(failures["GEE"] > failures["geepack"])


if __name__ == "__main__":
    sys.exit(main())
