"""`benchmark` makes the calls that it reports. No test here depends on a duration."""

import sys
import time

import jax
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

import jaxreg as jr
from jaxreg.arrays import xp
from jaxreg.runtime import timing
from jaxreg.runtime.programs import run_program

RNG = np.random.default_rng(0)
TABLE = pd.DataFrame({"x": RNG.normal(size=30), "y": RNG.normal(size=30)})


@pytest.mark.usefixtures("compiled_tier")
def test_table_printout_and_plot():
    model = jr.OLS("y ~ I(x<1)")
    model.fit(TABLE)
    result = jr.benchmark(model, TABLE, sizes=[40, 1], devices="cpu", rounds=1)
    table = result.to_frame()
    assert table["batch"].tolist() == [1, 40]
    assert (table["programs"] > 0).all()  # although the model had been fitted
    assert ((table["compile"] > 0) & (table["compile"] <= table["first"])).all()
    np.testing.assert_allclose(table["fits_per_second"] * table["warm"], [1, 40])
    assert (table["converged"] == 1).all()
    assert "x<1" in str(result)
    assert all(label in str(result) for label in ("Empty cache", "Filled cache", "Fits a second"))
    assert "x&lt;1" in result._repr_html_()
    warm, first = result.plot(Figure().subplots()).lines
    np.testing.assert_array_equal(warm.get_xydata(), table[["batch", "fits_per_second"]])
    np.testing.assert_allclose(first.get_ydata(), table["batch"] / table["first"])

    cached_result = jr.benchmark(model, TABLE, sizes=[1, 40], devices="cpu", rounds=1, cold=False)
    assert not cached_result.to_frame()[["compile", "programs"]].any(axis=None)


@pytest.mark.selects_tier
def test_first_calls_use_a_temporary_cache_and_warm_calls_are_compiled(
    compilations, monkeypatch, tmp_path
):
    def run():
        counts.append(len(compilations))
        return run_program(xp.negative, np.ones(2))

    monkeypatch.setenv("JAXREG_CACHE_DIR", str(tmp_path))
    for tier, expected in (("compiled", [0, 1, 1, 1]), ("auto", [0, 0, 0, 1])):
        monkeypatch.setenv("JAXREG_TIER", tier)
        compilations.clear()
        counts = []
        timing.measure_cost(run, rounds=1)
        assert counts[:4] == expected  # before the empty, filled, warm-up and first warm call
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_batch_holds_copies_of_the_data(monkeypatch):
    table = TABLE.assign(y=np.where(TABLE.y > 0, "yes", "no"), unused="?")
    model, batches, fit_many = jr.GLM("y ~ x", "binomial"), [], jr.GLM.fit_many

    def record_batch(*arguments, **options):
        batches.append(fit_many(*arguments, **options))
        return batches[-1]

    monkeypatch.setattr(jr.GLM, "fit_many", record_batch)
    jr.benchmark(model, table, sizes=30, devices="cpu", rounds=1, cold=False)
    expected = np.tile(model.fit(table).params, (30, 1))
    np.testing.assert_allclose(batches[-1].params, expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sizes": [0]}, "sizes takes positive"),
        ({"sizes": []}, "sizes takes positive"),
        ({"sizes": 10**13}, "Ask for fewer"),
        ({"rounds": 1.5}, "rounds takes positive"),
        ({"devices": "abacus"}, "platform available to JAX"),
        ({"z": np.ones(30)}, "does not use the keyword column 'z'"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(jr.InputError, match=message):
        jr.benchmark(jr.OLS("y ~ x"), TABLE, **options)


def test_a_first_call_counts_its_programs():
    program, x = jax.jit(lambda x: jax.jit(lambda x: 2 * x)(x) + 1), np.ones(3)
    assert timing.measure_first_call(lambda: program(x)).programs == 1
    assert timing.measure_first_call(lambda: program(x))[1:] == (0, 0)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux reports resident memory")
def test_peak_memory_includes_temporary_arrays():
    def run():
        temporary = np.ones(10_000_000)
        time.sleep(0.2)
        return temporary[0].item()

    assert timing.measure_peak_memory(run).host == pytest.approx(80e6, rel=0.2)
