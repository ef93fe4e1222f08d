"""Nonlinear least squares against SciPy's curve_fit."""

import logging
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from scipy.optimize import curve_fit

import jaxreg as jr
from benchmarks.harness import Case, Estimates, Peer, get_estimates


class Curve(NamedTuple):
    build: Callable[[Any], Callable[..., Any]]  # the mean, from numpy or jax.numpy
    design: Callable[[int], np.ndarray]
    start: dict[str, float]
    truth: list[float]
    noise: float


LOGISTIC = Curve(
    lambda xp: (
        lambda x, low, high, mid, slope: low + (high - low) / (1 + xp.exp(slope * (mid - x)))
    ),
    lambda n: np.linspace(-4, 4, n),
    {"low": 0.0, "high": 1.0, "mid": 0.0, "slope": 1.0},
    [0.1, 1.2, 0.5, 1.6],
    0.05,
)
HILL = Curve(
    lambda xp: lambda x, top, half, slope: top / (1 + (x / half) ** slope),
    lambda n: np.append(0, np.geomspace(0.01, 100, n - 1)),
    {"top": 90.0, "half": 1.0, "slope": 1.0},
    [100, 2, 1.3],
    3,
)
PEAK = Curve(
    lambda xp: (
        lambda x, height, centre, width, base, tilt: (
            height * xp.exp(-0.5 * ((x - centre) / width) ** 2) + base + tilt * x
        )
    ),
    lambda n: np.linspace(0, 10, n),
    {"height": 4.0, "centre": 4.5, "width": 1.5, "base": 0.5, "tilt": 0.0},
    [5, 4.2, 1.1, 1, 0.1],
    0.2,
)
GOMPERTZ = Curve(
    lambda xp: lambda x, top, lag, rate, base: base + top * xp.exp(-xp.exp(rate * (lag - x))),
    lambda n: np.linspace(0, 24, n),
    {"top": 1.0, "lag": 8.0, "rate": 0.3, "base": 0.0},
    [1.4, 9, 0.4, 0.1],
    0.04,
)
INHIBITION = Curve(
    lambda xp: lambda x, vmax, km, ki: vmax * x / (km + x * (1 + x / ki)),
    lambda n: np.geomspace(0.1, 200, n),
    {"vmax": 8.0, "km": 2.0, "ki": 80.0},
    [10, 3, 50],
    0.15,
)
TWO_DECAYS = Curve(
    lambda xp: lambda x, a, fast, b, slow: a * xp.exp(-fast * x) + b * xp.exp(-slow * x),
    lambda n: np.geomspace(0.05, 30, n),
    {"a": 4.0, "fast": 1.5, "b": 3.0, "slow": 0.2},
    [5, 2, 2, 0.12],
    0.05,
)
DAMPED_WAVE = Curve(
    lambda xp: (
        lambda x, top, rate, speed, phase: top * xp.exp(-rate * x) * xp.sin(speed * x + phase)
    ),
    lambda n: np.linspace(0, 10, n),
    {"top": 1.5, "rate": 0.3, "speed": 2.0, "phase": 0.5},
    [2, 0.2, 2, 0.6],
    0.05,
)
# Apart from a rule for powers, no kernel or solver default was tuned on these two.
WEIBULL = Curve(
    lambda xp: lambda x, top, scale, shape: top * (1 - xp.exp(-((x / scale) ** shape))),
    lambda n: np.linspace(0.2, 12, n),
    {"top": 8.0, "scale": 3.0, "shape": 1.5},
    [10, 4, 2],
    0.2,
)
LORENTZIAN = Curve(
    lambda xp: (
        lambda x, height, centre, width, base: base + height / (1 + ((x - centre) / width) ** 2)
    ),
    lambda n: np.linspace(0, 10, n),
    {"height": 2.5, "centre": 4.0, "width": 1.5, "base": 0.3},
    [3, 4, 1.2, 0.5],
    0.08,
)
CURVES = {"logistic": LOGISTIC, "Hill": HILL, "peak": PEAK, "Gompertz": GOMPERTZ}
CURVES |= {"inhibition": INHIBITION, "two decays": TWO_DECAYS, "damped wave": DAMPED_WAVE}
CURVES |= {"Weibull": WEIBULL, "Lorentzian": LORENTZIAN}


def simulate(curve: Curve, count: int, n: int) -> tuple[np.ndarray, np.ndarray]:
    """Return x and `count` responses, each with parameters within 20% of `curve.truth`."""
    rng, x = np.random.default_rng(0), curve.design(n)
    params = np.array(curve.truth)[:, None, None] * rng.uniform(
        0.8, 1.2, (len(curve.truth), count, 1)
    )
    return x, curve.build(np)(x, *params) + curve.noise * rng.standard_normal((count, n))


