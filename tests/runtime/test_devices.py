"""The accelerators' path, on CPU devices and mocks."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import jax
import numpy as np
import pytest

import jaxreg as jr
from jaxreg.backends import batch_loop
from jaxreg.core.problem import Problem
from jaxreg.runtime import devices, hardware, programs

TEST_DIRECTORY = Path(__file__).parent
RNG = np.random.default_rng(0)
X, YS = RNG.normal(size=30), RNG.normal(size=(70, 30))
MODEL = jr.OLS("y ~ 0 + x")
EXHAUSTED = jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: while trying to allocate 9 bytes.")


@pytest.mark.selects_tier
def test_all_devices_are_used_and_their_count_changes_no_result():
    variables = {"JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu", "JAXREG_THREADS": ""}
    variables["JAXREG_TIER"] = "compiled"
    run = subprocess.run(
        [sys.executable, TEST_DIRECTORY / "simulated_accelerators.py"],
        env=os.environ | variables | {"PYTHONPATH": str(TEST_DIRECTORY.parents[1])},
        capture_output=True,
        text=True,
    )
    assert not run.returncode, run.stderr
    report = json.loads(run.stdout)
    assert list(report) == ["blockwise", "fit_many", "fit_many on the device", "bootstrap", "study"]
    for name, measurement in report.items():
        on_first_device, on_all_devices = measurement["run_counts"]
        assert on_first_device[0] > 0 == on_first_device[1], name
        assert min(on_all_devices) > 0, name
        assert measurement["difference"] < 1e-12, name


@pytest.mark.parametrize("is_accelerator", [True, False])
def test_only_an_accelerator_is_reserved_for_one_thread(monkeypatch, is_accelerator):
    monkeypatch.setattr(devices, "is_accelerator", lambda _: is_accelerator)

    def reserve_device():
        with devices.reserve_accelerator(()):
            return True

    with ThreadPoolExecutor(1) as pool:
        with devices.reserve_accelerator(()):
            other = pool.submit(reserve_device)
            assert bool(wait([other], 0.1 if is_accelerator else 60).not_done) == is_accelerator
        assert other.result(60)


def test_tile_width_depends_on_the_smallest_memory(monkeypatch):
    def plan_layout(*gigabytes):
        gpus = tuple(
            SimpleNamespace(platform=gigabytes, memory_stats={"bytes_limit": size << 30}.copy)
            for size in gigabytes
        )
        monkeypatch.setattr(devices, "_get_usable_devices", lambda target: gpus)
        return hardware.plan_layout(10**7, 10_000)

    small, large, mixed = plan_layout(2), plan_layout(16), plan_layout(16, 2, 16)
    assert large.width == 8 * small.width
    assert small.workers * 8 * 10_000 * (small.capacity + 8 * small.width) < 1 << 30
    assert mixed == small._replace(workers=3 * small.workers)


@pytest.mark.usefixtures("compiled_tier")
def test_a_device_has_one_program_however_it_is_named(compilations):
    MODEL.fit(x=X, y=YS[0])
    compilations.clear()
    for target in ("cpu", jax.devices("cpu")[0]):
        with jax.default_device(target):
            MODEL.fit(x=X, y=YS[0])
    assert not compilations


@pytest.fixture
def limit_tile_width(monkeypatch):
    """A function that makes wider tiles run out of memory, and returns a list of their layouts."""

    def set_limit(width):
        rejected = []

        def iterate_batch(task, layout, *arguments, run=batch_loop.iterate_batch):
            if layout.width > width or layout.capacity > 32 * width:
                rejected.append(layout)
                raise EXHAUSTED
            return run(task, layout, *arguments)

        monkeypatch.setattr(batch_loop, "iterate_batch", iterate_batch)
        return rejected

    monkeypatch.setenv("JAXREG_THREADS", "1")
    layout = hardware.BatchLayout(4, 128, 1, 100)
    monkeypatch.setattr(hardware, "plan_layout", lambda *arguments: layout)
    monkeypatch.setattr("jaxreg.backends.batched.plan_layout", hardware.plan_layout)
    return set_limit


def generate(key):
    return {"x": X, "y": jax.random.normal(key, X.shape)}


def test_out_of_memory_is_retried_with_smaller_tiles(limit_tile_width):
    rejected, ys = limit_tile_width(1), np.tile(YS, (4, 1))
    np.testing.assert_allclose(MODEL.fit_many(x=X, y=ys).params["x"], ys @ X / (X @ X))
    assert len(rejected) == 1  # for three chunks

    result = MODEL.fit(x=X, y=YS[0]).bootstrap(70, seed=1)
    assert len(rejected) == 2
    for rep in (0, 33, 69):
        rows, y = result.resample(rep)
        assert result.params["x"][rep] == pytest.approx(X[rows] @ y / (X[rows] @ X[rows]))


def test_a_study_shrinks_too_and_the_smallest_tile_gives_a_clear_error(limit_tile_width):
    rejected = limit_tile_width(0)
    with pytest.raises(MemoryError, match="too little memory even for a single data set") as caught:
        jr.Study(generate, MODEL).run(2, seed=1, chunk=2)
    assert caught.value.__cause__ is EXHAUSTED
    assert [layout.capacity for layout in rejected] == [128, 32, 8, 2, 1]


def test_other_errors_are_not_retried(monkeypatch):
    calls = []

    def iterate_batch(*arguments):
        calls.append(arguments)
        raise jax.errors.JaxRuntimeError("INTERNAL: something else")

    monkeypatch.setattr(batch_loop, "iterate_batch", iterate_batch)
    monkeypatch.setenv("JAXREG_THREADS", "1")  # each thread would make a first attempt
    with pytest.raises(jax.errors.JaxRuntimeError, match="something else"):
        MODEL.fit_many(x=X, y=YS)
    assert len(calls) == 1


def test_out_of_memory_is_retried_with_smaller_blocks(monkeypatch):
    def get_program(build, options, arguments, run=programs.get_program):
        if isinstance(arguments[0], Problem) and arguments[0].dataset.row_count > max_rows:
            raise EXHAUSTED
        return run(build, options, arguments)

    monkeypatch.setattr(programs, "get_program", get_program)
    (x, y), max_rows = RNG.normal(size=(2, 70_000)), 5000
    assert MODEL.fit(x=x, y=y).params["x"] == pytest.approx(x @ y / (x @ x))
    max_rows = 100
    with pytest.raises(MemoryError, match="even for 256 rows"):
        MODEL.fit(x=x, y=y)


@pytest.fixture
def device_without_float64(monkeypatch):
    """Makes JAX's default platform one that lacks float64. Returns the platforms, to be edited."""
    device = Mock(platform="METAL", device_kind="Apple GPU")
    platforms = {None: (device,), "cpu": tuple(jax.devices("cpu"))}

    def list_devices(target):
        if isinstance(target, str) and target not in platforms:
            raise RuntimeError(f"Unknown backend {target}")
        return platforms.get(target, (target,))

    monkeypatch.setattr(devices, "_list_devices", list_devices)
    monkeypatch.setattr(devices, "_get_usable_devices", devices._get_usable_devices.__wrapped__)
    return platforms


def test_the_cpu_replaces_a_device_without_float64(device_without_float64):
    expected = YS @ X / (X @ X)
    np.testing.assert_allclose(MODEL.fit_many(x=X, y=YS).params["x"], expected, rtol=1e-11)
    assert devices.get_default_device().platform == "cpu"
    del device_without_float64["cpu"]
    with pytest.raises(jr.InputError, match=r"float64.*Apple GPU.*JAX_PLATFORMS"):
        MODEL.fit(x=X, y=YS[0])


@pytest.mark.parametrize(("dtype", "expected"), [(np.float32, False), (np.float64, True)])
def test_a_gpu_is_checked_for_float64(dtype, expected, monkeypatch):
    monkeypatch.setattr(jax, "device_put", lambda value, device: value.astype(dtype))
    assert devices._has_float64(Mock(platform="gpu")) == expected
