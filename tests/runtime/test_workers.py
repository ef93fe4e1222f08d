"""An executor's workers compute with the caller's modules and settings."""

import importlib
import os
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxreg as jr

X = np.linspace(0.1, 2, 10)
LINE = jr.OLS("y ~ x")
MODULE = """
import functools
import jax

SLOPE = 0.0

class Settings:
    offset = 0.0

@functools.cache
def get_slope(unused):
    return SLOPE

def compute_mean(x, a):
    return a + SLOPE * x

def generate(rng):
    x = rng.normal(size=10)
    return {"x": x, "y": Settings.offset + get_slope(x[0]) * x + 1e-9 * rng.normal(size=10)}

def generate_with_jax(key):
    x, noise = jax.random.normal(key, (2, 10))
    return {"x": x, "y": Settings.offset + SLOPE * x + 1e-9 * noise}
"""
SCRIPT = """
from concurrent.futures import ProcessPoolExecutor
import jax.numpy as jnp, numpy as np, jaxreg as jr

X = jnp.linspace(0, 1, 5) * 2  # this starts JAX's threads in whichever process imports the script

if __name__ == "__main__":
    with ProcessPoolExecutor(1) as pool:
        fits = jr.OLS("y ~ 0 + x").fit_many(x=X, y=np.outer([2, 3], X) + 1e-9, executor=pool)
    print(fits.params["x"].round(6).tolist())
"""


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    path = tmp_path_factory.mktemp("modules")
    with pytest.MonkeyPatch.context() as patch:
        (path / "worker_design.py").write_text(MODULE)
        patch.syspath_prepend(path)
        yield path
    sys.modules.pop("worker_design", None)


@pytest.fixture(scope="module")
def pool(directory):
    with ProcessPoolExecutor(1) as executor:
        yield executor


@pytest.fixture
def design(directory, monkeypatch):
    module = importlib.import_module("worker_design")
    monkeypatch.setattr(module, "SLOPE", 5.3)
    monkeypatch.setattr(module.Settings, "offset", 1.7)
    return module


def test_workers_read_the_callers_module_globals(pool, design):
    for generate in (design.generate, design.generate_with_jax, lambda rng: design.generate(rng)):
        replicates = jr.Study(generate, LINE).run(2, 1, executor=pool).replicates()
        assert_allclose(replicates["estimate"], [1.7, 1.7, 5.3, 5.3])
    fits = jr.NLS(design.compute_mean, start=[1]).fit_many(x=X, y=[X, 2 * X], executor=pool)
    assert_allclose(fits.params["a"], np.array([-4.3, -3.3]) * X.mean())


def test_a_changed_module_that_cannot_be_sent_is_rejected(pool, design):
    def generate(rng):
        import worker_design

        return worker_design.generate(rng)

    with pytest.raises(jr.InputError, match="worker_design"):
        jr.Study(generate, LINE).run(2, 1, executor=pool)


@pytest.mark.slow
def test_workers_use_the_callers_random_stream(pool):
    fit = LINE.fit(x=X, y=np.sin(9 * X))

    def compute_stderr(executor):
        return fit.bootstrap(9, "parametric", seed=1, executor=executor).stderr

    default = compute_stderr(pool)
    with jax.threefry_partitionable(False), ThreadPoolExecutor(1) as threads:
        expected = compute_stderr(None)
        assert_allclose([compute_stderr(pool), compute_stderr(threads)], [expected] * 2)
    assert not np.allclose(default, expected)


@pytest.mark.selects_tier
def test_the_default_process_pool_works_after_a_script_has_started_jax(tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    variables = {"PYTHONPATH": str(Path(jr.__file__).parents[1]), "JAXREG_TIER": "compiled"}
    run = subprocess.run(
        [sys.executable, script], env=os.environ | variables, capture_output=True, timeout=300
    )
    assert run.stdout.strip() == b"[2.0, 3.0]", run.stderr.decode()
