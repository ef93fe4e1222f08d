"""Steps in float32 save a compiled batch its iterations, and change none of its results."""

import jax
import numpy as np
import pytest
import statsmodels.api as sm

import jaxreg as jr
from jaxreg.backends.approach import approach_optimum
from jaxreg.core.dataset import Dataset
from jaxreg.families.builtin import FAMILIES
from jaxreg.families.links import LINKS
from jaxreg.regression.predictors import LinearPredictor
from jaxreg.regression.problem import RegressionProblem
from jaxreg.solvers.interfaces import SolverOptions

RNG = np.random.default_rng(0)
X = RNG.standard_normal((6, 300, 8))
Y = 1.0 * (X.sum(axis=2) / 3 + RNG.logistic(size=(6, 300)) > 0)


def fit_logit(x, y):
    return sm.Logit(y, sm.add_constant(x)).fit(disp=0, tol=1e-9)


@jax.jit
def approach_from_zero(x, y):
    return approach_from(np.zeros(9), x, y, "binomial", "logit")


def approach_from(start, x, y, family, link):
    predictor = LinearPredictor((np.ones(len(x)), x), None, True, "own")
    problem = RegressionProblem(predictor, Dataset(y), FAMILIES[family], LINKS[link])
    return approach_optimum(problem, start, SolverOptions(1e-7, 60))


@pytest.mark.parametrize("shift", [0, 30])
def test_the_start_is_within_the_last_step_of_the_solver(shift):
    expected = fit_logit(X[0] + shift, Y[0])
    error = approach_from_zero(X[0] + shift, Y[0]) - expected.params
    assert error @ np.linalg.solve(expected.cov_params(), error) < 3e-6**2


@pytest.mark.parametrize("x", [X[0] + 1e5, X[0] * 1e25, X[0] * 1e-25, X[0][:, [0, *range(7)]]])
def test_a_design_beyond_float32_keeps_its_start(x):
    np.testing.assert_array_equal(approach_from_zero(x, Y[0]), 0)


@pytest.mark.parametrize(
    ("family", "link"), [("gamma", "inverse"), ("poisson", "identity"), ("inverse_gaussian", "log")]
)
def test_a_loss_with_a_bounded_domain_or_a_concave_part_keeps_its_start(family, link):
    start = np.eye(9)[0]
    np.testing.assert_array_equal(approach_from(start, X[0], np.exp(Y[0]), family, link), start)


def test_hard_data_sets_in_a_batch(compiled_tier):
    x, y = X.copy(), Y.copy()
    x[1, :, 0] += 2000
    x[2] *= 1e25
    y[3] = 8 * x[3, :, 0] + RNG.logistic(size=300) > 0
    y[4] = x[4, :, 0] > 0
    x[5, 0, 0] = 1e4
    with pytest.warns(jr.FitWarning, match="separated"):
        fits = jr.GLM("y ~ x", "binomial").fit_many(x=x, y=y)
    assert list(fits.status) == ["converged"] * 4 + ["separated", "converged"]
    for index in (0, 1, 2, 3, 5):
        units = np.append(1, x[index].std(axis=0))
        expected = fit_logit(x[index] / units[1:], y[index])
        errors = (fits.params.iloc[index] * units - expected.params) / expected.bse
        assert np.abs(errors).max() < 1e-6
        np.testing.assert_allclose(fits.stderr.iloc[index] * units, expected.bse, rtol=1e-5)


@pytest.mark.parametrize("shift", [0, 100])
def test_replicates_equal_fits_to_their_rows(compiled_tier, shift):
    x = X[0] + shift * (np.arange(8) == 0)
    bootstrap = jr.GLM("y ~ x", "binomial").fit(x=x, y=Y[0]).bootstrap(40, seed=1)
    for rep in range(0, 40, 4):
        rows = bootstrap.resample(rep)[0]
        expected = fit_logit(x[rows], Y[0][rows])
        errors = (np.asarray(bootstrap.params)[rep] - expected.params) / expected.bse
        assert np.abs(errors).max() < 1e-6
