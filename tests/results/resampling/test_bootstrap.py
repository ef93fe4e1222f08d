"""Replicates are the fits of their resamples, and the resamples are right."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreg as jr

RNG = np.random.default_rng(4)
X = RNG.uniform(0.5, 3, 50)
WIDE = RNG.standard_normal((50, 7))
GROWTH = RNG.gamma(20, np.exp(X / 2) / 20)
COUNTS = RNG.negative_binomial(1, 1 / (1 + 4 * X))
CURVE = jr.NLS(lambda x, a, b: a * jnp.exp(b * x), start={"a": 1, "b": 0.3})


@pytest.mark.parametrize(
    ("model", "x", "y", "scheme"),
    [
        (CURVE, X, GROWTH, "pairs"),
        (CURVE, X, GROWTH, "parametric"),
        pytest.param(jr.GLM("y ~ x", "poisson"), WIDE, COUNTS, "pairs", marks=pytest.mark.slow),
        (jr.GLM("y ~ x", "binomial"), X, 1.0 * (COUNTS > 5), "pairs"),
        (jr.GLM("y ~ x", "gamma", "log"), X, GROWTH, "parametric"),
        pytest.param(
            jr.GLM("y ~ x", "negative_binomial"), X, COUNTS, "parametric", marks=pytest.mark.slow
        ),
    ],
    ids=[
        "curve_pairs",
        "curve_parametric",
        "poisson_pairs",
        "logistic",
        "gamma",
        "negative_binomial",
    ],
)
def test_replicates_equal_single_fits(model, x, y, scheme):
    fit = model.fit(x=x, y=y)
    bootstrap = fit.bootstrap(2000, scheme, seed=1)
    for rep in range(0, 2000, 50):
        rows, response = bootstrap.resample(rep)
        refit = model.fit(x=x[rows], y=response)
        assert len(rows) == 50
        assert ((bootstrap.params.loc[rep] - refit.params).abs() / refit.stderr).max() < 1e-5
    if scheme == "parametric":
        np.testing.assert_allclose(bootstrap.stderr, fit.stderr, rtol=0.1)


@pytest.mark.parametrize("scheme", ["pairs", pytest.param("parametric", marks=pytest.mark.slow)])
def test_draws_depend_only_on_the_seed_and_the_replicate(scheme, monkeypatch):
    fit = jr.GLM("y ~ x", "poisson").fit(x=X, y=COUNTS)
    first = fit.bootstrap(100, scheme, seed=7)
    monkeypatch.setenv("JAXREG_TILE", "24")
    monkeypatch.setenv("JAXREG_THREADS", "3")
    longer = fit.bootstrap(9000, scheme, seed=7)  # large enough to be padded differently
    np.testing.assert_array_equal(longer.resample(99), first.resample(99))
    np.testing.assert_allclose(longer.params[:100], first.params, atol=1e-9)
    assert not longer.params.duplicated().any()
    assert not np.allclose(fit.bootstrap(9000, scheme, seed=8).params[:100], first.params)


@pytest.mark.parametrize("largest", [1, 3, 10**7])
def test_the_bootstrap_of_a_mean_has_its_closed_form(largest):
    frequencies = np.random.default_rng(0).integers(1, largest + 1, 50)
    bootstrap = (
        jr.OLS("y ~ 1", frequencies="f").fit(y=GROWTH, f=frequencies).bootstrap(4000, seed=1)
    )
    error = np.sqrt(np.cov(GROWTH, fweights=frequencies, ddof=0) / frequencies.sum())
    assert bootstrap.stderr["Intercept"] == pytest.approx(error, rel=0.04)
    assert abs(bootstrap.bias["Intercept"]) < 4 * error / 4000**0.5


@pytest.mark.slow
def test_clusters_are_resampled_whole_and_fitted_alike_in_batches():
    groups = np.arange(50) // 5 * 3
    model = jr.OLS("y ~ 1", cluster="g")
    fit = model.fit(y=GROWTH, g=groups)
    bootstrap = fit.bootstrap(4000, seed=1)
    assert (
        np.ptp(np.bincount(bootstrap.resample(0)[0], minlength=50).reshape(10, 5), axis=1).max()
        == 0
    )
    np.testing.assert_allclose(bootstrap.stderr, fit.with_cov("CR0").stderr, rtol=0.04)
    np.testing.assert_allclose(model.fit_many(y=[GROWTH], g=groups).stderr, [fit.stderr])


@pytest.mark.slow
def test_trials_are_redrawn():
    fit = jr.GLM("cbind(s, 200 - s) ~ x", "binomial").fit(x=X, s=RNG.binomial(200, X / 4))
    np.testing.assert_allclose(fit.bootstrap(4000, "parametric", 1).stderr, fit.stderr, rtol=0.05)


def test_separated_replicates_are_kept_and_counted():
    x, y = np.repeat([0, 1], 10), np.array([1] * 5 + [0] * 5 + [1] * 8 + [0] * 2)
    with pytest.warns(jr.FitWarning, match="separated"):
        bootstrap = jr.GLM("y ~ x", "binomial").fit(x=x, y=y).bootstrap(400, "parametric", 1)
    uniform = [
        (np.ptp(bootstrap.resample(rep)[1].reshape(2, 10), axis=1) == 0).any() for rep in range(400)
    ]
    assert ((bootstrap.status == "separated") == uniform).all()
    assert bootstrap.confint().loc["x", "upper"] == np.inf
    assert np.isfinite(bootstrap.stderr).all()


@pytest.mark.parametrize(
    "model", [jr.OLS("y ~ x"), pytest.param(jr.Loess("y ~ x", at=[1, 2]), marks=pytest.mark.slow)]
)
def test_bands_skip_the_labels_of_dropped_rows(model):
    fit = model.fit(x=[np.nan, *X[1:]], y=GROWTH)
    assert fit.bootstrap(99, seed=1).bands().index.tolist() == list(range(1, 50))


def test_replicates_of_the_legacy_random_stream_are_not_replayed():
    fit = jr.OLS("y ~ x").fit(x=np.arange(9.0), y=np.sin(np.arange(9)))
    with jax.threefry_partitionable(False):
        boot = fit.bootstrap(5, "parametric", seed=1)
    with pytest.raises(jr.InputError, match="cannot be drawn again"):
        boot.resample(3)


def test_bands_of_a_robust_curve_are_quantiles_of_the_replicate_curves():
    """The loss adds a scale parameter, which the replicates' coefficients do not include."""
    model = jr.NLS(lambda x, a, b: a * jnp.exp(b * x), start={"a": 1, "b": 0.3}, loss="huber")
    bootstrap = model.fit(x=X, y=GROWTH).bootstrap(19, seed=1)
    means = bootstrap.params["a"] * np.exp(2 * bootstrap.params["b"])
    limits = bootstrap.bands(x=[2.0], level=0.9)[["lower", "upper"]]
    np.testing.assert_allclose(limits, [[means.min(), means.max()]])
