"""The samplers, against SciPy."""

import jax
import numpy as np
import pytest
from scipy import stats

from jaxreg.families import samplers

SIZE = 100_000
SAMPLERS = {
    name: jax.jit(getattr(samplers, f"sample_{name}"))
    for name in ("poisson", "binomial", "gamma", "inverse_gaussian")
}


@pytest.mark.parametrize(
    ("name", "arguments", "expected"),
    [
        *(("poisson", [mean], stats.poisson(mean)) for mean in (0.2, 9.9, 10, 300, 1e8)),
        *(
            ("binomial", pair, stats.binom(*pair))
            for pair in ((1, 0.3), (12, 0.8), (20, 0.5), (400, 0.9), (10**9, 0.2))
        ),
        *(("gamma", [shape], stats.gamma(shape)) for shape in (0.1, 1, 40)),
        ("inverse_gaussian", [2, 3], stats.invgauss(2 / 3, scale=3)),
    ],
)
def test_draws_follow_their_distribution(name, arguments, expected):
    draws = np.asarray(
        SAMPLERS[name](jax.random.key(1), *(np.full(SIZE, float(value)) for value in arguments))
    )
    edges = np.unique(expected.ppf(np.linspace(0.001, 0.999, 40)))
    edges = edges[expected.cdf(edges) < 1]
    counts = np.bincount(np.searchsorted(edges, draws), minlength=len(edges) + 1)
    assert stats.chisquare(counts, SIZE * np.diff([0, *expected.cdf(edges), 1])).pvalue > 1e-3


def test_a_draw_does_not_depend_on_the_rows_after_it():
    means = np.geomspace(0.1, 1e4, SIZE)
    other_means = np.where(np.arange(SIZE) < 50_000, means, 1)
    for name in ("poisson", "gamma"):
        first, second = (
            np.asarray(SAMPLERS[name](jax.random.key(0), values)) for values in (means, other_means)
        )
        np.testing.assert_array_equal(first[:50_000], second[:50_000])
