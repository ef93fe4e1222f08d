"""The cost of `transforms` and of inversion on Hill curves, and the coverage of their intervals.

Run ``python -m benchmarks.calibration [count]``.
"""

import sys
import warnings
from functools import partial

import numpy as np

import jaxreg as jr
from jaxreg.runtime.timing import measure_seconds, warm_up

DOSES = np.repeat(np.geomspace(1e-3, 100, 12), 2)
EC50, SLOPE, SD, UNKNOWN_DOSE = 0.5, 1.2, 4.0, 1.0
START = {"bottom": 0, "top": 90, "ec50": 1, "slope": 1}


def compute_mean(dose: np.ndarray | float) -> np.ndarray | float:
    return 100 / (1 + (EC50 / dose) ** SLOPE)


def format_coverage(table: object, truth: float) -> str:
    lower, upper = np.asarray(table)[:, -2:].T
    return f"coverage {np.mean((lower <= truth) & (truth <= upper)):.3f}"


def main(count: int = 20_000) -> None:
    warnings.simplefilter("ignore", jr.FitWarning)
    rng = np.random.default_rng(0)
    y = compute_mean(DOSES) + rng.normal(0, SD, (count, len(DOSES)))
    for transform in (None, "log"):
        model = jr.NLS(jr.curves.hill, start=START, transforms={"ec50": transform})
        warm_up(run := partial(model.fit_many, x=DOSES, y=y))
        seconds, fits = min(measure_seconds(run, 1) for _ in range(5)), run()
        coverage = format_coverage(fits.confint(params="ec50"), EC50)
        print(f"fit_many, ec50 transform {transform}: {1e6 * seconds / count:.1f} µs; {coverage}")
    for name, run, truth in (
        ("ED90", partial(fits.estimate_effective_dose, 0.9), EC50 * 9 ** (1 / SLOPE)),
        (
            "inverse of a mean",
            partial(fits.predict_inverse, compute_mean(UNKNOWN_DOSE), kind="confidence"),
            UNKNOWN_DOSE,
        ),
    ):
        coverage = format_coverage(run(), truth)
        print(f"{name}: {1e6 * measure_seconds(run, 1) / count:.1f} µs; {coverage}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
