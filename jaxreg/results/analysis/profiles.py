"""The profile likelihoods of one fit, and their intervals."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxreg.binding.batch_estimates import BatchEstimates
from jaxreg.binding.solution import Solution
from jaxreg.errors import InputError
from jaxreg.inference.wald import compute_critical_value
from jaxreg.report.types import DataFrame
from jaxreg.results.analysis.profile_limits import BaseProfiler
from jaxreg.results.analysis.refits import LinearRefitter, Refits, create_refitter


class Profiler(BaseProfiler):
    def __init__(self, solution: Solution, use_chi_squared: bool) -> None:
        self._solution, self._refitter = solution, create_refitter(solution, "A profile")
        estimates = BatchEstimates.from_estimates(solution.estimates)
        super().__init__(solution.spec, estimates, use_chi_squared)
        if not self._dispersion[0] > 0:
            raise InputError("A profile needs residual variation, and this fit is exact.")

    def compute_cutoff(self, level: float) -> float:
        return float(compute_critical_value(level, self._df[0]))

    def compute_intervals(self, indices: Sequence[int], level: float) -> np.ndarray:
        limits = self.compute_limits(indices, level)[0]
        self._warn_of_better_optimum()
        if names := ", ".join(sorted(np.array(self._spec.names)[self.failed_mask[0]])):
            self._solution.warn(f"Refits failed along the profiles of {names}, so a limit is NaN.")
        return limits

    def tabulate_curves(self, indices: Sequence[int], level: float, points: int) -> DataFrame:
        """Return the signed roots of the deviance on grids that span the intervals."""
        import pandas as pd

        if not (isinstance(points, numbers.Integral) and 3 <= points <= 10_000):
            raise InputError(f"points must be an integer from 3 to 10,000, not {points!r}.")
        paths: dict[int, list] = {j: [] for j in indices}

        def record_probes(*columns: np.ndarray) -> None:
            for j, value, root, params, is_reliable in zip(*columns, strict=True):
                paths[j] += [(value, params.tolist())] * bool(is_reliable and math.isfinite(root))

        refits, optimum = [], self._solution.coefficients
        all_limits = self._search_limits(indices, level, record_probes)[0]
        for j, limits in zip(indices, all_limits, strict=True):
            if paths[j]:
                paths[j] += [(optimum[j], optimum.tolist())] * math.isfinite(self._centers[0, j])
                positions, path = map(np.array, zip(*sorted(paths[j]), strict=True))
                for value in self._create_grid(limits, j, positions[0], points):
                    refits.append((j, value, [np.interp(value, positions, p) for p in path.T]))
        if not refits:
            raise InputError("None of these parameters has a profile: they are not identified.")
        profiled, values, starts = map(np.array, zip(*refits, strict=True))
        roots, _, is_reliable = self._compute_roots(0 * profiled, profiled, values, starts)
        self._warn_of_better_optimum()
        roots = np.where(is_reliable & np.isfinite(roots), roots, np.nan)
        roots = np.sign(values - self._centers[0, profiled]) * roots
        names = [self._spec.names[j] for j in profiled]
        return pd.DataFrame({"param": names, "value": values, "signed_root": roots})

    def _create_grid(self, limits: np.ndarray, j: int, fallback: float, points: int) -> np.ndarray:
        """An unbounded side gets three times the width of the other side or of the first step."""
        center, step = self._centers[0, j], float(self._choose_steps(0, j))
        if math.isinf(center):
            start = next(filter(math.isfinite, limits), fallback)
            return np.sort(start + np.sign(center) * np.linspace(0, 8 * step, points))
        widths = np.array([center - limits[0], limits[1] - center])
        widths[~np.isfinite(widths)] = 3 * max([step, *widths[np.isfinite(widths)]])
        half = np.linspace(0, 1, points // 2 + 1)
        return np.unique(np.concatenate([center - widths[0] * half, center + widths[1] * half]))

    def _warn_of_better_optimum(self) -> None:
        if not np.isnan(best := self.better_points[0]).all():
            pairs = zip(self._spec.names, best, strict=True)
            start = ", ".join(f"{name}={value:.6g}" for name, value in pairs)
            message = f"A profile found a better optimum than the fit's. Start from {start}."
            self._solution.warn(message)

    def _refit(
        self, slots: np.ndarray, fixed_values: np.ndarray, starts: Any, uses_fallback: bool
    ) -> Refits:
        if isinstance(self._refitter, LinearRefitter):
            return self._refitter.refit(fixed_values)
        return self._refitter.refit(fixed_values, starts, uses_fallback=uses_fallback)

    def _get_roots(self) -> np.ndarray:
        return self._solution.root[None]

    def _compute_column_scales(self) -> np.ndarray:
        return np.abs(self._solution.compute_scores(whitened=False).jacobian).max(axis=0)[None]
