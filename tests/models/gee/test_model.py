"""Estimating equations against geepack and statsmodels."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm

import jaxreg as jr
from jaxreg.models.gee import compact, problem


def generate_panel():
    """Return unequal, unsorted groups with gaps in time."""
    rng = np.random.default_rng(6)
    group, time = np.repeat(np.arange(60), 5), np.tile(np.arange(5), 60)
    x = rng.normal(size=300)
    drift = rng.normal(size=(60, 5)).cumsum(axis=1).ravel() / np.sqrt(time + 1)
    y = rng.poisson(np.exp(1 + 0.3 * x + 0.5 * drift))
    return pd.DataFrame({"g": group, "t": time, "x": x, "y": y}).iloc[rng.permutation(300)[:240]]


def build_poisson_model(correlation, **options):
    return jr.GEE("y ~ x", "poisson", groups="g", time="t", correlation=correlation, **options)


@pytest.mark.parametrize(
    "name", ["binomial_exchangeable", "binomial_ar1", "gaussian_exchangeable", "gaussian_ar1"]
)
def test_matches_geepack(name, r_entries, reference):
    entry = r_entries[f"open_gee_{name}"]
    options, table = entry["options"], pd.read_csv(reference / "r" / entry["data"])
    fit = jr.GEE(
        entry["formula"],
        options["family"],
        groups=options["groups"],
        time=options["time"],
        correlation=options["corstr"],
    ).fit(table)
    actual = {"coef": fit.params, "se_robust": fit.stderr, "se_naive": fit.with_cov("model").stderr}
    actual |= {"alpha": fit.alpha, "scale": fit.dispersion, "n_groups": fit.n_groups}
    for key, expected_values in entry["expect"].items():
        expected_values = (
            list(expected_values.values()) if isinstance(expected_values, dict) else expected_values
        )
        np.testing.assert_allclose(actual[key], expected_values, rtol=1e-5, err_msg=key)


@pytest.mark.parametrize(
    ("correlation", "expected"),
    [  # geeglm(y ~ x, poisson, sorted, id = g, waves = t): slope, robust error, scale, alpha
        ("exchangeable", [0.286641326, 0.0427814352, 1.86886564, 0.379335448]),
        ("ar1", [0.306879237, 0.0412678724, 1.86625782, 0.579229366]),
    ],
)
def test_unequal_unsorted_groups_with_gaps_match_geepack(correlation, expected):
    fit = build_poisson_model(correlation).fit(
        generate_panel().assign(t=lambda table: 2000 + table["t"] / 4)
    )
    np.testing.assert_allclose(
        [fit.params["x"], fit.stderr["x"], *fit.auxiliary], expected, rtol=1e-7
    )
    if correlation == "exchangeable":  # geepack::QIC
        np.testing.assert_allclose(fit.criteria, [-315.920362, -317.526725, 2.80318159], rtol=1e-7)


def test_vif_uses_the_working_correlation():
    """With two predictors it is 1 / (1 − r²), where r is the correlation of their estimates."""
    table = generate_panel().eval("z = x + g % 3")
    fit = jr.GEE("y ~ x + z", "poisson", groups="g", correlation="exchangeable").fit(table)
    design = np.c_[np.ones(240), table[["x", "z"]]] * np.sqrt(fit.fitted)[:, None]
    groups = table["g"].to_numpy()
    correlation = np.where(np.eye(240), 1, fit.alpha * (groups == groups[:, None]))
    cov = np.linalg.inv(design.T @ np.linalg.solve(correlation, design))
    expected = 1 / (1 - cov[1, 2] ** 2 / (cov[1, 1] * cov[2, 2]))
    np.testing.assert_allclose(fit.vif(), [expected, expected], rtol=1e-6)
    assert expected > 1.5 * jr.GLM("y ~ x + z", "poisson").fit(table).vif()["x"]


@pytest.mark.slow
def test_unstructured_equations_hold_with_gaps():
    table = generate_panel()
    fit = build_poisson_model("unstructured").fit(table)
    table = table.assign(r=fit.residuals("pearson"), root=fit.fitted**0.5)
    residuals_by_time, total = table.pivot(index="g", columns="t", values="r"), 0
    assert fit.alpha.loc[1, 3] == pytest.approx(
        (residuals_by_time[1] * residuals_by_time[3]).mean() / np.mean(table["r"] ** 2)
    )
    for _, rows in table.groupby("g"):
        design = (
            sm.add_constant(rows["x"].to_numpy(), has_constant="add") * rows[["root"]].to_numpy()
        )
        total += design.T @ np.linalg.solve(fit.alpha.loc[rows["t"], rows["t"]], rows["r"])
    np.testing.assert_allclose(total, 0, atol=1e-6)


def test_cr3_matches_statsmodels_bias_reduced_covariance():
    table = generate_panel().sort_values(["g", "t"])
    fit = build_poisson_model("exchangeable").fit(table).with_cov("CR3")
    structure = sm.cov_struct.Exchangeable()
    structure.dep_params, structure.update = fit.alpha, lambda params: None
    reference_model = sm.GEE(
        table["y"],
        sm.add_constant(table["x"]),
        table["g"],
        family=sm.families.Poisson(),
        cov_struct=structure,
    )
    np.testing.assert_allclose(
        fit.stderr, reference_model.fit(cov_type="bias_reduced", ctol=1e-10).bse, rtol=1e-6
    )


@pytest.mark.optimized
def test_studies_batches_and_the_cluster_bootstrap():
    def generate_data(key):
        g, (x, level, draws) = jnp.arange(500) % 100, jax.random.split(key, 3)
        x, frailty = jax.random.normal(x, (500,)), jr.random.gamma(level, jnp.ones(100), 0.2)[g]
        return {
            "g": g,
            "t": jnp.arange(500) // 100,
            "x": x,
            "y": jr.random.poisson(draws, frailty * jnp.exp(1 + x / 4)),
        }

    result = jr.Study(
        generate_data,
        build_poisson_model("exchangeable", cov="CR1"),
        truth={"Intercept": 1, "x": 0.25},
    ).run(2000, seed=1)
    assert result.summary()["coverage"].between(0.93, 0.97).all()

    model, table = build_poisson_model("ar1"), generate_panel()
    bootstrap = model.fit(table).bootstrap(200, seed=1)
    copies = pd.Series(bootstrap.weights(7), table.index).groupby(table["g"]).first().astype(int)
    resample = pd.concat(
        [
            table[table["g"] == old].assign(g=new)
            for new, old in enumerate(copies.index.repeat(copies))
        ]
    )
    fits = model.fit_many(pd.concat([table.assign(set=0), resample.assign(set=1)]), by="set")
    np.testing.assert_allclose(
        fits.params, [bootstrap.estimate, bootstrap.params.loc[7]], rtol=1e-6
    )


@pytest.mark.slow
def test_singleton_groups_give_the_glm():
    table = generate_panel().assign(g=np.arange(240))
    fit, expected = (
        build_poisson_model("ar1").fit(table),
        jr.GLM("y ~ x", "poisson", cov="HC0").fit(table),
    )
    np.testing.assert_allclose(
        [fit.params, fit.stderr], [expected.params, expected.stderr], rtol=1e-7
    )


@pytest.mark.parametrize(
    ("change", "message"), [({"g": 1}, "one group"), ({"t": 1}, "distinct times")]
)
def test_invalid_panel_raises(change, message):
    with pytest.raises(jr.InputError, match=message):
        build_poisson_model("ar1").fit(generate_panel().assign(**change))


@pytest.mark.parametrize(
    "correlation",
    [
        "ar1",
        *(pytest.param(name, marks=pytest.mark.slow) for name in ("exchangeable", "unstructured")),
    ],
)
@pytest.mark.parametrize("module", [problem, compact], ids=["built", "compact"])
def test_sums_over_strips_match_the_unsplit_fit(correlation, module, monkeypatch):
    """Four copies of a panel have its estimates, and half its standard errors."""
    table = generate_panel()
    expected = build_poisson_model(correlation).fit(table)
    copies = [table.assign(g=4 * table.g + k, w=1.0) for k in range(4)]
    zero_weight_rows = table.assign(t=table.t % 2, g=4 * table.g, y=99, w=0.0)
    monkeypatch.setattr(module, "STRIP_SIZE", 8)
    fit = build_poisson_model(correlation, weights="w").fit(pd.concat([zero_weight_rows, *copies]))
    if module is compact:
        assert fit._solution.compact_problem.source.strip_count > 8
        assert "_problem" not in vars(fit._solution._backend)
    else:
        assert len(fit._solution._backend._problem.strips) > 8
    np.testing.assert_allclose(
        np.r_[fit.params, 2 * fit.stderr, fit.auxiliary],
        np.r_[expected.params, expected.stderr, expected.auxiliary],
        rtol=1e-7,
    )


@pytest.mark.parametrize("correlation", ["ar1", "unstructured"])
def test_strips_without_times_keep_the_order_of_the_rows(correlation, monkeypatch):
    rng = np.random.default_rng(0)
    g, x = rng.permutation(1200) // 4, rng.normal(size=1200)
    data = {"g": g, "x": x, "y": rng.poisson(np.exp(1 + 0.3 * x + 0.7 * rng.normal(size=300)[g]))}
    model = jr.GEE("y ~ center(x)", "negative_binomial", groups="g", correlation=correlation)
    expected = model.fit(data)
    monkeypatch.setattr(compact, "STRIP_SIZE", 128)
    fit = model.fit(data)
    assert fit._solution.compact_problem is not None
    for name in ("params", "stderr", "auxiliary", "deviance"):
        np.testing.assert_allclose(getattr(fit, name), getattr(expected, name), rtol=1e-7)
    with pytest.raises(jr.InputError, match="for the second time"):
        jr.GEE("y ~ x", groups="g", time="t", correlation=correlation).fit(data, t=g % 2)
