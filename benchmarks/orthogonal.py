"""Time fits with errors in x against odrpack, after checking that their results agree."""

import sys
from functools import partial
from types import ModuleType

import jax.numpy as jnp
import numpy as np

import jaxreg as jr
from benchmarks.harness import Case, Estimates, Peer, Workload, get_estimates

TRUTH, START = (
    {"height": 5.0, "rate": 1.2, "floor": 1.0},
    {"height": 4.0, "rate": 1.0, "floor": 0.5},
)
X_SD, Y_SD = 0.05, 0.1
_PEER_FIT_COUNT = 100


def decay(x, height, rate, floor, xp: ModuleType = jnp):
    return floor + height * xp.exp(-rate * x)


MODEL = jr.NLS(
    lambda x, height, rate, floor: decay(x, height, rate, floor),
    known_sd="sy",
    x_sd="sx",
)


def simulate(rng: np.random.Generator, count: int, row_count: int = 200) -> dict[str, np.ndarray]:
    """Return the columns of `count` stacked data sets."""
    x, errors = np.linspace(0, 4, row_count), rng.normal(size=(2, count, row_count))
    y, ones = decay(x, **TRUTH, xp=np) + Y_SD * errors[0], np.ones(row_count)
    return {"x": x + X_SD * errors[1], "y": y, "sx": X_SD * ones, "sy": Y_SD * ones}


def simulate_one(row_count: int) -> dict[str, np.ndarray]:
    return {name: a.ravel() for name, a in simulate(np.random.default_rng(0), 1, row_count).items()}


def fit_by_odrpack(x: np.ndarray, y: np.ndarray) -> Estimates:
    """`cov_beta` is not scaled by the residual variance, as with `known_sd`; `sd_beta` is."""
    from odrpack import odr_fit

    start, weights = np.array(list(START.values())), {"weight_x": X_SD**-2, "weight_y": Y_SD**-2}
    results = [
        odr_fit(lambda x, params: decay(x, *params, np), *pair, start, sstol=1e-12, **weights)
        for pair in zip(np.atleast_2d(x), np.atleast_2d(y), strict=True)
    ]
    return Estimates([r.beta for r in results], [r.cov_beta.diagonal() ** 0.5 for r in results])


def create_single_case(row_count: int) -> Case:
    data = simulate_one(row_count)
    peer = Peer("odrpack", partial(fit_by_odrpack, data["x"], data["y"]))
    return Case(
        lambda: get_estimates(MODEL.fit(data, start=START)),
        [peer],
        repeat=max(2000 // row_count, 1),
    )


def create_batch_case(count: int, row_count: int) -> Case:
    data = simulate(np.random.default_rng(0), count, row_count)
    run_peer = partial(fit_by_odrpack, *(data[name][:_PEER_FIT_COUNT] for name in "xy"))
    peer = Peer("odrpack loop", run_peer, _PEER_FIT_COUNT)
    return Case(
        lambda: get_estimates(MODEL.fit_many(data, start=START, progress=False)), [peer], count
    )


WORKLOADS = [
    Workload("Errors in x: 50 rows", 0.3, partial(create_single_case, 50)),
    Workload("Errors in x: 100,000 rows", 1, partial(create_single_case, 100_000)),
    Workload("Errors in x: 4,096 curves x 50", 2, partial(create_batch_case, 4096, 50)),
]

if __name__ == "__main__":
    from benchmarks.report import run_benchmarks

    sys.exit(run_benchmarks(WORKLOADS, __doc__))
