"""Stores survive kills, full disks, damage and concurrent runs; executors change no result."""

import errno
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxreg as jr

ROOT = Path(__file__).parents[2]
SOURCE = """
import jax, jax.numpy as jnp, jaxreg as jr

def generate_line(key, n, slope=0.0, sd=1.0):
    x = jnp.linspace(-1, 1, n)
    return {"x": x, "y": 1 + slope * x + sd * jax.random.normal(key, (n,))}

LINE = jr.OLS("y ~ x")
GRID = {"n": [8], "slope": [0.0, 1.5]}
STUDY = jr.Study(generate_line, {"ols": LINE}, GRID, lambda slope: {"x": slope})
"""
exec(SOURCE, SHARED := {"__name__": "__main__"})  # so that other processes run the same study
generate_line, LINE, STUDY = (SHARED[name] for name in ("generate_line", "LINE", "STUDY"))
GRID = {"n": [8], "slope": [0.0, 1.5]}


def read_files(store, pattern="*.*"):
    paths = (path for path in store.rglob(pattern) if path.is_file())
    return {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in paths}


def assert_matches_fresh_run(result, reps):
    expected = STUDY.run(reps, seed=1)
    pd.testing.assert_frame_equal(result.replicates(), expected.replicates(), rtol=0, atol=1e-9)
    pd.testing.assert_frame_equal(result.summary(), expected.summary())


def test_more_replicates_cells_and_methods_extend_a_store(tmp_path):
    jr.Study(generate_line, {"ols": LINE}, {"n": [8], "slope": [1.5]}).run(
        130, 1, tmp_path, chunk=100
    )
    before = read_files(tmp_path)
    assert_matches_fresh_run(STUDY.run(350, store=tmp_path), 350)
    assert before.items() < (after := read_files(tmp_path)).items()
    assert (
        sum(len(pd.read_parquet(path)) for path in read_files(tmp_path, "*.parquet")) == 2 * 2 * 350
    )
    assert_matches_fresh_run(STUDY.run(200, 1, tmp_path), 200)
    assert read_files(tmp_path) == after
    result = jr.Study(generate_line, {"ols": LINE, "twin": LINE}, GRID).run(350, 1, tmp_path)
    assert (result.contrast()["bias"].abs() < 1e-12).all()
    assert len(jr.StudyResult.open(tmp_path).replicates()) == 2 * 2 * 2 * 350


def generate_clipped(key, n, slope):
    data = generate_line(key, n, slope)
    return data | {"y": jnp.where(data["y"] > 6, 0, data["y"])}


def test_a_changed_study_is_rejected(tmp_path):
    STUDY.run(50, 1, tmp_path)
    before = read_files(tmp_path)
    for generate, method, grid, seed, cause in [
        (generate_line, LINE, GRID, 2, "another seed"),
        (generate_clipped, LINE, GRID, 1, "another generator"),
        (generate_clipped, LINE, {"n": [8], "slope": [7.0]}, 1, "another generator"),
        (generate_line, jr.OLS("y ~ x", cov="HC3"), GRID, 1, "another method"),
        (
            generate_line,
            jr.OLS("y ~ x", cov="HC3"),
            {"n": [8], "slope": [7.0]},
            1,
            "another method",
        ),
        (generate_line, LINE, {"n": [8]}, 1, "another grid"),
    ]:
        with pytest.raises(jr.InputError, match=cause):
            jr.Study(generate, {"ols": method}, grid).run(60, seed, tmp_path)
    assert read_files(tmp_path) == before
    manifest = tmp_path / "manifest.json"
    manifest.write_text(manifest.read_text().replace('"stream": 1', '"stream": 0'))
    with pytest.raises(jr.InputError, match="random stream"):
        STUDY.run(60, 1, tmp_path)
    with pytest.raises(jr.InputError, match="other files"):
        STUDY.run(60, 1, ROOT / "docs")


