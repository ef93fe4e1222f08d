"""Influence and checks of assumptions. Figures are from R 4.2, by the calls beside them."""

import tracemalloc

import numpy as np
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import optimize, stats

import jaxreg as jr
from jaxreg.inference import residual_tests


def test_one_step_influence_of_a_glm(births):
    row = births.influence().iloc[12]
    # hatvalues, rstandard, rstudent, cooks.distance, dffits; dfbeta and dfbetas; car::vif
    assert_allclose(row[:5], [0.0974482419, -1.85752398, -1.87576681, 0.063999616, -0.574321945])
    assert_allclose(row[["dfbeta[lwt]", "dfbetas[lwt]"]], [0.00206284735, 0.282696156])
    assert_allclose(births.vif(), [1.03827972, 1.26736319, 1.47630318, 1.31898378, 1.13919412])


def test_leaving_out_rows_matches_refits_by_scipy(enzyme, read_table):
    x, y = read_table("puromycin").to_numpy().T

    def mean(x, Vm, K):
        return Vm * x / (K + x)

    def refit(row_mask):
        return optimize.curve_fit(
            mean, x[row_mask], y[row_mask], enzyme.params, xtol=1e-14, ftol=1e-14
        )[0]

    refits = np.array([refit(np.arange(12) != row) for row in range(12)])
    changes, exact = enzyme.params.to_numpy() - refits, enzyme.influence(exact=True)
    assert_allclose(exact[["dfbeta[Vm]", "dfbeta[K]"]], changes, rtol=1e-3)
    distances = np.sum(changes @ np.linalg.inv(enzyme.cov) * changes, axis=1) / 2
    assert_allclose(exact["cooks_distance"], distances, rtol=1e-3)
    assert_allclose(enzyme.cross_validate(None).press, np.sum((y - mean(x, *refits.T)) ** 2), 1e-6)
    folds = np.arange(12) % 3
    expected = [mean(x[row], *refit(folds != folds[row])) for row in range(12)]
    assert_allclose(enzyme.cross_validate(folds).predictions, expected, rtol=1e-6)
    assert_allclose(enzyme.cross_validate(12, seed=1).rmse, enzyme.cross_validate(None).rmse)


def test_frequencies_equal_repeated_rows(enzyme, read_table):
    table = read_table("puromycin").assign(n=[1, 3, 0, 2, 1, 1, 4, 1, 2, 1, 1, 2])
    weighted = jr.NLS(
        enzyme.model.mean.signature.function,
        y="rate",
        start={"Vm": 200, "K": 0.05},
        frequencies="n",
    ).fit(table)
    repeated = enzyme.model.fit(table.loc[table.index.repeat(table["n"])])
    for measure in (
        lambda fit: fit.influence(exact=True).groupby(level=0).first().drop(2, errors="ignore"),
        lambda fit: fit.confint(method="profile"),
        lambda fit: fit.slopes(),
        lambda fit: fit.curvature().table,
        lambda fit: [fit.press, fit.cross_validate(None).press, fit.condition_number()],
        lambda fit: [
            fit.lack_of_fit().pvalue,
            fit.lack_of_fit(3).pvalue,
            fit.breusch_pagan().pvalue,
        ],
    ):
        assert_allclose(measure(weighted), measure(repeated), rtol=1e-5)


def test_influence_memory_is_linear_in_the_row_count():
    x, noise = np.random.default_rng(0).standard_normal((2, 200_000))
    fit = jr.OLS("y ~ x").fit(x=x, y=x + noise)
    tracemalloc.start()
    table = fit.influence()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5 * table.to_numpy().nbytes
    assert_allclose(table["leverage"], (1 + stats.zscore(x) ** 2) / len(x))


def test_residual_tests_match_lmtest(jobs, firms, monkeypatch):
    test = jobs.breusch_pagan()  # bptest(m), and bptest(m, ~ women)
    assert_allclose([test.statistic, test.df, test.pvalue], [10.6914867, 6, 0.0983923669])
    assert_allclose(jobs.breusch_pagan("women").statistic, 6.0914967)
    test = jobs.durbin_watson()  # dwtest(m, iterations = 1000)
    assert_allclose([test.statistic, test.pvalue], [2.01573217, 0.436193956], rtol=1e-6)
    monkeypatch.setattr(residual_tests, "_MAX_EXACT_ROWS", 0)  # dwtest(m, exact = FALSE)
    assert_allclose(firms.durbin_watson().pvalue, 2.06269264e-35, rtol=1e-6)


