import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import linprog
from scipy.special import expit, logit, softmax
from statsmodels.discrete.discrete_model import MNLogit

import jaxreg as jr

LEVELS = np.array(["bike", "bus", "car", "walk"])
COEFFICIENTS = np.array([[0, 0.3, -0.2, 0.1], [0, 0.8, -0.5, 0.2], [0, -0.4, 0.6, 0.9]])
MODEL = jr.Multinomial("mode ~ x + z")


def generate_table(row_count, seed=0):
    rng = np.random.default_rng(seed)
    x, z = rng.normal(size=(2, row_count))
    logits = np.column_stack([np.ones(row_count), x, z]) @ COEFFICIENTS
    code = (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)
    columns = {"mode": LEVELS[code], "code": code, "x": x, "z": z}
    return pd.DataFrame(columns).assign(
        town=np.arange(row_count) % 20, w=rng.integers(0, 4, len(x))
    )


def fit_reference(table, columns=("x", "z"), **options):
    design = np.column_stack([np.ones(len(table)), table[list(columns)]])
    return MNLogit(table["code"].to_numpy(), design).fit(disp=0, tol=1e-12, **options)


TABLE = generate_table(300)


@pytest.fixture(scope="module")
def fit():
    return MODEL.fit(TABLE)


@pytest.fixture(scope="module")
def expected():
    return fit_reference(TABLE)


def test_estimates_match_statsmodels(each_tier, expected):
    fit = MODEL.fit(TABLE)
    assert list(fit.params.index[:4]) == ["bus.Intercept", "bus.x", "bus.z", "car.Intercept"]
    assert_allclose(fit.params, expected.params.T.ravel(), 1e-8)
    assert_allclose(fit.cov, expected.cov_params(), 1e-7, 1e-12)
    actual = [fit.loglik, fit.aic, fit.bic, fit.r2, fit.null_deviance, fit.test().statistic]
    values = expected.llf, expected.aic, expected.bic, expected.prsquared, -2 * expected.llnull
    assert_allclose(actual, [*values, expected.llr], 1e-6)


@pytest.mark.parametrize(("column_count", "level_count"), [(24, 3), (3, 9)])
def test_both_hessian_products_match_statsmodels(each_tier, column_count, level_count):
    rng = np.random.default_rng(0)
    design = rng.normal(size=(500, column_count))
    y = (design[:, :1] * rng.normal(size=level_count) + rng.gumbel(size=(500, level_count))).argmax(
        1
    )
    actual = jr.Multinomial("y ~ 0 + x").fit(x=design, y=y)
    expected = MNLogit(y, design).fit(disp=0, tol=1e-12)
    assert_allclose(actual.params, expected.params.T.ravel(), 1e-7, 1e-10)
    assert_allclose(actual.cov, expected.cov_params(), 1e-7, 1e-11)


def test_start_is_the_fit_of_the_intercepts():
    assert len(jr.Multinomial("mode ~ 1", weights="w").fit(TABLE).history) == 1


def test_robust_covariances_match_statsmodels(fit, expected):
    sandwich = fit_reference(TABLE, cov_type="HC0").cov_params()
    assert_allclose(fit.with_cov("HC0").cov, sandwich, 1e-7, 1e-12)
    options = {"groups": TABLE["town"].to_numpy(), "use_correction": False}
    clustered = fit_reference(TABLE, cov_type="cluster", cov_kwds=options).cov_params()
    assert_allclose(fit.with_cov("CR0", "town").cov, clustered, 1e-7, 1e-12)
    model = jr.Multinomial("mode ~ x + z", cluster="town")
    assert_allclose(model.fit(TABLE).cov, clustered * 20 / 19, 1e-7, 1e-12)


