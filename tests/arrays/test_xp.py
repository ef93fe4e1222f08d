"""The two implementations of `xp` agree, for one data set and under nested `vmap`."""

import jax
import numpy as np
import pytest

from jaxreg.arrays import xp
from jaxreg.runtime.programs import run_program, to_host
from jaxreg.runtime.tiers import use_tier

RNG = np.random.default_rng(0)
SYSTEM = RNG.normal(size=(5, 5))


def create_positive_definite(m):
    return m.T @ m + xp.eye(m.shape[1])


# Each takes a matrix (5, 3), a vector (5,) and integers (4,), some of which are out of bounds.
CASES = {
    "arithmetic": lambda m, v, i: (
        1 - m.T * v / 2,
        v**3,
        v**-2,
        2.0**v,
        abs(v) ** 0.5,
        i // 3,
        i % 3,
    ),
    "reductions": lambda m, v, i: (
        m.sum(),
        m.max(-1),
        xp.min(m, 0, where=v[:, None] > 0, initial=xp.inf),
        xp.sum(v, where=v > 0),
        m.argmin(),
        m.mean(axis=1, keepdims=True),
    ),
    "products": lambda m, v, i: (v @ m, m.T @ v, m.T @ m, SYSTEM @ m, m.T @ SYSTEM, v @ v),
    "large_products": lambda m, v, i: xp.repeat(m, 3, axis=1).T @ xp.repeat(m * v[0], 3, axis=1),
    "stacked_products": lambda m, v, i: (m[:, :, None] * v) @ m,
    "gather": lambda m, v, i: (
        m[i],
        m[:, i],
        m[i, i],
        m[i[0]],
        m[..., i[1], None],
        m[i[:, None], :2],
    ),
    "separated_indices": lambda m, v, i: (m[:, :, None] * v)[i, :, i[::-1]],
    "scatter": lambda m, v, i: (
        v.at[i].add(v[:4]),
        m.at[i].max(0.5),
        m.at[i[0], 1:].set(v[:2]),
        m.at[np.array([0, 2])].set(v[0]),
        xp.segment_sum(m[:4], i, 3),
        xp.segment_sum(m, np.array([0, 0, 2, 2, 7]), 4),
    ),
    "windows": lambda m, v, i: (
        xp.dynamic_slice_in_dim(m, abs(i[0]), 2),
        xp.dynamic_update_slice_in_dim(v, v[:2] * 2, abs(i[1]), 0),
    ),
    "joins": lambda m, v, i: (
        xp.column_stack([m, v, xp.ones(5)]),
        xp.stack([v[0], 2.0]),
        xp.append(m, 1),
        xp.block_diag(m, m.T),
        xp.diag(v, 1),
        xp.pad(m, ((1, 0), (0, 2)), "edge"),
        xp.split(m, [1], axis=1),
    ),
    "order": lambda m, v, i: (
        xp.sort(m, 0),
        xp.lexsort((v[:4], i)),
        xp.searchsorted(xp.sort(v), m[:, 0], side="right"),
        xp.unique(1.0 * i, size=4, fill_value=np.inf),
        xp.top_k(v, 2),
        xp.cumsum(m, axis=1),
        xp.interp(m[:, 0], xp.sort(v), v),
    ),
    "casts": lambda m, v, i: xp.stack([v[0], xp.nan, -2.7]).astype(xp.int32),
    "factorizations": lambda m, v, i: (
        lower := xp.linalg.cholesky(create_positive_definite(m)),
        xp.solve_triangular(lower, m.T, lower=True),
        xp.solve_triangular(lower, v[:3], lower=True, transpose=True),
        xp.linalg.solve(create_positive_definite(m), v[:3]),
        xp.linalg.eigh(create_positive_definite(m))[0],
        abs(xp.linalg.qr(m, mode="r")),
    ),
    "failed_factorization": lambda m, v, i: xp.linalg.cholesky(create_positive_definite(m) * v[0])[
        -1, -1
    ],
    "loops": lambda m, v, i: (
        xp.while_loop(lambda c: c[0] < 9, lambda c: (2 * c[0], c[1] + 1), (v[0] ** 2 + 0.1, 0)),
        xp.fori_loop(0, i[0], lambda index, total: total + m[index], m[0]),
        xp.scan(lambda total, row: (total + row, total.sum()), m[0], m),
        xp.map_sequentially(lambda row: row * v[0], m, batch_size=2),
        xp.vmap(lambda row: (row * v[1], v), out_axes=1)(m),
    ),
}


def evaluate_in_both_tiers(function, *arguments):
    with use_tier("numpy"):
        actual = run_program(function, *arguments)
    expected = to_host(jax.jit(function)(*arguments))
    return zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True)


@pytest.mark.parametrize("name", CASES)
def test_numpy_matches_jax(name, compilations):
    def apply_nested(matrices, vectors, integers):
        """The operands vary along different batch axes, along both, or along neither."""
        function = CASES[name]

        def apply_inner(matrix, indices):
            shifted = vectors[0] + matrix[0, 0]
            return (
                xp.vmap(lambda vector: function(matrix, vector, indices))(vectors),
                xp.vmap(lambda row: function(matrices[0], shifted, row))(integers),
            )

        unbatched = function(matrices[0], vectors[0], integers[0])
        return unbatched, xp.vmap(apply_inner)(matrices, integers)

    rng = np.random.default_rng(1)
    arguments = rng.normal(size=(13, 5, 3)), rng.normal(size=(2, 5)), rng.integers(-7, 7, (13, 4))
    pairs = evaluate_in_both_tiers(apply_nested, *arguments)
    assert len(compilations) == 1  # only for the expected values
    for actual, expected in pairs:
        assert (actual.shape, actual.dtype.kind) == (expected.shape, expected.dtype.kind)
        np.testing.assert_allclose(actual, expected, rtol=1e-10, atol=1e-12)


@pytest.mark.parametrize("true_fraction", [0, 0.01, 0.5, 1])
def test_large_selections_keep_every_bit(true_fraction):
    def select(mask, a, b):
        return (
            xp.where(mask, a, b),
            xp.where(mask, a, 0),
            xp.where(mask, 0, b),
            xp.where(mask, a[0], b),
        )

    rng = np.random.default_rng(2)
    a, b = rng.choice([np.nan, np.inf, -np.inf, -0.0, 1e-300, -3.5], (2, 5000))
    for actual, expected in evaluate_in_both_tiers(select, rng.random(5000) < true_fraction, a, b):
        assert actual.tobytes() == expected.tobytes()


def test_an_augmented_assignment_leaves_the_input_unchanged():
    def double(values):
        values += values
        return values

    values = np.ones(3)
    with use_tier("numpy"):
        np.testing.assert_array_equal(run_program(double, values), [2, 2, 2])
    np.testing.assert_array_equal(values, [1, 1, 1])
