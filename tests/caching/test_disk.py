"""The disk cache: what it saves, what it must never serve, and each way in which it can fail."""

import errno
import os
import pickle
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import jaxlib
import numpy as np
import pytest

import jaxreg as jr
from jaxreg.caching import disk, environment
from jaxreg.caching.keys import compute_key_digest
from jaxreg.runtime import programs
from jaxreg.runtime.programs import clear_programs_temporarily
from jaxreg.tracing import staging
from jaxreg.tracing.functions import trace_function

pytestmark = pytest.mark.selects_tier
posix_only = pytest.mark.skipif(os.name != "posix", reason="uses POSIX permissions")
X = np.linspace(1, 3, 12)
Y = 2 * X + np.cos(7 * X)
SCALE = 1.0


@pytest.fixture(autouse=True)
def directory(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXREG_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("JAXREG_TIER", "numpy")
    return tmp_path / "cache"


def fit_uncached(mean):
    """Return the slope, fitted with nothing cached in memory."""
    with clear_programs_temporarily():
        return jr.NLS(mean, start=[1.0]).fit(x=X, y=Y).params.iloc[0]


def compute_exact_slope(column):
    return pytest.approx(column @ Y / (column @ column), rel=1e-7)


def check_fit():
    assert fit_uncached(lambda x, a: a * x) == compute_exact_slope(X)


def count_builds(key="key"):
    """Return 1 if the value for `key` had to be built, and 0 if it was loaded."""
    builds = []
    assert disk.Entry(key).load_or_build(lambda: builds.append(1) or [key]) == [key]
    return len(builds)


def start_python(script, **variables):
    root = str(Path(__file__).parents[2])
    return subprocess.Popen(
        [sys.executable, "-c", script],
        env=os.environ | {"PYTHONPATH": root} | variables,
        stdout=subprocess.PIPE,
        text=True,
    )


SCRIPT = """
import jax, numpy as np, jaxreg as jr
from jaxreg.runtime.tiers import use_tier
from jaxreg.tracing import staging

builds = []
for owner, name in ((staging, "_trace_program"), (jax.stages.Lowered, "compile")):
    setattr(owner, name, lambda *a, run=getattr(owner, name): builds.append(1) or run(*a))
x = np.arange(40.0)
table = {"x": x, "g": x // 5, "y": np.sin(x) + x // 5 % 3}
for tier in ("numpy", "compiled"):
    with use_tier(tier):
        print(jr.Mixed("y ~ x + (1 | g)").fit(table).stderr["x"])
print(len(builds))
"""


def test_a_second_process_neither_traces_nor_compiles():
    """The first two race to write the same entries. The mixed model's program calls LAPACK."""
    processes = [start_python(SCRIPT, PYTHONHASHSEED=seed) for seed in "12"]
    outputs = [process.communicate()[0].split() for process in processes]
    outputs.append(start_python(SCRIPT, PYTHONHASHSEED="3").communicate()[0].split())
    errors = np.array([output[:2] for output in outputs], float)
    np.testing.assert_allclose(errors, errors[0, 0], rtol=1e-8)
    assert int(outputs[0][2]) + int(outputs[1][2]) > 0
    assert outputs[2][2] == "0"


def test_programs_of_batches_are_loaded_too(compilations, monkeypatch):
    monkeypatch.setenv("JAXREG_TIER", "compiled")
    for expected_count in (1, 0):
        compilations.clear()
        with clear_programs_temporarily():
            fits = jr.OLS("y ~ 0 + x").fit_many(x=X, y=np.stack([Y, 2 * Y]))
        assert fits.params["x"][1] / 2 == compute_exact_slope(X)
        assert len(compilations) == expected_count


@pytest.mark.skipif(sys.platform != "linux", reason="XDG_CACHE_HOME is Linux's")
def test_the_default_directory_is_private_and_the_variable_moves_or_disables_it(
    tmp_path, monkeypatch
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    monkeypatch.setenv("JAXREG_CACHE_DIR", "")
    assert [count_builds(), count_builds()] == [1, 1]
    assert not list(tmp_path.iterdir())
    monkeypatch.delenv("JAXREG_CACHE_DIR")
    previous_mask = os.umask(0)
    try:
        assert [count_builds(), count_builds()] == [1, 0]
    finally:
        os.umask(previous_mask)
    [entry] = (tmp_path / "xdg/jaxreg").iterdir()
    assert [stat.S_IMODE(path.stat().st_mode) for path in (entry, entry.parent)] == [0o600, 0o700]


@posix_only
@pytest.mark.parametrize("fault", ["group", "others", "file", "owner"])
def test_nothing_that_others_can_write_is_read(fault, directory, monkeypatch):
    count_builds()
    [entry] = directory.iterdir()
    if fault == "owner":
        monkeypatch.setattr(os, "geteuid", lambda: entry.stat().st_uid + 1)
    else:
        (entry if fault == "file" else directory).chmod(0o770 if fault == "group" else 0o707)
    assert count_builds() == 1
    count_builds("other")
    assert len(list(directory.iterdir())) == (2 if fault == "file" else 1)


@pytest.mark.parametrize("tier", ["numpy", "compiled"])
def test_damaged_entries_are_replaced(tier, directory, monkeypatch):
    monkeypatch.setenv("JAXREG_TIER", tier)
    check_fit()
    for entry in directory.iterdir():
        content = bytearray(entry.read_bytes())
        content[len(content) // 2] ^= 1
        entry.write_bytes(content)
    check_fit()
    monkeypatch.delattr(staging, "translate_jaxpr")
    monkeypatch.delattr(jax.stages.Lowered, "compile")
    check_fit()


@pytest.mark.parametrize("damage", ["empty", "truncated", "swapped", "unloadable", "directory"])
def test_each_kind_of_damage_is_a_miss(damage, directory):
    count_builds("first"), count_builds("second")
    entry, other = disk.Entry("first").path, disk.Entry("second").path
    unloadable = pickle.dumps(np.ones(2))[:-9]
    contents = {
        "empty": b"",
        "truncated": entry.read_bytes()[:-1],
        "swapped": other.read_bytes(),
        "unloadable": disk._compute_checksum(entry, unloadable) + unloadable,
    }
    entry.unlink()
    entry.mkdir() if damage == "directory" else entry.write_bytes(contents[damage])
    assert count_builds("first") == 1
    assert set(directory.iterdir()) == {entry, other}


@pytest.mark.skipif(sys.platform != "linux", reason="limits the size of files")
def test_a_full_disk_leaves_no_file(directory):
    script = (
        "import resource, jaxreg as jr\n"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (64, 64))\n"
        "print(jr.OLS('y ~ 0 + x').fit(x=[1, 2], y=[1, 3]).params['x'])"
    )
    output = start_python(script, PYTHONDONTWRITEBYTECODE="1").communicate()[0]
    assert float(output) == pytest.approx(1.4)
    assert not list(directory.iterdir())


def test_a_read_only_cache_is_still_read(directory, monkeypatch):
    def raise_read_only(*arguments, **options):  # permissions would not stop root
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    count_builds()
    monkeypatch.setattr(tempfile, "mkstemp", raise_read_only)
    monkeypatch.setattr(os, "utime", raise_read_only)
    assert [count_builds(), count_builds("other"), count_builds("other")] == [0, 1, 1]
    check_fit()


def test_a_file_at_the_cache_path_is_preserved(directory):
    directory.write_text("the user's")
    check_fit()
    assert directory.read_text() == "the user's"


def test_the_size_is_bounded_and_only_entries_are_evicted(directory, monkeypatch):
    monkeypatch.setattr(disk, "MAX_CACHE_BYTES", 4 << 20)
    count_builds("used")
    (directory / "notes.txt").write_text("the user's")
    (abandoned := directory / "killed.jaxreg-partial").write_bytes(bytes(1 << 20))
    for index in range(40):
        disk.Entry(index).store(bytes(300_000))
        assert count_builds("used") == 0
        assert sum(path.stat().st_size for path in directory.iterdir()) <= 4 << 20
    assert (directory / "notes.txt").exists()
    assert not abandoned.exists()
    assert disk.Entry(39).exists()


@pytest.mark.parametrize("change", ["source", "jax", "jaxlib", "cpu", "flags", "x64", "threefry"])
def test_the_key_covers_the_environment(change, monkeypatch, request):
    count_builds()
    if change in ("jax", "jaxlib"):
        monkeypatch.setattr({"jax": jax, "jaxlib": jaxlib}[change], "__version__", "0.0.1")
    elif change == "flags":
        monkeypatch.setenv("XLA_FLAGS", "--xla_cpu_enable_fast_math=true")
    elif change in ("source", "cpu"):
        name = {"source": "compute_source_digest", "cpu": "describe_cpu"}[change]
        monkeypatch.setattr(environment, name, lambda: "other")
    else:
        context = {"x64": jax.enable_x64, "threefry": jax.threefry_partitionable}[change](False)
        context.__enter__()
        request.addfinalizer(lambda: context.__exit__(None, None, None))
    assert count_builds() == 1


def test_the_source_digest_changes_with_the_files(tmp_path, monkeypatch):
    compute = environment.compute_source_digest.__wrapped__
    monkeypatch.setattr(environment, "_PACKAGE_DIRECTORY", tmp_path)
    digests = set()
    for text in "ab":
        (tmp_path / "module.py").write_text(text)
        with pytest.raises(OSError, match="changed since jaxreg was imported"):
            compute()
        os.utime(tmp_path / "module.py", (0, 0))
        digests.add(compute())
    assert len(digests) == 2


def test_the_key_covers_the_device():
    def get_path(**changes):
        settings = programs.get_thread_settings()
        names = ("client", "platform", "device_kind", "id")
        device = type(
            "Device", (), {name: getattr(settings.device, name) for name in names} | changes
        )
        return programs.Program("key", None, settings._replace(device=device))._entry.path

    assert get_path() == get_path() != get_path(device_kind="another GPU")


def scale_by_global(x, a):
    return a * x * SCALE


def scale_in_loop(factor):
    return lambda x, a: a * jax.lax.fori_loop(0, 2, lambda _, value: value * factor, x)


def create_custom_slope(factor):
    function = jax.custom_jvp(lambda value: value)
    function.defjvp(lambda primals, tangents: (primals[0], factor * tangents[0]))
    return lambda x, a: function(a) * x


@pytest.mark.parametrize("tier", ["numpy", "compiled"])
def test_a_changed_function_or_value_is_never_served_a_stale_program(tier, monkeypatch):
    monkeypatch.setenv("JAXREG_TIER", tier)
    for value in (2.0, 3.0):
        monkeypatch.setitem(globals(), "SCALE", value)
        assert fit_uncached(scale_by_global) == compute_exact_slope(value * X)
        assert fit_uncached(scale_in_loop(value)) == compute_exact_slope(value**2 * X)
    assert fit_uncached(lambda x, a: a * jnp.sin(x)) == compute_exact_slope(np.sin(X))
    assert fit_uncached(lambda x, a: a * jnp.cos(x)) == compute_exact_slope(np.cos(X))


def test_digests_distinguish_derivative_rules_and_reject_callbacks():
    def compute_digest(function):
        return compute_key_digest(trace_function(function, np.ones(3), np.ones(()))[0])

    assert (
        compute_digest(create_custom_slope(2.0))
        == compute_digest(create_custom_slope(2.0))
        is not None
    )
    assert compute_digest(create_custom_slope(2.0)) != compute_digest(create_custom_slope(3.0))
    assert compute_digest(lambda x, a: a * jax.pure_callback(np.sin, x, x)) is None
    assert compute_key_digest(scale_by_global) is compute_key_digest(np.ones(2)) is None


@pytest.mark.parametrize("tier", ["numpy", "compiled"])
def test_no_data_reach_the_disk(tier, directory, monkeypatch):
    monkeypatch.setenv("JAXREG_TIER", tier)
    secrets = np.random.default_rng(0).uniform(1, 2, 12)
    table = {"confidential": np.tile(secrets[:3], 4), "arm": ["classified", "b"] * 6}
    with clear_programs_temporarily():
        jr.OLS("y ~ C(confidential)").fit_many(table, y=np.stack([secrets, Y]))
        jr.OLS("y ~ confidential + arm").fit_many(table, y=np.stack([secrets, Y]))
    expected, scale = compute_exact_slope(X * secrets), jax.jit(lambda x: x * secrets)
    assert fit_uncached(lambda x, a: a * x * secrets) == expected
    assert fit_uncached(lambda x, a: a * scale(x)) == expected
    content = b"".join(path.read_bytes() for path in directory.iterdir())
    assert content
    for secret in (b"confidential", b"classified", *map(bytes, secrets.view("8u1"))):
        assert secret not in content


def test_jaxs_settings_are_unchanged(monkeypatch):
    monkeypatch.setenv("JAXREG_TIER", "compiled")
    before = dict(jax.config.values)
    check_fit()
    assert jax.config.values == before
