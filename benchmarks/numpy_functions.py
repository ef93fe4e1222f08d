"""Functions on NumPy: traced ones against `jax.numpy`, and the others against a SciPy loop."""

import math
from functools import partial

import jax.numpy as jnp
import lmfit
import numpy as np

import jaxreg as jr
from benchmarks.curves import LOGISTIC, Curve, fit_scipy_loop, simulate
from benchmarks.harness import Case, Peer, Workload, get_estimates

_LOOP_COUNT = 500


def _compute_decay(x, top, log_rate, floor):
    return top * np.exp(-math.exp(log_rate) * x) + floor


def _compute_logistic(x, low, high, mid, slope):
    return low + (high - low) / (1 + np.exp(float(slope) * (mid - x)))


UNTRACEABLE_CURVES = {
    "lmfit's Gaussian, with max": Curve(
        lambda _: lmfit.lineshapes.gaussian,
        lambda n: np.linspace(0, 10, n),
        {"amplitude": 8.0, "center": 4.5, "sigma": 1.5},
        [10, 4.2, 1.1],
        0.1,
    ),
    "decay, with math.exp": Curve(
        lambda _: _compute_decay,
        lambda n: np.linspace(0, 4, n),
        {"top": 2.0, "log_rate": 0.0, "floor": 0.0},
        [2.5, 0.3, 0.5],
        0.05,
    ),
    "logistic, with float": LOGISTIC._replace(build=lambda _: _compute_logistic),
}


def create_traced_case(count: int, n: int) -> Case:
    x, ys = simulate(LOGISTIC, count, n)

    def fit_many(model: jr.NLS):
        return get_estimates(model.fit_many(x=x, y=ys))

    run, run_peer = (
        partial(fit_many, jr.NLS(LOGISTIC.build(module), start=LOGISTIC.start))
        for module in (np, jnp)
    )
    return Case(run, [Peer("the same in jax.numpy", run_peer, count, False)], count)


def create_untraceable_case(curve: Curve, count: int, n: int) -> Case:
    # `simulate` passes arrays of parameters, which these functions do not take.
    vectorized = np.vectorize(curve.build(np))
    x, ys = simulate(curve._replace(build=lambda _: vectorized), count, n)
    model, pairs = jr.NLS(curve.build(np), start=curve.start), [(x, y) for y in ys[:_LOOP_COUNT]]
    peer = Peer("curve_fit loop", partial(fit_scipy_loop, curve, pairs), len(pairs))
    return Case(lambda: get_estimates(model.fit_many(x=x, y=ys)), [peer], count)


WORKLOADS = [
    # Both run the same program, so the floor allows only for the noise of the timings.
    Workload("NumPy, traced: 32,768 logistic x 48", 0.9, partial(create_traced_case, 32_768, 48)),
    *(
        Workload(f"NumPy, untraceable: {name}", 0.8, partial(create_untraceable_case, c, 2000, 48))
        for name, c in UNTRACEABLE_CURVES.items()
    ),
]
