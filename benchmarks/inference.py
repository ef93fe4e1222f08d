"""Profile intervals, exact leave-one-out and stepwise selection, against R and statsmodels.

R runs in one process that waits for calls, so its start is not timed. Without `Rscript` the
workloads that need it are omitted.
"""

import atexit
import shutil
import subprocess
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
import pandas as pd
import statsmodels.api as sm
from scipy.optimize import curve_fit

import jaxreg as jr
from benchmarks.harness import Case, Estimates, Peer, Workload
from benchmarks.linear import LINKS, fit_statsmodels, simulate

_R_SERVER = (
    "input <- file('stdin', 'r'); while (length(line <- readLines(input, 1))) {"
    "cat(format(suppressMessages(eval(parse(text = line))), digits = 15), '\\n'); flush(stdout())}"
)
_R_FAMILIES = {"binomial": "binomial", "poisson": "poisson", "gamma": "Gamma('log')"}


class RSession:
    """An R process that holds a table as `d`, and turns a line of code into numbers."""

    def __init__(self, table: pd.DataFrame) -> None:
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self._process: Any = subprocess.Popen(["Rscript", "-e", _R_SERVER], **pipes)
        atexit.register(self._process.communicate)
        with tempfile.TemporaryDirectory() as directory:
            table.to_csv(path := Path(directory) / "table.csv", index=False)
            self(f"d <- read.csv('{path.as_posix()}'); 0")

    def __call__(self, code: str) -> np.ndarray:
        print(code, file=self._process.stdin, flush=True)
        return np.array(self._process.stdout.readline().split(), float)


def _create_glm_problem(family: str | None, n: int, width: int) -> tuple[Any, pd.DataFrame, str]:
    """Return a model, a table in which half the predictors are noise, and the same fit in R."""
    x, y = simulate(family or "gamma", n, width // 2)
    x = np.column_stack([x, np.random.default_rng(1).standard_normal((n, width - width // 2))])
    table = pd.DataFrame(x).add_prefix("x")
    formula = f"y ~ {' + '.join(table)}"
    if family is None:
        return jr.OLS(formula), table.assign(y=np.log(y)), f"lm({formula}, d)"
    call = f"glm({formula}, {_R_FAMILIES[family]}, d)"
    return jr.GLM(formula, family, LINKS[family]), table.assign(y=y), call


def _create_decay_problem(n: int) -> tuple[Any, pd.DataFrame, str]:
    x = np.linspace(0, 6, n)
    y = 1 + 3 * np.exp(-0.7 * x) + 0.1 * np.random.default_rng(0).standard_normal(n)
    model = jr.NLS(lambda x, a, b, c: a + b * jnp.exp(-c * x), start={"a": 1, "b": 2, "c": 1})
    call = "nls(y ~ a + b * exp(-c * x), d, list(a = 1, b = 2, c = 1))"
    return model, pd.DataFrame({"x": x, "y": y}), call


def create_profile_case(create_problem: Any) -> Case:
    model, table, call = create_problem()
    fit, r = model.fit(table), RSession(table)
    r(f"m <- {call}; 0")
    errors = np.tile(fit.stderr, 2)
    peer = Peer("R confint", lambda: Estimates(r("confint(m)")))
    return Case(
        lambda: Estimates(fit.confint(method="profile").to_numpy().T.ravel(), errors),
        [peer],
        repeat=3 if len(table) > 1000 else 10,
    )


def create_stepwise_case(family: str | None, n: int, width: int) -> Case:
    model, table, call = _create_glm_problem(family, n, width)
    r = RSession(table)

    def run() -> Estimates:
        fit = jr.select(model, table)
        return Estimates(fit.params, fit.stderr)

    code = f"m <- {call}; coef(step(m, scope = formula(m), trace = 0))"
    return Case(run, [Peer("R step", lambda: Estimates(r(code)))])


def create_leave_one_out_case(family: str | None, n: int, width: int) -> Case:
    """With `family=None`, the model is a nonlinear curve."""
    model, table, _ = _create_glm_problem(family, n, width) if family else _create_decay_problem(n)
    fit, y, x = model.fit(table), table["y"].to_numpy(), table.drop(columns="y").to_numpy()
    start, design, count = fit.params.to_numpy(), sm.add_constant(x), 100

    def run() -> Estimates:
        changes = fit.influence(exact=True).filter(like="dfbeta[").to_numpy()
        return Estimates(start - changes, np.tile(fit.stderr, (n, 1)))

    def refit(row_mask: np.ndarray) -> np.ndarray:
        if family:
            return fit_statsmodels(family, design[row_mask], y[row_mask], start).params
        return curve_fit(
            lambda x, a, b, c: a + b * np.exp(-c * x), x[row_mask, 0], y[row_mask], start
        )[0]

    def run_loop() -> Estimates:
        return Estimates([refit(np.arange(n) != row) for row in range(count)])

    return Case(run, [Peer("statsmodels loop" if family else "curve_fit loop", run_loop, count)], n)


_R_WORKLOADS = [
    Workload(
        "Profile: logistic, 200 x 7",
        5,
        partial(create_profile_case, partial(_create_glm_problem, "binomial", 200, 6)),
    ),
    Workload(
        "Profile: Poisson, 2,000 x 11",
        5,
        partial(create_profile_case, partial(_create_glm_problem, "poisson", 2000, 10)),
    ),
    Workload(
        "Profile: curve, 50 x 3",
        5,
        partial(create_profile_case, partial(_create_decay_problem, 50)),
    ),
    Workload(
        "Stepwise: logistic, 1,000 x 13", 5, partial(create_stepwise_case, "binomial", 1000, 12)
    ),
    Workload("Stepwise: OLS, 1,000 x 21", 5, partial(create_stepwise_case, None, 1000, 20)),
]
WORKLOADS = [
    Workload(
        "Leave-one-out: logistic, 1,000 x 10",
        5,
        partial(create_leave_one_out_case, "binomial", 1000, 9),
    ),
    Workload("Leave-one-out: curve, 200 x 3", 5, partial(create_leave_one_out_case, None, 200, 1)),
    *(_R_WORKLOADS if shutil.which("Rscript") else ()),
]
