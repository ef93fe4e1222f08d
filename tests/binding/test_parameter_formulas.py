"""Parameters as linear predictors, against R's gnls, SciPy and linear models."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import curve_fit

import jaxreg as jr

ignore_status = pytest.mark.filterwarnings("ignore::jaxreg.FitWarning")


def generate_table(seed, row_count=90):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame({"x": rng.uniform(0, 3, row_count), "age": rng.uniform(20, 70, row_count)})
    table["site"], table["batch"] = np.resize(list("abc"), row_count), np.arange(row_count) // 30
    rate = np.exp(table["site"].map({"a": 0, "b": 0.5, "c": -0.5}))
    table["y"] = (2 + table["age"] / 50) * np.exp(-rate * table["x"])
    return table.assign(y=table["y"] + rng.normal(0, 0.05, row_count))


TABLE = generate_table(0)


def decay(x, top, rate):
    return top * jnp.exp(-rate * x)


def shift_line(x, level, slope):
    return level + slope * x


MODEL = jr.NLS(decay, formulas={"top": "center(age)", "rate": "site"}, transforms={"rate": "log"})


def test_soybean_growth_matches_gnls_without_start_values(reference):
    """The figures are from nlme's gnls, with the slope as exp(log_slope)."""
    formulas = {"top": "Variety + factor(Year)", "mid": "factor(Year)", "slope": "Variety"}
    options = {"formulas": formulas, "transforms": {"slope": "log"}}
    model = jr.NLS(jr.curves.logistic3, x="Time", y="weight", **options)
    fit = model.fit(pd.read_csv(reference / "r_mixed/soybean.csv"))
    params = [20.13379, 4.645422, -6.834718, -3.038368, 57.16286, -2.418098, -3.006935, -2.140271]
    stderr = [0.654049, 0.379204, 0.675085, 0.673081, 0.786672, 1.123761, 0.934146, 0.0576265]
    assert_allclose(fit.params, [*params, -0.096919], atol=2e-4)
    assert_allclose(fit.stderr, [*stderr, 0.0590272], rtol=1e-4)
    assert fit.loglik == pytest.approx(-784.7616013, abs=1e-6)
    assert list(fit.params.index[:2]) == ["top.Intercept", "top.Variety[T.P]"]


def test_estimates_match_scipy(each_tier):
    dummies = np.column_stack([np.ones(90), TABLE["site"] == "b", TABLE["site"] == "c"])
    age = TABLE["age"] - TABLE["age"].mean()

    def compute_mean(x, level, slope, *log_rates):
        return (level + slope * age) * np.exp(-np.exp(dummies @ log_rates) * x)

    params, cov = curve_fit(compute_mean, TABLE["x"], TABLE["y"], [3, 0, 0, 0, 0], ftol=1e-14)
    fit = MODEL.fit(TABLE, start={"top": 1, "rate": 2})
    assert_allclose(fit.params, params, atol=1e-6)
    assert_allclose(fit.stderr, np.sqrt(cov.diagonal()), rtol=1e-4)


@ignore_status
@pytest.mark.parametrize(
    "terms",
    ["site * age", "0 + site + bs(age, df=4)", "age + I(2 * age) + site + offset(log(age))"],
)
def test_linear_function_matches_ols(terms):
    table = TABLE.assign(age=TABLE["age"].mask(TABLE.index == 4))
    fit = jr.NLS(shift_line, formulas={"level": terms}).fit(table)
    expected, new = jr.OLS(f"y ~ {terms} + x").fit(table), table.iloc[[7, 4, 11]]
    names = {f"level.{name}": name for name in expected.params.index} | {"slope": "x"}
    assert (fit.status, fit.dropped_rows) == (expected.status, [4])
    for member in ("params", "stderr"):
        actual = getattr(fit, member).rename(names)[expected.params.index]
        assert_allclose(actual, getattr(expected, member), rtol=1e-6)
    assert_allclose(fit.predict_interval(new), expected.predict_interval(new), rtol=1e-6)
    drops = fit.anova("drop").rename(
        names | {f"level.{t}": t for t in expected.anova("drop").index}
    )
    assert_allclose(drops, expected.anova("drop").loc[drops.index], rtol=1e-6)


