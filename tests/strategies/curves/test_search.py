"""Fits without start values, and curves with no regular optimum."""

import warnings

import jax.numpy as jnp
import numpy as np
import pytest
from scipy.optimize import curve_fit, minimize
from scipy.special import xlogy

import jaxreg as jr
from jaxreg.regression.guesses import START_RULES, Points

X = np.linspace(0, 10, 40)
NOISE = np.random.default_rng(0).standard_normal((200, 40))
LOGISTIC = jr.NLS(jr.curves.logistic4)
TRUTHS = {
    "exponential": {"a": 3, "b": -0.4},
    "geometric": {"a": 3, "b": 1.3},
    "power": {"a": 2, "b": 0.6},
    "asymptotic": {"asymptote": 5, "initial": 1, "rate": 0.5},
    "logistic3": {"top": 4, "mid": 6, "slope": -1.2},
    "logistic4": {"bottom": 1, "top": 4, "mid": 6, "slope": 1.2},
    "logistic5": {"bottom": 1, "top": 4, "mid": 6, "slope": 1.2, "asymmetry": 0.6},
    "hill": {"bottom": 4, "top": 1, "ec50": 3, "slope": 2},
    "michaelis_menten": {"vmax": 5, "km": 2},
    "gompertz": {"top": 5, "mid": 4, "slope": 0.8},
    "weibull": {"bottom": 1, "top": 5, "scale": 4, "shape": 2},
    "biexponential": {"a1": 2, "rate1": 0.2, "a2": 3, "rate2": 2},
    "gaussian_peak": {"height": 3, "centre": 7, "width": 0.6},
    "lorentzian_peak": {"height": 3, "centre": 7, "width": 0.6},
    "voigt_peak": {"height": 3, "centre": 7, "width": 0.6, "lorentzian_width": 0.4},
    "pseudo_voigt_peak": {"height": 3, "centre": 7, "width": 0.6, "fraction": 0.4},
    "damped_sine": {"amplitude": 2, "frequency": 0.4, "phase": 1, "rate": 0.2},
    "emax": {"baseline": 1, "emax": 5, "ec50": 2},
    "oral_dose": {"scale": 8, "ke": 0.2, "ka": 1.5},
}
NEED_NO_RULE = {"line", "sum_components"}  # a line is solved for, and a sum uses its components'


@pytest.mark.parametrize("name", sorted(set(jr.curves.__all__) - NEED_NO_RULE))
def test_each_curve_guesses_near_its_truth(name):
    curve, truth = getattr(jr.curves, name), TRUTHS[name]
    guess = START_RULES[curve](Points(X, np.asarray(curve(X, **truth)), np.ones(40)))
    assert all(1 / 3.5 < value / truth[parameter] < 3.5 for parameter, value in guess.items())


@pytest.mark.parametrize(
    "name",
    ["hill", *(pytest.param(n, marks=pytest.mark.slow) for n in ("logistic4", "biexponential"))],
)
def test_curves_need_no_start(name):
    curve, truth = getattr(jr.curves, name), TRUTHS[name]
    y = np.asarray(curve(X, **truth)) + 0.02 * NOISE[0]
    fit = jr.NLS(curve).fit(x=X, y=y)
    np.testing.assert_allclose(
        fit.params, curve_fit(curve, X, y, list(truth.values()))[0], rtol=1e-5
    )
    assert "found by a search" in fit.summary()


@pytest.mark.slow
def test_a_batch_keeps_its_labels_and_reports_each_status():
    ys = np.asarray(jr.curves.logistic4(X, 4, 1, 5, 1.5)) + 0.1 * NOISE
    ys[0] = (X > 5) + 0.01 * np.where(X > 5, 1, -1) * (np.abs(X - 5) < 0.3)  # a step
    ys[1] = np.exp(X / 3) + np.exp(X) / 1e4  # no plateau
    ys[2] = 2.0
    with warnings.catch_warnings(action="ignore", category=jr.FitWarning):
        fits = LOGISTIC.fit_many(x=X, y=ys)
        single_fits = [LOGISTIC.fit(x=X, y=y) for y in ys[:20]]
    assert fits.status[:3].tolist() == ["unbounded", "unbounded", "unidentified"]
    assert (fits.status[3:] == "converged").all()
    assert (fits.params.loc[3:, "slope"] > 0).all()
    assert fits.status[:20].tolist() == [fit.status for fit in single_fits]
    np.testing.assert_allclose(
        fits.params[3:20], [fit.params for fit in single_fits[3:]], atol=1e-7
    )


