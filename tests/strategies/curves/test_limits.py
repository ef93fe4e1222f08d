"""The parameters of curves without a finite optimum, against their analytic limits."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy import inf, nan
from numpy.testing import assert_allclose

import jaxreg as jr
from jaxreg import curves

pytestmark = pytest.mark.filterwarnings("ignore::jaxreg.FitWarning")

DOSES, X = np.geomspace(0.01, 100, 9), np.linspace(0, 10, 40)
NOISE = np.random.default_rng(0).normal(size=40)
CONVEX = DOSES + 0.001 * DOSES**2
SATURATION = jr.NLS(curves.michaelis_menten, bounds={"km": (0, None)})
HILL, LOGISTIC = jr.NLS(curves.hill), jr.NLS(curves.logistic4)
CASES = {
    "line": (SATURATION, DOSES, CONVEX, [inf, inf]),
    "falling line in small units": (SATURATION, 1e-9 * DOSES, -CONVEX, [-inf, inf]),
    "step between doses": (
        HILL,
        DOSES,
        [0, 0, 0, -0.04, 1.05, 1, 1, 1, 1],
        [-0.01, 1.01, nan, inf],
    ),
    "step on a dose": (
        HILL,
        DOSES,
        [0, 0, 0, -0.04, 0.3, 1.04, 1, 1, 1],
        [-0.01, 1.01, nan, inf],
    ),
    "logarithm": (HILL, DOSES, np.log(DOSES) + 0.01 * np.log(DOSES) ** 3, [-inf, inf, nan, 0]),
    "first point only": (
        jr.NLS(lambda x, height, tau: height * jnp.exp(-x / tau)),
        X,
        np.r_[5, -0.1, 0.01 * NOISE[2:]],
        [5, 0],
    ),
    "counts": (
        jr.GLM(curves.michaelis_menten, "poisson", bounds={"km": (0, None)}),
        X + 1,
        np.round((X + 1) ** 1.5),
        [inf, inf],
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_limits(name):
    model, x, y, expected = CASES[name]
    fit = model.fit(x=x, y=y)
    assert fit.status == "unbounded"
    assert_allclose(fit.params, expected, atol=1e-3)


@pytest.mark.slow
def test_predictions_and_starts_work_with_infinite_estimates():
    with pytest.warns(jr.FitWarning, match=r"vmax \(to inf\), km \(to inf\)"):
        fit = SATURATION.fit(x=DOSES, y=CONVEX)
    slope = DOSES @ CONVEX / (DOSES @ DOSES)
    assert_allclose(fit.predict(x=[1.0, 50.0]), [slope, 50 * slope], rtol=1e-5)
    y = np.stack([CONVEX, 3 * DOSES / (2 + DOSES)])
    fits = SATURATION.fit_many(x=DOSES, y=y)
    assert_allclose(fits.params, [[inf, inf], [3, 2]])
    assert_allclose(SATURATION.fit_many(x=DOSES, y=y[::-1], start=fits.params).params[:1], [[3, 2]])
    model = jr.NLS(curves.michaelis_menten, start=fit.params)
    assert_allclose(model.fit(x=DOSES, y=y[1]).params, [3, 2])


@pytest.mark.slow
def test_growth_without_a_plateau_keeps_its_rate():
    y = np.exp(X / 3) + np.exp(X) / 1e4
    fit = jr.NLS(curves.logistic3).fit(x=X + 2000, y=y)
    rate = jr.NLS(curves.exponential).fit(x=X, y=y).params["b"]
    assert_allclose(fit.params, [inf, inf, rate], rtol=1e-4)


@pytest.mark.slow
def test_rounding_error_in_a_huge_amplitude_is_no_optimum():
    """A Hill curve tends to a power law, which it cannot beat on these data by fitting noise."""
    rng = np.random.default_rng(1)
    y = 50 + rng.choice([-1, 1], (60, 1)) * DOSES ** rng.uniform(-1, 1, (60, 1))
    fits = HILL.fit_many(x=DOSES, y=y + 0.1 * rng.normal(size=(60, 9)))
    assert (fits.status == "unbounded").sum() > 20
    amplitudes = fits.params[["bottom", "top"]].abs().to_numpy()
    assert not (np.isfinite(amplitudes) & (amplitudes > 1e7)).any()
    potencies = fits.params["ec50"][fits.status == "unbounded"]
    assert not (np.isfinite(potencies) & (potencies != 0)).any()


@pytest.mark.slow
def test_log_odds_of_a_missing_mixture_component():
    def compute_log_density(y, log_mean, log_odds):
        share = jax.nn.sigmoid(log_odds)
        return jnp.log(
            share * (y == 0) + (1 - share) * jax.scipy.stats.poisson.pmf(y, jnp.exp(log_mean))
        )

    y = np.random.default_rng(0).poisson(3, 50) + 1
    assert_allclose(jr.MLE(compute_log_density, x=[]).fit(y=y).params, [np.log(y.mean()), -inf])


@pytest.mark.slow
def test_inactive_group_has_an_infinite_potency():
    table = pd.DataFrame({"x": np.tile(DOSES, 3), "g": np.repeat(list("abc"), 9)})
    table["y"] = (
        np.r_[DOSES / (1 + DOSES), DOSES / (3 + DOSES), np.full(9, -0.02)] + NOISE[:27] / 200
    )
    model = jr.NLS(lambda x, top, k: top * x / (jnp.exp(k) + x), separate={"k": "g"})
    assert_allclose(model.fit(table).params, [1, 0, np.log(3), inf], atol=0.05)
