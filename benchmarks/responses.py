"""Time several responses, complex values and image stacks against loops over SciPy.

Run ``python -m benchmarks.responses``. Each batch must first agree with its loop.
"""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import least_squares
from scipy.special import xlogy

import jaxreg as jr
from benchmarks.harness import AGREEMENT_TOLERANCE

COUNT, LOOP_COUNT = 10_000, 100
TIMES, FREQUENCIES, (ROW, COL) = (
    np.linspace(0.1, 10, 30),
    np.geomspace(1, 1e5, 40),
    np.ogrid[:11, :11],
)


class Workload(NamedTuple):
    name: str
    model: Any
    columns: dict[str, np.ndarray]
    solve_with_scipy: Callable[[int], np.ndarray]  # the estimates of one data set


def compute_kinetics(t, dose, k, m, scale):
    return dose * np.exp(-k * t), scale * (np.exp(-m * t) - np.exp(-k * t))


def compute_impedance(f, series, transfer, tau):
    return series + transfer / (1 + 2j * np.pi * f * tau)


def compute_spot(row, col, height, y0, x0, width, background):
    return background + height * np.exp(-((row - y0) ** 2 + (col - x0) ** 2) / (2 * width**2))


def minimize_squares(compute_residuals: Callable, start: list[float]) -> np.ndarray:
    return least_squares(compute_residuals, start, method="lm", ftol=1e-12, x_scale="jac").x


def create_responses(rng: np.random.Generator) -> Workload:
    start, noise = [100, 0.8, 0.2, 0.5], rng.normal(size=(COUNT, 2, len(TIMES)))
    y = np.array(compute_kinetics(TIMES, *start)) + noise * [[2], [0.01]]

    def solve(index: int) -> np.ndarray:
        def compute_residuals(params: np.ndarray) -> np.ndarray:
            """Their sum of squares is proportional to the geometric mean of the variances."""
            errors = y[index] - compute_kinetics(TIMES, *params)
            deviations = np.sqrt(np.mean(errors**2, axis=1, keepdims=True))
            return (errors / deviations).ravel() * np.sqrt(deviations.prod())

        return minimize_squares(compute_residuals, start)

    model = jr.NLS(compute_kinetics, y=["parent", "metabolite"], start=start)
    return Workload(
        "two responses", model, {"t": TIMES, "parent": y[:, 0], "metabolite": y[:, 1]}, solve
    )


def create_spectra(rng: np.random.Generator) -> Workload:
    start, noise = [20, 100, 1e-3], rng.normal(size=(COUNT, len(FREQUENCIES), 2)) @ [1, 1j]
    y = compute_impedance(FREQUENCIES, *start) + noise

    def solve(index: int) -> np.ndarray:
        return minimize_squares(
            lambda p: (y[index] - compute_impedance(FREQUENCIES, *p)).view(float), start
        )

    return Workload(
        "complex spectra", jr.NLS(compute_impedance, start=start), {"f": FREQUENCIES, "y": y}, solve
    )


def create_spots(rng: np.random.Generator) -> Workload:
    start = [80, 5, 5, 1.5, 5]
    y = rng.poisson(compute_spot(ROW, COL, 90, *rng.uniform(4, 6, (2, COUNT, 1, 1)), 1.3, 5))

    def solve(index: int) -> np.ndarray:
        def compute_deviance_residuals(params: np.ndarray) -> np.ndarray:
            counts, means = y[index].ravel(), np.abs(compute_spot(ROW, COL, *params)).ravel()
            deviances = 2 * (xlogy(counts, counts / means) - counts + means)
            return np.sign(counts - means) * np.sqrt(np.abs(deviances))

        return minimize_squares(compute_deviance_residuals, start)

    model = jr.GLM(compute_spot, "poisson", x=["row", "col"], start=start)
    return Workload("Poisson spots", model, {"row": ROW, "col": COL, "y": y}, solve)


def main() -> None:
    print(f"{'Workload':16} {'first call, s':>14} {'warm, µs a fit':>15} {'SciPy, µs a fit':>16}")
    for create_workload in (create_responses, create_spectra, create_spots):
        name, model, columns, solve_with_scipy = create_workload(np.random.default_rng(0))
        seconds = []
        for _ in range(5):
            start = time.perf_counter()
            fits = model.fit_many(**columns, progress=False)
            seconds.append(time.perf_counter() - start)
        start = time.perf_counter()
        expected = np.array([solve_with_scipy(index) for index in range(LOOP_COUNT)])
        loop_time = (time.perf_counter() - start) / LOOP_COUNT
        distances = (fits.params[:LOOP_COUNT] - expected) / fits.stderr[:LOOP_COUNT]
        assert np.abs(distances.to_numpy()).max() < AGREEMENT_TOLERANCE, name
        warm_time = min(seconds) / COUNT
        print(f"{name:16} {seconds[0]:14.2f} {1e6 * warm_time:15.1f} {1e6 * loop_time:16.0f}")


if __name__ == "__main__":
    main()
