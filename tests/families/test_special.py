"""The log-gamma differences, against SciPy."""

import jax
import numpy as np
from scipy import special

from jaxreg.families.special import compute_log_factorial_excess, compute_log_rising_factorial


def test_log_gamma_differences():
    count, theta = np.meshgrid([0, 0.5, 1, 7, 8, 40, 5000], [0.01, 1, 30, 2000.0])
    expected = special.gammaln(count + theta) - special.gammaln(theta) - count * np.log(theta)
    np.testing.assert_allclose(
        jax.jit(compute_log_rising_factorial)(count, 1 / theta), expected, rtol=1e-11, atol=1e-10
    )
    expected = special.gammaln(count + 1) - special.xlogy(count, count) + count
    np.testing.assert_allclose(jax.jit(compute_log_factorial_excess)(count), expected, atol=1e-10)
