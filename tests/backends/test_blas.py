"""Designs with so many columns that NumPy multiplies them."""

import numpy as np
import pytest
import statsmodels.api as sm

import jaxreg as jr
from jaxreg.backends import blas
from jaxreg.backends.blas import BlasEvaluator
from jaxreg.core.dataset import Dataset
from jaxreg.families.builtin import GAUSSIAN
from jaxreg.families.links import LINKS
from jaxreg.regression.predictors import LinearPredictor
from jaxreg.regression.problem import RegressionProblem

N = 17_001  # two blocks, the second a short one
RNG = np.random.default_rng(0)
X = RNG.standard_normal((N, 99))
ETA = X @ RNG.standard_normal(99) / 15
DESIGN = sm.add_constant(X)


@pytest.fixture(autouse=True)
def two_blocks(monkeypatch):
    """Only the first is cached, and so has a copy in float32."""
    monkeypatch.setattr(blas, "_BLOCK_SIZE", 1_640_000)
    monkeypatch.setattr(blas, "MAX_CACHED_SIZE", 1_680_000)


def assert_matches(fit, expected):
    size = len(expected.params)
    assert np.max(np.abs(fit.params[:size] - expected.params) / expected.bse) < 1e-5
    np.testing.assert_allclose(fit.stderr[:size], expected.bse, rtol=1e-6)


@pytest.mark.parametrize("noise", [1, 1e-6])
def test_least_squares(noise):
    y = 3 + ETA + noise * RNG.standard_normal(N)
    assert_matches(jr.OLS("y ~ x").fit(x=X, y=y), sm.OLS(y, DESIGN).fit())


def test_counts_with_an_offset_and_frequencies():
    shift, repeats = RNG.random(N), RNG.integers(0, 3, N)
    y = RNG.poisson(np.exp(2 * ETA + shift))
    fit = jr.GLM("y ~ x + offset(shift)", "poisson", frequencies="repeats").fit(
        x=X, y=y, shift=shift, repeats=repeats
    )
    reference = sm.GLM(y, DESIGN, sm.families.Poisson(), offset=shift, freq_weights=repeats)
    assert_matches(fit, reference.fit(tol=1e-13))


@pytest.mark.parametrize("shift", [0, 30])
def test_gradients_in_float32_leave_one_exact_cross_product(monkeypatch, shift):
    dtypes, sum_derivatives = [], BlasEvaluator.sum_derivatives

    def record_dtype(evaluator, params, convex, stride=1, dtype=np.float64):
        dtypes.append(dtype)
        return sum_derivatives(evaluator, params, convex, stride, dtype)

    monkeypatch.setattr(BlasEvaluator, "sum_derivatives", record_dtype)
    x, y = X + shift * (np.arange(99) < 3), 1.0 * (ETA + RNG.logistic(size=N) > 0)
    fit = jr.GLM("y ~ x", "binomial").fit(x=x, y=y)
    assert_matches(fit, sm.Logit(y, sm.add_constant(x)).fit(disp=0, tol=1e-12))
    assert dtypes == [np.float32, np.float32, np.float64]


def test_rows_whose_loss_is_concave():
    y, point = np.exp(ETA) + RNG.standard_normal(N), np.full(100, 0.01)

    def build_problem(rows):
        predictor = LinearPredictor((np.ones(N)[rows], X[rows]), None, True)
        return RegressionProblem(predictor, Dataset(y[rows]), GAUSSIAN, LINKS["log"])

    mean = np.exp(DESIGN @ point)
    hessian_weights = mean * (2 * mean - y)
    assert (hessian_weights < 0).any()
    scale, model, _ = BlasEvaluator(build_problem, N, 100).sum_derivatives(point, np.False_)
    assert scale.observation_count == N
    np.testing.assert_allclose(model.gradient, mean * (mean - y) @ DESIGN, atol=1e-8)
    np.testing.assert_allclose(model.curvature, DESIGN.T * hessian_weights @ DESIGN, atol=1e-8)


@pytest.mark.parametrize(("shift", "unit"), [(0, 1), (2000, 1), (0, 1e25), (0, 1e-25)])
def test_columns_beyond_the_range_or_the_precision_of_float32(shift, unit):
    x, y = X[:5000], 1.0 * (ETA[:5000] + RNG.logistic(size=5000) > 0)
    expected = sm.Logit(y, DESIGN[:5000]).fit(disp=0, tol=1e-12)
    fit = jr.GLM("y ~ x", "binomial").fit(x=unit * x + shift * (np.arange(99) == 0), y=y)
    np.testing.assert_allclose(unit * fit.stderr[1:], expected.bse[1:], rtol=1e-6)
    assert np.max(np.abs(unit * fit.params[1:] - expected.params[1:]) / expected.bse[1:]) < 1e-5


def test_the_column_bounds_hold_in_every_row():
    predictor = LinearPredictor((np.ones(5000), X[:5000]), None, True)
    problem = RegressionProblem(predictor, Dataset(np.ones(5000)), GAUSSIAN, LINKS["log"])
    evaluator = BlasEvaluator(lambda rows: problem.map_rows(lambda x: x[rows]), 5000, 100)
    bounds = evaluator.sum_derivatives(np.full(100, 0.1), np.True_)[2]
    assert (bounds >= np.abs(DESIGN[:5000]).max(axis=0)).all()
    assert np.isfinite(bounds).all()


@pytest.mark.slow
def test_a_rare_level_that_separates_and_an_alias():
    y, rare = 1.0 * (ETA + RNG.logistic(size=N) > 0), np.arange(N) < 5
    y[rare] = 1
    model = jr.GLM("y ~ x + extra", "binomial")
    with pytest.warns(jr.FitWarning, match="extra"):
        fit = model.fit(x=X, y=y, extra=1.0 * rare)
    assert (fit.status, fit.params["extra"]) == ("separated", np.inf)
    assert_matches(fit, sm.Logit(y[~rare], DESIGN[~rare]).fit(disp=0, tol=1e-12))
    with pytest.warns(jr.FitWarning, match="aliased.*extra"):
        fit = model.fit(x=X, y=y, extra=2 * X[:, 0])
    assert_matches(fit, sm.Logit(y, DESIGN).fit(disp=0, tol=1e-12))
