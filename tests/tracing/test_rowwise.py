"""Which functions treat each row independently."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxreg.tracing.rowwise import get_symbolic_row_count, is_rowwise


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: jnp.where(x[:, 0] > 0, jax.nn.softplus(x[:, 1]), 2.0), True),
        (lambda x: x @ jnp.arange(3.0) + x.sum(axis=1), True),
        (lambda x: jnp.polyval(jnp.ones(3), x[:, 0]), True),
        (lambda x: jnp.arange(4.0)[x[:, 0].astype(int)], True),
        (lambda x: x[:, 0] - x[:, 0].mean(), False),
        (lambda x: x[:, 0] / x[:, 0].max(), False),
        (lambda x: x[:, 0] - x[0, 0], False),
        (lambda x: x[:, 0] / len(x), False),
        (lambda x: x[:, 0] / x.shape[0], False),
        (lambda x: x[:, 0] * jnp.arange(x.shape[0]), False),
        (lambda x: x[::-1, 0], False),
        (lambda x: jnp.roll(x[:, 0], 1), False),
        (lambda x: jnp.sort(x[:, 0]), False),
        (lambda x: x[x[:, 1].astype(int), 0], False),
        (lambda x: x.reshape(3, -1)[0], False),
        (lambda x: x @ (x.T @ x[:, 0]), False),
        (lambda x: x[:, 0] + np.ones(20), False),
        (lambda x: jax.lax.scan(lambda total, row: (total + row[0],) * 2, 0.0, x)[1], False),
    ],
)
def test_is_rowwise(function, expected):
    columns = jax.ShapeDtypeStruct((get_symbolic_row_count(), 3), float)
    assert is_rowwise(function, columns) == expected
