"""The search for a profile limit, on profiles with known crossings."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxreg.inference.profile import LimitSearch, SearchInputs


@pytest.mark.parametrize(
    ("compute_root", "bound", "is_inside", "limit"),
    [
        (lambda x: np.log1p(x), np.inf, True, np.expm1(2)),
        (lambda x: np.expm1(5 * x), np.inf, True, np.log(3) / 5),
        (lambda x: 1.9 * np.tanh(x), np.inf, True, np.inf),
        (lambda x: 2.001 * x / (1 + x), np.inf, True, 2000),
        (lambda x: x, 1.5, True, 1.5),
        (lambda x: x if x < 1.2 else np.inf, np.inf, True, 1.2),
        (lambda x: np.exp(x + 30), np.inf, False, np.log(2) - 30),
    ],
)
def test_limit_search_finds_the_crossing(compute_root, bound, is_inside, limit):
    inputs = SearchInputs(0.0, [0.0], is_inside, [0.0], 2.0, bound, 2.0, 1e-9)
    search = LimitSearch(SearchInputs(*(np.array([value]) for value in inputs)))
    while len(search.active):
        roots = np.array([compute_root(search.position[0])])
        search.record_probes(roots, np.zeros((1, 1)), np.ones(1, bool))
    assert_allclose(search.limits, [limit], rtol=1e-6)
