"""Every bootstrap scheme against a loop over the peer's fit, and draws against NumPy's."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
import pandas as pd
import statsmodels.api as sm
import statsmodels.formula.api as smf
from scipy.optimize import curve_fit

import jaxreg as jr
from benchmarks.harness import Case, Estimates, Peer, Workload
from benchmarks.linear import LINKS, fit_statsmodels, simulate

CLUSTER_SIZE, BLOCK_LENGTH = 20, 10  # rows


def evaluate_saturation(x: Any, top: Any, half: Any, base: Any) -> Any:
    return base + top * x / (half + x)


def create_problem(
    family: str, n: int, columns: int, cluster: str | None
) -> tuple[Any, dict, Callable]:
    """Return a model, its data, and the peer's fit of (rows, response, weights, start)."""
    if family == "curve":
        x = np.geomspace(0.05, 20, n)
        y = evaluate_saturation(x, 5, 1, 2) + 0.2 * np.random.default_rng(0).standard_normal(n)
        model = jr.NLS(evaluate_saturation, start={"top": 4, "half": 2, "base": 1}, cluster=cluster)

        def refit(rows: Any, y: Any, weights: Any, start: Any) -> Any:
            sigma = None if weights is None else weights**-0.5
            return curve_fit(evaluate_saturation, x[rows], y, start, sigma)[0]

        return model, {"x": x, "y": y}, refit
    x, y = simulate(family, n, columns - 1)
    design = sm.add_constant(x)

    def refit(rows: Any, y: Any, weights: Any, start: Any) -> Any:
        if family == "gaussian":
            peer = sm.OLS(y, design[rows]) if weights is None else sm.WLS(y, design, weights)
            return peer.fit().params
        if weights is None:
            return fit_statsmodels(family, design[rows], y, start).params
        return sm.GLM(y, design, sm.families.Binomial(), freq_weights=weights).fit(start).params

    model = jr.GLM("y ~ x", family, LINKS.get(family), cluster=cluster)
    return model, {"x": x, "y": y}, refit