def test_terms_and_slopes_match_explicit_fits():
    fit = MODEL.fit(TABLE)
    smaller = jr.NLS(decay, formulas={"top": "age"}).fit(TABLE)
    drop = smaller.deviance - fit.deviance
    assert fit.anova().loc["rate.site", "sum_sq"] == pytest.approx(drop)
    assert fit.test("rate.site", "lr").statistic == pytest.approx(drop / 2 / fit.dispersion)
    slopes, predict = (
        fit.slopes()["estimate"],
        lambda **new: fit.predict(TABLE.assign(**new)).mean(),
    )
    assert slopes["site[b - a]"] == pytest.approx(predict(site="b") - predict(site="a"))
    assert slopes["age"] == pytest.approx(predict(age=TABLE["age"] + 1) - predict())
    with pytest.raises(jr.InputError, match="'site' has 'z'"):
        predict(site="z")
    assert len(MODEL.fit(TABLE, start=fit.param_tree).history) <= 2


def test_fixed_coefficient_and_tie_enter_the_mean():
    options = {"formulas": {"level": "age"}, "fixed": {"level.age": 0.01}}
    fit = jr.NLS(shift_line, tied={"slope": lambda level: -level / 3}, **options).fit(TABLE)
    weight = 1 - TABLE["x"] / 3
    expected = weight @ (TABLE["y"] - 0.01 * TABLE["age"] * weight) / (weight @ weight)
    assert fit.params.to_dict() == pytest.approx({"level.Intercept": expected})
    assert "Tied, with a value for each row: slope" in fit.summary()


@ignore_status
def test_batch_reports_nan_for_contrasts_with_an_absent_level():
    table = TABLE.query("~(batch == 1 and site == 'c' or batch == 2 and site == 'a')")
    fits = MODEL.fit_many(table, by="batch")
    assert list(fits.status) == ["converged", "unidentified", "unidentified"]
    assert fits.params.isna().sum(axis=1).tolist() == [0, 1, 3]
    for key, rows in table.groupby("batch"):
        fit, names = MODEL.fit(rows), fits.params.loc[key].dropna().index
        assert_allclose(fits.params.loc[key, names], fit.params[names], atol=1e-6)
        assert_allclose(fits.stderr.loc[key, names], fit.stderr[names], rtol=1e-5)
        assert_allclose(fits[key].params, fit.params, atol=1e-6)


def test_function_of_all_times_is_evaluated_by_row():
    def step_through(x, top, rate):
        """Like an ODE solver, it takes only scalar parameters and advances from time to time."""
        return top * jnp.cumprod(jnp.exp(-rate * jnp.diff(x, prepend=0)))

    options = {"formulas": {"top": "center(age)", "rate": "site"}, "transforms": {"rate": "log"}}
    assert_allclose(
        jr.NLS(step_through, **options).fit(TABLE).params, MODEL.fit(TABLE).params, 1e-5
    )
    with pytest.raises(jr.InputError, match="depends on the other rows"):
        jr.NLS(lambda x, top, rate: decay(x - x[0], top, rate), **options).fit(TABLE)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"formulas": {"size": "age"}}, "formulas names 'size'"),
        ({"formulas": {"top": 1}}, r"formulas\['top'\] must be text"),
        ({"formulas": {"top": "top ~ age"}}, "only the terms"),
        ({"formulas": {"top": "weight"}}, "weight"),
        ({"formulas": {"top": "y"}}, "the response 'y'"),
        ({"formulas": {"top": "s(age)"}}, "a smooth"),
        ({"formulas": {"top": "log(age - 30)"}}, r"formulas\['top'\]: The term log"),
        ({"formulas": {"top": "age"}, "start": {"top.sex": 0}}, "start names 'top.sex'"),
        ({"formulas": {"top": "age"}, "start": {"top": [1, 2]}}, "single number"),
        ({"formulas": {"top": "age"}, "bounds": {"top": (0, 1)}}, "both formulas and bounds"),
    ],
)
def test_invalid_formula_is_named(options, message):
    with pytest.raises(jr.InputError, match=message):
        jr.NLS(decay, **options).fit(TABLE)
