"""Run by test_devices.py: each kind of batch on one and on two CPU devices that simulate GPUs.

It prints its measurements as JSON.
"""

import json
from collections import Counter
from unittest import mock

import jax
import numpy as np

import jaxreg as jr
from jaxreg.binding import stacks
from jaxreg.runtime import devices

FIRST, SECOND = jax.devices()
devices.is_accelerator = lambda device: True
devices.get_memory_limit = lambda: 64 << 20
devices.has_platform = lambda name: False  # so no job is small enough to stay on a CPU
run_counts, sent_sizes = Counter(), []


def run_and_count(program, *arguments, run=jax.stages.Compiled.__call__):
    """Count the calls of programs by the device of their results."""
    results = run(program, *arguments)
    run_counts.update({device.id for leaf in jax.tree.leaves(results) for device in leaf.devices()})
    leaves = jax.tree.leaves(arguments)
    sent_sizes.extend(leaf.size for leaf in leaves if isinstance(leaf, np.ndarray))
    return results


jax.stages.Compiled.__call__ = run_and_count
RNG = np.random.default_rng(0)
X, YS = RNG.normal(size=64), RNG.normal(size=(3000, 64))
LARGE_X, LARGE_Y = RNG.normal(size=(2, 300_000))
SLOPE = jax.device_put(
    np.array([2.0]), SECOND
)  # a constant that the user has committed to a device
DEVICE_YS = jax.device_put(YS.astype(np.float32), SECOND)
MODEL = jr.OLS("y ~ 0 + x")


def generate(key):
    return {"x": X, "y": SLOPE * X + jax.random.normal(key, X.shape)}


def fit_blockwise():
    fit = MODEL.fit(x=LARGE_X, y=LARGE_Y)
    np.testing.assert_allclose(fit.params, LARGE_X @ LARGE_Y / (LARGE_X @ LARGE_X))
    assert max(sent_sizes) < 65_536, "a block was sent to the device again for a later pass"
    return fit.params


def fit_batch():
    params = MODEL.fit_many(x=X, y=YS).params
    np.testing.assert_allclose(params["x"], YS @ X / (X @ X))
    return params


def fit_device_batch():
    with mock.patch.object(stacks, "pad_to_capacity", side_effect=AssertionError("sent again")):
        params = MODEL.fit_many(x=X, y=DEVICE_YS).params
    np.testing.assert_allclose(params["x"], np.asarray(DEVICE_YS, float) @ X / (X @ X))
    return params


with jax.default_device(FIRST):
    FIT = MODEL.fit(x=X, y=YS[0])
report = {}
for name, run_workload in {
    "blockwise": fit_blockwise,
    "fit_many": fit_batch,
    "fit_many on the device": fit_device_batch,
    "bootstrap": lambda: FIT.bootstrap(3000, seed=1).params,
    "study": lambda: jr.Study(generate, MODEL).run(3000, seed=1).replicates()["estimate"],
}.items():
    results, counts_by_target = [], []
    for target in (FIRST, None):
        run_counts.clear()
        with jax.default_device(target):
            results.append(np.asarray(run_workload()))
        counts_by_target.append([run_counts[FIRST.id], run_counts[SECOND.id]])
    report[name] = {
        "difference": np.abs(results[0] - results[1]).max(),
        "run_counts": counts_by_target,
    }
print(json.dumps(report))
