import copy
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from jax.scipy.stats import norm

import jaxreg as jr

START = {"top": 3.0, "rate": 1.0}
CHILD_SCRIPT = """
import pickle, sys
summarize, results = pickle.load(sys.stdin.buffer)
summaries = {name: summarize(pickle.loads(data)) for name, data in results.items()}
pickle.dump(summaries, sys.stdout.buffer)
"""


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(5)
    x, site = rng.uniform(0.2, 3, 48), np.arange(48) % 8
    arm = pd.Categorical(np.where(np.arange(48) % 3, "treated", "none"), ["treated", "none"])
    y = 4 * np.exp(-0.7 * x) + (arm == "none") / 2 + rng.normal(size=8)[site] / 3
    columns = {"x": x, "y": y + rng.normal(size=48) / 5, "arm": arm, "site": site}
    return pd.DataFrame(
        columns | {"half": np.where(site < 4, "a", "b"), "hits": rng.poisson(5 * x)}
    )


def create_decay():
    shift = np.float64(0.01)
    return lambda x, top, rate: top * jnp.exp(-rate * x) + shift


def check_in_a_new_process(summarize, results):
    """`summarize` returns a tree of arrays and text, which must be equal in both processes."""
    payload = cloudpickle.dumps((summarize, {name: pickle.dumps(r) for name, r in results.items()}))
    process = subprocess.run(
        [sys.executable, "-c", CHILD_SCRIPT],
        input=payload,
        capture_output=True,
        cwd=Path(jr.__file__).parents[1],
    )
    assert not process.returncode, process.stderr.decode()
    expected = {name: summarize(result) for name, result in results.items()}
    np.testing.assert_equal(pickle.loads(process.stdout), expected)


def check_results(results, table):
    def summarize(result):
        if isinstance(result, jr.Fit):
            return str(result.summary()), result.predict(table.iloc[:5])
        if isinstance(result, jr.Fits):
            return result.to_markdown(), result["a"].params.to_numpy()
        if isinstance(result, jr.Bootstrap):
            return result.to_markdown(), result.resample(3)
        if isinstance(result, jr.StudyResult):
            return result.to_markdown(), result.data(3)
        if isinstance(result, jr.Study):
            return result.run(20, seed=1).to_markdown()
        return result.fit(table).params.to_numpy() if hasattr(result, "fit") else result.to_latex()

    check_in_a_new_process(summarize, results)


def create_generator():
    def draw(key):
        x, noise = jax.random.normal(key, (2, 20))
        return {"x": x, "y": x + noise}

    return draw


def test_models_and_results_work_in_a_new_process(table):
    curve, line = jr.NLS(create_decay(), start=START), jr.OLS("y ~ x + arm")
    fit = line.fit(table)
    with ThreadPoolExecutor(1) as executor:
        boot = fit.bootstrap(20, seed=1, executor=executor)
    results = {"model": curve, "curve": curve.fit(table), "line": fit, "boot": boot}
    check_results(results | {"fits": line.fit_many(table, by="half")}, table)


@pytest.mark.slow
def test_every_kind_of_fit_works_in_a_new_process(table):
    link = jr.Link("custom log", lambda mean: jnp.log(mean), lambda eta: jnp.exp(eta))
    mean = create_decay()
    models = [
        jr.GLM("hits ~ x", "poisson", link),
        jr.GEE("hits ~ x", family="poisson", groups="site"),
        jr.Mixed("y ~ x + (1 | site)"),
        jr.GAM("y ~ s(x, k=5)"),
        jr.Loess("y ~ x"),
        jr.Kernel("y ~ x"),
        jr.MLE(lambda y, x, a, b: norm.logpdf(y, a * x, b), start=[1, 1], mean=lambda x, a: a * x),
        jr.NLS(mean, start=START, separate={"top": "arm"}),
        jr.NLS(mean, start=START, loss="huber"),
        jr.NLS(mean, start=START, solver=optax.adam(0.05)),
    ]
    results = {index: model.fit(table) for index, model in enumerate(models)}
    results["tall"] = jr.OLS("y ~ x").fit(table.sample(300_000, replace=True, random_state=1))
    check_results(results, table)


@pytest.mark.slow
def test_every_kind_of_result_works_in_a_new_process(table, tmp_path):
    model = jr.OLS("y ~ x")
    fit, study = model.fit(table), jr.Study(create_generator(), model, truth=lambda: {"x": 1})
    results = [
        study,
        study.run(20, seed=1),
        study.run(20, seed=1, store=tmp_path),
        fit.bootstrap(20, seed=1).apply(lambda x: 2 * x),
        fit.jackknife(),
        fit.test("x"),
        fit.bootstrap_test("x", 19, seed=1),
        fit.cross_validate(),
        fit.summary(),
        jr.select(jr.OLS("y ~ x + hits"), table),
        model.fit_many(table, by="half").bootstrap(20, seed=1),
        jr.sampling_distribution(model, table[["x"]], {"Intercept": 0, "x": 1}, sd=1, reps=20),
    ]
    check_results(dict(enumerate(results)), table)


def test_unused_columns_are_not_pickled(table):
    model, private = jr.OLS("y ~ x + arm"), table.assign(name="Ada Lovelace")
    for result in (model.fit(private), model.fit_many(private, by="half")):
        assert b"Lovelace" not in pickle.dumps(result)
    with pytest.raises(jr.InputError, match="as an array"):
        pickle.loads(pickle.dumps(result)).bootstrap(20, strata="site")


def test_pickling_fails_for_a_fit_that_could_not_be_loaded(table):
    closure_mean = create_decay()
    model = jr.NLS(lambda x, top, rate: closure_mean(x, top, rate), start=START)
    fit, copied = model.fit(table), copy.deepcopy(model)
    closure_mean = lambda x, top, rate: top + rate * x  # noqa: E731
    with pytest.raises(jr.InputError, match="no longer computes"):
        pickle.dumps(fit)
    assert copied.mean.signature.function is model.mean.signature.function
