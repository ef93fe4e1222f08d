"""Many logistic curves against hand-written C on one core. It needs a C compiler, as `cc`."""

import ctypes
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks import curves
from benchmarks.harness import Case, Estimates, Peer, Workload
from benchmarks.report import run_benchmarks

SOURCE = Path(__file__).with_name("logistic_curve.c")
COUNT, ROW_COUNT = 32_768, 48


def compile_library() -> ctypes.CDLL:
    """Only the compiler gets `-ffast-math`, which vectorizes `exp`. At linking, that option would
    make this process flush subnormal numbers to zero."""
    with tempfile.TemporaryDirectory() as directory:
        code, library = Path(directory, "curve.o"), Path(directory, "curve.so")
        options = ["-O3", "-march=native", "-ffast-math", "-fPIC"]
        subprocess.run(["cc", *options, "-c", SOURCE, "-o", code], check=True)
        subprocess.run(["cc", "-shared", code, "-o", library, "-lm"], check=True)
        return ctypes.CDLL(library)


def create_case() -> Case:
    (x, ys), library = curves.simulate(curves.LOGISTIC, COUNT, ROW_COUNT), compile_library()
    start = np.array(list(curves.LOGISTIC.start.values()))

    def run_c() -> Estimates:
        params, errors = np.empty((2, COUNT, len(start)))
        outputs = params.ctypes, errors.ctypes
        library.fit_curves(x.ctypes, ys.ctypes, COUNT, ROW_COUNT, start.ctypes, *outputs)
        return Estimates(params, errors)

    case = curves.create_batch_case(curves.LOGISTIC, COUNT, ROW_COUNT)
    return case._replace(peers=[Peer("C", run_c, COUNT)])


if __name__ == "__main__":
    sys.exit(run_benchmarks([Workload("Curves against C", 0.5, create_case)], __doc__))
