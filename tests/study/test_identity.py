"""A store never mixes two studies, and a replay reproduces its replicate or raises."""

import dataclasses
import functools
import importlib
import logging
import pickle
import sqlite3
import sys
import threading
from contextlib import closing

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import jaxreg as jr

LINE = jr.OLS("y ~ x")
X = np.linspace(0.1, 2, 8)


def draw_columns(rng, get_scale):
    """The scale affects no replicate that a test runs, so only a digest detects a change."""
    noise = rng.normal(size=8)
    return {"x": X, "y": X + (get_scale() if noise[0] > 6 else 1) * noise}


# Each returns a function that reads a scale, and one that changes that scale.
def create_class_attribute(directory):
    class Settings:
        scale = 3

    return lambda: Settings.scale, lambda: setattr(Settings, "scale", 9)


def create_private_slot_behind_a_property(directory):
    class Settings:
        __slots__ = ("_scale",)
        scale = property(lambda self: self._scale)

    settings = Settings()
    settings._scale = 3
    return lambda: settings.scale, lambda: setattr(settings, "_scale", 9)


def create_bound_method(directory):
    class Simulator:
        def get_scale(self):
            return self.scale

    simulator = Simulator()
    simulator.scale = 3
    return simulator.get_scale, lambda: setattr(simulator, "scale", 9)


def create_callable_dataclass(directory):
    @dataclasses.dataclass
    class Scale:
        _value: float

        def __call__(self):
            return self._value

    return (scale := Scale(3)), lambda: setattr(scale, "_value", 9)


def create_computed_attribute_name(directory):
    class Settings:
        noise_scale = 3

    name = "noise"
    return lambda: getattr(Settings, f"{name}_scale"), lambda: setattr(Settings, "noise_scale", 9)


def import_settings(directory):
    (directory / "study_settings.py").write_text("SCALE = 3\n")
    sys.modules.pop("study_settings", None)
    importlib.invalidate_caches()
    return importlib.import_module("study_settings")


def create_module_attribute(directory):
    module = import_settings(directory)
    return lambda: module.SCALE, lambda: setattr(module, "SCALE", 9)


def create_local_import(directory):
    def get_scale():
        from study_settings import SCALE

        return SCALE

    return get_scale, functools.partial(setattr, import_settings(directory), "SCALE", 9)


def create_frozen_distribution(directory):
    distributions = [stats.t(3)]
    return lambda: distributions[0].std(), lambda: distributions.__setitem__(0, stats.t(9))


def create_method_of_a_distribution(directory):
    distribution = stats.norm(scale=3)
    return distribution.std, lambda: distribution.kwds.update(scale=9)


def create_table_cell(directory):
    table = pd.DataFrame({"scale": np.ones(5000), "label": "a"})
    return lambda: table["scale"].sum(), lambda: table.loc.__setitem__((2500, "scale"), 9)


def create_ufunc(directory):
    functions = {"scale": np.exp}
    return lambda: functions["scale"](2), lambda: functions.update(scale=np.sqrt)


def create_set(directory):
    scales = {3}
    return lambda: max(scales), lambda: scales.add(9)


def create_file(directory):
    (path := directory / "scale.txt").write_text("3")
    return lambda: float(path.read_text()), lambda: path.write_text("9")


def create_cached_helper(directory):
    scales = [3]
    return functools.cache(lambda: scales[0]), lambda: scales.insert(0, 9)


CASES = [function for name, function in list(globals().items()) if name.startswith("create_")]


