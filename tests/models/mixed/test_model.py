"""Mixed models against lme4, and against dense linear algebra."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxreg as jr


def generate_schools():
    """Return unbalanced and unsorted classes in schools, crossed with raters."""
    rng = np.random.default_rng(5)
    room = rng.choice(36, 240, p=np.arange(3, 39) / np.arange(3, 39).sum())
    school, rater, x = room // 3, rng.integers(8, size=240), rng.normal(size=240)
    y = 2 + x * (0.5 + 0.4 * rng.normal(size=12)[school]) + rng.normal(size=12)[school]
    y += 0.7 * rng.normal(size=36)[room] + 0.6 * rng.normal(size=8)[rater] + rng.normal(size=240)
    columns = {"school": school, "room": room % 3, "rater": rater, "x": x, "y": y}
    return pd.DataFrame(
        columns | {"arm": rng.choice(list("abc"), 240), "w": rng.uniform(0.5, 2, 240)}
    )


SLOPE_MODEL = jr.Mixed("y ~ x + (x | g)")


@pytest.mark.parametrize("name", ["intercept_reml", "intercept_ml", "slope_reml", "slope_ml"])
def test_matches_lme4(name, r_entries, reference):
    entry = r_entries[f"open_lmer_{name}"]
    expected, table = entry["expect"], pd.read_csv(reference / "r" / entry["data"])
    fit = jr.Mixed(entry["formula"], entry["options"]["reml"]).fit(table)
    actual = {"coef": fit.params, "se": fit.stderr, "sigma": fit.residual_sd, "re_cov": fit.re_cov}
    actual |= {"ranef": fit.random_effects, "loglik": fit.loglik, "aic": fit.aic, "bic": fit.bic}
    for key, values in actual.items():
        expected_values = (
            list(expected[key].values()) if isinstance(expected[key], dict) else expected[key]
        )
        np.testing.assert_allclose(values, expected_values, rtol=1e-5, err_msg=key)
    if name == "slope_reml":  # balanced, so the tests are exact
        np.testing.assert_allclose(fit.df_test, 17)


def test_nested_and_crossed_factors():
    """lmerTest::lmer(formula, d, weights = w) at rhoend = 1e-10."""
    table = generate_schools()
    with pytest.warns(jr.FitWarning, match="singular"):
        fit = jr.Mixed(
            "y ~ x + arm + (1 | school:room) + (x | school) + (1 | rater)", weights="w"
        ).fit(table)
    assert fit.status == "boundary"
    assert fit.loglik == pytest.approx(-394.546446)
    actual = [
        fit.params["x"],
        fit.stderr["x"],
        fit.df_test["x"],
        *fit.fitted[:2],
        fit.anova().loc["arm", "F"],
    ]
    np.testing.assert_allclose(
        actual, [0.753233058, 0.112164052, 9.7919623, 2.57627424, 2.69487315, 1.90149647], rtol=1e-6
    )
    variances = [1.01593824, 0.369485115, 0.0787382806, 0.345856205]
    np.testing.assert_allclose(np.diag(fit.re_cov), variances, rtol=1e-6)

    # Henderson's prediction error, for a known row and for one in a new school.
    new = pd.concat([table[:1], table[:1].assign(school=99)], ignore_index=True)
    rows = pd.concat([table, new], ignore_index=True)
    is_same = {
        name: rows[name].to_numpy() == rows[name].to_numpy()[:, None]
        for name in ("school", "room", "rater")
    }
    slopes, cov = np.column_stack([np.ones(242), rows["x"]]), fit.re_cov.to_numpy()
    joint_cov = (
        is_same["school"] * (cov[0, 0] * is_same["room"] + slopes @ cov[1:3, 1:3] @ slopes.T)
        + cov[3, 3] * is_same["rater"]
    )
    joint_cov += np.diag(fit.dispersion / rows["w"])
    design = np.column_stack([slopes, rows["arm"] == "b", rows["arm"] == "c"])
    gain = np.linalg.solve(joint_cov[:240, :240], joint_cov[:240, 240:]).T
    residual_design = design[240:] - gain @ design[:240]
    variance = np.diag(
        joint_cov[240:, 240:]
        - gain @ joint_cov[:240, 240:]
        + residual_design @ fit.cov.to_numpy() @ residual_design.T
    )
    np.testing.assert_allclose(fit.predict(new), residual_design @ fit.params + gain @ table["y"])
    band = fit.predict_interval(new, "prediction", level=0.5)
    np.testing.assert_allclose((band["upper"] - band["fit"]) / variance**0.5, 0.69, rtol=0.02)
    with pytest.raises(jr.InputError, match="break up dependent rows"):
        fit.bootstrap(10, "pairs")


@pytest.mark.slow
def test_cluster_bootstrap_treats_each_copy_as_a_new_group():
    """The expected log-likelihood and degrees of freedom are lmerTest's."""
    table, model = generate_schools(), jr.Mixed("y ~ x + arm + (1 | school/room)", weights="w")
    fit = model.fit(table)
    assert (fit.loglik, fit.df_test["x"]) == pytest.approx((-420.409428, 217.633537))
    with warnings.catch_warnings(action="ignore", category=jr.FitWarning):
        bootstrap = fit.bootstrap(20, seed=1)
        rep = next(rep for rep in range(20) if bootstrap.weights(rep).sum() <= 256)  # one program
        copies = pd.Series(bootstrap.weights(rep)).groupby(table["school"]).first().astype(int)
        draws = enumerate(copies.index.repeat(copies))
        refit = model.fit(
            pd.concat([table[table["school"] == old].assign(school=new) for new, old in draws])
        )
    assert copies.max() > 1
    np.testing.assert_allclose(bootstrap.params.loc[rep], refit.params, rtol=1e-6)


