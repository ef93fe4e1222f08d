"""Public data sets, against R at tight tolerance."""

import os

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxreg as jr

pytestmark = pytest.mark.usefixtures("each_tier")

ENTRIES = [
    "lm_factor",
    "lm_interaction",
    "lm_cluster",
    "lm_weights",
    "binary_logit",
    "binary_probit",
    "binary_cloglog",
    "trials_logit",
    "trials_probit",
    "trials_cloglog",
    "poisson_offset",
    "poisson_identity",
    "quasipoisson",
    "gamma_log",
    "gamma_inverse",
    "invgauss_log",
    "invgauss_canonical",
    "negbin",
    "nls_michaelis",
    "nls_decay",
]
STEPS = ["step_logit", "step_lm_both", "step_lm_forward"]
# Each profile compiles a program, so by default only these entries are profiled.
PROFILED = ["binary_logit", "poisson_offset", "gamma_inverse", "negbin", "nls_michaelis"]
if os.environ.get("JAXREG_ALL_PROFILES"):
    PROFILED = ENTRIES
MEASURES = {
    "leverage": "hatvalues",
    "standardized": "rstandard",
    "studentized": "rstudent",
    "cooks_distance": "cooks_distance",
    "dffits": "dffits",
}
OTHER_FIELDS = {
    *MEASURES.values(),
    *"coef se p confint confint_profile confint_profile_exact se_theta f f_df anova".split(),
    *"se_hc0 se_hc1 se_hc2 se_hc3 se_cluster_cr0 se_cluster_cr1".split(),
    *"dfbetas gvif gvif_df press predict".split(),
}
R_NAMES = {"Gamma": "gamma", "inverse.gaussian": "inverse_gaussian", "1/mu^2": "inverse_squared"}
CURVES = {
    "nls_michaelis": (lambda conc, Vm, K: Vm * conc / (K + conc), "rate"),
    "nls_decay": (lambda Days, b0, b1, th: b0 + b1 * jnp.exp(-np.log(2) * Days / th), "Weight"),
}


def create_model(name, entry):
    options = entry["options"]
    if entry["kind"] == "nls":
        mean, y = CURVES[name]
        return jr.NLS(mean, y=y, start=options["start"])
    if entry["kind"] == "lm":
        return jr.OLS(entry["formula"], weights=options.get("weights"))
    return jr.GLM(
        entry["formula"], *(R_NAMES.get(options[key], options[key]) for key in ("family", "link"))
    )


def assert_close(actual, r_value):
    np.testing.assert_allclose(actual, r_value, rtol=1e-6)


def rename_as_in_r(values):
    names = (name.replace("[T.", "").replace("]", "") for name in values.index)
    return dict(
        zip((name.replace("Intercept", "(Intercept)") for name in names), values, strict=True)
    )


def test_every_reference_entry_is_covered(r_entries):
    kinds = ("lm", "glm", "glm_nb", "nls", "step")
    assert {key for key, entry in r_entries.items() if entry["kind"] in kinds} == {
        f"open_{name}" for name in ENTRIES + STEPS
    }


@pytest.mark.parametrize("name", ENTRIES)
def test_matches_r(name, r_entries, reference):
    entry = r_entries[f"open_{name}"]
    expected, table = entry["expect"], pd.read_csv(reference / "r" / entry["data"])
    fit = create_model(name, entry).fit(table)

    assert fit.status == "converged"
    assert rename_as_in_r(fit.params) == pytest.approx(expected["coef"], rel=1e-6, abs=0)
    assert rename_as_in_r(fit.stderr) == pytest.approx(expected["se"], rel=1e-6, abs=0)
    if "p" in expected:
        assert rename_as_in_r(fit.pvalues) == pytest.approx(expected["p"], rel=1e-6, abs=0)
    scalar_names = "deviance null_deviance loglik aic bic nobs df_resid dispersion".split()
    scalar_names += ["r2", "adj_r2", "theta"]
    attribute_names = dict(
        zip(scalar_names, scalar_names, strict=True), sigma="residual_sd", rss="deviance"
    )
    for key in attribute_names.keys() & expected.keys():
        assert getattr(fit, attribute_names[key]) == pytest.approx(expected[key], rel=1e-6), key
    if "se_theta" in expected:
        # MASS reports the information from before its last step in theta. Run to convergence, as
        # theta.ml(y, mu, limit = 100, eps = 1e-12), it gives the first figure.
        assert fit.theta_stderr == pytest.approx(0.161035662, rel=1e-8)
        assert fit.theta_stderr == pytest.approx(expected["se_theta"], rel=1e-5)
    for cov in ("HC0", "HC1", "HC2", "HC3"):
        if (stderr := expected.get(f"se_{cov.lower()}")) is not None:
            assert rename_as_in_r(fit.with_cov(cov).stderr) == pytest.approx(
                stderr, rel=1e-6, abs=0
            ), cov
    if "confint_profile_exact" in expected and name in PROFILED:
        assert_close(
            fit.confint(method="profile"), list(expected["confint_profile_exact"].values())
        )
    if cluster := entry["options"].get("cluster"):
        for cov in ("CR0", "CR1"):
            robust = fit.with_cov(cov, cluster=cluster)
            assert_close(robust.stderr, list(expected[f"se_cluster_{cov.lower()}"].values()))
            assert robust.df_test == table[cluster].nunique() - 1
    if entry["kind"] == "lm":
        check_linear(fit, expected)
        check_predictions(
            fit, table.iloc[entry["options"]["predict_rows_0based"]], expected["predict"]
        )
    assert expected.keys() <= {*attribute_names, *OTHER_FIELDS}