def test_lack_of_fit_is_the_pure_error_test(read_table, enzyme):
    cars = read_table("cars")
    fit, line = jr.OLS("dist ~ speed").fit(cars), smf.ols("dist ~ speed", cars).fit()
    for bins, formula in ((None, "C(speed)"), (2, "speed + I(speed > 15)")):
        expected = smf.ols(f"dist ~ {formula}", cars).fit().compare_f_test(line)
        test = fit.lack_of_fit(bins)
        assert_allclose([test.statistic, test.pvalue, test.df], expected)
    pure = smf.ols("rate ~ C(conc)", read_table("puromycin")).fit().ssr
    assert_allclose(enzyme.lack_of_fit().statistic, (enzyme.deviance - pure) / 4 / (pure / 6))
    assert_allclose(fit.condition_number(scaled=False), line.condition_number)


@pytest.mark.filterwarnings("ignore:The Identity link")
def test_overdispersion_and_limits_for_counts(read_table):
    table = read_table("warpbreaks")
    fit = jr.GLM("breaks ~ wool + tension", "poisson", "identity").fit(table)
    family = sm.families.Poisson(sm.families.links.Identity())
    reference_fit = smf.glm("breaks ~ wool + tension", table, family=family).fit(tol=1e-13)
    assert_allclose(
        fit.overdispersion().pvalue, stats.chi2.sf(reference_fit.pearson_chi2, 50), rtol=1e-4
    )
    mean, rng = reference_fit.get_prediction(table[:1]), np.random.default_rng(0)
    draws = rng.poisson(rng.normal(mean.predicted, mean.se, 200_000))
    limits = fit.predict_interval(table[:1], "prediction")[["lower", "upper"]]
    assert_allclose(limits, [np.quantile(draws, [0.025, 0.975])], atol=1)


def test_curvature_matches_mass_and_closed_forms(enzyme, read_table):
    result = enzyme.curvature()  # MASS::rms.curv
    assert_allclose([result.parameter_effects, result.intrinsic], [0.212100936, 0.0920051487], 1e-6)
    x, (Vm, K), cov = (
        read_table("puromycin")["conc"].to_numpy(),
        enzyme.params,
        enzyme.cov.to_numpy(),
    )
    mixed = -x / (K + x) ** 2
    jacobian = np.column_stack([x / (K + x), Vm * mixed])
    hessians = np.array([[0 * x, mixed], [mixed, 2 * Vm * x / (K + x) ** 3]])
    bias = -cov @ jacobian.T @ np.einsum("ab,abi->i", cov, hessians) / 2 / enzyme.dispersion
    third = -3 * np.einsum("ja,jb,jc,ia,bci->j", cov, cov, cov, jacobian, hessians)
    assert_allclose(result.table["bias"], bias)
    assert_allclose(result.table["skewness"], third / enzyme.dispersion / enzyme.stderr**3)
    assert "intrinsic 0.0920" in repr(result)


def test_components_replace_collinear_columns(read_table):
    table, names = read_table("swiss"), ["Agriculture", "Examination", "Education", "Catholic"]
    standard = stats.zscore(table[names].to_numpy(), ddof=1)
    scores = standard @ np.linalg.svd(standard)[2][:2].T
    fit = jr.OLS(f"Fertility ~ pca({', '.join(names)}, k=2)").fit(table)
    expected = sm.OLS(table["Fertility"], sm.add_constant(scores)).fit()
    assert_allclose(np.abs(fit.params), np.abs(expected.params))
    assert_allclose(fit.predict(table[:3]), expected.fittedvalues[:3])
    fit = jr.OLS(f"Fertility ~ fa({', '.join(names)})").fit(table)
    scores = (fit.fitted[:3] - fit.params.iloc[0]) / fit.params.iloc[1]
    # factanal(x, 1, scores = "regression")
    assert_allclose(np.abs(scores), [0.166180789, 1.29655793, 1.42237576], rtol=1e-6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda fit: fit.overdispersion(), "Binary responses"),
        (lambda fit: fit.lack_of_fit(), "Give bins="),
        (lambda fit: fit.curvature(), "least squares"),
        (lambda fit: fit.cross_validate(1), "from 2 to the 189"),
        (lambda fit: fit.durbin_watson(order="race"), "one number in each row"),
        (lambda fit: fit.residuals("working"), "kind must be"),
    ],
)
def test_invalid_diagnostics_raise(call, message, births):
    with pytest.raises(jr.InputError, match=message):
        call(births)


def test_influence_computes_only_requested_columns(births):
    full, subset = births.influence(), births.influence(columns=["dfbetas", "leverage", "dfbetas"])
    assert list(subset) == [*(f"dfbetas[{name}]" for name in births.params.index), "leverage"]
    assert subset.equals(full[list(subset)])
    with pytest.raises(jr.InputError, match="columns must be 'leverage'"):
        births.influence(columns="cook")
