"""Checking that results agree, and timing jaxreg and its peers in turn."""

import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from jaxreg.caching.disk import use_cache_directory
from jaxreg.runtime.timing import measure_first_call, measure_seconds, warm_up

AGREEMENT_TOLERANCE = 1e-3  # standard errors
MIN_LOOP_SPEEDUP = 10  # the minimum speed ratio of a batch to a loop over its peer
# Before every timing, so that no contender meets another's spinning threads or warm caches.
_IDLE_SECONDS = 0.2


class Estimates(NamedTuple):
    """Estimates and standard errors, one row per fit. Some peers give no errors."""

    params: Any
    stderr: Any = None


def get_estimates(result: Any) -> Estimates:
    return Estimates(result.params, result.stderr)


class Peer(NamedTuple):
    """Another library's way to compute a case."""

    name: str
    run: Callable[..., Estimates]
    fits: int = 1  # a loop is timed on the first of the fits only
    is_single_threaded: bool = True
    check: Callable[[], Estimates] | None = None  # where `run` draws different data
    tolerance: float = AGREEMENT_TOLERANCE  # wider only for an approximate second peer
    setup: Callable[[], Any] | None = None  # not timed; `run` gets its result


class Case(NamedTuple):
    """A computation in jaxreg, and its peers. The first peer is the reference."""

    run: Callable[..., Estimates]
    peers: list[Peer]
    fits: int = 1
    repeat: int = 1  # calls in one timing, for what is too quick to time alone
    check: Callable[[], Estimates] | None = None  # where `run` does not return each fit's estimates
    setup: Callable[[], Any] | None = None


class Timing(NamedTuple):
    first: float  # seconds for the first call, with an empty disk cache
    programs: int  # that it compiled
    warm: float  # seconds per fit
    peer: str
    peer_time: float  # seconds per fit
    break_even: float  # fits at which a first call catches up with the peer

    @property
    def ratio(self) -> float:
        return self.peer_time / self.warm


class Workload(NamedTuple):
    name: str
    floor: float  # the minimum acceptable ratio to the fastest peer
    case: Callable[[], Case]
    target: float | None = None  # of a headline workload


def measure_case(case: Case, rounds: int) -> Timing:
    with tempfile.TemporaryDirectory() as directory, use_cache_directory(directory):
        first = measure_first_call(_prepare_call(case))
        warm_up(lambda: _prepare_call(case)())
    actual = (case.check or _prepare_call(case))()
    peers = [peer for peer in case.peers if _check_agreement(actual, peer, peer is case.peers[0])]
    times: dict[str, list[float]] = {"": [], **{peer.name: [] for peer in peers}}
    for _ in range(rounds):
        time.sleep(_IDLE_SECONDS)
        times[""].append(measure_seconds(_prepare_call(case), case.repeat) / case.fits)
        for peer in peers:
            time.sleep(_IDLE_SECONDS)
            with threadpool_limits(1 if peer.is_single_threaded else None):
                seconds = measure_seconds(_prepare_call(peer), case.repeat)
            times[peer.name].append(seconds / peer.fits)
        # A peer that is twice as slow as the fastest is not timed again.
        fastest = min(min(times[peer.name]) for peer in peers)
        peers = [peer for peer in peers if min(times[peer.name]) < 2 * fastest]
    medians = {name: statistics.median(values) for name, values in times.items()}
    warm = medians.pop("")
    peer_time, name = min((median, name) for name, median in medians.items())
    startup_seconds = max(first.seconds - warm * case.fits, 0)
    break_even = max(startup_seconds / (peer_time - warm), 1) if peer_time > warm else np.inf
    return Timing(first.seconds, first.programs, warm, name, peer_time, break_even)


def _prepare_call(contender: Case | Peer) -> Callable[[], Estimates]:
    return contender.run if contender.setup is None else partial(contender.run, contender.setup())


def _check_agreement(actual: Estimates, peer: Peer, is_reference: bool) -> bool:
    """Return whether `peer` agrees with `actual`. Raise if it is the reference and does not."""
    expected = (peer.check or _prepare_call(peer))()
    params = np.atleast_2d(expected.params)
    estimates, errors = (np.atleast_2d(values)[: len(params)] for values in actual)
    difference = np.max(np.abs(estimates - params) / errors)
    if expected.stderr is not None:
        relative_errors = np.atleast_2d(expected.stderr) / errors - 1
        difference = np.maximum(difference, np.max(np.abs(relative_errors)))
    if difference <= peer.tolerance:
        return True
    message = f"{peer.name} differs from jaxreg by {difference:.2g} standard errors"
    if is_reference:
        raise AssertionError(message)
    print(f"({message} in the next row, and is omitted.)")
    return False
