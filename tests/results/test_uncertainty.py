"""Clustered and serial covariances. The figures are from R 4.2, by the calls beside them."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxreg as jr

FORMULA = "invest ~ value + capital"


def test_small_sample_corrections_match_club_sandwich(firms):
    fit = firms.with_cov("CR2", cluster="firm")  # coef_test(m, "CR2", cluster = firm)
    assert_allclose(fit.stderr, [22.8688249, 0.0166669574, 0.110706553])
    assert_allclose(fit.df_test, [7.22144501, 2.35348435, 2.88987154])
    assert_allclose(fit.delta(lambda value: 2 * value)["df"], 2.35348435)
    test = fit.test()  # Wald_test(m, constrain_zero(2:3), V)
    assert_allclose(
        [test.statistic, test.df_resid, test.pvalue], [23.5002317, 1.4179212, 0.081829416]
    )
    assert_allclose(fit.with_cov("CR3").stderr, [32.5080331, 0.0174927691, 0.153652429])
    assert "Satterthwaite" in fit.summary()


def test_weights_are_precisions(read_table):
    fit = jr.OLS(FORMULA, weights="w", cov="CR2", cluster="firm").fit(read_table("grunfeld"))
    # vcovCR(m, firm, "CR2", inverse_var = TRUE)
    assert_allclose(fit.stderr, [4.53165278, 0.0271961198, 0.0278565676])
    assert_allclose(fit.df_test, [2.06731971, 3.25220474, 2.77703327])


def test_cr3_is_the_jackknife_for_clusters_of_any_size(firms, read_table):
    table = read_table("grunfeld")
    labels = np.random.default_rng(0).geometric(0.08, len(table))
    design, y = np.column_stack([np.ones(220), table[["value", "capital"]]]), table["invest"]
    left_out = [np.linalg.lstsq(design[labels != g], y[labels != g])[0] for g in np.unique(labels)]
    changes = left_out - firms.params.to_numpy()
    assert_allclose(firms.with_cov("CR3", cluster=labels).cov, changes.T @ changes, rtol=1e-8)
    assert_allclose(firms.with_cov("CR2", cluster=np.arange(220)).cov, firms.with_cov("HC2").cov)


def test_cluster_dummy_has_no_standard_error(read_table):
    with pytest.warns(jr.FitWarning, match="one cluster determines them"):
        fit = jr.OLS(FORMULA + " + firm", cov="CR2", cluster="firm").fit(read_table("grunfeld"))
    assert list(fit.stderr.dropna().index) == ["value", "capital"]
    assert_allclose(fit.stderr.dropna(), [0.0206283972, 0.0826873597])
    assert_allclose(fit.df_test.dropna(), [1.8144834, 1.8007447])


def test_two_way_and_serial_errors_match_sandwich(firms):
    fit = firms.with_cov("CR1", cluster=["firm", "year"])  # vcovCL(m, ~ firm + year)
    assert_allclose(fit.stderr, [17.4239918, 0.0166764707, 0.0800812067])
    assert fit.df_test == 10
    # NeweyWest(m, lag = 4, prewhite = FALSE), and lag = 9
    assert_allclose(firms.with_cov("HAC").stderr, [13.5275199, 0.0114446682, 0.0651541788])
    assert_allclose(firms.with_cov("HAC", lags=9).stderr, [14.0065701, 0.0129525141, 0.0680043619])
    assert_allclose(firms.with_cov("HAC", lags=0).cov, firms.with_cov("HC0").cov)


@pytest.mark.parametrize("options", [{"cov": "CR2", "cluster": "firm"}, {"cov": "HAC"}])
def test_batches_agree_with_single_fits(options, read_table):
    table = read_table("grunfeld").assign(late=lambda t: t["year"] > 1944)
    table.loc[[5, 90], "value"] = np.nan
    fits = jr.OLS("invest ~ value", **options).fit_many(table.iloc[:180], by="late")
    for key in fits:
        assert_allclose(fits.stderr.loc[key], fits[key].stderr, rtol=1e-6)


def test_cluster_column_is_aligned_with_complete_rows(read_table):
    table = read_table("grunfeld").copy()
    table.loc[[3, 50], "value"] = np.nan
    fit = jr.OLS(FORMULA).fit(table)
    expected = jr.OLS(FORMULA, cluster="firm").fit(table.dropna())
    assert_allclose(fit.with_cov("CR1", cluster="firm").stderr, expected.stderr)
    table.loc[7, "firm"] = None
    with pytest.raises(jr.InputError, match="'firm' has changed since the fit"):
        fit.with_cov("CR1", cluster="firm")
    with pytest.raises(jr.InputError, match="'firm' is missing in row 7"):
        jr.OLS(FORMULA).fit(table).with_cov("CR1", cluster="firm")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda fit: fit.with_cov("CR2"), "needs cluster="),
        (lambda fit: fit.with_cov("CR1", cluster="frim"), "Did you mean 'firm'"),
        (lambda fit: fit.with_cov("CR2", cluster=["firm", "year"]), "Two-way"),
        (lambda fit: fit.with_cov("HC1", cluster="firm"), "takes no cluster"),
        (lambda fit: fit.with_cov("HC1", lags=2), "requires cov='HAC'"),
        (lambda fit: fit.with_cov("HAC", lags=220), "below the 220 rows"),
        (lambda fit: fit.with_cov("HC1").confint(method="profile"), "requires cov='model'"),
        (lambda fit: jr.OLS(FORMULA, cov="HAC", frequencies="n"), "time order"),
        (lambda fit: jr.OLS(FORMULA, cluster=["firm", "year"]), "with_cov"),
    ],
)
def test_invalid_covariance_options_raise(call, message, firms):
    with pytest.raises(jr.InputError, match=message):
        call(firms)
