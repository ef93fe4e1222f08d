"""The members of a batch, each with its fits, against loops over SciPy and lmfit.

Run it as `python -m benchmarks.batch_members`.
"""

import sys
import warnings
from contextlib import suppress
from functools import partial
from typing import Any

import jax.numpy as jnp
import lmfit
import numpy as np
from scipy import stats
from scipy.optimize import curve_fit

import jaxreg as jr
from benchmarks.curves import LOGISTIC, fit_scipy_loop, simulate
from benchmarks.harness import MIN_LOOP_SPEEDUP, Case, Estimates, Peer, Workload
from benchmarks.report import run_benchmarks

MODEL = jr.NLS(LOGISTIC.build(jnp), start=LOGISTIC.start)
_PEER_COUNT, _ROW_COUNT = 100, 24


def _fit_lmfit(x: np.ndarray, y: np.ndarray) -> Any:
    model = lmfit.Model(LOGISTIC.build(np))
    return model.fit(y, model.make_params(**LOGISTIC.start), x=x)


def create_summary_case(count: int) -> Case:
    """The residual SD, R² and minus the logarithm of the p-value against a constant."""
    x, ys = simulate(LOGISTIC, count, _ROW_COUNT)

    def run() -> Estimates:
        table = MODEL.fit_many(x=x, y=ys).summary().to_frame()
        values = np.c_[table["residual_sd"], table["r2"], -np.log(table["pvalue_constant"])]
        return Estimates(values, values)

    def run_loop() -> Estimates:
        rows, df = [], _ROW_COUNT - 4
        for y, params in zip(
            ys, fit_scipy_loop(LOGISTIC, ((x, y) for y in ys[:_PEER_COUNT])).params, strict=False
        ):
            fitted = LOGISTIC.build(np)(x, *params)
            deviance = np.sum((y - fitted) ** 2)
            statistic = (len(y) * y.var() - deviance) / 3 / (deviance / df)
            r2 = np.corrcoef(y, fitted)[0, 1] ** 2
            rows.append((np.sqrt(deviance / df), r2, -stats.f.logsf(statistic, 3, df)))
        return Estimates(rows)

    return Case(run, [Peer("curve_fit loop", run_loop, _PEER_COUNT)], count)


def create_band_case(count: int) -> Case:
    """The upper confidence limits at 50 points."""
    (x, ys), grid = simulate(LOGISTIC, count, _ROW_COUNT), np.linspace(-4, 4, 50)

    def run() -> Estimates:
        table = MODEL.fit_many(x=x, y=ys).predict_interval(x=grid)
        upper, lower = (table[name].to_numpy().reshape(count, -1) for name in ("upper", "lower"))
        return Estimates(upper, (upper - lower) / 4)

    def run_loop() -> Estimates:
        results = (_fit_lmfit(x, y) for y in ys[:_PEER_COUNT])
        options = {"x": grid, "sigma": 0.95, "dscale": 1e-4}
        return Estimates([fit.eval(x=grid) + fit.eval_uncertainty(**options) for fit in results])

    return Case(run, [Peer("lmfit loop", run_loop, _PEER_COUNT)], count)


def create_profile_case(count: int) -> Case:
    """The profile interval of one parameter. lmfit's root search stops early."""
    x, ys = simulate(LOGISTIC, count, _ROW_COUNT)

    def run() -> Estimates:
        fits = MODEL.fit_many(x=x, y=ys)
        limits = fits.confint(method="profile", params="mid")
        return Estimates(limits, fits.stderr[["mid", "mid"]])

    def run_loop() -> Estimates:
        results = (_fit_lmfit(x, y) for y in ys[:10])
        tables = (lmfit.conf_interval(fit, fit, ["mid"], [0.95])["mid"] for fit in results)
        return Estimates([[table[0][1], table[-1][1]] for table in tables])

    return Case(run, [Peer("lmfit loop", run_loop, 10, tolerance=0.02)], count)


def create_screen_case(count: int) -> Case:
    """Hill curves, every third of them flat. Only the others are compared, since SciPy stops at a
    local optimum or gives up on a flat one."""
    rng, dose = np.random.default_rng(0), np.tile(np.geomspace(0.003, 100, 10), 2)
    is_active, start = np.arange(count) % 3 > 0, {"bottom": 0, "top": 80, "ec50": 1, "slope": 1}
    ys = 90 * is_active[:, None] / (1 + 10 ** rng.uniform(-1, 1, (count, 1)) / dose)
    ys += rng.normal(0, 3, ys.shape)
    model = jr.NLS(jr.curves.hill, start=start)

    def compute_mean(x: Any, bottom: float, top: float, ec50: float, slope: float) -> Any:
        return bottom + (top - bottom) / (1 + (ec50 / x) ** slope)

    def run() -> Estimates:
        fits = model.fit_many(x=dose, y=ys)
        fits.summary()
        return Estimates(fits.params[is_active], fits.stderr[is_active])

    def run_loop() -> Estimates:
        params = np.full((_PEER_COUNT, 4), np.nan)
        for row, y in zip(params, ys, strict=False):
            with warnings.catch_warnings(action="ignore"), suppress(RuntimeError):
                row[:] = curve_fit(compute_mean, dose, y, list(start.values()))[0]
        return Estimates(params[is_active[:_PEER_COUNT]])

    return Case(run, [Peer("curve_fit loop", run_loop, _PEER_COUNT)], count)


WORKLOADS = [
    Workload("Summary of 10,000 curves", MIN_LOOP_SPEEDUP, partial(create_summary_case, 10_000)),
    Workload("Bands of 10,000 curves", MIN_LOOP_SPEEDUP, partial(create_band_case, 10_000)),
    Workload("Profiles of 2,000 curves", MIN_LOOP_SPEEDUP, partial(create_profile_case, 2000)),
    Workload("Screen of 400 curves, a third flat", 1, partial(create_screen_case, 400)),
]

if __name__ == "__main__":
    sys.exit(run_benchmarks(WORKLOADS, __doc__))
