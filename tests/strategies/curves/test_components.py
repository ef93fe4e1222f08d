"""Sums of components: the curve, the search for start values, and the order of like components."""

import pickle

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize

import jaxreg as jr
from jaxreg.curves import (
    damped_sine,
    exponential,
    gaussian_peak,
    line,
    lorentzian_peak,
    sum_components,
)

X = np.linspace(0, 10, 150)
DOUBLET = sum_components(left=gaussian_peak, right=gaussian_peak, base=line)
TRUTH = [2, 4, 0.5, 1, 5.2, 0.7, 0.5, 0.1]


def compute_gaussians(x, *params):
    """Heights, centres and widths in turn, and then a line."""
    peaks = np.reshape(params[:-2], (-1, 3))
    return (
        sum(h * np.exp(-0.5 * ((x - c) / w) ** 2) for h, c, w in peaks)
        + params[-2]
        + params[-1] * x
    )


def add_noise(mean, *shape, sd=0.02):
    return mean + np.random.default_rng(0).normal(0, sd, (*shape, len(mean)))


def assert_matches_scipy(fit, function, x, y, truth):
    expected, covariance = optimize.curve_fit(function, x, y, truth, xtol=1e-12, ftol=1e-12)
    stderr = np.sqrt(covariance.diagonal())
    assert_allclose((fit.params - expected) / stderr, 0, atol=1e-2)
    assert_allclose(fit.stderr, stderr, rtol=1e-2)


Y = add_noise(compute_gaussians(X, *TRUTH))


def test_a_sum_is_a_curve_that_can_be_called_and_pickled():
    fit = pickle.loads(pickle.dumps(jr.NLS(DOUBLET).fit(x=X, y=Y)))
    assert list(fit.params.index[[0, 4, 7]]) == ["left.height", "right.centre", "base.slope"]
    assert_matches_scipy(fit, compute_gaussians, X, Y, TRUTH)
    lines = pickle.loads(pickle.dumps(sum_components(a=line, rest=sum_components(b=line))))
    values = {"a.intercept": 1, "a.slope": 2, "rest.b.intercept": 3, "rest.b.slope": 4}
    assert_allclose([lines(X, **values), lines(X, 1, 2, 3, 4)], [4 + 6 * X] * 2)


@pytest.mark.parametrize(
    ("signs", "x_unit", "y_unit"), [(1, 1, 1), (-1, 1e-7, 1e9), ([1, -1, 1, 1, -1], 1e4, 1e-6)]
)
def test_five_peaks_with_a_shoulder_are_found_in_any_units(signs, x_unit, y_unit):
    heights = np.array([1, 0.5, 2, 0.6, 1.2]) * signs * y_unit
    centres, widths = np.array([[21.5, 23, 25, 25.7, 28], [0.2, 0.5, 0.3, 0.3, 0.4]]) * x_unit
    truth = [*np.ravel([heights, centres, widths], "F"), 3 * y_unit, -0.2 * y_unit / x_unit]
    x = (20 + X) * x_unit
    y = add_noise(compute_gaussians(x, *truth), sd=0.02 * y_unit)
    curve = sum_components(**dict.fromkeys("abcde", gaussian_peak), base=line)
    assert_matches_scipy(jr.NLS(curve).fit(x=x, y=y), compute_gaussians, x, y, truth)


def test_unlike_peaks_on_a_decay_take_their_own_locations():
    def compute_mean(x, *params):
        height, centre, width, a, b = params[3:]
        lorentzian = height / (1 + ((x - centre) / width) ** 2)
        return compute_gaussians(x, *params[:3], 0, 0) + lorentzian + a * np.exp(b * x)

    y = add_noise(compute_mean(X, *(truth := [2, 7, 0.4, 1, 3, 0.3, 4, -0.4])))
    curve = sum_components(g=gaussian_peak, l=lorentzian_peak, base=exponential)
    assert_matches_scipy(jr.NLS(curve).fit(x=X, y=y), compute_mean, X, y, truth)


