"""Loess and kernel regression against statsmodels, whose smoothers give no standard errors."""

import warnings
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from statsmodels.nonparametric.kernel_regression import KernelReg
from statsmodels.nonparametric.smoothers_lowess import lowess

import jaxreg as jr
from benchmarks.harness import MIN_LOOP_SPEEDUP, Case, Estimates, Peer, Workload

POINTS, SPAN, NOISE = np.linspace(0.1, 0.9, 5), 0.75, 0.3
MODELS = {
    "loess": jr.Loess("y ~ x", SPAN, degree=1, at=POINTS),
    "kernel": jr.Kernel("y ~ x", 0.05, at=POINTS),
    "cv": jr.Kernel("y ~ x", at=POINTS),
}


def simulate(*shape: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    x = rng.uniform(size=shape)
    return x, np.sin(5 * x) + rng.normal(0, NOISE, shape)


def fit_statsmodels_smoother(kind: str, x: np.ndarray, y: np.ndarray, at: Any = None) -> np.ndarray:
    """Return the fit at the points `at`, or else at all rows, as a standard error needs."""
    if kind == "loess":
        return lowess(y, x, SPAN, it=0, xvals=at, return_sorted=False)
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        return KernelReg(y, x, "c", bw="cv_ls" if kind == "cv" else [0.05]).fit(at)[0]


def create_loop_peer(kind: str, tables: list, at: Any = None) -> Peer:
    def run(at: Any) -> Estimates:
        return Estimates([fit_statsmodels_smoother(kind, x, y, at) for x, y in tables])

    name = "lowess" if kind == "loess" else "KernelReg"
    return Peer(f"statsmodels {name}", partial(run, at), len(tables), check=partial(run, POINTS))


def create_large_case(n: int, delta: float) -> Case:
    """Time all fitted values. lowess interpolates between exact fits `delta` apart.

    Its exact fits agree with these to 1e-11. Between them it errs by up to 0.17 standard errors at
    a delta of 0.001, so the comparison favours it.
    """
    x, y = simulate(n)

    def run() -> Estimates:
        fit = MODELS["loess"].fit(x=x, y=y)
        return Estimates(fit.fitted, fit.stderr)

    def check() -> Estimates:
        fit = MODELS["loess"].fit(x=x, y=y)
        return Estimates(fit.params, fit.stderr)

    peer = Peer(
        f"statsmodels lowess, delta={delta:g}",
        lambda: Estimates(lowess(y, x, SPAN, it=0, delta=delta, return_sorted=False)),
        check=lambda: Estimates(fit_statsmodels_smoother("loess", x, y, POINTS)),
    )
    return Case(run, [peer], check=check)


def create_batch_case(kind: str, count: int, n: int) -> Case:
    x, y = simulate(count, n)

    def run() -> Estimates:
        fits = MODELS[kind].fit_many(x=x, y=y, progress=False)
        return Estimates(fits.params, fits.stderr)

    peer_count = 1 if kind == "cv" else 10
    return Case(
        run, [create_loop_peer(kind, list(zip(x[:peer_count], y[:peer_count], strict=True)))], count
    )


def create_bootstrap_case(kind: str, reps: int, n: int) -> Case:
    """The peer, like jaxreg, evaluates only `POINTS`."""
    x, y = simulate(n)
    fit = MODELS[kind].fit(x=x, y=y)

    def run() -> Estimates:
        return Estimates(
            fit.bootstrap(reps, seed=1, progress=False).params, np.tile(fit.stderr, (reps, 1))
        )

    boot = fit.bootstrap(reps, seed=1, progress=False)
    tables = [(x[rows], y[rows]) for rows, _ in map(boot.resample, range(100))]
    return Case(run, [create_loop_peer(kind, tables, POINTS)], reps)


def create_study_case(kind: str, reps: int, n: int) -> Case:
    """The design is fixed. The peer's draws are not timed."""
    x, y = simulate(10, n)

    def generate(key: Any) -> dict[str, Any]:
        return {"x": x[0], "y": jnp.sin(5 * x[0]) + NOISE * jax.random.normal(key, (n,))}

    def check() -> Estimates:
        fits = MODELS[kind].fit_many(x=x[0], y=y)
        return Estimates(fits.params, fits.stderr)

    run = partial(jr.Study(generate, MODELS[kind]).run, reps, seed=1, progress=False)
    return Case(run, [create_loop_peer(kind, [(x[0], item) for item in y])], reps, check=check)


WORKLOADS = [
    Workload("Loess: 100,000 rows", 1, partial(create_large_case, 100_000, 0.001)),
    Workload(
        "Loess: 2,048 x 500", MIN_LOOP_SPEEDUP, partial(create_batch_case, "loess", 2048, 500)
    ),
    Workload(
        "Loess: bootstrap, n = 500",
        MIN_LOOP_SPEEDUP,
        partial(create_bootstrap_case, "loess", 10_000, 500),
    ),
    Workload(
        "Loess: study, n = 500", MIN_LOOP_SPEEDUP, partial(create_study_case, "loess", 4000, 500)
    ),
    Workload(
        "Kernel: 2,048 x 500", MIN_LOOP_SPEEDUP, partial(create_batch_case, "kernel", 2048, 500)
    ),
    Workload(
        "Kernel: bootstrap, n = 500",
        MIN_LOOP_SPEEDUP,
        partial(create_bootstrap_case, "kernel", 10_000, 500),
    ),
    Workload(
        "Kernel: cross-validated, 256 x 200",
        MIN_LOOP_SPEEDUP,
        partial(create_batch_case, "cv", 256, 200),
    ),
]
