"""The derivatives of profiled criteria."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxreg.arrays import xp
from jaxreg.profiled.problem import differentiate_twice
from jaxreg.runtime import programs
from jaxreg.tracing.staging import traced


@traced
def differentiate_exponential(point, slopes):
    return differentiate_twice(lambda x: xp.exp(slopes @ x), point)


@pytest.mark.parametrize("size", [1, 3, 4], ids=["scalar", "forward", "reverse"])
def test_each_differentiation_mode_matches_the_closed_form(size):
    point, slopes = np.random.default_rng(0).normal(size=(2, size))
    value, gradient, hessian = programs.run_program(differentiate_exponential, point, slopes)
    expected = np.exp(slopes @ point)
    assert_allclose(np.append(value, gradient), expected * np.append(1, slopes))
    assert_allclose(hessian, expected * np.outer(slopes, slopes))
