"""`estimate` is `fit` as a pure function."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreg as jr

RNG = np.random.default_rng(2)
DOSE = np.tile([0, 0.1, 0.3, 1, 3, 10], 3)
RESPONSES = 5 * DOSE**1.5 / (1 + DOSE**1.5) + 0.2 * RNG.standard_normal((3, 18))


def hill(dose, top, ec50, slope):
    return top / (1 + (ec50 / dose) ** slope)


@pytest.mark.slow
def test_gradients_match_finite_differences_of_refits():
    model = jr.NLS(hill, start={"top": 4, "ec50": 2, "slope": 1})

    def estimate_ec50(y):
        return model.estimate(dose=DOSE, y=y).params["ec50"]

    values, gradients = jax.jit(jax.vmap(jax.value_and_grad(estimate_ec50)))(RESPONSES)
    for y, value, gradient in zip(RESPONSES, values, np.asarray(gradients), strict=True):
        step = 1e-4 * RNG.standard_normal(18)
        centre, up, down = (model.fit(dose=DOSE, y=y + k * step).params["ec50"] for k in (0, 1, -1))
        assert value == pytest.approx(centre, rel=1e-8)
        assert gradient @ step == pytest.approx((up - down) / 2, rel=1e-4)


@pytest.mark.slow
def test_the_gradient_in_a_predictor_includes_a_robust_scale():
    model, dose = jr.NLS(lambda x, a, b: a * x / (b + x), start=[4, 1], loss="huber"), DOSE + 0.01
    y, step = RESPONSES[0] + (DOSE == 1), 1e-6 * RNG.standard_normal(18)
    gradient = jax.jit(jax.grad(lambda x: model.estimate(x=x, y=y).params["b"]))(dose)
    up, down = (model.fit(x=dose + k * step, y=y).params["b"] for k in (1, -1))
    assert np.asarray(gradient) @ step == pytest.approx((up - down) / 2, rel=2e-3)


def test_statuses_and_errors_under_vmap():
    model, x = jr.GLM("y ~ x", "binomial", cov="HC1"), np.arange(12.0)
    ys = np.array([[0, 0, 1, 0, 0, 1, 0, 1, 1, np.nan, 1, 1], x > 5, x])
    estimates = jax.jit(jax.vmap(lambda y: model.estimate(x=x, y=y)))(ys)
    statuses = [jr.Estimate.STATUSES[code] for code in estimates.status.tolist()]
    assert statuses == ["converged", "separated", "non_finite"]
    fit, slopes = model.fit(x=x, y=ys[0]), np.array([estimates.params["x"], estimates.stderr["x"]])
    np.testing.assert_allclose(slopes[:, 0], [fit.params["x"], fit.stderr["x"]], rtol=1e-8)
    assert np.isnan(slopes[:, 1:]).all()


def test_a_traced_factor_needs_its_levels():
    with pytest.raises(jr.InputError, match="levels="):
        jax.jit(lambda g: jr.OLS("y ~ factor(g)").estimate(g=g, y=DOSE))(np.arange(18) % 2)


@pytest.mark.slow
def test_statuses_agree_with_fit_at_zero_and_at_infinity():
    def decay(x, height, rate, root):
        return height * jnp.exp(-rate * x) + root * x

    x, noise = np.linspace(0, 4, 9), np.random.default_rng(0).normal(0, 0.05, 9)
    model = jr.NLS(decay, start=[1, 1, 0.1])
    ys = np.stack([2 * np.exp(-x), 2 * np.exp(-x) + noise, np.r_[2, -0.2, noise[2:]], 0 * x])
    estimates = jax.vmap(lambda y: model.estimate(x=x, y=y))(ys)
    with pytest.warns(jr.FitWarning):
        fits = model.fit_many(x=x, y=ys)
    assert fits.status[:3].tolist() == ["converged", "converged", "unbounded"]
    assert [jr.Estimate.STATUSES[code] for code in estimates.status] == fits.status.tolist()
    np.testing.assert_allclose(estimates.params["rate"][:2], fits.params["rate"][:2], rtol=1e-6)


@pytest.mark.slow
def test_zero_variance_of_an_integrated_likelihood_is_a_finite_optimum():
    nodes, weights = np.polynomial.hermite_e.hermegauss(7)

    def compute_log_density(y, x, a, b, sd):
        eta = (a + b * x)[:, :, None] + sd * nodes
        terms = jnp.sum(y[:, :, None] * eta - jax.nn.softplus(eta), 1)
        return jax.nn.logsumexp(terms, 1, b=weights)

    rng = np.random.default_rng(0)
    x = rng.normal(size=(8, 10))
    y = 1.0 * (rng.logistic(size=(8, 10)) < 0.5 * x)
    estimate = jr.MLE(compute_log_density, start=[0, 0.5, 0.5]).estimate(x=x, y=y)
    expected = jr.GLM("y ~ x", "binomial").fit(x=x.ravel(), y=y.ravel()).params
    np.testing.assert_allclose(list(estimate.params.values()), [*expected, 0], atol=1e-7)