def test_predictions_match_the_delta_method(fit, expected):
    assert_allclose(fit.fitted, expected.predict(), 1e-8)
    assert_allclose(fit.residuals(), np.eye(4)[TABLE["code"]] - expected.predict(), atol=1e-9)
    table = fit.predict_interval(x=[0.5, np.nan], z=[-1, 0], level=0.9)
    assert list(table["fit"].columns) == list(LEVELS)
    assert table.iloc[1].isna().all()
    assert fit.predict_interval(x=[np.nan], z=[0]).isna().all(axis=None)
    assert_allclose(table["fit"], fit.predict(x=[0.5, np.nan], z=[-1, 0]))

    def compute_log_odds(params):
        return logit(softmax(np.append(0, params.reshape(3, 3) @ [1, 0.5, -1])))

    params = expected.params.T.ravel()
    steps = 1e-6 * np.eye(9)
    jacobian = np.array(
        [compute_log_odds(params + h) - compute_log_odds(params - h) for h in steps]
    )
    stderr = np.sqrt(np.diag(jacobian.T @ expected.cov_params() @ jacobian)) / 2e-6
    assert_allclose(
        table["upper"].iloc[0], expit(compute_log_odds(params) + 1.644854 * stderr), 1e-6
    )


def test_slopes_match_statsmodels(fit, expected):
    effects, table = expected.get_margeff(), fit.slopes()
    assert list(table.index[:3]) == [("bike", "x"), ("bike", "z"), ("bus", "x")]
    assert_allclose(table["estimate"], effects.margeff.T.ravel(), 1e-7)
    assert_allclose(table["stderr"], effects.margeff_se.T.ravel(), 1e-6)
    assert_allclose(fit.slopes("x", scale="link")["estimate"], fit.params.iloc[1::3])


def test_terms_are_tested_in_all_logits(fit, expected):
    ratio = 2 * (expected.llf - fit_reference(TABLE, ["x"]).llf)
    test = fit.test("z", "lr")
    assert_allclose([test.statistic, test.df], [ratio, 3])
    table = jr.compare(jr.Multinomial("mode ~ x").fit(TABLE), fit)
    assert_allclose(table[["statistic", "df"]].iloc[1], [ratio, 3])
    assert jr.compare(jr.Multinomial("mode ~ town").fit(TABLE), fit)["pvalue"].isna().all()
    wald = expected.wald_test(np.eye(9)[2::3], scalar=True).statistic
    assert fit.test("z").statistic == pytest.approx(wald)


def test_two_levels_give_logistic_regression():
    table, formula = (
        TABLE.assign(car=TABLE["code"] == 2, urban=TABLE["town"] < 8),
        "car ~ x + urban",
    )
    actual = jr.Multinomial(formula, weights="w").fit(table)
    expected = jr.GLM(formula, "binomial", weights="w").fit(table)
    assert actual.levels == (False, True)
    assert_allclose(actual.with_cov("HC1").t_test(), expected.with_cov("HC1").t_test(), 1e-6)
    assert_allclose(actual.ratios(method="profile"), expected.ratios(method="profile"), 1e-5)
    assert_allclose(actual.slopes().iloc[2:], expected.slopes(), 1e-7)
    limits = actual.predict_interval().xs(True, axis=1, level=1)
    assert_allclose(limits, expected.predict_interval(), 1e-7)


def test_frequencies_are_repeated_rows():
    counted = jr.Multinomial("mode ~ x + z", frequencies="w", cov="HC1").fit(TABLE)
    repeated = MODEL.fit(TABLE.loc[TABLE.index.repeat(TABLE["w"])]).with_cov("HC1")
    for name in ("params", "stderr", "loglik", "bic", "r2"):
        assert_allclose(getattr(counted, name), getattr(repeated, name), 1e-8)


@pytest.mark.parametrize(
    ("response", "levels"),
    [
        (TABLE["code"] * 10 - 5, (-5, 5, 15, 25)),
        (TABLE["code"].astype(float), (0, 1, 2, 3)),
        (TABLE["code"].astype(str), ("0", "1", "2", "3")),
        (pd.Categorical(TABLE["mode"], ["air", *LEVELS, "ship"]), tuple(LEVELS)),
        (pd.Categorical.from_codes(TABLE["code"], list("dcba"), ordered=True), tuple("dcba")),
        (pl.Series(TABLE["mode"].tolist(), dtype=pl.Enum(["air", *LEVELS])), tuple(LEVELS)),
    ],
)
def test_response_types_give_the_same_fit(fit, response, levels):
    actual = MODEL.fit(mode=response, x=TABLE["x"], z=TABLE["z"])
    assert actual.levels == levels
    assert_allclose(actual.params, fit.params)


