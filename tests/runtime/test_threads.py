"""No worker thread outlives the error that ends its run."""

import threading
import time

import pytest

from jaxreg.runtime.threads import check_cancelled, map_in_threads


def run_beside_failure(function):
    """Call `function(started)` in one thread, and fail in another once `started` is set."""
    started = threading.Event()

    def run_job(index):
        if index:
            return function(started)
        assert started.wait(60)
        raise OSError("No space left on device")

    with pytest.raises(OSError, match="No space"):
        map_in_threads(run_job, range(2), 2)


def test_an_error_is_raised_after_a_write_in_progress_has_ended():
    writes = []

    def write_slowly(started):
        started.set()
        time.sleep(0.3)
        writes.append("file")

    run_beside_failure(write_slowly)
    assert writes == ["file"]


def test_an_error_cancels_the_threads_of_a_nested_run():
    outcomes = []

    def poll_until_cancelled(started):
        started.set()
        try:
            for _ in range(3000):
                check_cancelled()
                time.sleep(0.01)
        except Exception as error:
            outcomes.append(type(error).__name__)

    run_beside_failure(lambda started: map_in_threads(poll_until_cancelled, [started] * 2, 2))
    assert outcomes == ["CancelledError"] * 2