def test_truncated_files_are_replaced(tmp_path):
    STUDY.run(300, 1, tmp_path, chunk=100)
    intact = read_files(tmp_path, "*.parquet")
    truncated = next(iter(intact))
    for path in (truncated, truncated.with_name("manifest.json"), tmp_path / "manifest.json"):
        os.truncate(path, path.stat().st_size // 2)
    with pytest.raises(jr.InputError, match="another seed"):
        STUDY.run(300, 2, tmp_path)
    with pytest.warns(jr.FitWarning, match="1 damaged"):
        assert_matches_fresh_run(STUDY.run(300, 1, tmp_path), 300)
    assert [
        path for path, state in read_files(tmp_path, "*.parquet").items() if state != intact[path]
    ] == [truncated]


def test_a_full_disk_loses_nothing(tmp_path, monkeypatch):
    remaining_writes = iter(range(6))

    def sync_until_full(descriptor):
        if next(remaining_writes, None) is None:
            os.ftruncate(descriptor, 10)
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", sync_until_full)
        with pytest.raises(OSError, match="No space"):
            STUDY.run(500, 1, tmp_path, chunk=100)
    before = read_files(tmp_path, "*.parquet")
    assert len(before) == 3
    assert_matches_fresh_run(STUDY.run(500, 1, tmp_path), 500)
    assert before.items() < read_files(tmp_path).items()


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
def test_two_killed_processes_leave_a_valid_store(tmp_path):
    script = SOURCE + f"input(STUDY.run(1, 1)); STUDY.run(3000, 1, {str(tmp_path)!r}, chunk=10)"
    options = {"cwd": ROOT, "stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with (
        subprocess.Popen([sys.executable, "-c", script], **options) as first,
        subprocess.Popen([sys.executable, "-c", script], **options) as second,
    ):
        for process in (first, second):  # both have compiled before either begins
            assert process.stdout.read(1)
        for process in (first, second):
            os.write(process.stdin.fileno(), b"\n")
        for process, count in zip(
            (first, second), np.random.default_rng().integers(20, 100, 2).cumsum(), strict=True
        ):
            while len(list(tmp_path.rglob("*.parquet"))) < count and process.poll() is None:
                time.sleep(0.002)
            process.kill()
    assert (first.returncode, second.returncode) == (-signal.SIGKILL,) * 2
    before = read_files(tmp_path, "*.parquet")
    assert_matches_fresh_run(STUDY.run(3000, 1, tmp_path), 3000)
    assert before.items() < read_files(tmp_path, "*.parquet").items()


def test_the_first_format_still_opens(tmp_path):
    shutil.copytree(Path(__file__).with_name("format_1"), tmp_path / "store")
    result = jr.StudyResult.open(tmp_path / "store")
    assert_matches_fresh_run(result, 5)
    assert_matches_fresh_run(STUDY.run(9, store=tmp_path / "store"), 9)


def test_a_dask_cluster_gives_the_same_even_when_a_worker_is_killed(tmp_path):
    from distributed import Client, LocalCluster

    marker, driver, generate = tmp_path / "killed", os.getpid(), generate_line

    def kill_worker(y):
        if os.getpid() != driver and not marker.exists():
            marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return {"first": float(y[0])}

    def count_programs():
        from jaxreg.runtime.programs import _PROGRAMS

        return len(_PROGRAMS._values)

    study = jr.Study(generate, {"ols": LINE, "fatal": kill_worker}, GRID)
    with (
        LocalCluster(
            n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
        ) as cluster,
        Client(cluster) as client,
    ):
        remote = study.run(1000, 1, executor=client.get_executor(), chunk=100)
        assert marker.exists()
        assert max(client.run(count_programs).values()) == 2  # the draws and the fit
        fits = LINE.fit_many(x=np.arange(8.0), y=np.eye(8)[:5], executor=client.get_executor())
    pd.testing.assert_frame_equal(remote.replicates(), study.run(1000, 1).replicates())
    np.testing.assert_allclose(fits.params["x"], (np.arange(5) - 3.5) / 42)


def test_other_executors():
    with ThreadPoolExecutor(3) as threads:
        assert_matches_fresh_run(STUDY.run(500, 1, executor=threads, chunk=64), 500)
    if "fork" in multiprocessing.get_all_start_methods():
        forking = ProcessPoolExecutor(1, multiprocessing.get_context("fork"))
        with forking, pytest.raises(jr.InputError, match="spawn"):
            STUDY.run(10, 1, executor=forking)


def test_functions_are_equal_after_pickling():
    import cloudpickle

    scale = np.array([2.0])
    model = jr.GLM(lambda x, a: a * jnp.exp(scale * x), "poisson", start={"a": 1})
    spec = model.fit(x=np.arange(3.0), y=np.array([1.0, 9, 50]))._solution.spec
    assert cloudpickle.loads(cloudpickle.dumps(spec)).builder == spec.builder


def test_values_that_a_python_generator_reads_are_part_of_its_identity(tmp_path):
    settings, calls = {"outliers": 1e-4}, []

    def generate(rng):
        calls.append(1)
        return {"y": rng.normal(size=5) + 100 * (rng.random() < settings["outliers"])}

    def estimate_mean(y):
        return {"mu": y.mean()}

    jr.Study(generate, estimate_mean, truth={"mu": 7}).run(10, 1, tmp_path)
    corrected = jr.Study(generate, estimate_mean, truth={"mu": 0}).run(20, 1, tmp_path)
    pd.testing.assert_frame_equal(jr.StudyResult.open(tmp_path).summary(), corrected.summary())
    settings["outliers"] = 1e-3
    with pytest.raises(jr.InputError, match="another generator"):
        jr.Study(generate, estimate_mean).run(30, 1, tmp_path)
