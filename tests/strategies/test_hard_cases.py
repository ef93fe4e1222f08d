"""Small inputs on which established tools fail, with answers from 50-digit arithmetic."""

import json
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxreg as jr

pytestmark = pytest.mark.usefixtures("each_tier")

NLS, GLM = (
    {case["id"]: case for case in json.loads((Path(__file__).parent / name).read_text())}
    for name in ("hard_nls.json", "hard_glm.json")
)
MEANS = {
    "a*exp(-k*x)+c": lambda x, a, k, c: a * jnp.exp(-k * x) + c,
    "top/(1+(x/k)**h)": lambda x, top, k, h: top / (1 + (x / k) ** h),
    "a*exp(b*x)": lambda x, a, b: a * jnp.exp(b * x),
    "a*x**b": lambda x, a, b: a * x**b,
    "n0*exp(-k*x)": lambda x, n0, k: n0 * jnp.exp(-k * x),
    "a*exp(b*x+c)": lambda x, a, b, c: a * jnp.exp(b * x + c),
    "v*x/(k+x)": lambda x, v, k: v * x / (k + x),
    "a*exp(-k*x)": lambda x, a, k: a * jnp.exp(-k * x),
    "a*log(x-c)": lambda x, a, c: a * jnp.log(x - c),
    "a+b*(x>t)": lambda x, a, b, t: a + b * (x > t),
}
WARNINGS = {
    "complete_separation": ("separated", "Intercept is -inf, x is \\+inf"),
    "quasi_separation": ("separated", "g\\[T.b\\] is \\+inf"),
    "log_binomial_boundary": ("boundary", "mean is 1 in row 11"),
    "negbin_theta_infinite": ("boundary", "theta is infinite"),
    "collinear_columns": ("unidentified", "aliased.*: b"),
    "hc3_leverage_one": ("converged", "g\\[T.b\\] are undefined: .*leverage one"),
}


def fit_curve(name):
    case = NLS[name]
    columns = {
        "x": pd.Series(case["x"], dtype=case.get("x_dtype")),
        "y": np.reshape(case["y"], case.get("y_shape", -1)),
    }
    extra_columns = {"sigma": case["sigma"]} if "sigma" in case else {}
    model = jr.NLS(
        MEANS[case["model"]],
        start=case["start"],
        bounds=case.get("bounds"),
        known_sd=next(iter(extra_columns), None),
    )
    return model.fit(columns | extra_columns)


@pytest.mark.parametrize("name", [name for name in NLS if "params" in NLS[name]["expect"]])
def test_curves(name):
    fit, expected = fit_curve(name), NLS[name]["expect"]
    assert fit.status == "converged"
    for actual, key in ((fit.params, "params"), (fit.stderr, "se")):
        for parameter, value in expected[key].items():
            assert actual[parameter] == pytest.approx(value, rel=1e-6, abs=0 if value else 1e-11)
    assert fit.deviance == pytest.approx(expected["sse"], rel=1e-6, abs=1e-20)


def test_redundant_parameters_are_named():
    with pytest.warns(jr.FitWarning, match="unidentified.*: a, c\\."):
        fit = fit_curve("redundant_parameter")
    case = NLS["redundant_parameter"]
    reduced = jr.NLS(MEANS["a*exp(b*x)"], start={"a": 1, "b": 0.3}).fit(x=case["x"], y=case["y"])
    assert fit.stderr[["a", "c"]].isna().all()
    assert (fit.params["b"], fit.stderr["b"]) == pytest.approx(
        (reduced.params["b"], reduced.stderr["b"])
    )


def test_zero_sigma_raises():
    with pytest.raises(jr.InputError, match="'sigma' is 0 in row 6"):
        fit_curve("zero_sigma")


def test_step_location_is_reported_as_unidentified():
    with pytest.warns(jr.FitWarning, match="no derivative: t\\."):
        fit = fit_curve("step_location")
    assert fit.status == "unidentified"
    assert 6 <= fit.params["t"] < 7


def translate_r_names(values):
    names = {"(Intercept)": "Intercept", "gb": "g[T.b]", "gc": "g[T.c]"}
    return {names.get(name, name): float(value or "nan") for name, value in values.items()}


@pytest.mark.parametrize("name", GLM)
def test_glms(name):
    case = GLM[name]
    expected, table = case["expect"], pd.DataFrame(case["data"])
    cov = (
        {"cov": case.get("cov", "model")} if "cluster" not in case else {"cluster": case["cluster"]}
    )
    model = jr.GLM(
        case["formula"], case["family"].lower(), case["link"], weights=case.get("weights"), **cov
    )
    status, message = WARNINGS.get(name, ("converged", None))
    if message:
        with pytest.warns(jr.FitWarning, match=message):
            fit = model.fit(table)
    else:
        fit = model.fit(table)

    assert fit.status == status
    attributes = dict.fromkeys(
        ("params", "finite_params", "constrained_params", "infinite"), fit.params
    )
    attributes |= dict.fromkeys(("se", "finite_se"), fit.with_cov("model").stderr) | {
        "se_robust": fit.stderr
    }
    for key in attributes.keys() & expected.keys():
        values = translate_r_names(expected[key])
        assert dict(attributes[key][list(values)]) == pytest.approx(
            values, rel=1e-6, nan_ok=True
        ), key
    for key in {"deviance", "loglik", "nobs", "df_resid", "dispersion"} & expected.keys():
        assert getattr(fit, key) == pytest.approx(expected[key], rel=1e-6), key
    assert fit.dropped_rows == expected.get("dropped_rows_0based", [])
    assert fit.params.index[fit.params.isna()].tolist() == expected.get("aliased", [])
    assert (fit.fitted[expected.get("separated_rows_0based", [])] == 1).all()
    if "predict" in expected:
        np.testing.assert_allclose(fit.predict(case["newdata"]), expected["predict"], rtol=1e-6)
    if "predict_flag" in expected:
        with pytest.raises(jr.InputError, match="'g' has 'z'"):
            fit.predict(case["newdata"])


def test_fractional_frequencies_raise():
    with pytest.raises(jr.InputError, match=r"'w' is 0.1 in row 0.*whole numbers"):
        jr.OLS("y ~ x", frequencies="w").fit(GLM["precision_weights_small"]["data"])


def test_too_few_doses_are_unidentified_and_have_no_intervals():
    rng, doses = np.random.default_rng(0), {"blank": [0] * 12, "two": [0, 1e-5] * 6}
    table = pd.DataFrame(doses).melt(var_name="well", value_name="x")
    table["y"] = 100 - 4e6 * table["x"] + rng.normal(0, 4, 24)
    with pytest.warns(jr.FitWarning, match="2 unidentified"):
        fits = jr.NLS(jr.curves.hill).fit_many(table, by="well")
    potency = fits.to_frame().xs("ec50", level="param")
    assert (potency["status"] == "unidentified").all()
    assert potency[["lower", "upper"]].isna().all(axis=None)
