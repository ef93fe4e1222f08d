"""`dtype="float32"` takes its steps in float32, and converges as accurately as float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.optimize import least_squares

import jaxreg as jr
from jaxreg.backends.batched import BatchedBackend
from jaxreg.backends.mixed_precision import Float32Task
from jaxreg.runtime.float32_replay import Float32Tree, run_in_float32
from jaxreg.tracing.jaxprs import list_equations

RNG = np.random.default_rng(0)
X, NOISE = np.linspace(0.1, 4, 50), RNG.normal(size=(40, 50))
DESIGN = RNG.normal(size=(50, 7))
TIMESTAMP, FACTORS = 1.7e9, np.array([0.3, 0.7])


class InterceptedError(Exception):
    pass


@pytest.fixture
def refitted_indices(monkeypatch):
    """Return a list that collects the indices of the data sets that are refitted in float64."""
    recorded, solve = [], BatchedBackend.run_solver

    def record_indices(backend, solver, options, indices, inputs):
        if not hasattr(solver, "task"):
            recorded.extend(indices)
        return solve(backend, solver, options, indices, inputs)

    monkeypatch.setattr(BatchedBackend, "run_solver", record_indices)
    return recorded


def assert_least_squares(fits, design, ys):
    """Compare with NumPy's QR decomposition of the centred design."""
    q, r = np.linalg.qr(design - design.mean(axis=0))
    ys = (ys - ys.mean(axis=1, keepdims=True)).T
    variance = np.sum((ys - q @ (q.T @ ys)) ** 2, axis=0) / (len(q) - len(r) - 1)
    errors = np.sqrt(variance[:, None] * np.sum(np.linalg.inv(r) ** 2, axis=1))
    assert (fits.status == "converged").all()
    assert (
        np.abs((fits.params.iloc[:, 1:] - np.linalg.solve(r, q.T @ ys).T) / errors).max(axis=None)
        < 1e-3
    )
    np.testing.assert_allclose(fits.stderr.iloc[:, 1:], errors, rtol=1e-3)


@pytest.mark.parametrize(
    ("x_shift", "y_shift", "stays_in_float32"),
    [(0, 0, True), (0, 1e5, True), (60, 0, False), (0, 1e9, None)],
)
@pytest.mark.slow
def test_offsets_cost_no_accuracy(x_shift, y_shift, stays_in_float32, refitted_indices):
    ys = NOISE + DESIGN[:, 0] + y_shift
    fits = jr.OLS("y ~ x", dtype="float32").fit_many(x=3 * x_shift + DESIGN, y=ys)
    assert_least_squares(fits, DESIGN, ys)
    assert stays_in_float32 is None or len(refitted_indices) == (0 if stays_in_float32 else len(ys))


def test_calendar_years_as_a_predictor():
    fit = jr.OLS("y ~ x", dtype=np.float32).fit(x=2020 + X, y=X + NOISE[0])
    (slope, intercept), cov = np.polyfit(X, X + NOISE[0], 1, cov=True)
    assert fit.params.tolist() == pytest.approx([intercept - 2020 * slope, slope], rel=1e-6)
    assert fit.stderr["x"] == pytest.approx(cov[0, 0] ** 0.5)
    assert fit.history["x"].iloc[0] == 0
    assert "float32" in fit.summary()


def compute_rise(x, top, rate):
    """It closes over float64 constants, one of which can hide a loss of digits."""
    return top * (1 - jnp.exp(-rate * (x - TIMESTAMP) * jnp.sum(jnp.asarray(FACTORS))))


RISE = jr.NLS(
    compute_rise, start={"top": 1, "rate": 1}, bounds={"top": (None, 2.1)}, dtype="float32"
)


@pytest.mark.parametrize("origin", [0.0, 3e4, 1.7e9])
def test_curves_reach_the_optimum_that_scipy_finds(origin, monkeypatch, refitted_indices):
    monkeypatch.setitem(globals(), "TIMESTAMP", origin + 0.01)
    x, ys = origin + X, 2 * (1 - np.exp(-X)) + 0.2 * NOISE
    with pytest.warns(jr.FitWarning, match="boundary"):
        fits = RISE.fit_many(x=x, y=ys)
    assert bool(refitted_indices) == (origin > 1e9)
    for index, y in enumerate(ys):
        best = least_squares(
            lambda p, y=y: p[0] * (1 - np.exp(-p[1] * (x - TIMESTAMP))) - y,
            [1, 1],
            bounds=([0, 0], [2.1, 9]),
            **dict.fromkeys(("xtol", "ftol", "gtol"), 1e-14),
        )
        assert fits.status[index] == ("boundary" if best.active_mask.any() else "converged")
        assert np.abs((fits.params.loc[index] - best.x) / fits.stderr.loc[index]).max() < 1e-3
        assert fits.deviance[index] == pytest.approx(2 * best.cost, rel=1e-8)


def test_divergent_fits_are_refitted_in_float64(monkeypatch):
    def solve(backend, solver, options, indices, inputs, original=BatchedBackend.run_solver):
        if not hasattr(solver, "task"):
            raise InterceptedError(indices.tolist())  # so that the fallback is not compiled
        return original(backend, solver, options, indices, inputs)

    monkeypatch.setattr(BatchedBackend, "run_solver", solve)
    monkeypatch.setitem(globals(), "TIMESTAMP", 0.01)
    ys = 2 * (1 - np.exp(-X)) + 0.2 * NOISE
    ys[20:] = 2 + 0.1 * NOISE[20:]
    ys[20:, :3] = ys[20:, 3:].mean(axis=1, keepdims=True)  # on the plateau from the first row
    with pytest.raises(InterceptedError) as caught:
        RISE.fit_many(x=X, y=ys)
    assert caught.value.args[0] == list(range(20, 40))