@pytest.mark.parametrize("module", [jnp, np])
def test_the_roles_of_a_users_parameters_are_inferred(module):
    def peak(x, precision, area, mean):
        return area * module.sqrt(precision) * module.exp(-precision * (x - mean) ** 2)

    def compute_mean(x, *params):
        peaks = np.reshape(params[:-1], (3, 3))
        return sum(a * np.sqrt(p) * np.exp(-p * (x - m) ** 2) for p, a, m in peaks) + params[-1]

    x, truth = 100 * X, [4e-4, 90, 300, 2e-4, 60, 420, 1e-3, 20, 800, 5]
    y = add_noise(compute_mean(x, *truth))
    fit = jr.NLS(sum_components(a=peak, b=peak, c=peak, base=lambda x, level: level)).fit(x=x, y=y)
    assert_matches_scipy(fit, compute_mean, x, y, truth)


@pytest.mark.parametrize(
    "options",
    [
        {"start": {"left.centre": 5.5}},
        {"start": {"left.width": 0.8, "right.width": 0.4}},
        {"bounds": {"right.centre": (None, 4.5)}},
    ],
)
def test_starts_and_bounds_override_the_ascending_order(options):
    params = jr.NLS(DOUBLET, **options).fit(x=X, y=Y).params
    assert_allclose(params[["left.centre", "right.centre"]], [5.2, 4], atol=0.05)


def test_fixed_and_tied_parameters_take_dotted_names():
    def compute_mean(x, h1, c1, width, h2, c2, intercept):
        return compute_gaussians(x, h1, c1, width, h2, c2, width, intercept, 0.1)

    model = jr.NLS(
        DOUBLET, fixed={"base.slope": 0.1}, tied={"right.width": lambda left: left.width}
    )
    for truth in ([2, 4, 0.5, 1, 5.2, 0.5], [1, 4, 0.5, 2, 5.2, 0.5]):
        y = add_noise(compute_mean(X, *truth))
        assert_matches_scipy(model.fit(x=X, y=y), compute_mean, X, y, truth)


def test_a_robust_fit_puts_no_peak_on_a_spike():
    y = Y + 3 * (np.arange(len(X)) % 50 == 7)
    assert_allclose(jr.NLS(DOUBLET, loss="huber").fit(x=X, y=y).params, TRUTH, atol=0.06)


def test_labels_are_consistent_across_a_batch_and_a_bootstrap():
    heights = np.linspace(0.5, 3, 8)
    y = np.array([compute_gaussians(X, height, *TRUTH[1:]) for height in heights])
    fits = jr.NLS(DOUBLET).fit_many(x=X, y=y + add_noise(0 * X, 8))
    assert_allclose(fits.params["left.height"], heights, atol=0.1)
    assert_allclose(fits.params["right.centre"], 5.2, atol=0.1)
    limits = fits[0].bootstrap(40, seed=0).confint()
    assert limits.loc["left.centre"].max() < 4.5 < limits.loc["right.centre"].min()


def test_a_narrow_peak_is_found_in_more_rows_than_the_search_samples():
    x = np.linspace(0, 10, 6000)
    truth = [2, 4, 0.5, 1, 7.007, 0.0015, 0.5, 0.1]
    y = add_noise(compute_gaussians(x, *truth))
    assert_matches_scipy(jr.NLS(DOUBLET).fit(x=x, y=y), compute_gaussians, x, y, truth)


def test_like_components_without_a_centre_ascend_in_their_first_nonlinear_parameter():
    y = add_noise(3 * np.exp(-2 * X) + np.exp(-0.2 * X), sd=0.002)
    params = jr.NLS(sum_components(fast=exponential, slow=exponential)).fit(x=X, y=y).params
    assert_allclose(params, [3, -2, 1, -0.2], rtol=0.01)


def test_a_store_tells_sums_apart(tmp_path):
    def generate(rng):
        return {"x": X, "y": compute_gaussians(X, *TRUTH) + rng.normal(0, 0.02, len(X))}

    def run_study(shape):
        curve = sum_components(left=shape, right=shape, base=line)
        return jr.Study(generate, jr.NLS(curve)).run(2, seed=1, store=tmp_path)

    assert run_study(gaussian_peak).summary().equals(run_study(gaussian_peak).summary())
    with pytest.raises(jr.InputError):
        run_study(lorentzian_peak)


@pytest.mark.parametrize(
    ("components", "message"),
    [
        ({}, "at least one component"),
        ({"peak": 3}, "'peak' must be a function"),
        ({"peak": lambda x, *params: x}, "'peak' must take the predictor first"),
        ({"a.b": damped_sine}, "without '.'"),
    ],
)
def test_bad_components_are_named(components, message):
    with pytest.raises(jr.InputError, match=message):
        sum_components(**components)