def generate_data(key):
    g, (effects, noise) = jnp.repeat(jnp.arange(100), 5), jax.random.split(key)
    x, (level, slope) = jnp.tile(jnp.arange(5.0), 100), jax.random.normal(effects, (2, 100))[:, g]
    return {"g": g, "x": x, "y": 2 * level + (1 + slope) * x + jax.random.normal(noise, (500,))}


@pytest.mark.optimized
@pytest.mark.slow
def test_intervals_cover_in_a_study():
    result = jr.Study(generate_data, SLOPE_MODEL, truth={"Intercept": 0, "x": 1}).run(2000, seed=1)
    assert result.summary()["coverage"].between(0.93, 0.97).all()


@pytest.mark.optimized
def test_batches_and_the_parametric_bootstrap():
    model = jr.Mixed("y ~ x + (1 | g)")
    tables = [
        pd.DataFrame(jax.tree.map(np.asarray, generate_data(jax.random.key(rep))))[
            : 250 - 20 * rep
        ].assign(rep=rep, g=lambda t, rep=rep: t["g"] + 100 * rep)
        for rep in range(2)
    ]
    fits, fit = model.fit_many(pd.concat(tables), by="rep"), model.fit(tables[1])
    np.testing.assert_allclose(fits.stderr.loc[1], fit.stderr, rtol=1e-6)
    np.testing.assert_allclose(fits.auxiliary.loc[1], fit.auxiliary, rtol=1e-6)
    bootstrap = fit.bootstrap(2000, "parametric", 1)
    np.testing.assert_allclose(bootstrap.stderr, fit.stderr, rtol=0.05)
    np.testing.assert_allclose(bootstrap.auxiliary.mean(), fit.auxiliary, rtol=0.02)


def test_no_variation_between_groups_gives_least_squares():
    table = generate_schools()
    table["y"] -= table.groupby("school")["y"].transform("mean")
    table["x"] -= table.groupby("school")["x"].transform("mean")
    with pytest.warns(jr.FitWarning, match="singular"):
        fit = jr.Mixed("y ~ x + (1 | school)", reml=False).fit(table)
    expected = jr.OLS("y ~ x").fit(table)
    assert fit.re_cov.iloc[0, 0] == 0
    assert fit.loglik == pytest.approx(expected.loglik)
    assert jr.compare(expected, fit)["df"].iloc[1] == 1


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ x", "no random term"),
        ("y ~ x * (1 | school)", "with \\+"),
        ("y ~ x + (1 | one)", "has one group"),
        ("y ~ x + (1 | w)", "cannot be told from the errors"),
        ("y ~ x + (1 | log(w))", "Groups are columns"),
        ("y ~ x + (1 | school) + (x | school)", "in two random terms"),
    ],
)
def test_invalid_formula_raises(formula, message):
    with pytest.raises(jr.InputError, match=message):
        jr.Mixed(formula).fit(generate_schools().assign(one=1))


def test_large_crossed_design_raises():
    a, b = np.random.default_rng(0).integers(3000, size=(2, 20_000))
    with pytest.raises(jr.InputError, match="the limit is 2,000"):
        jr.Mixed("y ~ (1 | a) + (1 | b)").fit(a=a, b=b, y=1.0 * a)


def test_thousands_of_balanced_groups_give_the_anova_estimates():
    """At this size, rows and groups are summed in strips. The rows are shuffled across them."""
    rng = np.random.default_rng(0)
    y = 2 * rng.normal(size=(17_000, 1)) + rng.normal(size=(17_000, 3))
    order = rng.permutation(51_000)
    fit = jr.Mixed("y ~ 1 + (1 | g)").fit(y=y.ravel()[order], g=order // 3)
    assert fit.params["Intercept"] == pytest.approx(y.mean())
    assert fit.dispersion == pytest.approx(y.var(axis=1, ddof=1).mean(), rel=1e-7)
    assert fit.stderr["Intercept"] == pytest.approx(y.mean(axis=1).std(ddof=1) / 17_000**0.5)
