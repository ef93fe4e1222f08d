"""Files that are created atomically and never overwritten, even by concurrent processes."""

import contextlib
import errno
import os
import uuid
from pathlib import Path


def create_file(path: Path, content: bytes) -> None:
    """Create the file, unless another process has done so first."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temp_path = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with temp_path.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        try:
            os.link(temp_path, path)  # unlike a rename, this fails if `path` exists
        except FileExistsError:
            pass
        except OSError:  # the file system has no hard links
            _create_by_renaming(temp_path, path)
    except OSError as error:
        error.add_note("The store is intact. Free some disk space, and rerun the study to resume.")
        raise
    finally:
        temp_path.unlink(missing_ok=True)


def _create_by_renaming(temp_path: Path, path: Path) -> None:
    """The lock is a directory with one temporary file: no rename replaces a non-empty directory.

    Moving that file to `path` creates it and releases the lock in one step. Any process may do so,
    and therefore a killed one blocks no other.
    """
    lock, temp_directory = path.with_name(f".{path.name}.lock"), temp_path.with_suffix(".dir.tmp")
    temp_directory.mkdir()
    try:
        temp_path.rename(temp_directory / temp_path.name)
        while not path.exists():
            try:
                temp_directory.rename(lock)
            except OSError as error:
                if not (error.errno == errno.ENOTEMPTY or isinstance(error, FileExistsError)):
                    raise
            _release_lock(lock, path)
    finally:
        (temp_directory / temp_path.name).unlink(missing_ok=True)
        with contextlib.suppress(FileNotFoundError):
            temp_directory.rmdir()


def _release_lock(lock: Path, path: Path) -> None:
    with contextlib.suppress(FileNotFoundError):  # another process has released it
        for temp_path in list(lock.iterdir()):
            # While this file is in the lock, nothing else can become `path`.
            if path.exists():
                temp_path.unlink()
            else:
                temp_path.rename(path)
    with contextlib.suppress(OSError):  # another process has taken it since
        lock.rmdir()


def quarantine_file(path: Path) -> None:
    """Rename a damaged file, so that it is kept but never read."""
    with contextlib.suppress(FileNotFoundError):
        path.rename(path.with_name(f"{path.name}.{uuid.uuid4().hex[:8]}.damaged"))
