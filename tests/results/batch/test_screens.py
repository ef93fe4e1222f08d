"""The summary, the warnings and the plots of a screen with flat and failed data sets."""

import pickle

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.optimize import minimize_scalar
from scipy.special import huber

import jaxreg as jr

DOSES = np.tile(np.geomspace(0.01, 100, 6), 2)
KEYS = ["$hit$", "weak", "flat", "constant", "sparse"]


@pytest.fixture(scope="module")
def screen():
    tops, noise = np.c_[[90, 40, 0, 0, 90]], np.random.default_rng(2).normal(0, 3, (5, 12))
    responses = tops / (1 + 0.7 / DOSES) + noise
    responses[2] = noise[2] / 3 + np.where(DOSES > 1, 0.5, 0)
    responses[3], responses[4, 2:] = 0.1, np.nan
    columns = {"compound": np.repeat(KEYS, 12), "x": np.tile(DOSES, 5), "y": responses.ravel()}
    return pd.DataFrame(columns).sample(frac=1, random_state=1)


@pytest.fixture(scope="module")
def fits(screen):
    with pytest.warns(jr.FitWarning, match="This concerns data sets 'constant', 'flat', 'sparse'"):
        return jr.NLS(jr.curves.hill).fit_many(screen, by="compound")


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def test_constant_test_counts_all_parameters_whatever_the_status(fits, screen):
    table = fits.summary(2).to_frame()
    assert list(table) == [*fits.params, "status", "r2", "residual_sd", "pvalue_constant"]
    assert table["status"]["flat"] == "unbounded"
    for key in ("$hit$", "weak", "flat"):
        total = 12 * screen.query("compound == @key")["y"].var(ddof=0)
        statistic = (total - fits.deviance[key]) / 3 / (fits.deviance[key] / 8)
        assert_allclose(table["pvalue_constant"][key], stats.f.sf(statistic, 3, 8), rtol=1e-6)
    assert table["pvalue_constant"]["constant"] == 1
    assert table.loc["sparse"].drop("status").isna().all()


def test_robust_constant_test_minimizes_the_loss_of_the_constant():
    x, y = np.linspace(0, 3, 20), np.random.default_rng(0).normal(size=(2, 20))
    y[:, 7] += 50
    model = jr.NLS(lambda x, a, b: a + b * x, start=[0, 0], loss="huber", loss_scale=1.0)
    fits = model.fit_many(x=x, y=y)
    drop = 2 * minimize_scalar(lambda mean: huber(1, y[0] - mean).sum()).fun - fits.deviance[0]
    expected = stats.f.sf(drop / fits.dispersion[0], 1, 18)
    assert_allclose(fits.summary().to_frame()["pvalue_constant"][0], expected, rtol=1e-6)


def test_summary_prints_the_first_rows_and_counts_all(fits):
    text = fits.summary(2)
    assert "5 data sets of 2 to 12 observations: 2 converged" in text
    assert "The first 2 of 5 rows" in text
    assert "constant " in text
    assert "weak" not in text
    with pytest.raises(jr.InputError, match="max_rows"):
        fits.summary(0)


def test_unbounded_member_matches_its_single_fit_and_is_named(fits):
    with pytest.warns(jr.FitWarning, match=r"^In data set 'flat': The fit is unbounded"):
        fit = fits["flat"]
    for name in ("r2", "aic", "df_resid", "df_test"):
        assert_allclose(getattr(fits, name)["flat"], getattr(fit, name), rtol=1e-4)
    assert_allclose(fits.cov.loc["flat"], fit.cov, rtol=1e-3, atol=1e-6)
    with pytest.warns(jr.FitWarning, match=r"^In data set '\$hit\$': Of 20 replicates"):
        fits["$hit$"].bootstrap(20, seed=1)
    with pytest.raises(jr.FitError, match=r"^In data set 'sparse': There are too few rows"):
        fits["sparse"]


def test_row_values_align_with_the_table(fits, screen):
    total = (fits.fitted + fits.residuals()).droplevel("compound").reindex(screen.index)
    assert_allclose(total, screen["y"].where(screen["compound"] != "sparse"))
    assert fits.predict(x=[1, 10]).isna().all(axis=1).tolist() == [k == "sparse" for k in fits]


def test_members_survive_pickling_and_explain_what_is_missing(fits):
    assert pickle.loads(pickle.dumps(fits)).aic.equals(fits.aic)
    with pytest.raises(jr.InputError, match=r"Use fits\[key\].anova"):
        fits.anova()
    with pytest.raises(jr.InputError, match=r"Use fits\[key\].predict"):
        jr.Loess("y ~ x").fit_many(x=DOSES, y=np.sin([DOSES, 2 * DOSES])).predict(x=[1])


def test_large_batch_spans_chunks_and_rejects_edited_data():
    x, y = np.linspace(0, 1, 16), np.random.default_rng(0).normal(size=(9000, 16))
    fits = jr.OLS("y ~ x").fit_many(x=x, y=y)
    assert_allclose(fits.r2, stats.pearsonr(y, x[None], axis=1).statistic ** 2, atol=1e-12)
    small = jr.OLS("y ~ x").fit_many(x=x, y=y[:2])
    expected, y[0, 0] = y[:2].copy(), 5
    assert_allclose(small.fitted + small.residuals(), expected)
    for compute in (fits.residuals, fits.summary):
        with pytest.raises(jr.InputError, match="changed in place"):
            compute()


def test_members_agree_with_closed_forms_in_each_tier(each_tier):
    x, y = np.linspace(0, 1, 8), np.random.default_rng(0).uniform(1, 2, (3, 8))
    fits, line = jr.OLS("log(y) ~ x").fit_many(x=x, y=y), stats.linregress(x, np.log(y[2]))
    assert_allclose(fits.r2[2], line.rvalue**2)
    assert_allclose(fits.cov.loc[(2, "x"), "x"], line.stderr**2)
    factor = np.mean(y[2] / np.exp(line.intercept + line.slope * x))
    means = fits.predict(x=[0.0], retransform="smearing")
    assert_allclose(means[2], factor * np.exp(line.intercept))


def test_grid_draws_the_chosen_data_sets_with_their_curves_and_statuses(fits):
    axes = fits.plot.grid(["sparse", "$hit$", "flat"], label="first")
    assert [ax.get_title() for ax in axes] == ["sparse", r"\$hit\$", "flat"]
    statuses = [[text.get_text() for text in ax.texts] for ax in axes]
    assert statuses == [["first: too_few_rows"], [], ["first: unbounded"]]
    assert axes[1].get_xscale() == "log"
    x, y = axes[1].lines[0].get_data()
    assert_allclose(y, fits.predict(x=x).loc["$hit$"])
    assert len(axes[0].collections[-1].get_offsets()) == 2
    fits.plot.grid("weak", ax=axes[1])
    fits.plot.grid(fits.status == "unbounded", ax=axes[2], color="red", level=None)
    assert len({line.get_color() for line in axes[1].lines}) == 2
    assert axes[2].lines[1].get_color() == "red"
    with pytest.raises(jr.InputError, match="no data set with the key 'absent'"):
        fits.plot.grid(["absent"])


def test_params_plot_draws_the_intervals_in_the_chosen_order(fits):
    ax = fits.plot.params("top", ["$hit$", "weak"], sort="top", level=0.9)
    assert [label.get_text() for label in ax.get_yticklabels()] == ["weak", r"\$hit\$"]
    expected = fits.confint(0.9, params="top").loc[["weak", "$hit$"]]
    assert_allclose(np.array(ax.collections[0].get_segments())[..., 0], expected)
