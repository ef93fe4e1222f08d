"""Test the GPU path, then time batches that fill the GPU against other ways to run them in JAX.

The peers get the same data, start values and outputs, in float64. Without an accelerator the
batches are small. With arguments, the tests are omitted. It stops after ten minutes.
"""

import faulthandler
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxreg as jr
from benchmarks import curves, linear
from benchmarks.harness import Case, Estimates, Peer, Workload
from benchmarks.report import run_benchmarks
from jaxreg.runtime import devices, hardware

CURVE = curves.LOGISTIC
TESTS = Path(__file__).parents[1] / "tests/runtime/on_accelerator.py"
TEST_SECONDS, ALL_SECONDS = 270, 595


def _create_chunked_run(
    fit_one: Callable[[Any], Any], inputs: Any, chunk: int
) -> Callable[[], Estimates]:
    batched = jax.jit(jax.vmap(fit_one))

    def run() -> Estimates:
        parts = [batched(inputs[start : start + chunk]) for start in range(0, len(inputs), chunk)]
        return Estimates(*(np.concatenate(arrays) for arrays in zip(*parts, strict=True)))

    return run


def _minimize_newton(objective: Callable, compute_derivatives: Callable, start: Any) -> Any:
    """Minimize by damped Newton steps, as one would write them for a single fit."""

    def run_step(carry: tuple) -> tuple:
        params, damping, _, count = carry
        gradient, curvature = compute_derivatives(params)
        step = jnp.linalg.solve(curvature + damping * jnp.diag(jnp.diag(curvature)), gradient)
        is_improved = objective(params - step) <= objective(params)
        damping = jnp.where(is_improved, damping / 10, damping * 10)
        return jnp.where(is_improved, params - step, params), damping, step @ gradient, count + 1

    return jax.lax.while_loop(
        lambda carry: (carry[2] > 1e-12) & (carry[3] < 100), run_step, (start, 1e-3, 1.0, 0)
    )[0]


