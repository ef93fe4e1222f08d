"""Time whole analyses in new processes: a peer's, and jaxreg's with an empty and a filled cache."""

import argparse
import importlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.analyses import ANALYSES

_CHECKOUT = Path(__file__).resolve().parents[1]
_RELATIVE_TOLERANCE = 0.02  # the peer's robust curve has a fixed threshold
_ROW_FORMAT = "{:<40}" + "{:>8}" * 3 + "{:>18}" + "{:>10}" * 3
# Only `benchmarks` comes from this checkout, so that `jaxreg` can come from another.
_CHILD = (
    f"import sys; sys.path.append({str(_CHECKOUT)!r}); library = sys.path.pop(0); "
    "from benchmarks.first_call import run_child; sys.path.insert(0, library); "
    "run_child(*sys.argv[1:])"
)


class Run(NamedTuple):
    seconds: float  # after imports
    process_seconds: float
    estimates: list[float]


def run_child(name: str, module_name: str) -> None:
    analysis, library = ANALYSES[name], importlib.import_module(module_name)
    function = analysis.run if module_name == "jaxreg" else analysis.run_peer
    assert function is not None
    warnings.simplefilter("ignore")
    start = time.perf_counter()
    estimates = function(library)
    print(json.dumps([time.perf_counter() - start, list(estimates)]))


def time_process(name: str, module_name: str, cache: str, checkout: Path = _CHECKOUT) -> Run:
    start = time.perf_counter()
    output = subprocess.run(
        [sys.executable, "-c", _CHILD, name, module_name],
        cwd=checkout,
        env=os.environ | {"JAXREG_CACHE_DIR": cache},
        stdout=subprocess.PIPE,
        check=True,
    )
    seconds, estimates = json.loads(output.stdout.splitlines()[-1])
    return Run(seconds, time.perf_counter() - start, estimates)


def time_round(name: str, baseline: Path | None) -> dict[str, Run]:
    with tempfile.TemporaryDirectory() as cache:
        runs = {label: time_process(name, "jaxreg", cache) for label in ("empty", "filled")}
    if peer_module := ANALYSES[name].peer_module:
        runs["peer"] = time_process(name, peer_module, "")
    if baseline:
        runs["baseline"] = time_process(name, "jaxreg", "", baseline)
    for label, run in runs.items():
        expected = runs["empty"].estimates
        np.testing.assert_allclose(run.estimates, expected, _RELATIVE_TOLERANCE, err_msg=label)
    return runs


def report_first_calls(names: Iterable[str], round_count: int, baseline: Path | None) -> None:
    print("First calls, in seconds after imports. Process: peer and empty, with import and exit.\n")
    baseline_headings = ("Baseline", "/ Empty", "/ Filled") if baseline else ("",) * 3
    print(_ROW_FORMAT.format("Analysis", "Empty", "Filled", "Peer", "Process", *baseline_headings))
    for name in names:
        rounds = [time_round(name, baseline) for _ in range(round_count)]
        seconds, process = (
            {label: statistics.median(runs[label][field] for runs in rounds) for label in rounds[0]}
            for field in (0, 1)
        )
        cells = [f"{seconds[k]:.2f}" if k in seconds else "" for k in ("empty", "filled", "peer")]
        cells.append(", ".join(f"{process[k]:.1f}" for k in ("peer", "empty") if k in process))
        before = seconds.get("baseline")
        ratios = [f"{before / seconds[k]:.1f}x" if before else "" for k in ("empty", "filled")]
        cells += [f"{before:.2f}" if before else "", *ratios]
        print(_ROW_FORMAT.format(ANALYSES[name].title, *cells).rstrip(), flush=True)
    print()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(ANALYSES)}; by default all")
    parser.add_argument("--rounds", type=int, default=3, help="runs of which the median is shown")
    parser.add_argument("--baseline", type=Path, help="another checkout of jaxreg to compare with")
    options = parser.parse_args()
    if unknown := set(options.names) - set(ANALYSES):
        parser.error(f"no analysis is named {', '.join(sorted(unknown))}")
    report_first_calls(options.names or ANALYSES, options.rounds, options.baseline)
