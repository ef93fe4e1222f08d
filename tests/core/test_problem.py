"""The defaults of `Problem`, on a model that has no family, link or predictor."""

from dataclasses import dataclass, field

import jax
import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

from jaxreg.arrays import xp
from jaxreg.core.dataset import Dataset
from jaxreg.core.problem import PER_ROW, Problem, Scores, SupportsLikelihood, SupportsPrediction
from jaxreg.linalg.jacobians import create_jacobian
from jaxreg.runtime.programs import run_program
from jaxreg.solvers.interfaces import QuadraticModel


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class RateProblem(Problem):
    """Poisson counts with mean exposure·exp(θ)."""

    dataset: Dataset
    exposure: np.ndarray = field(metadata=PER_ROW)

    def compute_initial_params(self, coefficients):
        return xp.zeros(1)

    def compute_mean(self, params):
        return self.exposure * xp.exp(params[0])

    def compute_derivatives(self, params, observed, factored, convex):
        terms = (self.compute_mean(params), self.dataset.y)
        mean, y = (self.dataset.apply_weights(values).sum() for values in terms)
        return QuadraticModel(mean - y * params[0], (mean - y)[None], mean[None, None])

    def compute_scores(self, params):
        dataset, mean = self.dataset, self.compute_mean(params)
        jacobian = create_jacobian([xp.ones_like(mean)])
        return Scores(jacobian, dataset.y - mean, mean, dataset.counts, dataset.clusters)


PROBLEM = RateProblem(Dataset(np.arange(6.0), frequencies=np.arange(6.0) % 3), np.arange(1.0, 7))


def evaluate_defaults(problem, params):
    return (
        problem.compute_deviance(params),
        problem.compute_gradient(params)[0],
        problem.compute_curvature_diagonal(params)[0],
        problem.compute_convergence_scale().observation_count,
    )


def test_defaults_follow_from_the_derivatives_and_ignore_padding():
    for problem in (PROBLEM, PROBLEM.pad_rows(9)):
        assert_allclose(run_program(evaluate_defaults, problem, np.zeros(1)), [50, 6, 25, 6])


def test_a_subsample_has_only_rows_with_positive_frequency():
    sample = PROBLEM.subsample_rows(2, np)
    assert_array_equal(sample.dataset.y, [1, 4])
    assert_array_equal(sample.exposure, [2, 5])


def test_optional_protocols_depend_on_the_methods():
    assert isinstance(PROBLEM, SupportsPrediction)
    assert not isinstance(PROBLEM, SupportsLikelihood)


def test_inactive_rows_contribute_zero_even_if_they_are_nan():
    dataset = Dataset(np.zeros(3), np.full(3, 2.0), np.array([3.0, 0, 1]))
    dataset = dataset.replace(separated_mask=np.array([False, False, True]))
    values = np.array([1, np.nan, np.inf])
    assert_array_equal(run_program(Dataset.apply_weights, dataset, values), [6, 0, 0])
