"""Additive models with outlying predictors or several optima."""

import numpy as np
import pytest

import jaxreg as jr


def generate_sine(outlier):
    """The first x is miscoded."""
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 10, 200)
    y, count = np.sin(x) + rng.normal(0, 0.3, 200), rng.poisson(np.exp(1 + np.sin(x)))
    return {"x": np.r_[outlier, x[1:]], "y": y, "count": count}


@pytest.mark.parametrize(
    ("formula", "options", "outlier", "edf", "deviance"),
    [  # mgcv::gam with bs = "cr"; a more distant outlier changes neither value
        ("y ~ s(x)", {}, 99999, 9.5524633, 18.2440275),
        ("y ~ s(x)", {}, 1e10, 9.5524633, 18.2440275),
        ("y ~ s(x, bs='tp')", {}, 1e10, 9.5524633, 18.2440275),
        ("y ~ s(x)", {"criterion": "gcv"}, 99999, 9.0406799, 18.3039121),
        pytest.param(
            "count ~ s(x)",
            {"family": "poisson"},
            -9999,
            8.816696,
            200.15235,
            marks=pytest.mark.slow,
        ),
    ],
)
def test_an_outlying_x_does_not_flatten_the_smooth(formula, options, outlier, edf, deviance):
    fit = jr.GAM(formula, **options).fit(generate_sine(outlier))
    np.testing.assert_allclose([fit.edf_total, fit.deviance], [edf, deviance], rtol=1e-4)


@pytest.mark.slow
def test_an_outlying_x_in_a_batch_and_a_bootstrap():
    data, model = generate_sine(99999), jr.GAM("y ~ s(x)")
    fits = model.fit_many(x=data["x"], y=[data["y"], -data["y"]])
    np.testing.assert_allclose(fits.deviance, 18.2440275, rtol=1e-4)
    assert (model.fit(data).bootstrap(20, "wild", 1).auxiliary > 7).all(axis=None)


@pytest.mark.slow
def test_a_p_spline_on_one_interval_is_a_cubic_polynomial():
    """All rows but the outlier lie between two knots, where GCV leaves almost no penalty."""
    data = generate_sine(9999)
    fit = jr.GAM("y ~ s(x, bs='ps')", criterion="gcv").fit(data)
    expected = np.polyfit(data["x"][1:], data["y"][1:], 3, full=True)[1]
    np.testing.assert_allclose([fit.edf_total, fit.deviance], [5, *expected], rtol=0.01)


@pytest.mark.slow
def test_a_row_that_is_miscoded_in_two_columns():
    """The two smooths are all but collinear. The distance of the row should not matter."""
    z = np.random.default_rng(1).uniform(0, 5, 199)
    data, model = generate_sine(0), jr.GAM("y ~ s(x) + s(z)")
    data["y"][1:] += np.cos(2 * z)
    near_fit, far_fit = (
        model.fit(data | {"x": np.r_[code, data["x"][1:]], "z": np.r_[code, z]})
        for code in (1e4, 1e7)
    )
    np.testing.assert_allclose(far_fit.fitted, near_fit.fitted, atol=1e-3)
    assert far_fit.residual_sd == pytest.approx(0.3, rel=0.1)


@pytest.mark.slow
def test_two_smooths_that_leave_a_local_optimum_only_together():
    """Either sine is noise to the other smooth. The expected deviance is mgcv's."""
    x, z, noise = np.random.default_rng(128).normal(size=(3, 60))
    fit = jr.GAM("y ~ s(x) + s(z)").fit(x=x, z=z, y=np.sin(6 * x) + np.sin(6 * z) + 0.1 * noise)
    assert fit.deviance == pytest.approx(5.6799834, rel=1e-6)