def test_missing_values_drop_their_rows_and_unused_levels():
    table = TABLE.assign(
        mode=TABLE["mode"].mask(TABLE.index < 3), x=TABLE["x"].mask(TABLE["code"] == 3)
    )
    fit = MODEL.fit(pl.DataFrame(table.astype(object).where(table.notna(), None).to_dict("list")))
    assert fit.levels == tuple(LEVELS[:3])
    assert_allclose(fit.params, fit_reference(table.dropna()).params.T.ravel())


def test_missing_integer_response_keeps_parameter_names():
    model, table = (
        jr.Multinomial("code ~ x"),
        TABLE.assign(code=TABLE["code"].mask(TABLE.index < 3)),
    )
    assert list(model.fit(table).params.index) == list(model.fit(TABLE).params.index)


def test_separation_gives_infinite_estimates(each_tier):
    table = TABLE.assign(island=1.0 * ((TABLE["town"] < 6) & (TABLE["mode"] != "car")))
    with pytest.warns(jr.FitWarning, match="separated.*car.island is -inf"):
        fit = jr.Multinomial("mode ~ x + island").fit(table)
    assert fit.status == "separated"
    assert list(fit.params.index[~np.isfinite(fit.params + fit.stderr)]) == ["car.island"]
    design = np.column_stack([np.ones(300), table[["x", "island"]]])
    limit = MNLogit(table["code"].to_numpy(), design)
    params = fit.params.clip(lower=-50).to_numpy()
    assert_allclose(limit.score(params), 0, atol=1e-8)
    assert fit.loglik == pytest.approx(limit.loglike(params))
    assert_allclose(fit.predict(table), limit.predict(params.reshape(3, 3).T), atol=1e-12)


@pytest.mark.filterwarnings("ignore::jaxreg.FitWarning")
def test_separation_is_detected_exactly():
    """Data are separated if a direction raises some observed logit and lowers none."""
    tables = [generate_table(14, seed) for seed in range(60)]
    fits = MODEL.fit_many(pd.concat(tables, keys=range(60), names=["key"]).reset_index(), by="key")
    is_separated = []
    for table in tables:
        design = np.column_stack([np.ones(14), table[["x", "z"]]])
        contrasts = (np.eye(4)[table["code"], None] - np.eye(4))[..., 1:, None]
        rows = (contrasts * design[:, None, None]).reshape(-1, 9)
        is_separated.append(
            linprog(-rows.sum(axis=0), -rows, np.zeros(56), bounds=(-1, 1)).fun < -1e-6
        )
    assert 10 < sum(is_separated) < 50
    assert_array_equal(fits.status, np.where(is_separated, "separated", "converged"))
    keys = [key for key in range(30) if tables[key]["mode"].nunique() == 4]
    assert [MODEL.fit(tables[key]).status for key in keys] == list(fits.status[keys])


def test_aliased_columns_are_unidentified(fit):
    with pytest.warns(jr.FitWarning, match="aliased.*bus.total, car.total, walk.total"):
        aliased = jr.Multinomial("mode ~ x + z + total").fit(TABLE.eval("total = x + z"))
    assert_allclose(aliased.params.dropna(), fit.params)
    assert_allclose([aliased.aic, *aliased.stderr.dropna()], [fit.aic, *fit.stderr])
    with pytest.warns(jr.FitWarning, match="1 predictions are NaN"):
        predicted = aliased.predict(x=[1, 1], z=[1, 1], total=[2, 0])
    assert_allclose(predicted, fit.predict(x=[1, np.nan], z=[1, 1]))


def test_data_set_without_a_level_is_separated(fit):
    parts = [TABLE, TABLE.query("mode != 'bike'"), TABLE.query("mode != 'walk'")]
    table = pd.concat(parts, keys=range(3), names=["key"]).reset_index()
    with pytest.warns(jr.FitWarning, match="2 separated"):
        fits = jr.Multinomial("code ~ x + z").fit_many(table, by="key")
    assert list(fits.status) == ["converged", "separated", "separated"]
    assert_allclose(fits.params.loc[0], fit.params, 1e-6)
    assert not np.isfinite(fits.params.loc[1]).any()
    assert_allclose(fits.params.iloc[2, :6], MODEL.fit(parts[2]).params, 1e-6)


