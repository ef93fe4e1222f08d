"""Mean functions built from loops, custom derivatives, callbacks and ODE solvers.

Most are one curve, absorption and elimination of a dose, so that SciPy on its closed
form is the reference for each.
"""

import pickle

import diffrax
import equinox
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.ode import odeint
from jax.scipy.stats import norm
from scipy.optimize import curve_fit, minimize

import jaxreg as jr
from jaxreg.tracing.functions import trace_function

TIME = np.array([0.25, 0.5, 1, 1.5, 2, 3, 4, 6, 8, 12, 18, 24])
START, TRUTH = {"ka": 1.0, "ke": 0.1}, {"ka": 1.2, "ke": 0.15}
TOLERANCES = {"xtol": 1e-14, "ftol": 1e-14}


def closed_form(time, ka, ke, exp=np.exp):
    return 10 * ka / (ka - ke) * (exp(-ke * time) - exp(-ka * time))


YS = closed_form(TIME, **TRUTH) * (1 + 0.04 * np.random.default_rng(0).standard_normal((3, 12)))


@jax.custom_vjp
def reverse_exp(x):
    return jax.lax.stop_gradient(jnp.exp(x))  # so only the rule can give a derivative


reverse_exp.defvjp(lambda x: (reverse_exp(x),) * 2, lambda value, cotangent: (cotangent * value,))


def capped_exp(x):
    return np.exp(np.minimum(np.asarray(x), 700))


@jax.custom_jvp
def numpy_exp(x):
    return jax.pure_callback(capped_exp, x, x)


numpy_exp.defjvps(lambda tangent, value, x: tangent * value)


@jax.custom_vjp
def looped_exp(x):
    """Its rule has a loop, which cannot be transposed."""

    def square(carry):
        return carry[0] + 1, carry[1] ** 2

    return jax.lax.while_loop(lambda carry: carry[0] < 2, square, (0, jnp.exp(x / 4)))[1]


looped_exp.defvjp(lambda x: (looped_exp(x), x), lambda x, cotangent: (looped_exp(x) * cotangent,))


def mean_with_vjp(time, ka, ke):
    return closed_form(time, ka, ke, reverse_exp)


def mean_with_looped_vjp(time, ka, ke):
    return closed_form(time, ka, ke, looped_exp)


def mean_with_jvp(time, ka, ke):
    return closed_form(time, ka, ke, numpy_exp)


def mean_with_scan(time, ka, ke):
    def step(amounts, interval):
        gut, blood = amounts
        blood = (
            blood * reverse_exp(-ke * interval) + gut * closed_form(interval, ka, ke, jnp.exp) / 10
        )
        return (gut * jnp.exp(-ka * interval), blood), blood

    return jax.lax.scan(step, (10.0, 0.0), jnp.diff(time, prepend=0))[1]


def compute_derivative(time, amounts, rates):
    absorbed = rates[0] * amounts[0]
    return jnp.array([-absorbed, absorbed - rates[1] * amounts[1]])


def mean_with_diffrax(time, ka, ke):
    problem = (
        diffrax.ODETerm(compute_derivative),
        diffrax.Tsit5(),
        0,
        24,
        0.1,
        jnp.array([10.0, 0]),
        (ka, ke),
    )
    control = diffrax.PIDController(1e-9, 1e-9)
    saved = diffrax.SaveAt(ts=time)
    return diffrax.diffeqsolve(*problem, saveat=saved, stepsize_controller=control).ys[:, 1]


def mean_with_odeint(time, ka, ke):
    times, dose = jnp.append(0, time), jnp.array([10.0, 0])
    return odeint(
        lambda y, t, rates: compute_derivative(t, y, rates), dose, times, (ka, ke), rtol=1e-10
    )[1:, 1]


def parametrize_means(
    *fast_means, slow_means=(mean_with_vjp, mean_with_jvp, mean_with_scan, mean_with_diffrax)
):
    """Each takes seconds to compile, and an ODE tens of seconds, so most are marked slow."""
    means = [
        pytest.param(mean, marks=() if mean in fast_means else pytest.mark.slow, id=mean.__name__)
        for mean in {*fast_means, *slow_means}
    ]
    return pytest.mark.parametrize("mean", sorted(means, key=lambda mean: mean.id))


def fit_with_scipy(y, time=TIME):
    params, cov = curve_fit(closed_form, time, y, list(START.values()), **TOLERANCES)
    return np.array([params, np.sqrt(cov.diagonal())])


@parametrize_means(
    mean_with_vjp,
    mean_with_looped_vjp,
    mean_with_jvp,
    mean_with_scan,
    slow_means=(mean_with_diffrax, mean_with_odeint),
)
def test_a_fit(mean, compilations, compiled_tier):
    fit = jr.NLS(mean, start=START).fit(time=TIME, y=YS[0])
    np.testing.assert_allclose([fit.params, fit.stderr], fit_with_scipy(YS[0]), rtol=2e-6)
    compilations.clear()
    jr.NLS(mean, start=START).fit(time=TIME, y=YS[1])
    assert not compilations


@parametrize_means()
def test_no_start_values(mean):
    fit = jr.NLS(mean).fit(time=TIME, y=YS[0])
    np.testing.assert_allclose([fit.params, fit.stderr], fit_with_scipy(YS[0]), rtol=2e-6)


@parametrize_means(mean_with_vjp)
def test_many_fits(mean):
    fits = jr.NLS(mean, start=START).fit_many(time=TIME, y=YS)
    actual = np.stack([fits.params, fits.stderr], axis=1)
    np.testing.assert_allclose(actual, [fit_with_scipy(y) for y in YS], rtol=2e-6)


