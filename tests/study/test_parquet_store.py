"""Every byte of a stored file is verified, and a file is created once on any file system."""

import errno
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import jaxreg as jr
from jaxreg.study.atomic_files import create_file
from jaxreg.study.parquet_store import ParquetStore

STUDY = jr.Study(lambda rng: {"y": rng.normal(size=5)}, jr.OLS("y ~ 1"))


def read_after_each_flip(path, indices):
    """Yield the file's replicates, or None if it is reported as damaged, for each flipped byte."""
    content = path.read_bytes()
    for index in indices:
        damaged = bytearray(content)
        damaged[index] ^= 1 << index % 8
        path.write_bytes(damaged)
        try:
            yield ParquetStore(path.parent, {}).read(range(5))
        except jr.InputError:
            yield None


def test_damage_to_any_byte_is_detected(tmp_path):
    expected = STUDY.run(5, 1, tmp_path).replicates()
    [path] = tmp_path.rglob("*.parquet")
    assert not any(read_after_each_flip(path, range(0, path.stat().st_size, 3)))
    with pytest.warns(jr.FitWarning, match="1 damaged"):
        assert STUDY.run(5, 1, tmp_path).replicates().equals(expected)


def test_damage_to_a_footer_without_a_checksum_changes_no_value(tmp_path):
    original = min(Path(__file__).with_name("format_1").rglob("*.parquet"))
    path, content = Path(shutil.copy(original, tmp_path)), original.read_bytes()
    expected = ParquetStore(tmp_path, {}).read(range(5))
    footer_size = int.from_bytes(content[-8:-4], "little") + 8
    for block in read_after_each_flip(path, range(len(content) - footer_size, len(content), 3)):
        np.testing.assert_equal(block or expected, expected)


def test_a_file_under_another_ranges_name_is_recomputed(tmp_path):
    expected = STUDY.run(10, 1, tmp_path, chunk=5).replicates()
    shutil.copy(*sorted(tmp_path.rglob("*.parquet")))
    with pytest.warns(jr.FitWarning, match="1 damaged"):
        assert STUDY.run(10, 1, tmp_path).replicates().equals(expected)


@pytest.fixture
def without_hard_links(monkeypatch):
    def fail_to_link(source, target):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "link", fail_to_link)


def test_racing_writers_agree_without_hard_links(tmp_path, without_hard_links, monkeypatch):
    barrier, exists, local = threading.Barrier(4, timeout=60), Path.exists, threading.local()

    def wait_after_first_check(path):
        is_present = exists(path)
        if vars(local).pop("is_first_check", False):
            barrier.wait()
        return is_present

    def create_and_read(path, writer_index):
        local.is_first_check = True
        create_file(path, bytes([writer_index]))
        return path.read_bytes()

    monkeypatch.setattr(Path, "exists", wait_after_first_check)
    paths = [tmp_path / f"{index:02}" for index in range(30)]
    with ThreadPoolExecutor(4) as pool:
        for path in paths:
            assert set(pool.map(create_and_read, [path] * 4, range(4))) == {path.read_bytes()}
    assert sorted(tmp_path.iterdir()) == paths


def test_a_killed_writers_lock_blocks_no_other_writer(tmp_path, without_hard_links):
    (lock := tmp_path / ".file.lock").mkdir()
    (lock / ".first.tmp").write_bytes(b"first")
    create_file(tmp_path / "file", b"second")
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"file": b"first"}