@pytest.mark.slow
def test_data_in_blocks_match_statsmodels():
    table = generate_table(70_000)
    fit, expected = MODEL.fit(table).with_cov("HC0"), fit_reference(table, cov_type="HC0")
    assert fit._solution.is_blockwise
    assert_allclose([fit.params, fit.stderr], [expected.params.T.ravel(), expected.bse.T.ravel()])
    with pytest.warns(jr.FitWarning, match="separated.*bus.z is -inf"):
        MODEL.fit(table.assign(z=1.0 * ((table["town"] == 0) & (table["mode"] != "bus"))))


@pytest.mark.parametrize("scheme", ["pairs", "cluster", "parametric"])
def test_bootstrap_refits_each_resample(scheme):
    fit = jr.Multinomial("mode ~ x + z", cluster="town" if scheme == "cluster" else None).fit(TABLE)
    boot = fit.bootstrap(400, scheme, seed=1)
    assert_allclose(boot.stderr, fit.stderr, 0.25)
    rows, response = boot.resample(7)
    assert_allclose(
        boot.params.loc[7], MODEL.fit(TABLE.iloc[rows].assign(mode=response)).params, 1e-5
    )
    assert_allclose(boot.confint(method="bca"), fit.confint(), atol=0.25)


def test_resample_without_a_level_is_separated():
    table = pd.concat([TABLE.query("mode != 'walk'"), TABLE.query("mode == 'walk'")[:1]])
    with pytest.warns(jr.FitWarning, match="separated"):
        boot = jr.Multinomial("mode ~ 1").fit(table).bootstrap(20, seed=1)
    lacks_level = ["walk" not in boot.resample(rep)[1] for rep in range(20)]
    assert_array_equal(boot.status == "separated", lacks_level)
    assert_array_equal(boot.params["walk.Intercept"] == -np.inf, lacks_level)


def test_study_has_nominal_coverage(fit):
    x, z = TABLE["x"].to_numpy(), TABLE["z"].to_numpy()

    def generate(key):
        logits = jnp.column_stack([jnp.ones(300), x, z]) @ COEFFICIENTS
        return {"x": x, "z": z, "mode": jr.Factor(jax.random.categorical(key, logits), LEVELS)}

    truth = dict(zip(fit.params.index, COEFFICIENTS.T[1:].ravel(), strict=True))
    summary = jr.Study(generate, MODEL, truth=truth).run(1000, seed=1).summary()
    assert summary["coverage"].between(0.925, 0.975).all()


def test_summary_survives_pickling(fit):
    text = pickle.loads(pickle.dumps(fit)).summary()
    assert "4 levels, with reference 'bike'" in text
    assert "walk.Intercept" in text


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda fit: MODEL.fit(TABLE.assign(mode="car")), "single level"),
        (lambda fit: jr.Multinomial("y ~ 1").fit(y=np.arange(5000.0)), "5,000 levels"),
        (lambda fit: jr.Multinomial("mode ~ offset(x)").fit(TABLE), "no offset"),
        (lambda fit: jr.Multinomial("C(code, contr.treatment(2)) ~ x").fit(TABLE), "list it first"),
        (lambda fit: jr.Multinomial("C(mode, Treatment('car')) ~ x").fit(TABLE), "list it first"),
        (lambda fit: jr.Multinomial("mode ~ s(x)").fit(TABLE), "smooth"),
        (lambda fit: jr.Multinomial("cbind(code, w) ~ x").fit(TABLE), "cbind"),
        (lambda fit: jr.Multinomial("mode ~ x", cov="HC3"), "leverage"),
        (lambda fit: MODEL.estimate(TABLE), "estimate"),
        (lambda fit: fit.with_cov("CR2", "town"), "leverage"),
        (lambda fit: fit.bootstrap(10, "wild"), "residuals"),
        (lambda fit: fit.bootstrap(10).bands(), "every level"),
        (lambda fit: fit.predict_interval(kind="prediction"), "confidence"),
        (lambda fit: fit.influence(), "every level"),
        (lambda fit: fit.plot.curve(), "every level"),
        (lambda fit: fit.anova(), r"test\(term\)"),
    ],
)
def test_unsupported_use_raises(fit, call, message):
    with pytest.raises(jr.InputError, match=message):
        call(fit)
