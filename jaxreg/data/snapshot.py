"""Protecting fitted columns from later in-place edits: by a copy if small, else by checksums."""

import math
import zlib
from collections.abc import Collection, Iterable
from functools import partial
from typing import Any

import numpy as np

from jaxreg.errors import InputError
from jaxreg.runtime.hardware import count_host_threads
from jaxreg.runtime.threads import map_in_threads

MAX_COPIED_VALUES = 1 << 17
# A chunk stays in the cache between its two passes. With larger ones, threads pass the GIL less.
_MIN_CHUNK_VALUES, _MAX_CHUNK_VALUES = 1 << 16, 1 << 19
_CHUNKS_PER_JOB, _MAX_THREADS = 8, 6  # more threads would only wait for the GIL
_WIDTH = 1021  # a prime, so that it does not align with the width of a matrix
_WEIGHTS = 1 + np.sqrt(np.arange(_WIDTH) * np.pi) % 1


class ColumnSnapshot:
    """A snapshot of float64 columns. Copies replace the entries of `columns`.

    The caller cannot change the columns in `safe_names`, which are private or immutable.
    `finite_names` are the columns known to have no NaN or infinity.
    """

    def __init__(self, columns: dict[str, np.ndarray], safe_names: Collection[str] = ()) -> None:
        self.columns = columns
        self.finite_names: set[str] = set()
        self._checksums: dict[str, np.ndarray] = {}
        self._changed_names: list[str] = []
        exposed = {name: columns[name] for name in columns if name not in safe_names}
        if sum([values.size for values in exposed.values()]) <= MAX_COPIED_VALUES:
            columns.update({name: values.copy() for name, values in exposed.items()})
            return
        for name, values in exposed.items():
            self._checksums[name], is_finite = _compute_checksums(values, _list_chunks(values))
            if is_finite:
                self.finite_names.add(name)

    def verify(self, rows: Any = slice(None), names: Collection[str] | None = None) -> None:
        """Raise `InputError` if `rows` (a slice or indices) have changed. It reads only those."""
        for name in self._find_changed_names(rows, names):
            raise InputError(
                f"Column {name!r} was changed in place after the fit. Large arrays are not copied, "
                "so pass a copy, or fit again."
            )

    def copy_rows(self, rows: Any, names: Collection[str] | None = None) -> dict[str, np.ndarray]:
        """Return verified `rows` that share no memory with the caller's data."""
        self.verify(rows, names)
        selected = {name: self.columns[name][rows] for name in names or self.columns}
        return {name: x.copy() if name in self._checksums else x for name, x in selected.items()}

    def detach(self, names: Collection[str] | None = None) -> None:
        """Copy the columns `names` (default: all) without verifying them."""
        for name in self._checksums.keys() & (self.columns if names is None else names):
            self.columns[name] = self.columns[name].copy()
            del self._checksums[name]

    def __getstate__(self) -> dict[str, Any]:
        """A pickle owns its columns, so it records only which of them had already changed."""
        changed_names = self._find_changed_names(slice(None), None)
        return vars(self) | {"_checksums": {}, "_changed_names": changed_names}

    def _find_changed_names(self, rows: Any, names: Collection[str] | None) -> list[str]:
        changed_names = self._changed_names.copy()
        for name, expected in self._checksums.items():
            if names is None or name in names:
                chunks = _list_chunks(self.columns[name], rows)
                if (_compute_checksums(self.columns[name], chunks)[0] != expected[chunks]).any():
                    changed_names.append(name)
        return changed_names


def _get_chunk_length(values: np.ndarray) -> int:
    size = min(max(values.size // 64, _MIN_CHUNK_VALUES), _MAX_CHUNK_VALUES)
    return max(size // math.prod(values.shape[1:]), 64 if values.flags.fnc else 1)


def _list_chunks(values: np.ndarray, rows: Any = slice(None)) -> np.ndarray:
    """Return the indices of the chunks that contain `rows`."""
    length = _get_chunk_length(values)
    if not isinstance(rows, slice):
        return np.unique(rows // length)
    start, stop, _ = rows.indices(len(values))
    return np.arange(start // length, -(-stop // length))


def _compute_checksums(values: np.ndarray, chunks: np.ndarray) -> tuple[np.ndarray, bool]:
    """Return a checksum for each chunk, and whether all values are finite."""
    if len(chunks) < 2 * _CHUNKS_PER_JOB:
        return _hash_chunks(values, chunks)
    jobs = np.array_split(chunks, len(chunks) // _CHUNKS_PER_JOB)
    thread_count = min(count_host_threads(), _MAX_THREADS)
    results = map_in_threads(partial(_hash_chunks, values), jobs, thread_count)
    checksums, are_finite = zip(*results, strict=True)
    return np.concatenate(checksums), all(are_finite)


@np.errstate(all="ignore")
def _hash_chunks(values: np.ndarray, chunks: Iterable[int]) -> tuple[np.ndarray, bool]:
    # A CRC of the data would be several times slower than reading them, so it covers two kinds of
    # sums. Integer sums of the bit patterns detect any change of one value. Weighted floating-point
    # sums detect what cancels in those, such as permutations and pairs of sign changes.
    length, checksums, is_finite = _get_chunk_length(values), [], True
    for chunk in chunks:
        flat = values[chunk * length : (chunk + 1) * length].ravel("K")
        split = len(flat) - len(flat) % _WIDTH
        matrix, remainder = flat[:split].reshape(-1, _WIDTH), flat[split:]
        weighted_sums = np.einsum("ij,j->i", matrix, _WEIGHTS)  # BLAS may round by alignment
        if not math.isfinite(weighted_sums.sum() + remainder.sum()):
            is_finite = False
            weighted_sums = np.einsum("ij,j->i", np.where(np.isfinite(matrix), matrix, 0), _WEIGHTS)
        bit_sums = matrix.view(np.uint64).sum(axis=0)
        content = bit_sums.tobytes() + weighted_sums.tobytes() + remainder.tobytes()
        checksums.append(zlib.crc32(content))
    return np.array(checksums, np.int64), is_finite
