"""The members of a fit with `random=`, its batches, and the options that it rejects."""

import pickle

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import jaxreg as jr

OPTIONS = {"transforms": {"height": "log"}, "random": {"height": "subject"}}


def compute_decay(x, height, rate):
    return height * jnp.exp(-rate * x)


def generate_table(seed):
    rng, subject = np.random.default_rng(seed), np.repeat(np.arange(10), 6)
    x, height = np.tile(np.linspace(0, 3, 6), 10), 20 * np.exp(0.4 * rng.normal(size=10))
    y = height[subject] * np.exp(-0.6 * x) + 0.5 * rng.normal(size=60)
    return pd.DataFrame({"x": x, "y": y, "subject": [f"s{index}" for index in subject]})


@pytest.fixture(scope="module")
def fit():
    return jr.NLS(compute_decay, **OPTIONS).fit(generate_table(0))


def test_predictions_use_the_effects_of_known_groups(fit):
    own = fit.params["height"] * np.exp(fit.random_effects["height"])
    np.testing.assert_allclose(fit.group_params["height"], own)
    expected = [own["s3"], fit.params["height"], np.nan]
    copy = pickle.loads(pickle.dumps(fit))
    np.testing.assert_allclose(
        copy.predict(x=[0, 0, np.nan], subject=["s3", "new", "s1"]), expected
    )


def test_prediction_interval_of_a_new_group_is_lognormal(fit):
    limits = fit.predict_interval(x=[0.0], kind="prediction").iloc[0]
    spread = stats.t.ppf(0.975, fit.df_test["height"]) * fit.re_cov.iloc[0, 0] ** 0.5
    expected = fit.params["height"] * np.exp([-spread, spread])
    np.testing.assert_allclose(limits[["lower", "upper"]], expected, rtol=0.2)
    assert limits["upper"] - limits["fit"] > 1.5 * (limits["fit"] - limits["lower"])
    known = fit.predict_interval(x=[0.0], subject=["s3"], kind="prediction").iloc[0]
    curve = fit.predict_interval(x=[0.0], subject=["s3"]).iloc[0]
    error = stats.t.ppf(0.975, fit.df_test["height"]) * fit.residual_sd
    expected = np.hypot(curve["upper"] - curve["fit"], error)
    assert known["upper"] - known["fit"] == pytest.approx(expected, rel=0.03)


def test_marginal_interval_follows_the_delta_method(fit):
    limits = fit.predict_interval(x=[0.0], marginal=True).iloc[0]
    variance, error = fit.estimate_variance_components().iloc[0][["estimate", "stderr"]]
    relative = np.hypot(fit.stderr["height"] / fit.params["height"], error / 2)
    expected = stats.t.ppf(0.975, fit.df_test["height"]) * relative
    assert limits["fit"] == pytest.approx(fit.params["height"] * np.exp(variance / 2))
    assert limits["upper"] / limits["fit"] - 1 == pytest.approx(expected, rel=0.01)


def test_profile_and_comparison_agree_with_refits(fit):
    table, upper = generate_table(0), fit.confint(method="profile", params="rate").iloc[0, 1]
    restricted = jr.NLS(compute_decay, fixed={"rate": upper}, **OPTIONS).fit(table)
    assert 2 * (fit.loglik - restricted.loglik) == pytest.approx(stats.chi2.ppf(0.95, 1), abs=0.01)
    assert jr.compare(jr.NLS(compute_decay).fit(table), fit)["pvalue"].iloc[-1] < 1e-20


def test_batch_matches_single_fits(fit):
    tables = [generate_table(0), generate_table(1).iloc[:-8]]
    pooled = pd.concat([table.assign(trial=index) for index, table in enumerate(tables)])
    fits, other = fit.model.fit_many(pooled, by="trial"), fit.model.fit(tables[1])
    np.testing.assert_allclose(fits.stderr, [fit.stderr, other.stderr], rtol=1e-3)
    np.testing.assert_allclose(fits.residual_sd, [fit.residual_sd, other.residual_sd], rtol=1e-4)
    for options in ({"subject": ["s8", "s9"]}, {"marginal": True}):
        expected = [each.predict(x=[0.0, 1.0], **options) for each in (fit, other)]
        np.testing.assert_allclose(fits.predict(x=[0.0, 1.0], **options), expected, rtol=1e-4)


def test_simulation_draws_new_effects(fit):
    def compute_log_density(y, x, height, rate, sd):
        return jax.scipy.stats.norm.logpdf(y, compute_decay(x, height, rate), sd)

    def draw_response(key, x, height, rate, sd):
        return compute_decay(x, height, rate) + sd * jax.random.normal(key, x.shape)

    options = {"start": [9, 1, 2], "mean": compute_decay, "sample": draw_response, **OPTIONS}
    for each in (fit, jr.MLE(compute_log_density, **options).fit(generate_table(0))):
        logs = np.log(each.simulate_responses(200, seed=1)[:, ::6])
        assert logs.std() == pytest.approx(fit.re_cov.iloc[0, 0] ** 0.5, rel=0.08)
        assert len(np.ravel(each.plot.groups())) >= 10
    plt.close("all")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"random": "subject"}, "must map each parameter"),
        ({"random": {"hieght": "subject"}}, "hieght"),
        ({"random": {"rate": "x"}}, "cannot both form the groups"),
        ({"random_cov": "diagonal"}, "needs random="),
        ({"fixed": {"height": 1}, "random": {"height": "subject"}}, "both random and fixed"),
        ({"loss": "huber", **OPTIONS}, "unsupported with loss="),
        ({"separate": {"rate": "subject"}, **OPTIONS}, "unsupported with separate="),
        ({"cov": "HC3", **OPTIONS}, "cov"),
        ({"quadrature_nodes": 0, **OPTIONS}, "quadrature_nodes"),
    ],
)
def test_bad_options_are_rejected(options, message):
    with pytest.raises(jr.InputError, match=message):
        jr.NLS(compute_decay, **options)
