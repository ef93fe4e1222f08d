"""The disk cache of traces and compiled programs. Any failure in it costs time and nothing else.

An entry is a SHA-256 checksum followed by a pickle. Loading one runs code, so only a directory and
files that no other user can write to are read.
"""

import hashlib
import logging
import os
import pickle
import stat
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from jaxreg.caching.environment import describe_environment
from jaxreg.caching.keys import compute_key_digest

MAX_CACHE_BYTES = 512 << 20
_ENTRY_SUFFIX, _TEMPORARY_SUFFIX = ".jaxreg-program", ".jaxreg-partial"
_BLOCK_BYTES = 64 << 10  # the minimum size that an entry counts as, which also bounds their number
_CHECKSUM_BYTES = 32
_EVICTION_INTERVAL = 16  # blocks that a process writes between two checks of the size

_logger = logging.getLogger("jaxreg.cache")
_directory_overrides: list[str] = []
_unchecked_blocks = _EVICTION_INTERVAL


def get_cache_directory() -> Path | None:
    """Return None if the cache is off."""
    path = _directory_overrides[-1] if _directory_overrides else os.getenv("JAXREG_CACHE_DIR")
    if path is not None:
        return Path(path).expanduser() if path else None
    import platformdirs

    return platformdirs.user_cache_path("jaxreg", appauthor=False)


@contextmanager
def use_cache_directory(directory: str) -> Iterator[None]:
    """Override `JAXREG_CACHE_DIR` in all threads."""
    _directory_overrides.append(directory)
    try:
        yield
    finally:
        _directory_overrides.pop()


@contextmanager
def _ignore_failure(action: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # pickle and XLA raise many types
        _logger.debug("Could not %s: %r", action, error)


class Entry:
    """The file for one key, under the settings of the thread that first uses it."""

    def __init__(self, key: Any) -> None:
        self._key = key

    @cached_property
    def path(self) -> Path | None:
        with _ignore_failure("locate a cache entry"):
            if (directory := get_cache_directory()) and (digest := compute_key_digest(self._key)):
                identity = repr((digest, describe_environment())).encode()
                return directory / (hashlib.sha256(identity).hexdigest() + _ENTRY_SUFFIX)
        return None

    def exists(self) -> bool:
        with suppress(OSError):
            path = self.path
            return path is not None and path.exists() and _is_private(path.parent.stat())
        return False

    def load_or_build[Value](self, build: Callable[[], Value]) -> Value:
        if (value := self.load()) is None:
            self.store(value := build())
        return value

    def load(self) -> Any:
        """Return None if the entry is missing, damaged or unsafe."""
        if self.path is None or not self.exists():
            return None
        with _ignore_failure(f"load {self.path}"), self.path.open("rb") as file:
            # Checking the open file leaves no time to replace it after the check.
            if not _is_private(os.fstat(file.fileno())):
                raise PermissionError("other users can write to it")
            checksum, payload = file.read(_CHECKSUM_BYTES), file.read()
            if checksum != _compute_checksum(self.path, payload):
                raise ValueError("its checksum is wrong")
            with suppress(OSError):
                os.utime(self.path)  # eviction takes the least recently used first
            return pickle.loads(payload)
        return None

    def store(self, value: Any) -> None:
        if self.path is None:
            return
        with _ignore_failure(f"store {self.path}"):
            directory, payload = self.path.parent, pickle.dumps(value)
            _create_private_directory(directory)
            if not _is_private(directory.stat()):
                raise PermissionError("other users can write to its directory")
            descriptor, temporary_path = tempfile.mkstemp(_TEMPORARY_SUFFIX, dir=directory)
            try:
                with open(descriptor, "wb") as file:
                    file.write(_compute_checksum(self.path, payload) + payload)
                os.replace(temporary_path, self.path)
            finally:
                Path(temporary_path).unlink(missing_ok=True)
            _evict_entries(directory, len(payload))


def _compute_checksum(path: Path, payload: bytes) -> bytes:
    """It covers the name, so that a file with another entry's content counts as damaged."""
    return hashlib.sha256(path.name.encode() + payload).digest()


def _create_private_directory(directory: Path) -> None:
    if not directory.parent.exists():
        _create_private_directory(directory.parent)
    directory.mkdir(0o700, exist_ok=True)


def _is_private(status: os.stat_result) -> bool:
    if os.name != "posix":  # Windows has no such mode bits; there mode 0o700 sets a private ACL
        return True
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _evict_entries(directory: Path, written_bytes: int) -> None:
    """Delete the least recently used entries, and what killed processes left, beyond the limit."""
    global _unchecked_blocks
    _unchecked_blocks += 1 + written_bytes // _BLOCK_BYTES
    if _unchecked_blocks < _EVICTION_INTERVAL:
        return
    _unchecked_blocks, files = 0, []
    for entry in os.scandir(directory):
        if entry.name.endswith((_ENTRY_SUFFIX, _TEMPORARY_SUFFIX)):
            with suppress(FileNotFoundError):  # another process has evicted it
                status = entry.stat()
                files.append((status.st_mtime, max(status.st_size, _BLOCK_BYTES), entry.path))
    remaining_bytes = MAX_CACHE_BYTES - _EVICTION_INTERVAL * _BLOCK_BYTES
    for _, size, path in sorted(files, reverse=True):
        remaining_bytes -= size
        if remaining_bytes < 0:
            Path(path).unlink(missing_ok=True)