@pytest.mark.parametrize("role", ["generator", "method"])
@pytest.mark.parametrize("create_case", CASES)
def test_a_store_rejects_a_changed_value(create_case, role, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    get_scale, change_scale = create_case(tmp_path)
    if role == "generator":
        study = jr.Study(lambda rng: draw_columns(rng, get_scale), LINE)
    else:
        study = jr.Study(
            lambda rng: draw_columns(rng, int), lambda y: get_scale() if y[0] > 9 else y[0]
        )
    study.run(3, 1, tmp_path / "store")
    study.run(5, 1, tmp_path / "store")
    change_scale()
    with pytest.raises(jr.InputError, match=f"another {role}"):
        study.run(7, 1, tmp_path / "store")


def test_counters_and_unused_attributes_may_change(tmp_path):
    class Simulator:
        def __init__(self):
            self.scale, self.call_count, self.lock = 3, 0, threading.Lock()
            self.logger, self.pilot_fit = logging.getLogger("simulator"), LINE.fit(x=X, y=X**2)

        def generate(self, rng):
            with self.lock:
                self.call_count += 1
            self.logger.debug("Drawing")
            self.last = draw_columns(rng, lambda: self.scale * self.pilot_fit.predict(x=X))
            return self.last

    simulator = Simulator()
    study = jr.Study(simulator.generate, LINE)
    simulator.result = study.run(3, 1, tmp_path)
    simulator.pilot_fit.summary()
    expected = jr.Study(Simulator().generate, LINE).run(6, 1).replicates()
    pd.testing.assert_frame_equal(study.run(6, 1, tmp_path).replicates(), expected)
    simulator.scale = 9
    with pytest.raises(jr.InputError, match="another generator"):
        study.run(9, 1, tmp_path)


def test_an_unreadable_object_is_rejected_only_with_a_store(tmp_path):
    with closing(sqlite3.connect(":memory:")) as connection:
        study = jr.Study(lambda rng: draw_columns(rng, lambda: connection.total_changes), LINE)
        with pytest.raises(jr.InputError, match=r"sqlite3\.Connection"):
            study.run(3, 1, tmp_path)
        assert not list(tmp_path.iterdir())
        assert len(study.run(3, 1).data(2)["y"]) == 8


def test_objects_in_the_grid_are_compared_by_value(tmp_path):
    class Noise:
        scale = 3

    def generate(rng, noise):
        return draw_columns(rng, lambda: noise.scale)

    def generate_differently(rng, noise):
        return draw_columns(rng, lambda: 2 * noise.scale)

    noise, other = Noise(), stats.norm(0, 2)
    jr.Study(generate, LINE, {"noise": [noise]}).run(3, 1, tmp_path)
    for function, model, cause in [
        (generate_differently, LINE, "another generator"),
        (generate, jr.OLS("y ~ x", cov="HC3"), "another method"),
    ]:
        with pytest.raises(jr.InputError, match=cause):
            jr.Study(function, model, {"noise": [other]}).run(3, 1, tmp_path)
    jr.Study(generate, LINE, {"noise": [other]}).run(3, 1, tmp_path)
    noise.scale = 9
    with pytest.raises(jr.InputError, match="another generator"):
        jr.Study(generate, LINE, {"noise": [noise]}).run(5, 1, tmp_path)


@pytest.mark.slow
def test_values_in_a_callback_or_an_optimizer_are_compared(tmp_path):
    limits = [50.0]

    def generate(key):
        y = jax.random.normal(key, X.shape)
        return {"x": X, "y": jax.pure_callback(lambda y: np.minimum(y, limits[0]), y, y)}

    def run_study(memory_size):
        model = jr.NLS(lambda x, b: b * x, start=[1], solver=optax.lbfgs(memory_size=memory_size))
        return jr.Study(generate, model).run(2, 1, tmp_path)

    run_study(5)
    result = run_study(5)
    with pytest.raises(jr.InputError, match="another method"):
        run_study(6)
    limits[0] = -5.0
    with pytest.raises(jr.InputError, match="no longer draws"):
        result.data(1)
    limits[0] = 60.0
    with pytest.raises(jr.InputError, match="another generator"):
        run_study(5)


@pytest.mark.parametrize("is_stored", [False, True])
@pytest.mark.parametrize("change", [{"slope": 1.0001}, {"unit": 2e-12}, {"label": "c"}])
def test_a_replay_of_changed_draws_raises(change, is_stored, tmp_path):
    settings = {"slope": 1, "unit": 1e-12, "label": "b", "unused": 0}

    def generate(rng):
        extras = {"dose": settings["unit"] * X, "arm": ["a", settings["label"]] * 4}
        return {"x": X, "y": settings["slope"] * X + rng.normal(size=8)} | extras

    result = jr.Study(generate, LINE).run(5, 1, tmp_path if is_stored else None)
    settings["unused"] = 1
    assert_allclose(result.fit(3).params, result.replicates().query("rep == 3")["estimate"])
    settings.update(change)
    for replay in (result.data, result.fit, pickle.loads(pickle.dumps(result)).data):
        with pytest.raises(jr.InputError, match="no longer draws"):
            replay(3)


def test_a_replay_uses_the_runs_random_stream_and_mean_function():
    rates = [0.7]

    def generate(key):
        return {"x": X, "y": jnp.exp(-X) + 0.1 * jax.random.normal(key, X.shape)}

    study = jr.Study(generate, jr.NLS(lambda x, a: a * jnp.exp(-rates[0] * x), start=[1]))
    with jax.threefry_partitionable(False):
        result = study.run(4, 1)
    assert_allclose(result.fit(3).params["a"], result.replicates()["estimate"][3], rtol=1e-7)
    rates[0] = 0.7001
    with pytest.raises(jr.InputError, match="has changed since the run"):
        result.fit(3)