def check_linear(fit, expected):
    assert_close(fit.confint(), list(expected["confint"].values()))
    overall = fit.test()
    assert_close(
        [overall.statistic, overall.df, overall.df_resid], [expected["f"], *expected["f_df"]]
    )
    anova = fit.anova()
    assert list(anova.index) == expected["anova"]["term"]
    for actual, r_value in {"df": "df", "sum_sq": "sum_sq", "F": "f", "pvalue": "p"}.items():
        assert_close(anova[actual], np.array(expected["anova"][r_value], float))
    influence = fit.influence()
    for actual, r_value in MEASURES.items():
        assert_close(influence[actual], expected[r_value])
    assert_close(influence.filter(like="dfbetas[").T, list(expected["dfbetas"].values()))
    assert dict(fit.vif()) == pytest.approx(expected["gvif"], rel=1e-6)
    widths = np.log(fit.vif()) / np.log(fit.vif(adjusted=True)) / 2
    assert dict(widths) == pytest.approx(expected["gvif_df"])
    assert_close(fit.press, expected["press"])


def check_predictions(fit, rows, expected):
    assert_close(fit.predict(rows), expected["fit"])
    for kind in ("confidence", "prediction"):
        r_value = [expected[key] for key in ("fit", f"{kind[:4]}_low", f"{kind[:4]}_high")]
        assert_close(fit.predict_interval(rows, kind).T, r_value)


@pytest.mark.parametrize("name", STEPS)
def test_selection_matches_step(name, r_entries, reference):
    entry = r_entries[f"open_{name}"]
    expected, options = entry["expect"], entry["options"]
    is_linear = options["family"] == "gaussian"
    model = jr.OLS(entry["formula"]) if is_linear else jr.GLM(entry["formula"], options["family"])
    fit = jr.select(model, pd.read_csv(reference / "r" / entry["data"]), options["direction"])

    assert fit.model.mean.text.split(" ~ ")[1].split(" + ") == expected["terms"]
    assert list(fit.path["step"][1:]) == expected["path"]
    # For lm, R's extractAIC leaves out these constants of AIC.
    constant = is_linear * (fit.nobs * (np.log(2 * np.pi) + 1) + 2)
    assert_close(fit.path["aic"] - constant, expected["path_extract_aic"])
    assert rename_as_in_r(fit.params) == pytest.approx(expected["coef"], rel=1e-6)
    assert_close(fit.aic, expected["aic"])
    assert "p-values are optimistic" in fit.summary()


def test_o_rings_match_every_printed_digit():
    intact = [63, 66, 67, 67, 67, 68, 69, 70, 72, 73, 75, 76, 76, 78, 79, 80, 81]
    fit = jr.GLM("failed ~ heat", "binomial").fit(
        heat=[53, 56, 57, 70, 70, 70, 75, *intact], failed=[1] * 7 + [0] * 17
    )
    lines = [line.split() for line in fit.summary().splitlines()]

    assert ["Intercept", "10.875", "5.703", "1.91", "0.057"] in [line[:5] for line in lines]
    assert ["heat", "-0.17132", "0.08344", "-2.05", "0.040"] in [line[:5] for line in lines]
    assert "Log-likelihood -11.515" in fit.summary()
    assert "G = 5.944 on 1 df, p = 0.015" in fit.summary()
    assert np.exp([fit.params["heat"], *fit.confint().loc["heat"]]).round(2).tolist() == [
        0.84,
        0.72,
        0.99,
    ]
    assert fit.predict(heat=[53, 81]).round(6).tolist() == [0.857583, 0.047353]
