"""Replicates that are equal in exact arithmetic count as equal, whatever their rounding."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.stats import binom, hypergeom, norm

import jaxreg as jr
from jaxreg.resampling.intervals import IntervalInputs, compute_interval, compute_interval_pvalue


@pytest.mark.parametrize(("offset", "unit"), [(0, 1), (0.1, 0.3), (1e6, 1), (0, -1e-9)])
def test_bca_of_a_proportion_follows_the_exact_distribution(offset, unit):
    y = np.r_[np.ones(20), np.zeros(10)]
    boot = jr.OLS("y ~ 1").fit(y=offset + unit * y).bootstrap(19_999, seed=1)
    limits = np.sort((boot.confint(0.9, "bca").to_numpy()[0] - offset) / unit)
    bias = norm.ppf(binom.cdf(19, 30, 2 / 3) + binom.pmf(20, 30, 2 / 3) / 2)
    acceleration = np.sum((y - y.mean()) ** 3) / np.sum((y - y.mean()) ** 2) ** 1.5 / 6
    shifted = bias + norm.ppf([0.05, 0.95])
    tails = norm.cdf(bias + shifted / (1 - acceleration * shifted))
    assert_allclose(limits, binom.ppf(tails, 30, 2 / 3) / 30, atol=1e-8)


@pytest.mark.parametrize("method", ["percentile", "basic", "bca", "studentized"])
def test_rounding_changes_no_interval_or_pvalue(method):
    rng = np.random.default_rng(0)
    exact = rng.binomial(16, 0.75, (1, 999)) / 16
    results = []
    for noise in (0, 1e-15):
        replicates, errors = exact + noise * rng.normal(size=exact.shape), np.full((1, 999), 0.125)
        inputs = IntervalInputs(np.array([0.75]), replicates, np.zeros(1), errors[:, 0], errors)
        pvalue = compute_interval_pvalue(inputs, np.array([0.5625]), method)
        results.append([*compute_interval(inputs, 0.9, method)[:2], pvalue])
    assert_allclose(*results, atol=1e-12)


@pytest.mark.parametrize(("low", "high"), [(0, 1), (0.1, 0.7), (1 / 3, 17.3)])
def test_permutations_that_fit_exactly_are_tied(low, high):
    x = np.repeat([0, 1], 3)
    test = jr.OLS("y ~ x").fit(x=x, y=np.where(x, high, low)).permutation_test("x", 1999, seed=1)
    assert test.pvalue == pytest.approx(2 / 20, abs=0.02)


def test_likelihood_ratio_of_zero_ties_with_its_replicates():
    fit = jr.GLM("y ~ x", "binomial").fit(x=np.repeat([0, 1], 9), y=np.tile([1, 0, 0], 6))
    assert fit.permutation_test("x", 499, seed=1).pvalue == 1
    pvalue = fit.permutation_test("x", 1999, seed=1, alternative="greater").pvalue
    assert pvalue == pytest.approx(hypergeom.sf(2, 18, 6, 9), abs=0.03)
