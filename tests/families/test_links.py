"""The tails of the links, against SciPy."""

import jax
import numpy as np
import pytest
from scipy import stats

from jaxreg.families.links import LINKS


@pytest.mark.parametrize(
    ("name", "expected"),
    [("logit", stats.logistic), ("probit", stats.norm), ("cloglog", stats.gumbel_l)],
)
def test_links_are_accurate_in_both_tails(name, expected):
    eta = np.array([-300, -45, -30.5, -29.5, -9, -0.5, 0, 0.5, 3, 29.5, 45, 300.0])
    link = LINKS[name]
    differentiate_tails = jax.jit(
        lambda eta: [
            jax.jvp(tail, (eta,), (np.ones(12),))
            for tail in (link.compute_log_mean, link.compute_log_complement)
        ]
    )
    (log, slope), (log1m, _) = differentiate_tails(eta)
    np.testing.assert_allclose(
        [log, log1m], [expected.logcdf(eta), expected.logsf(eta)], rtol=1e-12, atol=1e-190
    )
    np.testing.assert_allclose(
        slope, np.exp(expected.logpdf(eta) - expected.logcdf(eta)), rtol=1e-9, atol=1e-190
    )
