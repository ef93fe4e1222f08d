"""Logistic mixed models against lme4, glmmTMB and GPBoost."""

import shutil
import sys
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import jax
import numpy as np
import pandas as pd

import jaxreg as jr
from benchmarks.harness import Case, Estimates, Peer, Workload, get_estimates
from benchmarks.inference import RSession
from benchmarks.report import run_benchmarks

DATA = Path(__file__).parents[2] / "shared" / "reference" / "r_mixed"
GROUP = np.repeat(np.arange(30), 20)
ARM = 1.0 * (GROUP % 2)
_LAPLACE_TOLERANCE = 0.1  # standard errors, between the Laplace approximation and quadrature


def generate_trial(key: jax.Array) -> dict:
    keys = jax.random.split(key, 3)
    x = jax.random.normal(keys[0], GROUP.shape)
    eta = -0.5 + 0.5 * ARM + 0.3 * x + 0.7 * jax.random.normal(keys[1], (30,))[GROUP]
    y = jax.random.uniform(keys[2], GROUP.shape) < jax.nn.sigmoid(eta)
    return {"g": GROUP, "arm": ARM, "x": x, "y": 1.0 * y}


def fit_gpboost(groups: np.ndarray, design: np.ndarray, y: np.ndarray) -> Estimates:
    import gpboost

    model = gpboost.GPModel(group_data=groups, likelihood="bernoulli_logit")
    model.fit(y=y, X=design)
    return Estimates(np.atleast_2d(model.get_coef(std_err=True))[0])


def list_peers(
    name: str, formula: str, table: pd.DataFrame, groups: list[str], design: np.ndarray
) -> list[Peer]:
    r, y = RSession(table), table[formula.split(maxsplit=1)[0]].to_numpy(float)
    call = {
        "glmer": f"lme4::fixef(lme4::glmer({formula}, d, binomial))",
        "glmmTMB": f"glmmTMB::fixef(glmmTMB::glmmTMB({formula}, d, binomial))$cond",
    }[name]
    runs = {name: lambda: Estimates(r(call))}
    if find_spec("gpboost"):
        runs["GPBoost"] = partial(fit_gpboost, table[groups].to_numpy(), design, y)
    return [Peer(label, run, tolerance=_LAPLACE_TOLERANCE) for label, run in runs.items()]


def create_study_case(peer_index: int, reps: int = 4096) -> Case:
    formula = "y ~ arm + x + (1 | g)"
    model, trial = jr.Mixed(formula, family="binomial"), generate_trial(jax.random.key(0))
    table = pd.DataFrame({name: np.asarray(values, float) for name, values in trial.items()})
    design = np.column_stack([np.ones(len(table)), ARM, table["x"]])
    study = jr.Study(generate_trial, {"mixed": model}, truth={"arm": 0.5})

    def run() -> Estimates:
        return Estimates(study.run(reps, seed=1, progress=False).summary())

    peer = list_peers("glmer", formula, table, ["g"], design)[peer_index]
    return Case(run, [peer], reps, check=lambda: get_estimates(model.fit(table)))


def create_crossed_case() -> Case:
    formula = "r2 ~ Anger + Gender + btype + situ + (1 | id) + (1 | item)"
    table, model = pd.read_csv(DATA / "verbagg.csv"), jr.Mixed(formula, family="binomial")
    table["r2"] = 1.0 * (table["r2"] == "Y")
    fixed = pd.get_dummies(table[["Anger", "Gender", "btype", "situ"]], drop_first=True)
    design = np.column_stack([np.ones(len(table)), fixed.to_numpy(float)])
    peers = list_peers("glmmTMB", formula, table, ["id", "item"], design)
    return Case(lambda: get_estimates(model.fit(table)), peers)


WORKLOADS = [
    Workload("Logistic mixed study: glmer", 250, partial(create_study_case, 0), 500),
    *[Workload("Logistic mixed study: GPBoost", 8, partial(create_study_case, 1), 16)]
    * bool(find_spec("gpboost")),
    Workload("Logistic mixed: VerbAgg, crossed", 1, create_crossed_case, 2),
] * bool(shutil.which("Rscript") and DATA.is_dir())

if __name__ == "__main__":
    sys.exit(run_benchmarks(WORKLOADS, __doc__))
