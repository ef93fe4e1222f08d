"""A fit uses the function as it is now, on the branch that its data select."""

from contextlib import suppress

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxreg as jr

X = np.linspace(0.1, 4, 40)
NOISE = 0.01 * np.random.default_rng(0).normal(size=40)
BACKGROUND = np.sin(3 * X)


def create_scaling_functions(scale):
    """Return functions of x that compute `scale[0] * x` in a body whose trace JAX caches."""

    def multiply(x):
        return scale[0] * x

    def scan_body(carry, x):
        return carry, multiply(x)

    def loop_body(index, x):
        return multiply(x)

    def while_body(state):
        return state[0] + 1, multiply(state[1])

    return {
        "scan": lambda x: jax.lax.scan(scan_body, 0, x)[1],
        "fori_loop": lambda x: jax.lax.fori_loop(0, 1, loop_body, x),
        "while_loop": lambda x: jax.lax.while_loop(lambda s: s[0] < 1, while_body, (0, x))[1],
        "cond": lambda x: jax.lax.cond(True, multiply, jnp.sin, x),
        "jit": jax.jit(multiply),
        "inlined_jit": jax.jit(multiply, inline=True),
        "checkpoint": jax.checkpoint(multiply),
    }


@pytest.mark.slow
@pytest.mark.parametrize("name", create_scaling_functions(None))
def test_a_changed_value_in_a_cached_body_is_used(name):
    scale = [0.3]
    rescale = create_scaling_functions(scale)[name]
    model, y = jr.NLS(lambda x, gain: gain * rescale(x), start={"gain": 1}), 2 * X + NOISE
    rescale(jnp.asarray(X))  # a direct call fills JAX's caches too
    first = model.fit(x=X, y=y)
    scale[0], slope = 0.9, X @ y / (X @ X)
    assert_allclose(model.fit(x=X, y=y).params["gain"], slope / 0.9, rtol=1e-7)
    assert_allclose(model.fit_many(x=X, y=[y, y]).params["gain"], slope / 0.9, rtol=1e-7)
    assert_allclose(first.predict(x=X), slope * X, rtol=1e-7)


def test_a_changed_value_in_a_generators_cached_body_is_used():
    scale = [0.3]
    rescale = create_scaling_functions(scale)["scan"]

    def generate(key):
        return {"x": X, "y": rescale(X) + 1e-9 * jax.random.normal(key, X.shape)}

    study = jr.Study(generate, jr.OLS("y ~ 0 + x"))
    for scale[0] in (0.3, 0.9):
        assert_allclose(study.run(3, seed=1).replicates()["estimate"], scale[0])


@pytest.mark.slow
@pytest.mark.parametrize("transform", [lambda function: function, jax.jit])
def test_editing_an_array_after_a_fit_changes_only_later_fits(transform):
    offset, y = BACKGROUND.copy(), 2 * X + NOISE
    add_offset = transform(lambda mean: mean + offset)
    model = jr.NLS(lambda x, b: add_offset(b * x), start=[1])
    first = model.fit(x=X, y=y)
    offset *= 3
    for fit, values in ((first, BACKGROUND), (model.fit(x=X, y=y), offset)):
        slope = X @ (y - values) / (X @ X)
        assert_allclose(fit.params["b"], slope, rtol=1e-7)
        assert_allclose(fit.predict(x=X), slope * X + values, rtol=1e-7)
        assert_allclose(fit.bootstrap(50, "residual", seed=1).params.mean(), slope, rtol=0.1)


def has_length(x):
    with suppress(TypeError):
        return bool(len(x))
    return False


def can_broadcast(x):
    try:
        x + BACKGROUND
    except (TypeError, ValueError):
        return False
    return True


@pytest.mark.slow
@pytest.mark.parametrize(
    "condition",
    [
        lambda x: x.shape == BACKGROUND.shape,
        lambda x: jnp.size(x) == 40,
        lambda x: x.size != 1,
        lambda x: not x.size % 2,
        lambda x: x.size - 40 == 0,
        lambda x: x.shape in {(40,), (50,)},
        lambda x: x.ndim > 0,
        has_length,
        can_broadcast,
    ],
)
def test_a_function_is_fitted_on_the_branch_for_its_row_count(condition):
    model = jr.NLS(lambda x, b: b * x + (0.7 if condition(x) else 0.1), start=[1])
    y = 2 * X + 0.7 + NOISE
    expected = X @ (y - 0.7) / (X @ X)
    assert_allclose(model.fit(x=X, y=y).params["b"], expected, rtol=1e-7)
    assert_allclose(model.fit_many(x=X, y=[y, y]).params["b"], expected, rtol=1e-7)


def test_each_group_gets_the_branch_for_its_row_count():
    model = jr.NLS(lambda x, b: b * x + (1 if x.size == 25 else 0), start=[1])
    is_first = np.arange(40) < 25
    fits = model.fit_many(x=X, y=2 * X + is_first + NOISE, g=1 - is_first, by="g")
    assert_allclose(fits.params["b"], 2, atol=0.01)


def test_reading_the_shape_without_branching_keeps_rows_independent():
    def compute_mean(x, z, a, b):
        if x.shape != z.shape or x.size == 0:
            return x
        return a * jnp.ones(x.shape) + b * (x * z).reshape(x.shape[0])

    fit = jr.NLS(compute_mean, x=["x", "z"], start=[1, 1]).fit(x=X, z=X, y=X**2 + NOISE)
    assert fit._solution.spec.builder.form.rowwise


def test_a_users_psum_sums_over_the_users_axis():
    def compute_mean(x, b):
        total = jax.vmap(lambda w: jax.lax.psum(w * b, "lanes"), axis_name="lanes")(jnp.arange(3.0))
        return total[0] * x

    responses = np.arange(1, 6)[:, None] * X + NOISE
    fits = jr.NLS(compute_mean, start=[1]).fit_many(x=X, y=responses)
    assert_allclose(fits.params["b"], responses @ X / (X @ X) / 3, rtol=1e-7)
