"""Digests and checksums by which a store or a replay recognizes a function or a data set."""

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxreg.caching.environment import compute_source_digest
from jaxreg.errors import InputError, format_list
from jaxreg.tracing.functions import TracedFunction
from jaxreg.tracing.reachable_state import capture_stable_state

# Keys of digests. Bytecode differs between versions of Python, so they name the version.
LEGACY_CODE_KEY = f"python {sys.version_info.minor}"
VALUES_KEY = f"python {sys.version_info.minor} values"
CHECKSUM_FIELD = "data_checksum"
CHECKSUM_TOLERANCE = 1e-9  # another machine's mathematical functions round differently


def hash_function(
    subject: str | None, function: Any, call: Callable[[int], Any], *extras: Any
) -> dict[str, str]:
    """Return the digest of the function's code and values. `call` runs it on a replicate.

    If a value cannot be read, it raises an error that names `subject`, unless that is None.
    """
    state = capture_stable_state(function, call, *extras)
    if state.unreadable_types and subject is not None:
        types = format_list(dict.fromkeys(state.unreadable_types))
        raise InputError(
            f"{subject} uses an object of type {types}, whose value cannot be read, so a store "
            "could not detect a change in it. Create the object inside the function, load its "
            "content beforehand, or run without a store."
        )
    return {VALUES_KEY: state.tree.digest}


def get_trace_key(traced: TracedFunction) -> str:
    """Return the key of the trace's digest, which names the versions that the trace depends on."""
    has_solver = traced.calls_jit("estimate_with_jaxreg")  # the body of `Model.estimate`
    return f"jax {jax.__version__}" + (f" jaxreg {compute_source_digest()}" if has_solver else "")


def compute_probe(arrays: Iterable[Any]) -> list[float]:
    """Return a weighted sum and a norm of each array: few numbers that change with any value."""
    probe = []
    for array in map(np.asarray, arrays):
        if array.dtype.kind not in "biuf":
            array = np.unique(array.astype(str), return_inverse=True)[1]
        flat = np.nan_to_num(array.ravel().astype(float), nan=0.123, posinf=0.456, neginf=0.789)
        probe += [float(flat @ np.cos(np.arange(len(flat)))), float(np.abs(flat).sum())]
    return probe


def compute_checksums(tables: Sequence[Mapping[str, Any]]) -> np.ndarray:
    """Return a number for each table that changes with any value, but not with rounding."""
    checksums = np.zeros(len(tables))
    for name in sorted({name for table in tables for name in table}, key=str):
        indices = [index for index, table in enumerate(tables) if name in table]
        parts = [_convert_to_numbers(tables[index][name]) for index in indices]
        sizes = np.array([len(part) for part in parts])
        values = np.nan_to_num(np.concatenate(parts, dtype=float), nan=0.1, posinf=0.2, neginf=0.3)
        part_ids = np.repeat(np.arange(len(parts)), sizes)
        rows = np.arange(len(values)) - (np.cumsum(sizes) - sizes)[part_ids]
        weighted = np.bincount(part_ids, values * np.cos(np.arange(sizes.max()))[rows], len(parts))
        norms = np.bincount(part_ids, np.abs(values), len(parts)) + np.finfo(float).tiny
        # The factor makes the sum depend on the order of the columns.
        checksums[indices] = 1.1 * checksums[indices] + weighted / norms + np.log(norms) + sizes
    return checksums


def _convert_to_numbers(column: Any) -> np.ndarray:
    values = np.asarray(column).ravel()
    if values.dtype.kind in "biuf":
        return values
    # Random-looking weights for the code points, so that labels need no sorting.
    characters = np.strings.rstrip(values.astype(str))
    codes = characters.view(np.uint32).reshape(len(values), characters.itemsize // 4)
    return codes @ np.cos(np.arange(codes.shape[1]))
