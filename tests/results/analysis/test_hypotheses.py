"""Tests and profiles. Expected values are from R 4.2, by the calls in the comments."""

import numpy as np
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import optimize, stats

import jaxreg as jr


def test_wald_tests_match_statsmodels(firms, read_table):
    reference_fit = smf.ols("invest ~ value + capital", read_table("grunfeld")).fit()
    expected = reference_fit.f_test("value = 0.1, capital = 0.2")
    for hypothesis in (
        {"value": 0.1, "capital": 0.2},
        lambda value, capital: [value - 0.1, capital - 0.2, value + capital - 0.3],
    ):
        test = firms.test(hypothesis)
        assert_allclose(
            [test.statistic, test.df, test.pvalue], [expected.fvalue, 2, expected.pvalue]
        )
    assert_allclose(firms.test({"value": 0.1, "capital": 0.2}, "lr").pvalue, expected.pvalue)
    one_sided = firms.t_test({"value": 0.1}, "greater").loc["value"]
    assert_allclose(one_sided["pvalue"], reference_fit.t_test("value = 0.1").pvalue / 2)
    assert_allclose(
        one_sided[["lower", "upper"]], [reference_fit.conf_int(0.1).loc["value", 0], np.inf]
    )
    total = firms.anova("total")
    assert_allclose(
        total["sum_sq"], [reference_fit.ess, reference_fit.ssr, reference_fit.centered_tss]
    )
    assert_allclose(firms.summary().to_frame()["stderr"], reference_fit.bse)


def test_delta_method_and_ratios(births, trees):
    (a, b), cov = births.params[["Intercept", "lwt"]], births.cov.iloc[[0, 2], [0, 2]]
    gradient = np.array([-1 / b, a / b**2])
    ed50 = births.delta(lambda p: {"ED50": -p["Intercept"] / p["lwt"]}).loc["ED50"]
    assert_allclose(ed50[["estimate", "stderr"]], [-a / b, (gradient @ cov @ gradient) ** 0.5])
    assert_allclose(births.ratios()[["lower", "upper"]], np.exp(births.confint()))
    assert_allclose(trees.ratios()["percent"], 100 * np.expm1(trees.params))


def test_analysis_of_deviance(births, jobs):
    # anova(m), drop1(m) and anova(m0, m, test = "Rao")
    sequential = [2.76003773, 4.78857002, 4.46275098, 8.08340292, 6.69972299]
    assert_allclose(births.anova()["deviance"], [*sequential, births.deviance])
    assert_allclose(births.anova().loc["race", "pvalue"], 0.107380627)
    dropped = [0.369904532, 7.3110632, 7.80682133, 7.87114686, 6.69972299]
    assert_allclose(births.anova("drop")["deviance"][:-1], dropped)
    assert_allclose(births.test("race", "lr").statistic, 7.80682133)
    assert_allclose(births.test("race", "score").statistic, 7.72349477)
    assert_allclose(births.test().statistic, sum(sequential))
    assert dict(jobs.anova("drop")["F"][:-1]) == pytest.approx(
        {"education": 25.6343598, "income:type": 10.6813762}
    )
    robust = jobs.with_cov("HC3")
    assert_allclose(robust.anova()["F"].iloc[-2], robust.test("income:type").statistic)


@pytest.mark.slow
def test_separated_coefficient_has_one_finite_limit():
    x = np.random.default_rng(0).standard_normal(40)
    g, y = 1.0 * (np.arange(40) < 8), 1.0 * ((np.arange(40) < 8) | (np.sin(9 * x) < x))
    with pytest.warns(jr.FitWarning, match="separated"):
        fit = jr.GLM("y ~ x + g", "binomial").fit(x=x, g=g, y=y)
    lower, upper = fit.confint(method="profile").loc["g"]
    restricted = sm.GLM(y, sm.add_constant(x), sm.families.Binomial(), offset=lower * g).fit(
        tol=1e-12
    )
    assert_allclose(
        [restricted.deviance - fit.deviance, upper], [stats.chi2.ppf(0.95, 1), np.inf], 1e-6
    )


def test_an_aliased_term_has_no_degrees_of_freedom(read_table):
    with pytest.warns(jr.FitWarning, match="aliased"):
        fit = jr.OLS("invest ~ value + I(2 * value)").fit(read_table("grunfeld"))
    assert list(fit.anova()["df"]) == [1, 0, 218]
    assert list(fit.vif()) == [np.inf, np.inf]
    assert_allclose(fit.slopes()["estimate"], fit.params["value"])
    assert_allclose(fit.slopes()["stderr"], fit.stderr["value"])
    assert np.isnan(fit.delta(lambda p: p[1] + p[2])["stderr"]).all()


def test_profile_limit_is_infinite_if_the_cutoff_is_not_reached(enzyme):
    conc = np.linspace(0.5, 6, 12)
    rate = 200 * conc / (20 + conc) + 2 * np.sin(7 * conc)
    fit = enzyme.model.fit(conc=conc, rate=rate, start={"Vm": 200, "K": 20})

    def compute_excess(K):
        squares = np.linalg.lstsq((conc / (K + conc))[:, None], rate)[1][0]
        return (squares - fit.deviance) / fit.dispersion - stats.t.ppf(0.99995, 10) ** 2

    assert compute_excess(1e12) < 0
    lower = optimize.brentq(compute_excess, 1, fit.params["K"])
    assert_allclose(fit.confint(0.9999, "profile", "K"), [[lower, np.inf]], rtol=1e-6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda fit: fit.test("Km"), "no parameter or term 'Km'"),
        (lambda fit: fit.test({"K": "one"}), "finite number"),
        (lambda fit: fit.test(lambda K: K, "lr"), "takes values"),
        (lambda fit: fit.t_test(alternative="larger"), "alternative must be"),
        (lambda fit: fit.anova("drop"), "no terms"),
        (lambda fit: fit.ratios(), "logit, log or cloglog"),
        (lambda fit: jr.select(fit.model, {}), "model with a formula"),
        (lambda fit: jr.select(jr.GLM("y ~ x", "quasipoisson"), {}), "no aic"),
        (lambda fit: jr.select(jr.OLS("y ~ x"), keep="z", x=[1, 2], y=[1, 2]), "keep names 'z'"),
        (lambda fit: jr.compare(fit), "two or more"),
    ],
)
def test_invalid_hypotheses_raise(call, message, enzyme):
    with pytest.raises(jr.InputError, match=message):
        call(enzyme)
