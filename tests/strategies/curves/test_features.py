"""Features that a sample of the rows would miss, without start values."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import norm
from numpy.testing import assert_allclose
from scipy.optimize import curve_fit

import jaxreg as jr
from jaxreg.curves import gaussian_peak

pytestmark = pytest.mark.slow

X = np.linspace(0, 1000, 20_000)
NOISE = np.random.default_rng(2).normal(0, 0.3, (3, X.size))
BROAD = np.asarray(gaussian_peak(X, 0.5, 200, 10))


def compute_lorentzian(x, area, centre, width, baseline):
    return baseline + area * width / (jnp.pi * ((x - centre) ** 2 + width**2))


def test_narrow_dominant_peak():
    order = np.random.default_rng(0).permutation(X.size)
    y = gaussian_peak(X, 30, 613.7, 0.15) + BROAD + NOISE[0]
    fit = jr.NLS(gaussian_peak).fit(x=X[order], y=y[order])
    assert_allclose(fit.params, curve_fit(gaussian_peak, X, y, [30, 613.7, 0.15])[0], rtol=1e-5)


def test_narrow_peaks_in_a_batch():
    centres = np.array([411.2, 777.7, 33.3])
    fits = jr.NLS(compute_lorentzian).fit_many(
        x=X, y=compute_lorentzian(X, -9, centres[:, None], 0.1, 2) + BROAD + NOISE
    )
    assert_allclose(fits.params["centre"], centres, atol=0.01)


def test_two_narrow_peaks_in_si_units():
    def add_peaks(x, height1, centre1, width1, height2, centre2, width2):
        return gaussian_peak(x, height1, centre1, width1) + gaussian_peak(
            x, height2, centre2, width2
        )

    x, truth = np.linspace(5e-7, 6e-7, 30_000), [9, 5.31e-7, 2e-11, 5, 5.77e-7, 3e-11]
    y = add_peaks(x, *truth) + np.random.default_rng(0).normal(0, 0.3, x.size)
    assert_allclose(jr.NLS(add_peaks).fit(x=x, y=y).params, truth, rtol=0.06)


def test_small_spot_in_an_image():
    def compute_spot(row, column, height, row0, column0, width, baseline):
        return baseline + height * jnp.exp(
            -((row - row0) ** 2 + (column - column0) ** 2) / (2 * width**2)
        )

    row, column = np.indices((150, 150)).reshape(2, -1)
    truth = [200, 101.3, 37.8, 1.2, 10]
    y = np.random.default_rng(0).poisson(compute_spot(row, column, *truth))
    fit = jr.GLM(compute_spot, "poisson", x=["row", "column"]).fit(row=row, column=column, y=y)
    assert_allclose(fit.params, truth, rtol=0.08)


def test_narrow_peak_in_a_likelihood():
    def compute_log_density(y, x, height, centre, width, sd):
        return norm.logpdf(y, gaussian_peak(x, height, centre, width), sd)

    y = gaussian_peak(X, 30, 777.7, 0.15) + BROAD + NOISE[1]
    params = jr.MLE(compute_log_density).fit(x=X, y=y).params
    assert_allclose(params[:3], curve_fit(gaussian_peak, X, y, [30, 777.7, 0.15])[0], rtol=1e-5)


def test_wave_with_thousands_of_cycles():
    model = jr.NLS(
        lambda x, height, period, phase: height * jnp.sin(2 * jnp.pi * x / period + phase)
    )
    fit = model.fit(x=X, y=np.sin(2 * np.pi * X / 0.317 + 1) + NOISE[0])
    assert_allclose(fit.params, [1, 0.317, 1], rtol=0.02)


def test_estimate_finds_a_narrow_peak():
    y = gaussian_peak(X, 30, 411.2, 0.15) + BROAD + NOISE[0]
    params = jr.NLS(gaussian_peak).estimate(x=X, y=y).params
    assert_allclose(list(params.values()), [30, 411.2, 0.15], rtol=0.01)