def create_bootstrap_case(
    family: str, n: int, columns: int, scheme: str, reps: int = 10_000
) -> Case:
    model, data, refit = create_problem(family, n, columns, "g" if scheme == "cluster" else None)
    data |= {"g": np.arange(n) // CLUSTER_SIZE}
    fit, y, rng, all_rows = model.fit(data), data["y"], np.random.default_rng(1), slice(None)
    start, means, residuals = fit.params.to_numpy(), fit.fitted, fit.residuals()
    options = {"block_length": BLOCK_LENGTH} if scheme == "block" else {}
    responses = {
        "binomial": lambda: 1.0 * (rng.random(n) < means),
        "poisson": lambda: rng.poisson(means),
        "gamma": lambda: rng.gamma(1 / fit.dispersion, means * fit.dispersion),
    }

    def select_blocks(starts: np.ndarray, length: int) -> tuple:
        rows = (starts[:, None] + np.arange(length)).ravel() % n
        return rows, y[rows], None

    draw_data = {
        "pairs": lambda: select_blocks(rng.integers(n, size=n), 1),
        "cluster": lambda: select_blocks(
            CLUSTER_SIZE * rng.integers(n // CLUSTER_SIZE, size=n // CLUSTER_SIZE), CLUSTER_SIZE
        ),
        "block": lambda: select_blocks(rng.integers(n, size=n // BLOCK_LENGTH), BLOCK_LENGTH),
        "bayesian": lambda: (all_rows, y, rng.standard_exponential(n)),
        "residual": lambda: (all_rows, means + residuals[rng.integers(n, size=n)], None),
        "wild": lambda: (all_rows, means + residuals * (2 * rng.integers(2, size=n) - 1), None),
        "parametric": lambda: (
            all_rows,
            responses.get(family, lambda: rng.normal(means, fit.residual_sd))(),
            None,
        ),
    }[scheme]

    def run() -> Estimates:
        result = model.fit(data).bootstrap(reps, scheme, seed=1, **options)
        return Estimates(result.params, result.stderr)

    def refit_replicates() -> Estimates:
        result = fit.bootstrap(reps, scheme, seed=1, **options)
        if scheme == "bayesian":
            return Estimates([refit(all_rows, y, result.weights(rep), start) for rep in range(30)])
        return Estimates([refit(*result.resample(rep), None, start) for rep in range(30)])

    loop = Peer(
        "curve_fit loop" if family == "curve" else "statsmodels loop",
        lambda: Estimates([refit(*draw_data(), start) for _ in range(150)]),
        150,
        check=refit_replicates,
    )
    return Case(
        run, [loop], reps, check=lambda: Estimates(run().params, np.tile(fit.stderr, (reps, 1)))
    )


def create_wild_cluster_case(n: int, clusters: int, columns: int, reps: int = 9_999) -> Case:
    """The statistics must agree, and the p-values to within Monte Carlo error."""
    from wildboottest.wildboottest import wildboottest

    rng = np.random.default_rng(0)
    names, group = [f"x{j}" for j in range(columns - 1)], rng.integers(clusters, size=n)
    table = pd.DataFrame(rng.standard_normal((n, columns - 1)), columns=names)
    table = table.assign(g=group, y=rng.standard_normal(n) + rng.standard_normal(clusters)[group])
    formula = f"y ~ {' + '.join(names)}"

    def run() -> Estimates:
        test = jr.OLS(formula, cluster="g").fit(table).bootstrap_test("x0", reps, seed=1)
        return Estimates([test.statistic, test.pvalue], [1, 5e3 * test.pvalue_mcse])

    def run_peer() -> Estimates:
        model = smf.ols(formula, table)
        return Estimates(wildboottest(model, reps, table["g"], "x0", seed=1, show=False).iloc[0])

    return Case(run, [Peer("wildboottest", run_peer, is_single_threaded=False)])


def create_draws_case(family: str, mean: float, n: int = 1000, dataset_count: int = 256) -> Case:
    """Draw in tiles of data sets on one thread, as a study does. The means must agree."""
    rng, means = np.random.default_rng(0), mean * np.linspace(0.5, 1.5, n)
    draw_jaxreg, draw_numpy = {
        "poisson": (jr.random.poisson, rng.poisson),
        "binomial": (
            lambda key, m: jr.random.binomial(key, 4 * mean, m / (4 * mean)),
            lambda m: rng.binomial(int(4 * mean), m / (4 * mean)),
        ),
        "negative_binomial": (
            partial(jr.random.negative_binomial, theta=2.0),
            lambda m: rng.negative_binomial(2, 2 / (2 + m)),
        ),
        "gamma": (partial(jr.random.gamma, dispersion=0.4), lambda m: rng.gamma(2.5, m / 2.5)),
        "inverse_gaussian": (
            partial(jr.random.inverse_gaussian, dispersion=0.1),
            lambda m: rng.wald(m, 10),
        ),
        "gaussian": (lambda key, m: m + jax.random.normal(key, m.shape), rng.normal),
    }[family]
    keys, stacked = (
        jax.random.split(jax.random.key(0), dataset_count),
        np.tile(means, (dataset_count, 1)),
    )
    program = jax.jit(
        lambda keys, m: jax.lax.map(lambda item: draw_jaxreg(*item), (keys, m), batch_size=16)
    )

    def check() -> Estimates:
        errors = np.asarray(program(keys, stacked)) - stacked
        return Estimates(errors.mean(), 5e3 * (2 * errors.var() / errors.size) ** 0.5)

    peer = Peer(
        "NumPy",
        lambda: draw_numpy(stacked),
        n * dataset_count,
        check=lambda: Estimates((draw_numpy(stacked) - stacked).mean()),
    )
    return Case(
        lambda: program(keys, stacked).block_until_ready(), [peer], n * dataset_count, 3, check
    )


_SCHEMES = {
    ("binomial", 1000, 10): ("cluster", "block", "bayesian", "parametric"),
    ("poisson", 700, 8): ("pairs", "parametric"),
    ("gamma", 500, 5): ("pairs", "parametric"),
    ("gaussian", 500, 6): (
        "pairs",
        "cluster",
        "block",
        "bayesian",
        "parametric",
        "residual",
        "wild",
    ),
    ("curve", 100, 3): ("pairs", "block", "bayesian", "parametric", "residual", "wild"),
}
_DRAWS = [
    *(("poisson", mean) for mean in (2, 12, 1e8)),
    *(("binomial", mean) for mean in (2, 200)),
    *((family, 8) for family in ("negative_binomial", "gamma", "inverse_gaussian", "gaussian")),
]
WORKLOADS = [
    *(
        Workload(
            f"Bootstrap: {scheme}, {family} {n:,} x {columns}",
            20,
            partial(create_bootstrap_case, family, n, columns, scheme),
        )
        for (family, n, columns), schemes in _SCHEMES.items()
        for scheme in schemes
    ),
    *(
        Workload(
            f"Wild cluster test: {n:,} rows, G = {clusters}",
            2,
            partial(create_wild_cluster_case, n, clusters, columns),
        )
        for n, clusters, columns in ((1000, 25, 5), (100_000, 50, 10), (5000, 200, 5))
    ),
    *(
        Workload(f"Draws: {family}, mean {mean:g}", 1 / 3, partial(create_draws_case, family, mean))
        for family, mean in _DRAWS
    ),
]