@pytest.mark.slow
def test_each_replicate_of_a_bootstrap_is_at_its_optimum(refitted_indices):
    y = 1.0 * (DESIGN[:, 0] + 3 * NOISE[0] > 0)
    float32_run = jr.GLM("y ~ x", "binomial", dtype="float32").fit(x=DESIGN, y=y)
    result = float32_run.bootstrap(20, "bayesian", seed=1)
    assert not refitted_indices
    design = np.column_stack([np.ones(50), DESIGN])
    for replicate, params in enumerate(result.params.to_numpy()):
        mean, weights = 1 / (1 + np.exp(-design @ params)), result.weights(replicate)
        gradient = design.T @ (weights * (y - mean))
        information = design.T @ (design * (weights * mean * (1 - mean))[:, None])
        assert gradient @ np.linalg.solve(information, gradient) < 1e-3**2


@pytest.mark.parametrize(
    "model",
    [
        RISE,
        jr.GLM("y ~ x", "poisson", dtype="float32"),
        jr.GLM(lambda x, a, b: a * x**b, "gamma", start={"a": 1, "b": 1}, dtype="float32"),
    ],
)
def test_steps_contain_no_float64(model, monkeypatch):
    def trace_step(task, job, state):
        equations = list_equations(jax.make_jaxpr(lambda: step(task, job, state))().jaxpr)
        raise InterceptedError(
            [(name.aval.dtype.name, name.aval.shape) for e in equations for name in e.outvars]
        )

    step = Float32Task.run_step
    monkeypatch.setattr(Float32Task, "run_step", trace_step)
    with pytest.raises(InterceptedError) as caught:
        model.fit_many(x=np.tile(X[:, None], 3).ravel(), y=np.ones((2, 150)))
    [types] = caught.value.args
    assert sum(dtype == "float32" and 150 in shape for dtype, shape in types) > 10
    assert "float64" not in dict(types)


def test_tall_data_match_float64():
    rng = np.random.default_rng(1)
    x = rng.normal(size=70_001)
    y = rng.poisson(np.exp(x / 2))
    fit = jr.GLM("y ~ x", "poisson", dtype="float32").fit(x=x, y=y)
    expected = jr.GLM("y ~ x", "poisson").fit(x=x, y=y)
    assert np.abs((fit.params - expected.params) / expected.stderr).max() < 1e-3
    np.testing.assert_allclose(fit.stderr, expected.stderr, rtol=1e-3)


def test_scan_and_cond_run_in_float32_but_while_does_not():
    def function(x):
        total = jax.lax.scan(lambda total, factor: (total + factor * x, None), 0.0, FACTORS)[0]
        total = jax.lax.cond(x > 0, lambda: total * np.pi, lambda: total)
        return total, jax.lax.while_loop(lambda gap: 1 + gap > 1, lambda gap: gap / 2, x)

    def replay(x):
        return run_in_float32(function, Float32Tree.from_float64(x))

    total, gap = jax.jit(replay)(np.float64(2))
    assert (total.dtype, total, gap) == (np.float32, pytest.approx(2 * np.pi), 2.0**-53)
    loops = [e for e in jax.make_jaxpr(replay)(2.0).eqns if e.primitive.name in ("scan", "cond")]
    assert [loop.outvars[0].aval.dtype for loop in loops] == [np.float32] * 2


@pytest.mark.slow
def test_a_store_distinguishes_the_dtypes(tmp_path):
    def generate(key):
        return {"x": X, "y": jax.random.normal(key, X.shape)}

    float32_run = jr.Study(generate, jr.OLS("y ~ x", dtype="float32"))
    first = float32_run.run(5, 1, tmp_path).replicates()
    assert float32_run.run(5, 1, tmp_path).replicates().equals(first)
    with pytest.raises(jr.InputError, match="OLS"):
        jr.Study(generate, jr.OLS("y ~ x")).run(5, 1, tmp_path)


@pytest.mark.parametrize(
    ("create_model", "message"),
    [
        (lambda: jr.OLS("y ~ x", dtype="float16"), "'float64' or 'float32'"),
        (lambda: jr.OLS("y ~ x", dtype="fast"), "'float64' or 'float32'"),
        (lambda: jr.NLS(compute_rise, loss="huber", dtype="float32"), "not offered with loss"),
        (
            lambda: jr.NLS(compute_rise, separate={"top": "g"}, dtype="float32"),
            "not offered with separate",
        ),
        (lambda: jr.GLM("y ~ x", solver="lbfgs", dtype="float32").fit(x=X, y=X), "needs Newton"),
        (lambda: jr.Mixed("y ~ (1 | g)", dtype="float32"), "Mixed always computes in float64"),
        (lambda: jr.Loess("y ~ x", dtype="float32"), "Loess always computes in float64"),
    ],
)
def test_unsupported_dtypes_and_models_raise(create_model, message):
    with pytest.raises(jr.InputError, match=message):
        create_model()
