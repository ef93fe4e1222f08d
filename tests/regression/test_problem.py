"""`RegressionProblem` against finite differences, and `RegressionWrapper` against it."""

from dataclasses import dataclass

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_equal

from jaxreg.core.dataset import Dataset
from jaxreg.families.builtin import FAMILIES
from jaxreg.families.links import LINKS
from jaxreg.regression.predictors import LinearPredictor
from jaxreg.regression.problem import RegressionProblem, find_regression
from jaxreg.regression.wrapper import RegressionWrapper
from jaxreg.runtime.programs import run_program, to_host

X, Y, WEIGHTS = np.random.default_rng(0).uniform(0.1, 0.9, (3, 8))


def create_problem(family, link):
    predictor = LinearPredictor((np.ones(8), X), None, True)
    dataset = Dataset(Y, WEIGHTS, np.arange(8.0) % 3)
    return RegressionProblem(predictor, dataset, FAMILIES[family], LINKS[link])


def compute_derivatives(problem, params):
    return problem.compute_derivatives(params, True, False, False)


@pytest.mark.parametrize(
    ("family", "link"), [("binomial", "probit"), ("gamma", "log"), ("negative_binomial", "log")]
)
def test_derivatives_match_central_differences(family, link):
    problem = create_problem(family, link)
    params = np.array([-0.3, 0.2, 0.5])[: 2 + problem.auxiliary_count]
    _, gradient, hessian = run_program(compute_derivatives, problem, params)
    for index, step in enumerate(1e-5 * np.eye(len(params))):
        high, low = (
            run_program(compute_derivatives, problem, params + sign * step) for sign in (1, -1)
        )
        assert_allclose(gradient[index], (high.objective - low.objective) / 2e-5, rtol=1e-6)
        assert_allclose(hessian[index], (high.gradient - low.gradient) / 2e-5, rtol=1e-6)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ExtendedProblem(RegressionWrapper):
    @property
    def auxiliary_count(self):
        return self.regression.auxiliary_count + 1


def evaluate_problem(problem, params):
    problem = problem.fix_params(params).map_rows(lambda values: values[:5])
    methods = (problem.compute_objective, problem.compute_deviance, problem.compute_mean)
    return [method(params) for method in methods], problem.offset, problem.regression.fixed_values


def test_a_wrapper_hides_its_extra_parameters_from_the_regression():
    regression, params = create_problem("negative_binomial", "log"), np.array([-0.3, 0.2, 0.5, 9])
    wrapper = ExtendedProblem(regression)
    assert find_regression(wrapper) is find_regression(regression) is regression
    expected = to_host(run_program(evaluate_problem, regression, params[:-1]))
    assert_equal(to_host(run_program(evaluate_problem, wrapper, params)), expected)
