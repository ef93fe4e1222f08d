"""The interfaces and sizes that the other modules omit, for OLS, GLMs and curves."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import statsmodels.api as sm
from scipy.optimize import curve_fit
from statsmodels.stats.outliers_influence import variance_inflation_factor

import jaxreg as jr
from benchmarks import curves, linear
from benchmarks.harness import MIN_LOOP_SPEEDUP, Case, Estimates, Peer, Workload, get_estimates

_PEER_DATASET_COUNT = 100  # data sets that a peer is timed on


def _create_model(family: str) -> jr.GLM:
    return jr.GLM("y ~ x", family, linear.LINKS.get(family))


def _fit_statsmodels_loop(family: str, datasets: list[tuple[np.ndarray, np.ndarray]]) -> Estimates:
    fits = [linear.fit_statsmodels(family, design, y) for design, y in datasets]
    return Estimates([fit.params for fit in fits], [fit.bse for fit in fits])


def create_batch_case(family: str, count: int, n: int, width: int, layout: str) -> Case:
    """`layout` is "shared" for one design, "stacked" for one each, or "by" for a long table."""
    x, y = linear.simulate(family, count * n, width)
    xs, ys, model = x.reshape(count, n, width), y.reshape(count, n), _create_model(family)
    data, options = {"x": xs, "y": ys}, {}
    if layout == "shared":
        xs = np.broadcast_to(xs[0], xs.shape)
        data["x"] = xs[0]
    elif layout == "by":
        data, options = {"x": x, "y": y, "g": np.repeat(np.arange(count), n)}, {"by": "g"}
    datasets = [
        (sm.add_constant(item), y) for item, y in zip(xs[:_PEER_DATASET_COUNT], ys, strict=False)
    ]
    peer = Peer("statsmodels loop", partial(_fit_statsmodels_loop, family, datasets), len(datasets))
    return Case(
        lambda: get_estimates(model.fit_many(data, progress=False, **options)), [peer], count
    )


def _compute_logit(x: Any, beta: Any) -> Any:
    return beta[0] + x @ beta[1:]


def create_function_glm_case(n: int, width: int) -> Case:
    """The same logistic regression, written as a function."""
    x, y = linear.simulate("binomial", n, width)
    model = jr.GLM(_compute_logit, "binomial", "logit", start={"beta": np.zeros(width + 1)})
    return linear.create_single_case("binomial", n, width)._replace(
        run=lambda: get_estimates(model.fit(x=x, y=y))
    )


def create_lbfgs_case(n: int, width: int) -> Case:
    """Thousands of parameters select optax's L-BFGS. Only the check computes standard errors."""
    from sklearn.linear_model import PoissonRegressor

    x, y = linear.simulate("poisson", n, width)
    model, peer = _create_model("poisson"), PoissonRegressor(alpha=0, tol=1e-8, max_iter=1000)

    def run_sklearn() -> Estimates:
        peer.fit(x, y)
        return Estimates(np.append(peer.intercept_, peer.coef_))

    return Case(
        lambda: Estimates(model.fit(x=x, y=y).params),
        [Peer("scikit-learn lbfgs", run_sklearn, is_single_threaded=False)],
        check=lambda: get_estimates(model.fit(x=x, y=y)),
    )


def create_spectrum_case(n: int, peaks: int) -> Case:
    """A sum of Gaussian peaks, with three parameters each."""

    def build(xp: Any) -> Callable[..., Any]:
        return lambda x, height, centre, width: xp.sum(
            height * xp.exp(-0.5 * ((x[:, None] - centre) / width) ** 2), axis=1
        )

    rng, x, mean = np.random.default_rng(0), np.linspace(0, peaks, n), build(np)
    start = np.array([np.ones(peaks), np.arange(peaks) + 0.5, np.full(peaks, 0.2)])
    truth = start + [[0.2], [0.05], [0.02]] * rng.standard_normal(start.shape)
    y = mean(x, *truth) + 0.02 * rng.standard_normal(n)
    model = jr.NLS(build(jnp), start=dict(zip(("height", "centre", "width"), start, strict=True)))

    def run_scipy() -> Estimates:
        params, cov = curve_fit(lambda x, *p: mean(x, *np.reshape(p, (3, -1))), x, y, start.ravel())
        return Estimates(params, np.sqrt(np.diag(cov)))

    return Case(
        lambda: get_estimates(model.fit(x=x, y=y)),
        [Peer("curve_fit", run_scipy, is_single_threaded=False)],
    )