def test_a_step_is_unbounded_with_the_limiting_fit():
    y = (X > 5) + 0.01 * np.where(X > 5, 1, -1) * (np.abs(X - 5) < 0.3)
    with pytest.warns(jr.FitWarning, match="diverge: .*slope"):
        fit = LOGISTIC.fit(x=X, y=y)
    limit = np.where(X > 5, y[X > 5].mean(), y[X < 5].mean())
    np.testing.assert_allclose(fit.fitted, limit, atol=1e-6)
    assert fit.deviance == pytest.approx(np.sum((y - limit) ** 2), rel=1e-4)
    assert np.isnan(fit.stderr["slope"])


def test_a_start_on_a_plateau_leads_to_a_search():
    y = np.asarray(jr.curves.logistic4(X, 1, 4, 6, 1.2)) + 0.02 * NOISE[0]
    fit = LOGISTIC.fit(x=X, y=y, start={"bottom": 0, "top": 1, "mid": 500, "slope": 9})
    np.testing.assert_allclose(fit.params, LOGISTIC.fit(x=X, y=y).params, rtol=1e-7)


@pytest.mark.slow
def test_a_wave_gets_its_lowest_frequency_and_phase():
    model = jr.NLS(lambda x, height, omega, phase: height * jnp.sin(omega * x + phase))
    fits = model.fit_many(x=X, y=2 * np.sin(2.9 * X + 1) + NOISE[:10] / 5)
    np.testing.assert_allclose(fits.params, [[2, 2.9, 1]] * 10, atol=0.25)


@pytest.mark.slow
def test_growth_over_calendar_years_where_squares_underflow():
    model, y = jr.NLS(jr.curves.exponential, cov="HC1"), np.exp(X / 4) * (1 + NOISE[0] / 50)
    plain, shifted = model.fit(x=X, y=y), model.fit(x=X + 2000, y=y)
    assert 0 < shifted.stderr["a"] < 1e-200
    for attribute in ("params", "stderr"):
        assert getattr(shifted, attribute)["b"] == pytest.approx(
            getattr(plain, attribute)["b"], rel=1e-6
        )


def test_a_line_has_no_plateau():
    with pytest.warns(jr.FitWarning, match="unbounded"):
        fit = LOGISTIC.fit(x=X, y=2 * X + 1)
    np.testing.assert_allclose(fit.fitted, 2 * X + 1, atol=1e-5)


@pytest.mark.slow
def test_a_background_count_that_leaves_the_last_mean_at_zero():
    def compute_mean(x, a, k, c):
        return a * jnp.exp(-k * x) + c

    def compute_loss(params):
        means = params[0] * (np.exp(-params[1] * X) - np.exp(-params[1] * 10))
        return np.sum(means - xlogy(y, means))

    y = np.random.default_rng(2).poisson(20 * np.exp(-X))
    with pytest.warns(jr.FitWarning, match="mean is 0 in .*row 39"):
        fit = jr.GLM(compute_mean, "poisson", start=[20, 1, 0.1]).fit(x=X, y=y)
    expected = minimize(compute_loss, [20, 1], method="Nelder-Mead", options={"xatol": 1e-9}).x
    np.testing.assert_allclose(fit.params[:2], expected, rtol=1e-5)


@pytest.mark.slow
def test_spots_on_a_background_near_zero_need_no_search(monkeypatch):
    def compute_spot(row, column, photons, row0, column0, width, background):
        squares = (row - row0) ** 2 + (column - column0) ** 2
        return background + photons * jnp.exp(-squares / (2 * width**2))

    monkeypatch.setattr("jaxreg.strategies.curves.multistart.search_starts", None)
    row, column = np.indices((11, 11)).reshape(2, -1)
    y = np.random.default_rng(0).poisson(
        compute_spot(row, column, 55, 4.6, 5.3, 1.2, 0.01), (10, 121)
    )
    options = {"x": ["row", "column"], "start": [40, 5, 5, 1.5, 1]}
    with pytest.warns(jr.FitWarning, match="boundary"):
        free, bounded = (
            jr.GLM(compute_spot, "poisson", bounds=bounds, **options).fit_many(
                row=row, column=column, y=y
            )
            for bounds in (None, {"background": (0, None)})
        )
    assert free.status.tolist() == bounded.status.tolist()
    np.testing.assert_allclose(free.params, bounded.params, rtol=1e-4, atol=1e-5)
