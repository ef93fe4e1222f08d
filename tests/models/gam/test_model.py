"""Additive models against mgcv."""

from functools import partial

import jax
import numpy as np
import pandas as pd
import pytest

import jaxreg as jr
from jaxreg.arrays import xp
from jaxreg.data.smooths import evaluate_smooth, learn_smooth


def generate_table():
    rng = np.random.default_rng(7)
    x, z, g = rng.uniform(size=250), rng.normal(size=250), rng.choice(list("ab"), 250)
    eta = np.sin(6 * x) + 0.3 * z + 0.4 * (g == "b")
    return pd.DataFrame(
        {
            "x": x,
            "z": z,
            "g": g,
            "w": rng.uniform(0.5, 2, 250),
            "normal": eta + rng.normal(size=250),
            "count": rng.negative_binomial(3, 3 / (3 + np.exp(1 + eta))),
            "event": 1 * (eta + rng.logistic(size=250) > 0),
            "size": rng.gamma(1.5, np.exp(eta)),
        }
    )


@pytest.mark.parametrize("name", ["gamma", "tp", "cr", "ps"])
def test_matches_mgcv(name, r_entries, reference):
    entry = r_entries[f"open_gam_{name}"]
    expected, table = entry["expect"], pd.read_csv(reference / "r" / entry["data"])
    fit = jr.GAM(
        entry["formula"], entry["options"]["family"].lower(), entry["options"]["link"]
    ).fit(table)
    assert fit.edf.to_dict() == pytest.approx(expected["edf"], abs=1e-5)
    np.testing.assert_allclose(
        fit.fitted, expected["fitted"], atol=1e-6 * np.ptp(expected["fitted"])
    )
    if name == "tp":
        linear_fit = fit.model.fit(table.assign(accel=1 + 2 * table["times"]))
        assert linear_fit.edf_total == pytest.approx(2)
        band = fit.predict_interval(table, level=0.5)
        ratio = (band["upper"] - band["fit"]) / expected["se_link"]
        np.testing.assert_allclose(ratio, 0.67655, rtol=1e-4)  # the quartile of t on 119.8 df
        np.testing.assert_allclose(
            fit.term("times", table["times"])["upper"] + fit.params["Intercept"],
            fit.predict_interval()["upper"],
        )
        assert np.diff(fit.predict(times=[60, 70, 80]), 2) == pytest.approx(0, abs=1e-8)


@pytest.mark.parametrize(
    ("response", "family", "criterion", "edf", "fitted", "pvalue"),
    [  # mgcv::gam(response ~ s(x, bs = "cr") + s(z, bs = "tp", k = 6) + g); z's is a straight line
        ("normal", "gaussian", "gcv", 3.99292972, -1.12639982, 5.087e-06),
        ("count", "negative_binomial", "reml", 5.25191725, 0.975657025, 6.610e-05),
    ],
)
@pytest.mark.slow
def test_two_smooths_match_mgcv(response, family, criterion, edf, fitted, pvalue):
    fit = jr.GAM(f"{response} ~ s(x) + s(z, bs='tp', k=6) + g", family, criterion=criterion).fit(
        generate_table()
    )
    assert fit.status == "converged"
    np.testing.assert_allclose([*fit.edf, fit.fitted[0]], [edf, 1, fitted], rtol=1e-6)
    assert fit.smooth_tests().loc["s(z)", "pvalue"] == pytest.approx(pvalue, rel=0.15)


@pytest.mark.optimized
@pytest.mark.slow
def test_studies_batches_and_the_bootstrap():
    def generate_data(key):
        x, noise = jax.random.split(key)
        x = jax.random.uniform(x, (500,))
        return {"x": x, "y": xp.sin(6 * x) + jax.random.normal(noise, (500,))}

    model, grid = jr.GAM("y ~ s(x)"), {"x": np.linspace(0.02, 0.98, 9)}
    result = jr.Study(
        generate_data, jr.Predictions(model, grid), truth={"fit": np.sin(6 * grid["x"])}
    ).run(2000, seed=1)
    summary = result.summary()
    assert 0.93 < summary["coverage"].mean() < 0.97
    fit = result.fit(1)
    np.testing.assert_allclose(
        result.replicates().query("rep == 1")["estimate"], fit.predict(grid), atol=1e-6
    )
    data = result.data(1)
    fits = model.fit_many(x=data["x"], y=[data["y"], -data["y"]])
    np.testing.assert_allclose(fits.params, [fit.params, -fit.params], atol=1e-5 * fit.stderr.min())
    bands, wald = fit.bootstrap(500, "wild", 1).bands(grid), fit.predict_interval(grid)
    assert 0.8 < np.mean((bands["upper"] - bands["lower"]) / (wald["upper"] - wald["lower"])) < 1.05


@pytest.mark.parametrize(
    ("model", "formula", "message"),
    [
        (jr.GAM, "normal ~ s(round(4 * x))", "fewer distinct values than its k = 10"),
        (jr.GAM, "normal ~ s(0 * x)", "fewer distinct values"),
        (jr.GAM, "normal ~ x", "no smooth"),
        (jr.GAM, "normal ~ s(x):g", "a term by itself"),
        (jr.GAM, "normal ~ s(x, z)", "takes one column"),
        (jr.GAM, "normal ~ s(x, bs='cc')", "bs must be .*, not 'cc'"),
        (jr.OLS, "normal ~ s(x)", "needs jr.GAM"),
    ],
)
def test_invalid_smooth_raises(model, formula, message):
    with pytest.raises(jr.InputError, match=message):
        model(formula).fit(generate_table())


def test_the_thin_plate_basis_is_the_same_under_a_trace():
    x, counts = np.round(generate_table()["x"].to_numpy(), 2), np.arange(250) % 3

    def build_basis(x, xp):
        return evaluate_smooth(x, learn_smooth(x, counts, xp, "tp", 6), xp)

    np.testing.assert_allclose(
        jax.jit(partial(build_basis, xp=xp))(x), build_basis(x, np), atol=1e-8
    )


@pytest.mark.slow
def test_frequencies_match_repeated_rows():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"x": rng.uniform(size=100), "count": 700})
    table["y"] = np.sin(5 * table["x"]) + rng.normal(size=100)
    weighted = jr.GAM("y ~ s(x)", frequencies="count").fit(table)
    repeated = jr.GAM("y ~ s(x)").fit(table.loc[table.index.repeat(700)])
    np.testing.assert_allclose(repeated.fitted[::700], weighted.fitted, rtol=1e-6)