def create_study_case(kind: str, n: int, reps: int) -> Case:
    """A logistic regression or a Gompertz curve. Each side draws its data."""
    curve, rng = curves.GOMPERTZ, np.random.default_rng(1)
    x = curve.design(n)
    mean = curve.build(np)(x, *curve.truth)

    def generate(key: Any) -> dict[str, Any]:
        if kind == "curve":
            return {"x": x, "y": mean + curve.noise * jax.random.normal(key, (n,))}
        first, second = jax.random.split(key)
        z = jax.random.normal(first, (n, 3))
        return {"x": z, "y": jax.random.bernoulli(second, jax.nn.sigmoid(z.sum(1) / 2))}

    def draw_data() -> dict[str, np.ndarray]:
        if kind == "curve":
            return {"x": x, "y": rng.normal(mean, curve.noise)}
        z = rng.standard_normal((n, 3))
        return {"x": z, "y": rng.random(n) * (1 + np.exp(-z.sum(1) / 2)) < 1}

    def run_loop(tables: Any) -> Estimates:
        if kind == "curve":
            return curves.fit_scipy_loop(curve, ((table["x"], table["y"]) for table in tables))
        datasets = [(np.column_stack([np.ones(n), t["x"]]), 1.0 * t["y"]) for t in tables]
        return _fit_statsmodels_loop(kind, datasets)

    model = jr.NLS(curve.build(jnp), start=curve.start) if kind == "curve" else _create_model(kind)
    simulation = jr.Study(generate, model)
    peer = Peer(
        "curve_fit loop" if kind == "curve" else "statsmodels loop",
        lambda: run_loop(draw_data() for _ in range(_PEER_DATASET_COUNT)),
        _PEER_DATASET_COUNT,
        check=lambda: run_loop(map(simulation.run(reps, seed=1, progress=False).data, range(30))),
    )
    return Case(lambda: linear.run_study(simulation, reps), [peer], reps)


def create_postfit_case(analysis: str, family: str, n: int, width: int) -> Case:
    """Predictions and diagnostics. Both sides refit, outside the timing, to avoid caches."""
    x, y = linear.simulate(family, n, width)
    table = pd.DataFrame(x).add_prefix("x")
    formula, table = f"y ~ {' + '.join(table)}", table.assign(y=y)
    model = jr.GLM(formula, family, linear.LINKS.get(family))
    peer_model = linear.create_statsmodels_model(family, formula, table)
    run_jaxreg, run_peer = {
        "predict": (lambda fit: fit.predict(table), lambda fit: fit.predict(table)),
        "predict_interval": (
            lambda fit: fit.predict_interval(table)["upper"],
            lambda fit: fit.get_prediction(table).conf_int()[:, 1],
        ),
        "influence": (
            lambda fit: fit.influence()["cooks_distance"],
            lambda fit: fit.get_influence().summary_frame()["cooks_d"],
        ),
        "Cook's distance": (
            lambda fit: fit.influence(columns="cooks_distance")["cooks_distance"],
            lambda fit: fit.get_influence().cooks_distance[0],
        ),
        "vif": (
            lambda fit: fit.vif(),
            lambda fit: [variance_inflation_factor(fit.model.exog, j + 1) for j in range(width)],
        ),
        "anova": (lambda fit: fit.anova()["sum_sq"], lambda fit: sm.stats.anova_lm(fit)["sum_sq"]),
    }[analysis]

    def run(fit: Any) -> Estimates:
        with warnings.catch_warnings(action="ignore"):
            values = np.asarray(run_jaxreg(fit))
        return Estimates(values, np.full(len(values), 1e-2 * np.abs(values).max()))

    peer = Peer(
        "statsmodels",
        lambda fit: Estimates(run_peer(fit)),
        is_single_threaded=False,
        setup=peer_model.fit,
    )
    return Case(run, [peer], setup=lambda: model.fit(table))


