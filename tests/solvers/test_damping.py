"""The rules for accepting a step and for updating the damping."""

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

from jaxreg.runtime.programs import run_program
from jaxreg.solvers.damping import is_sufficient_gain, update_damping


def test_damping_follows_the_gain_ratio():
    gain, ones = np.array([1, 0.75, 0.5, 0, np.nan, -1]), np.ones(6)
    damping = run_program(update_damping, 3 * ones, gain, ones, 0 * ones, ~(gain < 0), 4 * ones)
    assert_allclose(damping, 3 * np.array([0.1, 0.875, 1, 2, 1, 4]))


def test_a_loss_is_accepted_only_within_rounding_error():
    gain, predicted, noise = np.array([[1e-3, 1, 0], [1e-5, 1, 0], [-1e-9, 0, 1e-8], [-1, -2, 0]]).T
    assert_array_equal(
        run_program(is_sufficient_gain, gain, predicted, noise), [True, False, True, False]
    )
