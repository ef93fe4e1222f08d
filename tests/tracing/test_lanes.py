"""`vmap_lanes` gives the results of `jax.vmap`, from few kernels."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend import core
from jax.interpreters import batching, mlir
from scipy import special

from jaxreg.linalg.dense import compute_inverse_cholesky
from jaxreg.linalg.reductions import sum_vectors
from jaxreg.tracing.derivatives import compute_partial
from jaxreg.tracing.jaxprs import list_equations
from jaxreg.tracing.lanes import kernels
from jaxreg.tracing.lanes.axes import LANE_AXIS
from jaxreg.tracing.lanes.elementwise import apply_vectorized, compute_log
from jaxreg.tracing.lanes.kernels import supports_kernels
from jaxreg.tracing.lanes.mapping import vmap_lanes
from jaxreg.tracing.lanes.normal_quantile import compute_erf_inverse

WIDTH, WIDE_WIDTH = (
    5,
    11,
)  # each differs from every other length, so that shapes show where the lanes are
RNG = np.random.default_rng(0)
BATCHED = RNG.normal(size=(WIDE_WIDTH, 3, 4)), RNG.normal(size=(WIDE_WIDTH, 40))
SHARED = RNG.normal(size=(2, 4))


def apply_products(batched, shared):
    small, rows = batched
    cube = jnp.einsum("ij,kj,j->ik", small, shared, small[0]).reshape(-1)[::-1]
    return (cube, small.T @ small, jnp.outer(rows, small[:, 0]).sum(0), rows[:3] * small[:, 1]), ()


def apply_loops(batched, shared):
    small, rows = batched

    def is_any_lane_large(carry):
        return jax.lax.psum(jnp.sum(carry[0] ** 2), LANE_AXIS) > 1e-3

    halved, count = jax.lax.while_loop(
        is_any_lane_large, lambda carry: (carry[0] / 2, carry[1] + 1), (small, 0)
    )
    doubled = jax.lax.while_loop(lambda x: x < 9, lambda x: 2 * x, rows[0] ** 2 + 0.1)
    # This carry is shared at first, and becomes batched one element per iteration.
    shifted = jax.lax.fori_loop(0, 3, lambda _, c: (c[1], c[1] + small[0]), (shared[0], shared[1]))
    scanned = jax.lax.scan(lambda total, row: (total + row, total), 0.0, rows)
    return (halved, doubled, shifted, scanned, shared), count


def apply_indexing(batched, shared):
    small, rows = batched
    index = jnp.argmax(small[0])
    branch = jax.lax.cond(rows[0] > 0, jnp.sin, jnp.cos, small)
    solved = jnp.linalg.solve(small @ small.T + jnp.eye(3), small[:, index])
    return (small.at[1, index].set(rows[index]), jnp.sort(small, 1), branch, solved), shared.sum()


def apply_row_sums(batched, shared):
    """A step of least squares, at a zero dose too, on row counts that no strip divides."""
    small, rows = batched
    x, point = np.arange(37.0), list(jnp.abs(small[0, :2]) + 0.5)

    def compute_mean(params):
        return jnp.exp(params[0] * jnp.log(x / params[1])) / (1 + params[1] * x)

    columns = [compute_partial(compute_mean, j, point) for j in range(2)] + [rows[:37]]
    gram = jnp.stack(sum_vectors([a * b for a in columns for b in columns])).reshape(3, 3)
    root = compute_inverse_cholesky(gram, np.eye(3))
    matrix, long = jnp.stack(columns, 1), jnp.tile(rows, 30) * small[1, 1]
    moved = matrix[::-1, 0], matrix.T[1:], jnp.pad(small, 1), small[np.array([2, 0]), 1:]
    filled = (
        small[0].at[np.array([1, 9])].get(mode="fill", fill_value=np.inf)
        + small[1, :2] ** 7
        + small[2, :2] ** -3
    )
    sums = jnp.sum(jnp.log1p(long**2) ** 0.5), jnp.ones(20) @ (small[0, 0] * jnp.ones(20))
    return (root, matrix @ root, moved, filled, sums, small.max(0), (small > 0).all(1)), ()


def apply_draws(batched, shared):
    key = jax.random.fold_in(jax.random.key(3), (100 * batched[1][0] ** 2).astype(int))
    first, second = jax.random.split(key)
    bits = jax.random.bits(first, (2, 21), np.uint32), jax.random.bits(key, (3,), np.uint64) >> 20
    return (bits, jax.random.normal(second, (19, 20)), jax.random.normal(second, (23,))), ()


def check_against_vmap(function, width=WIDTH, is_cpu=True):
    """Return the shapes of all intermediate arrays under `vmap_lanes`."""
    batched = [values[:width] for values in BATCHED]
    expected = jax.jit(jax.vmap(function, (0, None), (0, None), LANE_AXIS))(batched, SHARED)
    mapped = jax.jit(partial(vmap_lanes, function, width, is_cpu=is_cpu)).trace(batched, SHARED)
    actual = mapped.lower().compile()(batched, SHARED)
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for leaves in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(*leaves, rtol=1e-11, atol=1e-13, strict=True)
    equations = list_equations(mapped.jaxpr)
    return {variable.aval.shape for equation in equations for variable in equation.outvars}


@pytest.mark.parametrize("function", [apply_products, apply_loops, apply_indexing])
def test_lanes_match_vmap_and_are_last_in_small_arrays(function):
    shapes = check_against_vmap(function)
    assert (3, 4, WIDTH) in shapes
    assert (40, WIDTH) not in shapes or function is apply_loops  # `scan` puts its sequence first


@pytest.mark.parametrize(
    "function", [apply_products, apply_loops, apply_indexing, apply_row_sums, apply_draws]
)
def test_kernels_of_a_wide_tile_match_vmap(function):
    check_against_vmap(function, WIDE_WIDTH)


@pytest.mark.parametrize(("width", "is_cpu"), [(1, True), (WIDE_WIDTH, False)])
def test_row_sums_match_vmap_in_one_lane_and_as_for_a_gpu(width, is_cpu):
    check_against_vmap(apply_row_sums, width, is_cpu)


def test_row_sums_count_each_row_once_however_the_strips_overlap():
    def sum_rows(rows, _):
        return [jnp.sum(jnp.exp(x) * (x + 1) * (x - 2) / (x * x + 3)) for x in rows], ()

    rows = [RNG.normal(size=(WIDE_WIDTH, count)) for count in (17, 19, 20, 25, 30, 37, 49, 101)]
    expected = [np.sum(np.exp(x) * (x + 1) * (x - 2) / (x * x + 3), axis=1) for x in rows]
    actual = jax.jit(partial(vmap_lanes, sum_rows, WIDE_WIDTH))(rows, ())[0]
    np.testing.assert_allclose(actual, expected, rtol=1e-12)


def test_discontinuous_functions_of_a_quotient_with_a_shared_divisor_are_exact():
    steps = [
        lambda xp, ratio: xp.floor(ratio),
        lambda xp, ratio: xp.floor(2 * ratio + 1),
        lambda xp, ratio: xp.ceil(-ratio),
        lambda xp, ratio: ratio.astype(int),
        lambda xp, ratio: abs(ratio) >= 1,
        lambda xp, ratio: ratio == 1,
        lambda xp, ratio: ratio - 1 >= 0,
        lambda xp, ratio: xp.sign(1 - ratio),
    ]

    def apply_steps(xp, pairs):
        return [
            step(xp, xp.maximum(abs(time), 0) / period) * xp.exp(-1 / period) + 2 / period
            for step, (time, period) in zip(steps, pairs, strict=True)
        ]

    period = np.full((WIDE_WIDTH, 20), 49.0)  # 49 · (1 / 49) < 1
    pairs = [(period * np.arange(20), period)] * len(steps)
    mapped = partial(vmap_lanes, lambda pairs, _: (apply_steps(jnp, pairs), ()), WIDE_WIDTH)
    np.testing.assert_allclose(jax.jit(mapped)(pairs, ())[0], apply_steps(np, pairs), rtol=1e-13)


def test_a_shared_divisor_may_be_huge():
    def compute_shares(xp, z):
        total = 1 + xp.exp(z)
        return xp.exp(z) / total * z + 1e300 / total

    z = np.tile(np.linspace(700, 709.7, 20), (WIDE_WIDTH, 1))
    mapped = partial(vmap_lanes, lambda z, _: (compute_shares(jnp, z), ()), WIDE_WIDTH)
    np.testing.assert_allclose(jax.jit(mapped)(z, ())[0], compute_shares(np, z), rtol=1e-13)


def test_small_matrix_products_have_the_dtype_of_their_result():
    def multiply_matrices(batched, _):
        counts = (40 * batched[0][:, :3]).astype(np.int8)
        widened = jnp.matmul(counts, counts, preferred_element_type=np.int32)
        return (widened + counts, (counts > 0) @ (counts > 9)), ()

    check_against_vmap(multiply_matrices)


def test_a_scatter_applies_its_function():
    check_against_vmap(lambda batched, _: (batched[0].at[1].apply(jnp.exp), ()), WIDE_WIDTH)


def test_a_loop_on_shared_values_may_sum_over_the_lanes():
    def count_lanes(batched, shared):
        total = jax.lax.fori_loop(0, 2, lambda _, x: jax.lax.psum(x, LANE_AXIS), shared[0, 0])
        return batched[0] * total, total

    check_against_vmap(count_lanes)


def test_a_kernel_with_too_many_inputs_is_split(monkeypatch):
    monkeypatch.setattr(kernels, "MAX_INPUTS", 5)
    check_against_vmap(apply_row_sums, WIDE_WIDTH)


def test_this_release_of_xla_runs_a_kernel_as_one_loop():
    def mix_scalars(batched, _):
        scales = 1 / jnp.sqrt(batched @ batched.T + 20)
        return list((scales @ scales).ravel()), ()

    mapped = jax.jit(partial(vmap_lanes, mix_scalars, WIDE_WIDTH))
    assert supports_kernels()
    assert mapped.lower(BATCHED[0], ()).compile().as_text().count(" fusion(") <= 3


def test_the_logarithm_is_accurate_to_two_ulps_and_keeps_its_limits():
    x = np.append(np.exp(RNG.uniform(-700, 700, 5000)), RNG.uniform(0.5, 2, 5000))
    np.testing.assert_array_max_ulp(jax.jit(compute_log)(x), np.log(x), 2)
    small = np.append(RNG.uniform(-1, 3, 5000), RNG.normal(size=5000) * 1e-9)
    log1p = jax.jit(lambda values: compute_log(1 + values, values))
    np.testing.assert_array_max_ulp(log1p(small), np.log1p(small), 3)
    limits = jax.jit(compute_log)(np.array([0, -0.0, -1, 1, np.inf, -np.inf, np.nan]))
    np.testing.assert_array_equal(limits, [-np.inf, -np.inf, np.nan, 0, np.inf, np.nan, np.nan])


def test_the_inverse_error_function_matches_scipy():
    tails = 1 - 2.0 ** RNG.uniform(-53, 0, 3000)
    x = np.concatenate([RNG.uniform(-1, 1, 3000), tails, -tails, [0, 1e-200, 1, -1, 2, np.nan]])
    np.testing.assert_allclose(jax.jit(compute_erf_inverse)(x), special.erfinv(x), rtol=2e-15)


def test_a_third_party_primitive_falls_back_to_vmap():
    primitive = core.Primitive("third_party")
    primitive.def_abstract_eval(lambda aval: aval)
    mlir.register_lowering(primitive, mlir.lower_fun(jnp.sin, multiple_results=False))
    batching.defvectorized(primitive)
    shapes = check_against_vmap(lambda batched, shared: (primitive.bind(batched[0]), shared))
    assert (WIDTH, 3, 4) in shapes
    assert (3, 4, WIDTH) not in shapes


@pytest.mark.parametrize(
    ("function", "expected", "absolute_error"),
    [
        (jnp.sin, np.sin, 2e-16),
        (jnp.cos, np.cos, 2e-16),
        (jnp.tanh, np.tanh, 0),
        (jnp.expm1, np.expm1, 0),
        (jax.lax.erfc, special.erfc, 1e-16),
    ],
)
def test_kernels_compute_library_functions_in_plain_arithmetic(function, expected, absolute_error):
    sizes = np.append(10 ** RNG.uniform(-200, 6, 1000), RNG.uniform(0, 7, 3000))
    x = np.concatenate([sizes, -sizes, [0, np.inf, -np.inf, np.nan]])
    [equation] = [
        e for e in list_equations(jax.make_jaxpr(function)(x).jaxpr) if e.primitive.name != "jit"
    ]
    actual = jax.jit(partial(apply_vectorized, equation.primitive, ()))(x)
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(actual, expected(x), 1.5e-15, absolute_error)


def test_the_reciprocal_root_of_any_negative_number_is_nan():
    x = np.array([-np.inf, -1e308, -1, 0, 4, np.inf])
    actual = jax.jit(partial(apply_vectorized, jax.lax.rsqrt_p, ()))(x)
    np.testing.assert_array_equal(actual, [np.nan, np.nan, np.nan, np.inf, 0.5, 0])


def test_the_sine_of_a_huge_angle_stays_bounded():
    x = 10 ** RNG.uniform(6, 300, 1000)
    actual = jax.jit(partial(apply_vectorized, jax.lax.sin_p, ()))(x)
    assert np.all(np.abs(actual - np.sin(x)) <= np.minimum(3e-16 * x, 2))


def test_the_logarithm_of_a_quotient_keeps_its_values_when_split():
    def compute_logs(batched, rows):
        return [jnp.log(jnp.abs(x)) for x in (rows / batched, batched / rows, rows * batched)], ()

    scales = np.append(RNG.normal(size=WIDE_WIDTH - 3), [0, np.inf, np.nan])
    rows = np.append(RNG.normal(size=30), [0, -np.inf])
    actual = jax.jit(partial(vmap_lanes, compute_logs, WIDE_WIDTH))(scales, rows)[0]
    expected = jax.vmap(compute_logs, (0, None))(scales, rows)[0]
    np.testing.assert_allclose(actual, expected, rtol=1e-15, atol=2e-15)
