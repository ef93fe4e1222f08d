"""The built-in curves: their values, their derivatives and their start values."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special

import jaxreg as jr
from jaxreg import curves


def compute_voigt(x, height, centre, width, lorentzian_width):
    widths = width, lorentzian_width
    return height * special.voigt_profile(x - centre, *widths) / special.voigt_profile(0, *widths)


def compute_pseudo_voigt(x, height, centre, width, fraction):
    z = (x - centre) / width
    return height * (fraction / (1 + z**2) + (1 - fraction) * 0.5 ** (z**2))


def compute_oral_dose(x, scale, ke, ka):
    return scale * ka * x * np.exp(-ke * x) * special.exprel((ke - ka) * x)


CASES = {
    "lorentzian_peak": (lambda x, h, c, w: h * w**2 / (w**2 + (x - c) ** 2), [-3, 7, 0.4]),
    "voigt_peak": (compute_voigt, [5, 4, 0.5, 0.3]),
    "pseudo_voigt_peak": (compute_pseudo_voigt, [5, 4, 0.7, 0.4]),
    "geometric": (lambda x, a, b: a * b**x, [3, 0.7]),
    "line": (lambda x, a, b: a + b * x, [2, -0.5]),
    "damped_sine": (
        lambda x, a, f, phase, k: a * np.exp(-k * x) * np.sin(2 * np.pi * f * x + phase),
        [3, 0.8, 1.0, 0.3],
    ),
    "emax": (lambda x, e0, emax, ec50: e0 + emax / (1 + ec50 / x), [2, -5, 1.5]),
    "oral_dose": (compute_oral_dose, [8, 0.25, 1.5]),
}


@pytest.mark.parametrize("name", CASES)
def test_a_default_fit_matches_scipy_started_at_the_truth(name):
    function, truth = CASES[name]
    x = np.linspace(0.05, 10, 60)
    y = function(x, *truth) + np.random.default_rng(0).normal(0, 0.03, len(x))
    expected, covariance = optimize.curve_fit(function, x, y, truth, xtol=1e-13, ftol=1e-13)
    fit = jr.NLS(getattr(curves, name)).fit(x=x, y=y)
    assert_allclose(fit.params, expected, rtol=1e-5)
    assert_allclose(fit.stderr, np.sqrt(covariance.diagonal()), rtol=1e-3)


def test_the_voigt_profile_and_its_derivatives_hold_from_gaussian_to_lorentzian():
    x = np.array([0, 0.3, 1, 4, 150, 290, 1e4])
    widths = np.array([[1, 0], [1, 1e-6], [1, 1], [0.006, 1], [0.004, 1], [1e-7, 1], [0, 1]])
    sigma, gamma = widths.T[:, :, None]

    def evaluate(sigma, gamma):
        return curves.voigt_peak(x, 1.0, 0.0, sigma, gamma)

    with jax.enable_x64(True):
        differentiate = jax.jit(lambda *point: jax.jvp(evaluate, point, (point[0], 0 * point[1])))
        values, slopes = differentiate(sigma, gamma)
    assert_allclose(values, compute_voigt(x, 1, 0, sigma, gamma), rtol=1e-7, atol=1e-13)
    above, below = (compute_voigt(x, 1, 0, sigma * (1 + h), gamma) for h in (1e-4, -1e-4))
    assert_allclose(slopes, (above - below) / 2e-4, rtol=1e-6, atol=1e-9)


@pytest.mark.parametrize("gap", [0, 1e-12, -1e-7, 1e-3, -0.2])
def test_oral_dose_is_accurate_at_equal_rates(gap):
    x = np.linspace(0, 12, 25)
    fit = jr.NLS(curves.oral_dose, fixed={"ke": 0.5, "ka": 0.5 + gap}).fit(x=x, y=x)
    expected = compute_oral_dose(x, fit.params["scale"], 0.5, 0.5 + gap)
    assert_allclose(fit.fitted, expected, rtol=1e-12)


def test_absorption_is_the_faster_rate_unless_a_start_says_otherwise():
    x = np.array([0.25, 0.5, 1, 2, 3, 4, 6, 8, 12, 24])
    y = compute_oral_dose(x, 40, 1.2, 0.2) + np.random.default_rng(1).normal(0, 0.05, (6, 10))
    params = jr.NLS(curves.oral_dose).fit_many(x=x, y=y).params
    assert_allclose(params[["ke", "ka"]], np.tile([0.2, 1.2], (6, 1)), rtol=0.1)
    flipped = jr.NLS(curves.oral_dose, start={"ke": 1, "ka": 0.1}).fit(x=x, y=y[0]).params
    assert_allclose(flipped[["ka", "ke"]], params.iloc[0][["ke", "ka"]], rtol=1e-5)


@pytest.mark.parametrize("zero_name", ["width", "lorentzian_width"])
def test_a_voigt_width_can_end_at_zero(zero_name):
    x = np.linspace(0, 10, 150)
    simpler = curves.lorentzian_peak if zero_name == "width" else curves.gaussian_peak
    mean = 2 / (1 + (x - 4) ** 2) if zero_name == "width" else 2 * np.exp(-2 * (x - 4) ** 2)
    y = mean - np.random.default_rng(0).normal(0, 0.03, len(x))
    with pytest.warns(jr.FitWarning, match=zero_name):
        fit = jr.NLS(curves.voigt_peak).fit(x=x, y=y)
    assert (fit.status, fit.params[zero_name]) == ("boundary", 0)
    assert_allclose(fit.params.drop(zero_name), jr.NLS(simpler).fit(x=x, y=y).params, rtol=1e-6)


def test_an_optimum_at_equal_rates_keeps_its_estimates():
    x = np.linspace(0, 10, 150)
    y = 5 * x * np.exp(-0.5 * x) + np.random.default_rng(0).normal(0, 0.03, len(x))
    (scale, rate), _ = optimize.curve_fit(
        lambda x, s, k: s * k * x * np.exp(-k * x), x, y, [9, 0.4]
    )
    with pytest.warns(jr.FitWarning, match="unidentified"):
        fit = jr.NLS(curves.oral_dose).fit(x=x, y=y)
    assert_allclose(fit.params, [scale, rate, rate], rtol=1e-4)