def fit_scipy_loop(curve: Curve, pairs: Any, **options: float) -> Estimates:
    mean, start = curve.build(np), list(curve.start.values())
    fits = [curve_fit(mean, x, y, start, **options) for x, y in pairs]
    return Estimates([params for params, _ in fits], [np.sqrt(np.diag(cov)) for _, cov in fits])


def create_model(curve: Curve, has_start: bool = True) -> jr.NLS:
    return jr.NLS(curve.build(jnp), start=curve.start if has_start else None)


def create_batch_case(curve: Curve, count: int, n: int, has_start: bool = True) -> Case:
    (x, ys), model = simulate(curve, count, n), create_model(curve, has_start)
    peer = Peer("curve_fit loop", lambda: fit_scipy_loop(curve, ((x, y) for y in ys[:500])), 500)
    return Case(lambda: get_estimates(model.fit_many(x=x, y=ys)), [peer], count)


def create_missing_case(curve: Curve, count: int, n: int) -> Case:
    """Stacked responses, of which a tenth are missing."""
    (x, ys), model = simulate(curve, count, n), create_model(curve)
    ys[np.random.default_rng(1).random(ys.shape) < 0.1] = np.nan
    pairs = [(x[~np.isnan(y)], y[~np.isnan(y)]) for y in ys[:500]]
    peer = Peer("curve_fit loop", lambda: fit_scipy_loop(curve, pairs), 500)
    return Case(lambda: get_estimates(model.fit_many(x=x, y=ys)), [peer], count)


def create_flat_case(curve: Curve, count: int, n: int, period: int) -> Case:
    """One data set in each `period` is only noise. Such a fit has no clear optimum, and SciPy often
    gives up on it, so only the others are compared."""
    (x, ys), model = simulate(curve, count, n), create_model(curve)
    is_flat = np.arange(count) % period == period - 1
    ys[is_flat] = curve.noise * np.random.default_rng(1).standard_normal((is_flat.sum(), n))

    def run() -> Estimates:
        return get_estimates(model.fit_many(x=x, y=ys, progress=False))

    def run_peer() -> None:
        for y in ys[:600]:
            with warnings.catch_warnings(action="ignore"), suppress(RuntimeError):
                fit_scipy_loop(curve, [(x, y)])

    check = partial(fit_scipy_loop, curve, [(x, y) for y in ys[~is_flat][:500]])
    peer = Peer("curve_fit loop", run_peer, 600, check=check)
    return Case(run, [peer], count, check=lambda: Estimates(*(v[~is_flat] for v in run())))


def create_ragged_case(curve: Curve, count: int, n: int) -> Case:
    """A long table whose groups have lost up to half of their rows."""
    (x, ys), model, rng = simulate(curve, count, n), create_model(curve), np.random.default_rng(1)
    row_mask = rng.random(ys.shape) < rng.uniform(0.5, 1, (count, 1))
    group, row = np.nonzero(row_mask)
    table = {"group": group, "x": x[row], "y": ys[row_mask]}
    pairs = [(x[mask], y[mask]) for mask, y in zip(row_mask[:500], ys, strict=False)]
    peer = Peer("curve_fit loop", lambda: fit_scipy_loop(curve, pairs), 500)
    return Case(lambda: get_estimates(model.fit_many(table, by="group")), [peer], count)


def create_single_case(curve: Curve, n: int, has_start: bool = True) -> Case:
    (x, (y,)), model = simulate(curve, 1, n), create_model(curve, has_start)
    peers = [
        Peer("curve_fit", lambda: fit_scipy_loop(curve, [(x, y)]), is_single_threaded=n < 10_000)
    ]
    if n >= 10_000:
        peers += _create_nlsq_peers(curve, x, y)
    else:
        peers.append(_create_lmfit_peer(curve, x, y))
    return Case(
        lambda: get_estimates(model.fit(x=x, y=y)), peers, repeat=max(min(50_000 // n, 200), 1)
    )


def _create_lmfit_peer(curve: Curve, x: np.ndarray, y: np.ndarray) -> Peer:
    import lmfit  # a GPU's image may lack it

    model = lmfit.Model(curve.build(np))
    start = model.make_params(**curve.start)

    def run() -> Estimates:
        params = model.fit(y, start, x=x).params.values()
        return Estimates([param.value for param in params], [param.stderr for param in params])

    return Peer("lmfit", run)


def _create_nlsq_peers(curve: Curve, x: np.ndarray, y: np.ndarray) -> list[Peer]:
    try:
        import nlsq
    except ImportError:
        print("NLSQ is not installed and is omitted.")
        return []
    logging.disable(logging.WARNING)
    fitter, mean = nlsq.CurveFit(), curve.build(jnp)

    def run() -> Estimates:
        params, cov = fitter.curve_fit(mean, x, y, p0=list(curve.start.values()))
        return Estimates(params, np.sqrt(np.diag(cov)))

    return [Peer("NLSQ", run, is_single_threaded=False)]
