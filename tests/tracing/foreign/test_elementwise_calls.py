"""Calls of an untraceable function with a parameter value for each row."""

import numpy as np
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import jaxreg as jr


def test_a_density_from_scipy_stats_needs_no_call_for_each_row():
    rng, call_sizes = np.random.default_rng(0), []
    age = rng.normal(size=300)
    y = rng.beta(8 * special.expit(age / 2), 8 * special.expit(-age / 2))

    def compute_log_density(y, mu, phi):
        call_sizes.append(np.size(y))
        return stats.beta.logpdf(y, mu * phi, (1 - mu) * phi)

    def compute_loss(p):
        return -compute_log_density(y, special.expit(p[0] + p[1] * age), p[2]).sum()

    options = {"formulas": {"mu": "age"}, "transforms": {"mu": "logit", "phi": "log"}}
    model = jr.MLE(compute_log_density, start={"mu": 0.5, "phi": 5}, **options)
    params = model.fit(y=y, age=age).params
    assert len(call_sizes) < 5000
    expected = optimize.minimize(compute_loss, [0, 0, 5], method="Nelder-Mead", tol=1e-9).x
    assert_allclose(params, expected, rtol=1e-5)


def test_a_function_that_reduces_its_parameters_does_not_mix_data_sets():
    def compute_mean(x, top, rate):
        return np.max(np.asarray(top)) * np.exp(-np.mean(np.asarray(rate)) * x)

    x, truth = np.linspace(0, 3, 10), np.linspace([2, 0.5], [4, 1.5], 16)
    y = truth[:, :1] * np.exp(-truth[:, 1:] * x) + 1e-7 * np.sin(9 * x)
    fits = jr.NLS(compute_mean, start=[3, 1]).fit_many(x=x, y=y)
    assert_allclose(fits.params, truth, rtol=1e-5)
