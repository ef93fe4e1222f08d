"""Predictions, their intervals and slopes."""

import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.formula.api as smf
from jax.experimental.ode import odeint
from numpy.testing import assert_allclose
from scipy import stats

import jaxreg as jr


def compute_decay(t, start, rate):
    return odeint(lambda y, _, rate: -rate * y, start, jnp.append(0.0, t), rate)[1:]


@pytest.mark.slow
def test_ode_predicts_at_unsorted_times():
    t = np.linspace(0.5, 6, 8)
    y = 2 * np.exp(-0.5 * t) + np.random.default_rng(0).normal(0, 0.01, 8)
    fit = jr.NLS(compute_decay, start=[2, 0.5]).fit(t=t, y=y)
    new = np.array([7, 1, 4, np.nan, 2, 4, 0.7, 3, 5])
    expected = fit.params["start"] * np.exp(-fit.params["rate"] * new)
    assert_allclose(fit.predict(t=new), expected, rtol=1e-5)
    assert_allclose(fit.predict_interval(t=new)["fit"], expected, rtol=1e-5)


def test_recursion_keeps_its_order_and_rejects_non_finite_means():
    x = np.linspace(1, 4, 8)
    model = jr.NLS(lambda x, gain: gain * jnp.cumsum(jnp.log(x)), start=[1])
    fit = model.fit(x=x, y=2 * np.cumsum(np.log(x)) + 0.01 * np.sin(7 * x))
    assert_allclose(fit.predict(x=x[::-1]), fit.params["gain"] * np.cumsum(np.log(x[::-1])))
    with pytest.raises(jr.InputError, match="not finite in 3 of the new rows, first in row 5"):
        fit.predict(x=np.where(np.arange(8) == 5, -1, x))


def test_average_slopes_and_intervals_match_statsmodels(births, read_table):
    table = read_table("birthwt")
    reference_fit = smf.logit("low ~ age + lwt + race + smoke + ht", table).fit(disp=0, tol=1e-12)
    margins = (
        reference_fit.get_margeff(dummy=True).summary_frame().loc[["age", "lwt", "smoke", "ht"]]
    )
    actual = births.slopes(["age", "lwt", "smoke", "ht"])
    assert_allclose(actual[["estimate", "stderr"]], margins.iloc[:, :2], rtol=1e-6)
    means = {
        race: reference_fit.predict(table.assign(race=race)).mean() for race in ("white", "black")
    }
    contrast = births.slopes("race").loc["race[white - black]", "estimate"]
    assert_allclose(contrast, means["white"] - means["black"])
    assert_allclose(births.slopes("age", scale="link")["stderr"], births.stderr["age"])
    expected = reference_fit.get_prediction(table).summary_frame()[
        ["predicted", "ci_lower", "ci_upper"]
    ]
    assert_allclose(births.predict_interval(table), expected, rtol=1e-6)


def test_slopes_pass_through_interactions_and_functions(jobs, enzyme, read_table):
    income = read_table("prestige")["income"]
    values = income.mean() + income.std() * np.array([-1, 0, 1])
    expected = jobs.delta(lambda p: p["type[T.wc]"] + values * p["income:type[T.wc]"])
    assert_allclose(jobs.slopes("type", at={"income": "sd"}).loc["type[wc - bc]"], expected)
    conc = np.array([0, 0.1])  # at zero a product vanishes, but not its derivative
    expected = enzyme.delta(lambda Vm, K: Vm * K / (K + conc) ** 2)
    assert_allclose(enzyme.slopes(at={"conc": conc}), expected)


def test_predictions_on_the_original_scale(trees, read_table):
    table, logs, errors = read_table("trees"), trees.fitted, trees.residuals()
    assert_allclose(
        trees.predict(table, retransform="smearing"), np.exp(logs) * np.exp(errors).mean()
    )
    assert_allclose(trees.predict(retransform="normal"), np.exp(logs + trees.dispersion / 2))
    assert_allclose(trees.original_r2, stats.pearsonr(table["Volume"], np.exp(logs))[0] ** 2)
    logged = trees.predict_interval(table, "prediction")
    original = trees.predict_interval(table, "prediction", retransform="smearing")
    assert (logged.columns.name, original.columns.name) == ("log(Volume)", "Volume")
    assert_allclose(original[["lower", "upper"]], np.exp(logged[["lower", "upper"]]))
    roots = jr.OLS("sqrt(Volume + 1) ~ Girth + Height").fit(table)
    smeared = np.mean((roots.fitted[:, None] + roots.residuals()) ** 2, axis=1) - 1
    assert_allclose(roots.predict(retransform="smearing"), smeared)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda fit: fit.slopes("wage"), "no predictor 'wage'"),
        (lambda fit: fit.slopes(at={"type": "chef"}), "levels of 'type'"),
        (lambda fit: fit.slopes(at={"income": "median"}), "unless 'mean' or 'sd'"),
        (lambda fit: fit.predict(retransform="smearing"), "logarithm or root"),
        (lambda fit: fit.predict_interval(kind="tolerance"), "kind must be"),
    ],
)
def test_invalid_prediction_options_raise(call, message, jobs):
    with pytest.raises(jr.InputError, match=message):
        call(jobs)


def test_keywords_give_the_row_count_of_a_model_without_predictors():
    group, y = np.repeat([0, 1, 2], 4), np.sin(np.arange(12)) + np.repeat([0, 3, 9], 4)
    fit = jr.Mixed("y ~ 1 + (1 | group)").fit(group=group, y=y)
    np.testing.assert_allclose(fit.predict(group=[1, 7]), [fit.fitted[4], y.mean()])
