"""The size of a batch's test against a constant mean, on flat data.

Run it as `python -m benchmarks.sweeps.constant_test [data sets]`.
"""

import sys
import warnings

import numpy as np

import jaxreg as jr

DOSES, TIMES = np.tile(np.geomspace(0.003, 100, 10), 2), np.linspace(0, 5, 20)
CASES = {
    "hill, 10 doses in duplicate": (jr.NLS(jr.curves.hill), DOSES),
    "hill, 8 doses": (jr.NLS(jr.curves.hill), np.geomspace(0.01, 100, 8)),
    "hill, Huber loss": (jr.NLS(jr.curves.hill, loss="huber"), DOSES),
    "asymptotic": (jr.NLS(jr.curves.asymptotic), TIMES),
    "exponential, power variance": (jr.NLS(jr.curves.exponential, variance="power"), TIMES),
    "exponential, AR(1)": (jr.NLS(jr.curves.exponential, correlation="ar1"), TIMES),
    "peak with a baseline": (jr.NLS(jr.curves.gaussian_peak, start={"baseline": 10}), TIMES),
}


def main(count: int = 2000, names: tuple[str, ...] = tuple(CASES)) -> None:
    warnings.simplefilter("ignore", jr.FitWarning)
    print(f"{'Model':30} converged  undefined  p < 0.05  p < 0.01")
    for name in names:
        model, x = CASES[name]
        y = np.random.default_rng(0).normal(10, 1, (count, len(x)))
        table = model.fit_many(x=x, y=y).summary().to_frame()
        pvalues = table["pvalue_constant"]
        masks = table["status"] == "converged", pvalues.isna(), pvalues < 0.05, pvalues < 0.01
        print(f"{name:30}", *(f"{mask.mean():9.1%} " for mask in masks), flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