def create_curves_case(count: int, dtype: str) -> Case:
    import optimistix

    x, ys = curves.simulate(CURVE, count, 48)
    mean, start = CURVE.build(jnp), np.array(list(CURVE.start.values()))
    model = jr.NLS(mean, start=CURVE.start, dtype=dtype)

    def compute_residuals(params: Any, y: Any) -> Any:
        return mean(x, *params) - y

    def compute_derivatives(params: Any, y: Any) -> tuple[Any, Any]:
        jacobian = jax.jacfwd(compute_residuals)(params, y)
        return jacobian.T @ compute_residuals(params, y), jacobian.T @ jacobian

    def append_stderr(params: Any, y: Any) -> tuple[Any, Any]:
        variance = jnp.sum(compute_residuals(params, y) ** 2) / (len(x) - len(start))
        curvature = compute_derivatives(params, y)[1]
        return params, jnp.sqrt(variance * jnp.diag(jnp.linalg.inv(curvature)))

    def fit_with_newton(y: Any) -> Any:
        def compute_rss(params: Any) -> Any:
            return jnp.sum(compute_residuals(params, y) ** 2)

        params = _minimize_newton(compute_rss, partial(compute_derivatives, y=y), start)
        return append_stderr(params, y)

    def fit_with_optimistix(y: Any) -> Any:
        solver, initial = optimistix.LevenbergMarquardt(rtol=1e-8, atol=1e-8), jnp.asarray(start)
        solution = optimistix.least_squares(compute_residuals, solver, initial, y, throw=False)
        return append_stderr(solution.value, y)

    def run() -> Estimates:
        fits = model.fit_many(x=x, y=ys, progress=False)
        return Estimates(fits.params, fits.stderr)

    peer_count = count // 16
    run_optimistix = _create_chunked_run(fit_with_optimistix, ys[:peer_count], peer_count)
    peers = [
        Peer("jit(vmap)", _create_chunked_run(fit_with_newton, ys, count // 4), count, False),
        Peer("optimistix", run_optimistix, peer_count, False),
    ]
    return Case(run, peers, count)


def create_bootstrap_case(reps: int, dtype: str) -> Case:
    x, y = linear.simulate("binomial", 1000, 9)
    fit = jr.GLM("y ~ x", "binomial", dtype=dtype).fit(x=x, y=y)
    design = np.column_stack([np.ones(1000), x])

    def refit(rows: Any) -> tuple[Any]:
        counts = jnp.bincount(rows, length=1000)

        def compute_loss(params: Any) -> Any:
            eta = design @ params
            return counts @ (jnp.logaddexp(0, eta) - y * eta)

        def compute_derivatives(params: Any) -> tuple[Any, Any]:
            return jax.grad(compute_loss)(params), jax.hessian(compute_loss)(params)

        return (_minimize_newton(compute_loss, compute_derivatives, fit.params.to_numpy()),)

    keys = jax.random.split(jax.random.key(0), reps // 4)
    run_peer = _create_chunked_run(
        lambda key: refit(jax.random.randint(key, (1000,), 0, 1000)), keys, reps // 16
    )

    def refit_first_replicate() -> Estimates:
        return _create_chunked_run(refit, fit.bootstrap(reps, seed=1).resample(0)[0][None], 1)()

    def run() -> Estimates:
        params = fit.bootstrap(reps, seed=1, progress=False).params
        return Estimates(params, np.tile(fit.stderr, (2, 1)))

    return Case(run, [Peer("jit(vmap)", run_peer, len(keys), False, refit_first_replicate)], reps)


def create_study_case(reps: int) -> Case:
    generate = linear.create_heteroscedastic_generator(100)
    simulation = jr.Study(generate, jr.OLS("y ~ x", cov="HC3"))

    def fit_ols(table: Any) -> tuple[Any, Any]:
        design = jnp.column_stack([jnp.ones(100), table["x"]])
        influence = jnp.linalg.solve(design.T @ design, design.T)
        params = influence @ table["y"]
        scaled = (table["y"] - design @ params) / (1 - jnp.sum(design * influence.T, axis=1))
        return params, jnp.sqrt(influence**2 @ scaled**2)

    def fit_first_replicate() -> Estimates:
        return Estimates(*fit_ols(simulation.run(2, seed=1).data(0)))

    keys = jax.random.split(jax.random.key(0), reps)
    run_peer = _create_chunked_run(lambda key: fit_ols(generate(key)), keys, reps // 4)
    peer = Peer("jit(vmap)", run_peer, reps, False, fit_first_replicate)
    return Case(lambda: linear.run_study(simulation, reps), [peer], reps)


def list_workloads() -> list[Workload]:
    """Batches have their full size from 32 GB of memory, where the peers' chunks fit too."""
    memory = devices.get_memory_limit() if hardware.is_on_accelerator() else 0
    scale = min(hardware.floor_power_of_two(memory >> 28), 128)
    fits, reps, runs = scale << 14, scale << 12, scale << 15
    curve, resamples = f"Curves: {fits:,} logistic x 48", f"Bootstrap: {reps:,} of 1,000 x 10"
    return [
        Workload(curve, 2, partial(create_curves_case, fits, "float64"), 5),
        Workload(resamples, 2, partial(create_bootstrap_case, reps, "float64"), 5),
        Workload(f"Study: {runs:,} of OLS with HC3", 2, partial(create_study_case, runs), 5),
        Workload(f"{curve}, float32", 2, partial(create_curves_case, fits, "float32")),
        Workload(f"{resamples}, float32", 2, partial(create_bootstrap_case, reps, "float32")),
    ]


def run_tests() -> int:
    """Run the GPU tests in a subprocess, before this process has claimed the GPU's memory."""
    try:
        command = [sys.executable, "-m", "pytest", "-q", TESTS]
        return subprocess.run(command, timeout=TEST_SECONDS).returncode
    except subprocess.TimeoutExpired:
        print(f"\nThe tests did not end within {TEST_SECONDS} seconds.")
        return 1


if __name__ == "__main__":
    faulthandler.dump_traceback_later(ALL_SECONDS, exit=True)
    test_status = 0 if sys.argv[1:] else run_tests()
    floor_status = run_benchmarks(list_workloads(), __doc__)
    # The floors apply only to a GPU.
    sys.exit(test_status or (floor_status if hardware.is_on_accelerator() else 0))
