import json
import os
import tempfile
from pathlib import Path

import jax
import pytest

from jaxreg.runtime import tiers

REFERENCE_DIRECTORY = Path(__file__).parents[2] / "shared" / "reference"


@pytest.fixture(scope="session")
def reference():
    """The directory of public reference data, which is a sibling of the checkout."""
    if not REFERENCE_DIRECTORY.is_dir():
        message = "the reference data are not in ../shared/reference"
        if os.environ.get("CI"):
            pytest.fail(message)
        pytest.skip(message)
    return REFERENCE_DIRECTORY


@pytest.fixture(scope="session")
def r_entries(reference):
    entries = json.loads((reference / "r/reference.json").read_text())
    return {entry["id"]: entry for entry in entries}


@pytest.fixture
def compilations():
    """A list that grows by one with each program that XLA compiles."""
    events = []

    def record_event(name, seconds, **details):
        if name == "/jax/core/compile/backend_compile_duration":
            events.append(details)

    jax.monitoring.register_event_duration_secs_listener(record_event)
    yield events
    jax.monitoring.unregister_event_duration_listener(record_event)


@pytest.fixture
def compiled_tier(monkeypatch):
    """Everything is compiled, and nothing comes from the disk cache."""
    monkeypatch.setenv("JAXREG_TIER", "compiled")
    monkeypatch.setenv("JAXREG_CACHE_DIR", "")


@pytest.fixture(params=["numpy", "compiled"])
def each_tier(request, monkeypatch):
    """Runs a test in both tiers. In NumPy's, a fallback to compilation is an error."""
    monkeypatch.setenv("JAXREG_TIER", request.param)
    if request.param == "numpy":
        monkeypatch.setattr(tiers.Program, "get_compiled", reject_compilation)
    return request.param


def reject_compilation(program):
    raise AssertionError("The NumPy tier fell back to compiling.")


def pytest_configure(config):
    """Workers and subprocesses inherit these variables. The user's cache is not used."""
    os.environ.setdefault("JAXREG_TIER", "numpy")  # under "auto" the tier would depend on timing
    tiers.is_recoverable = lambda error: False  # a fallback would hide a fault in the NumPy tier
    if not hasattr(config, "workerinput"):
        directory = tempfile.TemporaryDirectory(prefix="jaxreg-cache-")
        config.add_cleanup(directory.cleanup)
        os.environ["JAXREG_CACHE_DIR"] = directory.name


@pytest.hookimpl(tryfirst=True)  # before `-m` is applied
def pytest_collection_modifyitems(items):
    for item in items:
        if {"each_tier", "compiled_tier"} & set(item.fixturenames):
            item.add_marker("selects_tier")