@parametrize_means()
def test_a_bootstrap(mean):
    boot = jr.NLS(mean, start=START).fit(time=TIME, y=YS[0]).bootstrap(5, seed=1)
    resampled_rows = [np.repeat(np.arange(12), boot.weights(i).astype(int)) for i in range(5)]
    expected = [fit_with_scipy(YS[0, rows], TIME[rows])[0] for rows in resampled_rows]
    np.testing.assert_allclose(boot.params, expected, rtol=2e-6)


@parametrize_means(mean_with_scan)
def test_a_study_that_also_draws_from_the_mean(mean):
    def generate(key):
        noise = 0.1 * jax.random.normal(key, TIME.shape)
        return {"time": TIME, "y": mean(jnp.array(TIME), **TRUTH) + noise}

    result = jr.Study(generate, jr.NLS(mean, start=START)).run(3, seed=1)
    actual = result.replicates().sort_values(["rep", "param"])["estimate"].to_numpy()
    expected = [fit_with_scipy(result.data(rep)["y"])[0] for rep in range(3)]
    np.testing.assert_allclose(actual.reshape(3, 2), expected, rtol=2e-6)


@parametrize_means(mean_with_vjp)
def test_a_gamma_glm(mean):
    def deviance(params):
        ratio = YS[0] / closed_form(TIME, *params)
        return 2 * np.sum(ratio - 1 - np.log(ratio))

    best = minimize(deviance, [1, 0.1], method="Nelder-Mead", options={"xatol": 1e-10}).x
    fit = jr.GLM(mean, "gamma", start=START).fit(time=TIME, y=YS[0])
    np.testing.assert_allclose(fit.params, best, rtol=2e-6)


@parametrize_means(mean_with_scan)
def test_a_likelihood_has_second_derivatives(mean):
    def create_density(mean):
        return lambda y, time, ka, ke: norm.logpdf(y, mean(time, ka, ke), 0.2)

    def reference_mean(time, ka, ke):
        return closed_form(time, ka, ke, jnp.exp)

    fit = jr.MLE(create_density(mean), start=START).fit(time=TIME, y=YS[0])
    np.testing.assert_allclose(fit.params, fit_with_scipy(YS[0])[0], rtol=2e-6)
    hessian = jax.jit(
        jax.hessian(lambda at: -create_density(reference_mean)(YS[0], TIME, *at).sum())
    )
    np.testing.assert_allclose(fit.cov, np.linalg.inv(hessian(fit.params.to_numpy())), rtol=1e-5)


def test_a_fit_with_a_local_custom_vjp_pickles():
    @jax.custom_vjp
    def exp(x):
        return jnp.exp(x)

    exp.defvjp(lambda x: (exp(x),) * 2, lambda value, cotangent: (cotangent * value,))
    model = jr.NLS(lambda time, ka, ke: closed_form(time, ka, ke, exp), start=START)
    fit = pickle.loads(pickle.dumps(model)).fit(time=TIME, y=YS[0])
    np.testing.assert_allclose([fit.params, fit.stderr], fit_with_scipy(YS[0]), rtol=2e-6)


def test_a_runtime_check_fails_only_its_own_lane():
    traced, constants = trace_function(
        lambda x: 2 * equinox.error_if(x, x < 0, "negative"), np.ones(())
    )
    actual = jax.jit(jax.vmap(lambda x: traced(constants, x)))(np.array([1.0, -1.0, 3.0]))
    np.testing.assert_array_equal(actual, [2, np.nan, 6])


def test_a_callback_in_a_rule_can_be_batched():
    traced, constants = trace_function(numpy_exp, np.ones(()))
    slopes = jax.jit(jax.vmap(jax.grad(lambda x: traced(constants, x))))(TIME)
    np.testing.assert_allclose(slopes, np.exp(TIME))


def test_a_zero_dose_inside_a_loop():
    def effect(dose, top, half):
        def step(level, dose):
            level = level / 2 + top / (1 + (half / dose) ** 1.5)
            return level, level

        return jax.lax.scan(step, 0.0, dose)[1]

    def compute_reference(dose, top, half):
        pulses = top * dose**1.5 / (dose**1.5 + half**1.5)
        return np.convolve(pulses, 0.5 ** np.arange(12))[:12]

    dose = np.tile([0, 1, 3, 9.0], 3)
    y = compute_reference(dose, 4, 2) + YS[0] - closed_form(TIME, **TRUTH)
    fit = jr.NLS(effect, start=[3, 1]).fit(dose=dose, y=y)
    params, cov = curve_fit(compute_reference, dose, y, [3, 1], **TOLERANCES)
    np.testing.assert_allclose([fit.params, fit.stderr], [params, cov.diagonal() ** 0.5], rtol=2e-6)


@pytest.mark.slow
def test_many_parameters_through_a_loop_without_a_reverse_mode():
    def mean(x, beta):
        def add(carry):
            return carry[0] + 1, carry[1] + x @ beta

        return jax.lax.while_loop(lambda carry: carry[0] < 2, add, (0, jnp.zeros(len(x))))[1]

    x, y = np.random.default_rng(1).standard_normal((2, 30, 13))
    fit = jr.NLS(mean, start={"beta": np.zeros(13)}, solver="lbfgs").fit(x=x, y=y[:, 0])
    np.testing.assert_allclose(fit.params, np.linalg.lstsq(2 * x, y[:, 0])[0], atol=1e-8)
