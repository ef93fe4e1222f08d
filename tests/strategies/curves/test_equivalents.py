"""Curves with several optima that fit equally well: exchanged rates, and aliases of a frequency."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import least_squares

import jaxreg as jr

pytestmark = pytest.mark.slow

HOURS = np.array([0.25, 0.5, 1, 2, 3.5, 5, 7, 9, 12, 24])
RNG = np.random.default_rng(0)
TRUTHS = RNG.lognormal(np.log([1.5, 0.08, 0.5]), [0.5, 0.2, 0.15], (30, 3))


def predict_from_rates(x, ka, ke, volume):
    return 4 * ka / (volume * (ka - ke)) * (jnp.exp(-ke * x) - jnp.exp(-ka * x))


def predict_from_clearance(x, clearance, volume, ka):
    return predict_from_rates(x, ka, clearance / volume, volume)


def predict_from_logs(x, log_ka, log_clearance, log_volume):
    return predict_from_clearance(x, jnp.exp(log_clearance), jnp.exp(log_volume), jnp.exp(log_ka))


CONCENTRATIONS = predict_from_rates(HOURS, *TRUTHS.T[..., None]) + RNG.normal(0, 0.15, (30, 10))


@pytest.mark.parametrize(
    ("function", "ratio"),
    [
        (predict_from_rates, "ka / ke"),
        (predict_from_clearance, "ka * volume / clearance"),
        (predict_from_logs, "exp(log_ka + log_volume - log_clearance)"),
    ],
)
def test_batch_and_single_fits_keep_to_one_branch(function, ratio):
    model = jr.NLS(function)
    fits = model.fit_many(x=HOURS, y=CONCENTRATIONS)
    assert (fits.params.eval(ratio) > 1).all()
    for index in (0, 7):
        assert_allclose(
            model.fit(x=HOURS, y=CONCENTRATIONS[index]).params, fits.params.loc[index], 1e-5
        )
    assert "equal optimum" in " ".join(str(fits).split())


def test_branch_where_the_volume_is_close_to_a_rate():
    volumes = 0.6 * (1 + np.array([-8, -3, 3, 8]) / 1000)
    y = np.vstack([CONCENTRATIONS[:4], predict_from_rates(HOURS, 0.6, 0.08, volumes[:, None])])
    y[4:] += 1e-4 * np.sin(9 * HOURS)
    params = jr.NLS(predict_from_rates).fit_many(x=HOURS, y=y).params
    assert_allclose(params["volume"][4:], volumes, rtol=1e-3)


def test_estimate_takes_the_branch_of_fit():
    model = jr.NLS(predict_from_clearance)
    params = jax.vmap(lambda y: model.estimate(x=HOURS, y=y).params)(CONCENTRATIONS[:6])
    expected = model.fit_many(x=HOURS, y=CONCENTRATIONS[:6]).params
    assert_allclose(np.transpose(list(params.values())), expected, rtol=1e-5)


def test_summary_gives_the_equal_optimum():
    fit = jr.NLS(predict_from_rates, start=[1, 0.1, 0.5]).fit(x=HOURS, y=CONCENTRATIONS[0])
    ka, ke, volume = fit.params
    assert_allclose(fit._solution.equal_optimum, [ke, ka, volume * ke / ka], rtol=1e-6)
    assert f"equal optimum exists, with ka = {ke:.4g}" in " ".join(str(fit.summary()).split())


def test_summary_omits_the_note_without_an_equal_optimum():
    def add_decays(x, fast, slow):
        return 3 * jnp.exp(-fast * x) + jnp.exp(-slow * x)

    fit = jr.NLS(add_decays).fit(x=HOURS, y=add_decays(HOURS, 1, 0.1) + 0.01 * np.sin(HOURS * 9))
    assert "equal optimum" not in str(fit.summary())


@pytest.mark.parametrize("start", [[0.05, 0.04, 0.5], [30, 0.02, 5], [5, 3, 0.01]])
def test_batch_from_a_poor_start_keeps_to_one_branch(start):
    fits = jr.NLS(predict_from_rates, start=start).fit_many(x=HOURS, y=CONCENTRATIONS)
    assert (fits.params["ka"] > fits.params["ke"]).nunique() == 1
    assert_allclose(fits[3].params, fits.params.loc[3], rtol=1e-5)


def predict_from_frequency(x, height, frequency, phase, tau):
    return height * jnp.exp(-x / tau) * jnp.cos(2 * jnp.pi * frequency * x + phase)


def predict_from_period(x, height, period, phase, tau):
    return predict_from_frequency(x, height, 1 / period, phase, tau)


@pytest.mark.parametrize(
    ("function", "name", "power", "offset"),
    [(predict_from_frequency, "frequency", 1, 0), (predict_from_period, "period", -1, 0.07e-6)],
)
def test_frequencies_in_si_units_lie_below_the_nyquist_limit(function, name, power, offset):
    rng, seconds = np.random.default_rng(1), offset + np.linspace(0, 20e-6, 101)
    truths = rng.uniform([0.3, 0.1e6, -3, 4e-6], [0.5, 2.2e6, 3, 15e-6], (8, 4))
    y = predict_from_frequency(seconds, *truths.T[..., None]) + rng.normal(0, 0.03, (8, 101))
    expected = [
        least_squares(
            lambda p, row=row: predict_from_frequency(seconds, *p) - row, truth, x_scale=abs(truth)
        ).x[1]
        for truth, row in zip(truths, y, strict=True)
    ]
    fits = jr.NLS(function).fit_many(x=seconds, y=y)
    assert_allclose(fits.params[name] ** power, expected, rtol=1e-4)
