import numpy as np
from numpy.testing import assert_equal

from jaxreg.core.parameters import LabelledShape, ParameterLayout

LAYOUT = ParameterLayout((("a", ()), ("b", (2, 2)), ("c", LabelledShape.from_labels(["u", "v"]))))


def test_names_follow_the_vector():
    assert LAYOUT.names == ("a", "b[0,0]", "b[0,1]", "b[1,0]", "b[1,1]", "c[u]", "c[v]")


def test_flatten_inverts_unflatten():
    values = LAYOUT.unflatten(np.arange(7.0))
    assert_equal(values, {"a": 0, "b": [[1, 2], [3, 4]], "c": [5, 6]})
    assert_equal(LAYOUT.flatten(values), np.arange(7))


def test_bounds_are_broadcast_and_default_to_infinity():
    lower, upper = LAYOUT.flatten_bounds({"b": (0, [1, 2])})
    assert_equal(lower, [-np.inf, 0, 0, 0, 0, -np.inf, -np.inf])
    assert_equal(upper, [np.inf, 1, 2, 1, 2, np.inf, np.inf])
