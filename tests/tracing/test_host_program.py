"""Traces evaluated in NumPy give what XLA gives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, random
from jax.scipy import special, stats
from jax.scipy.linalg import solve_triangular

import jaxreg as jr
from jaxreg.arrays import xp
from jaxreg.runtime.programs import run_program
from jaxreg.runtime.streams import create_stream, derive_replicate_key
from jaxreg.runtime.tiers import use_tier
from jaxreg.tracing.staging import run_traced

UNARY = (
    "abs sign exp exp2 expm1 log log2 log10 log1p sqrt cbrt square sin cos tan sinh cosh tanh "
    "arcsin arccos arctan arcsinh arccosh arctanh floor ceil round sinc isfinite"
)
SPECIAL = "erf erfc erfinv gammaln digamma expit logit ndtr ndtri log_ndtr i0 i1 gamma"
EDGE_VALUES = np.array([0, 0.5, -0.5, 1, -1, 2.5, -2.5, 30, np.inf, -np.inf, np.nan, 1e-9])


def run_batched(function, *arguments):
    """Return the results of NumPy and of XLA, with the arguments' first axis as the batch."""

    def apply_batched(*inputs):
        return xp.vmap(lambda *lane: run_traced(function, *lane))(*inputs)

    with use_tier("numpy"):
        actual = run_program(apply_batched, *arguments)
    return zip(*map(jax.tree.leaves, (actual, jax.jit(apply_batched)(*arguments))), strict=True)


def test_elementwise_functions_at_edge_values(compilations):
    functions = [getattr(jnp, name) for name in UNARY.split()]
    functions += [getattr(special, name) for name in SPECIAL.split()]
    results = run_batched(lambda x: [function(x) for function in functions], EDGE_VALUES)
    for name, (actual, expected) in zip(f"{UNARY} {SPECIAL}".split(), results, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-12, atol=1e-15, err_msg=name)
    assert len(compilations) == 1


# Each takes a positive vector (4,) and integers (3,), some of which are out of bounds.
CASES = {
    "binary": lambda x, i: (
        x**x,
        x % 0.3,
        x // 0.3,
        jnp.arctan2(x, 1 - x),
        jnp.logaddexp(x, 2),
        lax.round(2.5 + 0 * x),
    ),
    "integers": lambda x, i: (
        i // 2,
        i % 3,
        lax.div(i, 2),
        lax.rem(i, 3),
        i << 2,
        i >> 1,
        ~i,
        lax.shift_right_logical(i, 60),
    ),
    "distributions": lambda x, i: (
        special.gammainc(x, 2.0),
        special.betainc(x, 2.0, x / (1 + x)),
        stats.t.logpdf(x, 4),
        stats.poisson.logpmf(2, x),
        special.logsumexp(x),
    ),
    "second_derivatives": lambda x, i: jax.hessian(
        lambda x: jnp.sum(special.gammaln(x) * stats.norm.logcdf(x) + jnp.tanh(x).cumsum())
    )(x),
    "shapes": lambda x, i: (
        jnp.tile(x, 2),
        jnp.repeat(x, 2),
        lax.pad(x, x[0], [(-1, 2, 1)]),
        x[::-2],
        jnp.tril(jnp.outer(x, x)).T.reshape(2, 8),
        jnp.split(jnp.stack([x, x], 1), [1]),
        lax.cumsum(x, reverse=True),
    ),
    "indexing": lambda x, i: (
        x[i],
        x.at[i].get(mode="fill"),
        x.at[i].add(x[1:]),
        x.at[i[0]].set(0),
        jnp.outer(x, x)[:, i].at[i, 1:].min(0.5),
        jnp.take_along_axis(jnp.outer(x, x)[:3], abs(i[:, None]) % 4, 1),
        lax.dynamic_update_slice(x, lax.dynamic_slice(x, (i[0],), (2,)), (i[1],)),
        jax.grad(lambda x: x[i].prod())(x),
        jnp.interp(x, jnp.arange(4.0), x),
        jnp.argsort(-x),
        jnp.median(x),
    ),
    "matrices": lambda x, i: (
        lower := jnp.linalg.cholesky(jnp.outer(x, x) + jnp.eye(4)),
        jax.scipy.linalg.cho_solve((lower, True), x),
        lax.linalg.triangular_solve(lower, lower.T, lower=True, unit_diagonal=True),
        jnp.linalg.eigvalsh(lower @ lower.T),
        jnp.einsum("ab,cb,b->bca", lower, lower, x),
    ),
    "control_flow": lambda x, i: (
        lax.switch(i[0], [jnp.sin, jnp.cos, jnp.exp], x),
        lax.scan(lambda total, item: (total * x[0] + item, total), 1.0, x, reverse=True),
        jax.vmap(lambda start: lax.while_loop(lambda c: c[0] < 9, lambda c: 2 * c, start * x))(x),
        jax.checkpoint(jnp.sin)(x),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_primitives(name, compilations):
    rng = np.random.default_rng(0)
    arguments = rng.lognormal(size=(6, 4)), rng.integers(-6, 6, (6, 3))
    for actual, expected in run_batched(CASES[name], *arguments):
        np.testing.assert_allclose(actual, expected, rtol=1e-10, atol=1e-13, strict=True)
    assert len(compilations) == 1


def test_random_bits_and_discrete_draws_are_identical(compilations):
    def draw(words, replicate):
        key = derive_replicate_key(words, replicate)
        keys = random.split(key, 3)
        exact = (
            random.key_data(keys),
            random.key_data(random.fold_in(random.key(replicate.astype(int) << 33), 5)),
            [random.bits(keys[1], (2, 3), dtype) for dtype in ("uint8", "uint32", "uint64")],
            random.uniform(keys[2], (7,)),
            random.randint(key, (9,), -3, 1000),
            random.permutation(key, 20),
            random.bernoulli(key, 0.3, (9,)),
            random.categorical(key, jnp.arange(4.0), shape=(5,)),
            jr.random.poisson(key, jnp.geomspace(0.01, 1e4, 120)),
            jr.random.binomial(key, 80, jnp.linspace(0, 1, 30)),
        )
        return exact, [random.normal(key, (50,)), jr.random.gamma(key, jnp.ones(9), 2.0)]

    words = np.tile(create_stream(1), (40, 1))
    *exact, normal, gamma = run_batched(draw, words, np.arange(40, dtype=np.uint32))
    for actual, expected in exact:
        np.testing.assert_array_equal(actual, expected, strict=True)
    np.testing.assert_allclose(*normal, rtol=1e-12)
    np.testing.assert_allclose(*gamma, rtol=1e-12)
    assert len(compilations) == 1


@pytest.mark.parametrize(
    "function",
    [
        lambda x: jnp.fft.fft(x).real,
        lambda x: jnp.exp(x.astype("float32")),
        lambda x: x * random.uniform(random.key(0, impl="rbg")),
        lambda x: jnp.asarray(x).at[1].apply(jnp.negative),
        lambda x: solve_triangular(1j * jnp.eye(4), x + 0j, trans="C").imag,
    ],
    ids=["missing_primitive", "float32", "other_generator", "scatter_with_function", "conjugate"],
)
def test_an_unsupported_function_is_compiled(function, compilations):
    for actual, expected in run_batched(function, np.arange(8.0).reshape(2, 4)):
        np.testing.assert_array_equal(actual, expected)
    assert len(compilations) >= 2