WORKLOADS = [
    *(
        Workload(
            f"Fit: {family}, {n:,} x {width + 1}",
            1,
            partial(linear.create_single_case, family, n, width),
        )
        for family, n, width in (
            ("gaussian", 1000, 19),
            ("gaussian", 30_000, 199),
            ("gaussian", 10**7, 3),
            ("binomial", 30, 1),
            ("binomial", 1000, 19),
            ("binomial", 30_000, 9),
            ("binomial", 10**7, 3),
            ("poisson", 600_000, 20),
            ("gamma", 5000, 49),
            ("gamma", 2 * 10**6, 8),
        )
    ),
    Workload(
        "Fit: logistic as a function, 5,000 x 6", 1, partial(create_function_glm_case, 5000, 5)
    ),
    Workload("Fit: Poisson by L-BFGS, 20,000 x 3,001", 1, partial(create_lbfgs_case, 20_000, 3000)),
    *(
        Workload(
            f"Fit: {name}, {n:,} points",
            1,
            partial(curves.create_single_case, curves.CURVES[name], n),
        )
        for name, n in (
            ("logistic", 20),
            ("Hill", 36),
            ("Gompertz", 40),
            ("peak", 60),
            ("Gompertz", 1000),
            ("peak", 30_000),
            ("Hill", 700_000),
            ("peak", 1_500_000),
            ("Gompertz", 10**7),
        )
    ),
    Workload(
        "Fit: logistic, 48 points, no start",
        1,
        partial(curves.create_single_case, curves.LOGISTIC, 48, False),
    ),
    Workload("Fit: 10 peaks, 2,000 x 30", 1, partial(create_spectrum_case, 2000, 10)),
    Workload("Fit: 66 peaks, 3,000 x 198", 1, partial(create_spectrum_case, 3000, 66)),
    *(
        Workload(
            f"Many: {name}, {count:,} x {n}",
            MIN_LOOP_SPEEDUP,
            partial(curves.create_batch_case, curves.CURVES[name], count, n),
        )
        for name, count, n in (("Hill", 32_768, 36), ("Gompertz", 25_000, 40), ("peak", 20_000, 60))
    ),
    *(
        Workload(
            f"Many: no start values, {name}",
            50,
            partial(curves.create_batch_case, curves.CURVES[name], 32_768, 48, False),
        )
        for name in ("Hill", "inhibition", "peak", "Gompertz", "damped wave")
    ),
    *(
        Workload(
            f"Many: {family}, {n:,} x {width + 1}, {layout}",
            MIN_LOOP_SPEEDUP,
            partial(create_batch_case, family, count, n, width, layout),
        )
        for family, count, n, width, layout in (
            ("gaussian", 50_000, 20, 1, "stacked"),
            ("gaussian", 20_000, 200, 11, "shared"),
            ("gaussian", 10_000, 100, 4, "by"),
            ("binomial", 10_000, 200, 3, "by"),
            ("poisson", 5000, 500, 9, "shared"),
            ("gamma", 10_000, 100, 2, "stacked"),
        )
    ),
    Workload(
        "Study: logistic, 200 x 4",
        MIN_LOOP_SPEEDUP,
        partial(create_study_case, "binomial", 200, 20_000),
    ),
    Workload(
        "Study: Gompertz curve, n = 30",
        MIN_LOOP_SPEEDUP,
        partial(create_study_case, "curve", 30, 50_000),
    ),
    *(
        Workload(
            f"After a fit: {analysis}, {family} {n:,}",
            1,
            partial(create_postfit_case, analysis, family, n, 8),
        )
        for analysis, family in (
            ("predict", "binomial"),
            ("predict_interval", "gaussian"),
            ("influence", "binomial"),
            ("Cook's distance", "gaussian"),
            ("vif", "gaussian"),
            ("anova", "gaussian"),
        )
        for n in (200, 300_000)
    ),
]
