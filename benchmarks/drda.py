"""Dose-response curves without start values, on the design of the R package drda's vignette.

Most of these data sets have no finite optimum. An independent search in NumPy and SciPy checks a
random sample. Run ``python -m benchmarks.drda``.
"""

import itertools
import sys
import time
import warnings
from typing import Any

import numpy as np
from scipy.optimize import leastsq, minimize, minimize_scalar
from scipy.special import expit

import jaxreg as jr

DESIGN_CELLS = list(
    itertools.product((0, 0.2, 0.45), (-0.95, 0.3, 1.2), (0.1, 2, 5), (1e-4, 1, 100), (0.05, 0.1))
)


def evaluate_curve(x: Any, alpha: Any, delta: Any, eta: Any, phi: Any) -> Any:
    return alpha + delta * x**eta / (x**eta + phi**eta)


def simulate(zero_dose: bool, count: int, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    x = np.repeat([0.0] * zero_dose + list(10.0 ** np.arange(-4, 3)), 3)
    rng = np.random.default_rng(seed)
    return x, np.concatenate(
        [
            evaluate_curve(x, *cell[:4]) + cell[4] * rng.standard_normal((count, len(x)))
            for cell in DESIGN_CELLS
        ]
    )


def _compute_rss(shapes: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return the residual sum of squares of y on a constant and each shape."""
    shapes, y = shapes - shapes.mean(-1, keepdims=True), y - y.mean()
    shape_ss = np.sum(shapes**2, -1)
    return y @ y - (shapes @ y) ** 2 / np.where(shape_ss > 1e-22, shape_ss, np.inf)


def find_min_rss(x: np.ndarray, y: np.ndarray) -> tuple[float, float]:
    """Return the least sums of squares at finite parameters, and among the curve's limits."""
    with np.errstate(all="ignore"):
        logs = np.log(x)

        def compute_finite_rss(point: np.ndarray) -> np.ndarray:
            slope, middle = np.exp(point[..., :1]), point[..., 1:]
            return _compute_rss(expit(slope * (logs - middle)), y)

        grid = np.stack(np.meshgrid(np.linspace(-4, 2.5, 40), np.linspace(-25, 20, 150)), -1)
        values = compute_finite_rss(grid)
        starts = [grid[i, values[i].argmin()] for i in range(len(grid))]
        starts = [
            min(starts[i : i + 10], key=compute_finite_rss) for i in range(0, len(starts), 10)
        ]
        options = {"xatol": 1e-6, "fatol": 1e-12}
        best = min(
            minimize(compute_finite_rss, start, method="Nelder-Mead", options=options).fun
            for start in sorted(starts, key=compute_finite_rss)[:6]
        )

        def minimize_rss(shape: Any, ends: np.ndarray) -> float:
            values = [_compute_rss(shape(end), y) for end in ends]
            i = int(np.argmin(values))
            bounds = ends[max(i - 1, 0)], ends[min(i + 1, len(ends) - 1)]
            return min(
                values[i], minimize_scalar(lambda t: _compute_rss(shape(t), y), bounds=bounds).fun
            )

        steps = [
            minimize_rss(lambda t, dose=dose: (x > dose) + t * (x == dose), np.linspace(0, 1, 11))
            for dose in np.unique(x[x > 0])
        ]
        powers = np.geomspace(1e-5, 10, 60)
        limits = [*steps, minimize_rss(lambda power: (x / x.max()) ** power, powers)]
        if x.min() > 0:
            limits.append(minimize_rss(lambda power: (x.min() / x) ** power, powers))
    return float(best), float(min(limits))


def score_fits(
    x: np.ndarray, ys: np.ndarray, deviance: np.ndarray, unbounded: np.ndarray
) -> dict[str, Any]:
    finite_rss, limit_rss = np.array([find_min_rss(x, y) for y in ys]).T
    min_rss = np.minimum(finite_rss, limit_rss)
    return {
        "min_rss": min_rss,
        "optimal_rate": np.mean(deviance <= 1.001 * min_rss),
        "detection_rate": unbounded[finite_rss > limit_rss * (1 - 1e-7)].mean(),
        "false_alarm_rate": unbounded[finite_rss < limit_rss * (1 - 1e-3)].mean(),
    }


def _fit_scipy_from_starts(
    x: np.ndarray, y: np.ndarray, starts: list[tuple[float, float]]
) -> tuple[list[float], list[float]]:
    """Return the sum of squares from each start, and the seconds taken.

    This is the routine inside curve_fit, which would raise in place of its last iterate.
    """
    squares, seconds = [], []
    for eta, phi in starts:
        start_time, ends = time.perf_counter(), (y[:3].mean(), y[-3:].mean())
        start = [ends[0], ends[1] - ends[0], eta, phi]
        params = leastsq(lambda params: evaluate_curve(x, *params) - y, start, full_output=True)[0]
        squares.append(np.nan_to_num(np.sum((y - evaluate_curve(x, *params)) ** 2), nan=np.inf))
        seconds.append(time.perf_counter() - start_time)
    return squares, seconds


def main() -> int:
    warnings.simplefilter("ignore")
    model, passed = jr.NLS(evaluate_curve), True
    starts = [
        (1.0, 0.1),
        *itertools.product((3.0, 0.3, 8.0), (1.0, 1e-4, 100.0, 1e-2, 10.0, 1e-3, 0.1, 1e4)),
    ]
    for zero_dose in (False, True):
        (x, ys), times = simulate(zero_dose, 100), []
        for _ in range(2):
            start_time = time.perf_counter()
            fits = model.fit_many(x=x, y=ys, progress=False)
            times.append(time.perf_counter() - start_time)
        sample = np.random.default_rng(1).choice(len(ys), 500, replace=False)
        unbounded = (fits.status == "unbounded").to_numpy()
        scores = score_fits(x, ys[sample], fits.deviance.to_numpy()[sample], unbounded[sample])
        squares, seconds = np.array(
            [_fit_scipy_from_starts(x, y, starts) for y in ys[sample[:200]]]
        ).transpose(1, 0, 2)
        rates = np.mean(
            np.minimum.accumulate(squares, 1) <= 1.001 * scores["min_rss"][:200, None], 0
        )
        costs, per_curve = seconds.mean(0).cumsum(), times[1] / len(ys)
        sufficient_index = int(np.argmax(rates >= 0.99)) if rates[-1] >= 0.99 else len(rates) - 1
        print(
            f"{'With' if zero_dose else 'Without'} a zero dose: {len(ys):,} curves, "
            f"{unbounded.mean():.1%} unbounded"
        )
        print(f"  first call {times[0]:.1f} s; warm {times[1]:.1f} s", end="")
        print(f", or {per_curve * 1e3:.2f} ms a curve")
        print(f"  within 0.1% of the least sum of squares: {scores['optimal_rate']:.1%}")
        print(
            f"  unbounded: {scores['detection_rate']:.1%} of those with no finite optimum, "
            f"{scores['false_alarm_rate']:.1%} of those with a clear one"
        )
        for index in (0, sufficient_index):
            print(
                f"  SciPy from {index + 1} start(s): {rates[index]:.1%} within 0.1%, "
                f"{costs[index] / per_curve:.1f} times as long"
            )
        passed &= scores["optimal_rate"] >= 0.99 and scores["detection_rate"] >= 0.95
        passed &= scores["false_alarm_rate"] <= 0.01
        passed &= costs[0] >= per_curve and costs[sufficient_index] >= 10 * per_curve
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
