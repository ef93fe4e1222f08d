"""Resampling a selected fit repeats the selection: each replicate is `select` on its own data."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxreg as jr

pytestmark = pytest.mark.filterwarnings("ignore::jaxreg.FitWarning")


def generate_table(row_count=90):
    rng = np.random.default_rng(4)
    table = pd.DataFrame(rng.normal(size=(row_count, 4)), columns=list("abcd"))
    mean = 0.5 * table["a"] + 0.2 * table["b"]
    return table.assign(
        g=rng.choice(list("uvw"), row_count),
        y=mean + rng.normal(size=row_count),
        count=rng.poisson(np.exp(1 + mean / 2)),
        size=rng.gamma(3, np.exp(mean / 2)),
        site=np.arange(row_count) // 6,
    )


@pytest.mark.parametrize(
    ("model", "options", "scheme"),
    [
        (jr.OLS("y ~ a * b + c + g"), {}, "pairs"),
        (jr.OLS("y ~ a + b + c + d"), {"criterion": "press", "keep": "d"}, "pairs"),
        (jr.OLS("y ~ a + b + c + d"), {"criterion": "adj_r2"}, "residual"),
        (jr.OLS("y ~ a + b + c", cluster="site"), {"criterion": "bic"}, "cluster"),
        (jr.GLM("count ~ a + b + c + g", "poisson"), {"criterion": "pvalue"}, "parametric"),
        (jr.GLM("size ~ a + b + c", "gamma", "log"), {"direction": "forward"}, "pairs"),
    ],
    ids=["aic", "press", "adj_r2", "bic", "pvalue", "gamma"],
)
def test_replicates_are_selections(model, options, scheme):
    table, response = generate_table(), model.mean.text.split()[0]
    fit = jr.select(model, table, **options)
    boot = fit.bootstrap(8, scheme, seed=1)
    names = model.fit(table).params.index
    assert_allclose(boot.estimate, fit.params.reindex(names, fill_value=0), atol=1e-9)
    assert (boot.params == 0).value_counts().size > 1
    for rep in range(8):
        rows, y = boot.resample(rep)
        expected = jr.select(model, table.iloc[rows].assign(**{response: y}), **options).params
        assert_allclose(boot.params.loc[rep], expected.reindex(names, fill_value=0), atol=1e-6)


def test_intervals_bands_and_copies():
    table = generate_table()
    fit = jr.select(jr.OLS("y ~ a + b + c + d"), table)
    boot = fit.bootstrap(99, seed=1)
    assert "repeats the selection" in boot.summary()
    assert boot.confint(method="bca").loc["a"].notna().all()
    predictions = np.column_stack([np.ones(90), table[list("abcd")]])[:2] @ boot.params.T
    expected = np.sort(predictions, axis=1)[:, [4, 94]]
    assert_allclose(boot.bands(table.head(2), level=0.9)[["lower", "upper"]], expected)
    for copy in (fit.with_cov("HC1"), pickle.loads(pickle.dumps(fit))):
        assert_allclose(copy.bootstrap(99, seed=1).params, boot.params)


def test_more_columns_than_rows():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(20, 24))).add_prefix("x")
    table["y"] = 3 * table["x0"] + rng.normal(size=20)
    model, options = jr.OLS("y ~ ."), {"direction": "forward", "criterion": "pvalue", "enter": 0.01}
    boot = jr.select(model, table, **options).bootstrap(3, "wild", seed=1)
    expected = jr.select(model, table.assign(y=boot.resample(2)[1]), **options).params
    assert_allclose(boot.params.loc[2], expected.reindex(boot.params.columns, fill_value=0))


def test_cross_validation_and_jackknife():
    table, model = generate_table(30), jr.OLS("y ~ a + b + c + d")
    fit, expected = jr.select(model, table), np.empty(30)
    for _, rows in table.groupby("site"):
        expected[rows.index] = jr.select(model, table.drop(rows.index)).predict(rows)
    assert_allclose(fit.cross_validate("site").predictions, expected)
    params = fit.jackknife().params
    without_first = jr.select(model, table.iloc[1:]).params
    assert_allclose(params.loc[0], without_first.reindex(params.columns, fill_value=0))


def test_resampling_non_nested_submodels_raises():
    with pytest.raises(jr.InputError, match="repeats the selection"):
        jr.select(jr.OLS("y ~ 0 + g + a"), generate_table()).bootstrap(9)
