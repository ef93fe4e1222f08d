"""The equality of traced functions, and the properties that are read from their jaxprs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxreg.tracing.functions import has_same_operations, trace_function
from jaxreg.tracing.linearity import is_linear
from jaxreg.tracing.operands import has_parallel_terms

SCALAR = jax.ShapeDtypeStruct((), float)


def test_nested_constants_and_custom_rules_distinguish_functions():
    def create_nested(values):
        return jax.jit(lambda x: (x * values).sum())

    def create_custom(slope):
        function = jax.custom_jvp(lambda x: x)
        function.defjvps(lambda tangent, value, x: slope * tangent)
        return function

    cases = (create_nested, np.ones(40), np.arange(40.0)), (create_custom, 1.1, 1.2)
    for create, original, modified in cases:
        first, second, changed = (
            trace_function(create(x), SCALAR) for x in (original, original, modified)
        )
        assert first[0] == second[0]
        assert first[0] != changed[0] or not np.array_equal(first[1].arrays, changed[1].arrays)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (jnp.exp, set()),
        (jax.jit(jnp.cos), {"has_trigonometry"}),
        (lambda x: jax.lax.fori_loop(0, 3, lambda _, c: 2 * c, x), {"has_loop"}),
        (lambda x: jax.lax.while_loop(jnp.isfinite, jnp.exp, x), {"has_loop", "has_while_loop"}),
        (lambda x: jax.pure_callback(np.exp, SCALAR, x), {"has_callback"}),
    ],
)
def test_properties_find_primitives_at_any_depth(function, expected):
    traced, _ = trace_function(function, SCALAR)
    names = ("has_trigonometry", "has_loop", "has_while_loop", "has_callback")
    assert {name for name in names if getattr(traced, name)} == expected


def test_same_operations_ignores_shapes_but_not_literals():
    def scale(x):
        return x * (1.3 if x.ndim < 2 else 1.4)

    scalar, vector, matrix = (trace_function(scale, np.ones((1,) * ndim)) for ndim in range(3))
    assert has_same_operations(scalar, vector)
    assert not has_same_operations(scalar, matrix)


@pytest.mark.parametrize(
    ("mask", "expected"),
    [
        ([1, 0, 0, 0], True),
        ([1, 0, 0, 1], True),
        ([0, 1, 0, 0], True),
        ([1, 1, 0, 0], False),
        ([0, 0, 1, 0], False),
        ([0, 0, 0, 0], False),
    ],
)
def test_is_linear(mask, expected):
    traced, _ = trace_function(
        lambda x, b: b[0] * (b[1] + x) / (x + b[2]) - b[3], SCALAR, np.ones(4)
    )
    assert is_linear(traced, [np.array(mask)]) == expected


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x, a, b: jnp.exp(a * x) + jax.jit(jnp.exp)(b * x), True),
        (lambda x, a, b: jnp.exp(a * jnp.exp(b * x)), False),
        (lambda x, a, b: jnp.exp(a * x) + jnp.exp(b), False),
    ],
)
def test_has_parallel_terms(function, expected):
    assert has_parallel_terms(trace_function(function, SCALAR, SCALAR, SCALAR)[0], 1) == expected
