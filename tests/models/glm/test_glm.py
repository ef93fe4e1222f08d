"""Families and links, against statsmodels, SciPy and closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import statsmodels.api as sm
from scipy import optimize, special, stats

import jaxreg as jr

links, families = sm.families.links, sm.families
RNG = np.random.default_rng(5)
X = RNG.uniform(0, 1, 60)
DESIGN = sm.add_constant(X)
POSITIVE, COUNTS = RNG.gamma(8, (2 + 2 * X) / 8), 1.0 * RNG.negative_binomial(3, 3 / (7 + 6 * X))
TRIALS = RNG.integers(3, 12, 60)
PROPORTIONS, WEIGHTS = RNG.binomial(TRIALS, 0.3 + 0.3 * X) / TRIALS, RNG.uniform(0.5, 2, 60)


@pytest.mark.filterwarnings("ignore::statsmodels.tools.sm_exceptions.DomainWarning")
@pytest.mark.parametrize(
    ("family", "link", "reference_family", "y", "weights"),
    [
        ("gaussian", "log", families.Gaussian(links.Log()), POSITIVE, WEIGHTS),
        ("gaussian", "inverse", families.Gaussian(links.InversePower()), POSITIVE, WEIGHTS),
        ("poisson", "sqrt", families.Poisson(links.Sqrt()), COUNTS, WEIGHTS),
        ("gamma", "identity", families.Gamma(links.Identity()), POSITIVE, WEIGHTS),
        (
            "inverse_gaussian",
            "inverse",
            families.InverseGaussian(links.InversePower()),
            POSITIVE,
            WEIGHTS,
        ),
        ("binomial", "identity", families.Binomial(links.Identity()), PROPORTIONS, TRIALS),
        ("quasibinomial", "logit", families.Binomial(), PROPORTIONS, TRIALS),
    ],
)
def test_weighted_fits_match_statsmodels(family, link, reference_family, y, weights):
    fit = jr.GLM("y ~ x", family, link, weights="w").fit(x=X, y=y, w=weights)
    scale = "X2" if family == "quasibinomial" else None
    expected = sm.GLM(y, DESIGN, reference_family, var_weights=weights).fit(tol=1e-14, scale=scale)
    np.testing.assert_allclose(fit.params, expected.params, rtol=1e-6)
    np.testing.assert_allclose(fit.stderr, expected.bse, rtol=1e-6)
    np.testing.assert_allclose(fit.residuals("pearson"), expected.resid_pearson, atol=1e-6)
    np.testing.assert_allclose(fit.residuals("deviance"), expected.resid_deviance, atol=1e-6)
    assert fit.deviance == pytest.approx(expected.deviance)


@pytest.mark.slow
def test_a_function_gives_the_mean_or_with_a_link_the_predictor():
    formula = jr.GLM("y ~ x", "negative_binomial").fit(x=X, y=COUNTS)
    start = {"a": 1.0, "b": 0.0}
    for model in (
        jr.GLM(lambda x, a, b: jnp.exp(a + b * x), "negative_binomial", start=start),
        jr.GLM(lambda x, a, b: a + b * x, "negative_binomial", "log", start=start, solver="newton"),
    ):
        fit = model.fit(x=X, y=COUNTS)
        np.testing.assert_allclose(
            [*fit.params, *fit.stderr, fit.aic],
            [*formula.params, *formula.stderr, formula.aic],
            rtol=1e-7,
        )


def test_theta_maximizes_scipys_likelihood():
    fit = jr.GLM("y ~ x", "negative_binomial").fit(x=X, y=COUNTS)

    def compute_loglik(theta):
        return stats.nbinom.logpmf(COUNTS, theta, theta / (theta + fit.fitted)).sum()

    theta, mean = fit.theta, fit.fitted
    hessian_weights = special.polygamma(1, theta) - special.polygamma(1, theta + COUNTS) - 1 / theta
    information = np.sum(
        hessian_weights + 2 / (mean + theta) - (COUNTS + theta) / (mean + theta) ** 2
    )
    assert theta == pytest.approx(
        optimize.minimize_scalar(lambda t: -compute_loglik(t), (1, 5)).x, rel=1e-5
    )
    assert (fit.loglik, fit.theta_stderr) == pytest.approx(
        (compute_loglik(theta), information**-0.5)
    )


def test_a_given_theta_is_fixed():
    fit = jr.GLM("y ~ x", "negative_binomial", theta=2).fit(x=X, y=COUNTS)
    expected = sm.GLM(COUNTS, DESIGN, families.NegativeBinomial(alpha=0.5)).fit(tol=1e-14)
    np.testing.assert_allclose(
        [*fit.params, *fit.stderr, fit.aic],
        [*expected.params, *expected.bse, expected.aic],
        rtol=1e-6,
    )


def test_a_user_family_reads_its_current_closure():
    power = 1.5

    def deviance(y, mean):
        first = y ** (2 - power) / (1 - power) / (2 - power)
        return 2 * (
            first - y * mean ** (1 - power) / (1 - power) + mean ** (2 - power) / (2 - power)
        )

    family = jr.Family(
        "tweedie", lambda mean: mean**power, deviance, link="log", support=(0, np.inf)
    )
    model = jr.GLM("y ~ x", family)
    for power in (1.5, 1.2):
        fit, expected = (
            model.fit(x=X, y=COUNTS),
            sm.GLM(COUNTS, DESIGN, families.Tweedie(var_power=power)).fit(tol=1e-14),
        )
        np.testing.assert_allclose(
            [*fit.params, *fit.stderr], [*expected.params, *expected.bse], rtol=1e-6
        )
    assert np.isnan(fit.aic)


def test_a_users_density_and_sampler():
    family = jr.Family(
        "normal",
        lambda mean: 1,
        lambda y, mean: (y - mean) ** 2,
        log_density=lambda y, mean, dispersion: jax.scipy.stats.norm.logpdf(
            y, mean, dispersion**0.5
        ),
        sample=lambda key, mean, dispersion: mean + dispersion**0.5 * jax.random.normal(key),
    )
    fit, expected = jr.GLM("y ~ x", family).fit(x=X, y=POSITIVE), sm.OLS(POSITIVE, DESIGN).fit()
    assert fit.loglik == pytest.approx(expected.llf)
    np.testing.assert_allclose(fit.bootstrap(4000, "parametric", 1).stderr, expected.bse, rtol=0.05)


def test_a_users_link():
    cauchit = jr.Link(
        "cauchit",
        lambda mean: jnp.tan(jnp.pi * (mean - 0.5)),
        lambda eta: 0.5 + jnp.arctan(eta) / jnp.pi,
    )
    fit = jr.GLM("y ~ x", "binomial", cauchit, weights="w").fit(x=X, y=PROPORTIONS, w=TRIALS)
    expected = sm.GLM(
        PROPORTIONS, DESIGN, families.Binomial(links.Cauchy()), var_weights=TRIALS
    ).fit(tol=1e-14)
    np.testing.assert_allclose(
        [*fit.params, *fit.stderr], [*expected.params, *expected.bse], rtol=1e-6
    )


@pytest.mark.parametrize(
    ("x_unit", "y_unit"), [(1e12, 1e-12), (1e-12, 1e12), (1e12, 1e12), (1e-12, 1e-12)]
)
@pytest.mark.parametrize(
    ("family", "link", "power"), [("gamma", "identity", 1), ("gaussian", "inverse", -1)]
)
def test_units_and_row_order_do_not_matter(family, link, power, x_unit, y_unit):
    model, order = (
        jr.GLM("y ~ x", family, link, weights="w"),
        np.random.default_rng(1).permutation(60),
    )
    baseline = model.fit(x=X, y=POSITIVE, w=WEIGHTS)
    fit = model.fit(x=X[order] * x_unit, y=POSITIVE[order] * y_unit, w=WEIGHTS[order])
    units = y_unit**power / np.array([1, x_unit])
    np.testing.assert_allclose(
        [fit.params / units, fit.stderr / units], [baseline.params, baseline.stderr], rtol=1e-8
    )


def test_frequencies_equal_repeated_rows():
    repeats = np.arange(60) % 4
    weighted = jr.GLM("y ~ poly(x, 2)", "gamma", frequencies="f", cov="HC3").fit(
        x=X, y=POSITIVE, f=repeats
    )
    repeated = jr.GLM("y ~ poly(x, 2)", "gamma", cov="HC3").fit(
        x=X.repeat(repeats), y=POSITIVE.repeat(repeats)
    )
    for attribute in ("params", "stderr", "nobs", "deviance", "null_deviance", "dispersion", "bic"):
        np.testing.assert_allclose(
            getattr(weighted, attribute), getattr(repeated, attribute), rtol=1e-8
        )


@pytest.mark.parametrize(
    "solver", ["gauss_newton", "lbfgs", optax.adam(0.05)], ids=["gauss_newton", "lbfgs", "adam"]
)
def test_other_solvers_reach_the_same_fit(solver):
    fit, expected = (
        jr.GLM("y ~ x", "poisson", solver=solver).fit(x=X, y=COUNTS),
        sm.Poisson(COUNTS, DESIGN).fit(disp=0),
    )
    np.testing.assert_allclose(
        [*fit.params, *fit.stderr], [*expected.params, *expected.bse], rtol=1e-7
    )
    assert fit.history["objective"].iloc[-1] == pytest.approx(fit.deviance / 2)


@pytest.mark.slow
def test_an_optimizer_that_does_not_converge_is_an_error():
    with pytest.raises(jr.FitError, match="iteration limit") as caught:
        jr.GLM(
            lambda x, a, b: a + b * x, "poisson", "log", start=[0, 0], solver=optax.sgd(1e-9)
        ).fit(x=X, y=COUNTS)
    assert caught.value.status == "iteration_limit"
    assert caught.value.params.abs().max() < 1e-3


@pytest.mark.slow
def test_thousands_of_parameters_use_lbfgs():
    rng, groups = np.random.default_rng(0), np.arange(6000) % 1200
    y = rng.poisson(20, 6000)
    fit = jr.GLM(
        lambda g, level: level[g], "poisson", "log", start={"level": np.full(1200, 2.0)}
    ).fit(g=groups, y=y)
    totals = np.bincount(groups, y)
    assert fit.status == "converged"
    np.testing.assert_allclose(fit.params, np.log(totals / 5), rtol=1e-6)
    np.testing.assert_allclose(fit.stderr, totals**-0.5, rtol=1e-5)
