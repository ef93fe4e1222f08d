"""Everything besides its key that a cached program depends on."""

import functools
import hashlib
import os
import platform
import sys
import time
from pathlib import Path

import jax
import jaxlib
import numpy as np

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
_IMPORT_TIME = time.time()
# JAX's options whose names contain one of these affect logs or JAX's own cache, and no program.
_IGNORED_OPTIONS = ("cache", "log_", "logging", "traceback", "dump", "jax_default_device")


def describe_environment() -> tuple:
    options = sorted(
        (name, repr(value))
        for name, value in jax.config.values.items()
        if not any(part in name for part in _IGNORED_OPTIONS)
    )
    versions = (sys.version, jax.__version__, jaxlib.__version__, np.__version__)
    return versions, compute_source_digest(), describe_cpu(), os.environ.get("XLA_FLAGS"), options


@functools.cache
def compute_source_digest() -> str:
    """Raise OSError if the source is unreadable or newer than the code that is running."""
    paths, hasher = sorted(_PACKAGE_DIRECTORY.rglob("*.py")), hashlib.sha256()
    if not paths:
        raise FileNotFoundError(f"{_PACKAGE_DIRECTORY} has no source files.")
    for path in paths:
        if path.stat().st_mtime > _IMPORT_TIME:
            raise OSError(f"{path} has changed since jaxreg was imported.")
        hasher.update(hashlib.sha256(path.read_bytes()).digest())
    return hasher.hexdigest()


@functools.cache
def describe_cpu() -> tuple:
    """XLA uses every instruction set that the CPU has, and a home directory may be shared."""
    features = sorted(np._core._multiarray_umath.__cpu_features__.items())  # type: ignore[attr-defined]
    details: list[str] = []
    if sys.platform == "linux":  # it lists more features than NumPy does
        lines = Path("/proc/cpuinfo").read_text().partition("\n\n")[0].splitlines()
        details = [line for line in lines if line.startswith(("model name", "flags", "Features"))]
    return sys.platform, platform.machine(), features, details
