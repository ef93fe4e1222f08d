"""Bootstrap bands of a smoother: the same replicates, evaluated at other points."""

from dataclasses import replace

import numpy as np

from jaxreg.models.local.problem import LocalProblem
from jaxreg.models.local.surface import Surface
from jaxreg.resampling.intervals import compute_interval
from jaxreg.results.resampling.replicates import Replicates
from jaxreg.runtime.hardware import floor_power_of_two


def compute_bands(
    surface: Surface, replicates: Replicates, level: float, method: str, points: np.ndarray
) -> np.ndarray:
    """Return four rows: the fit, its limits, and whether failed replicates could change them."""
    resampler, reps, values = replicates.resampler, replicates.status.size, surface.evaluate(points)
    [source], count, size = resampler.source_fits, points.shape[1], resampler.fit_options.size
    assert source
    assert isinstance(source.problem, LocalProblem)
    step, parts = size, []  # a few points reuse the bootstrap's own program
    if count > size:
        capacity = floor_power_of_two((1 << 22) // max(source.problem.dataset.row_count, reps))
        step = min(floor_power_of_two(2 * count - 1), capacity, 256)
    options = replace(resampler.fit_options, size=step)
    resampler = replace(resampler, fit_options=options, executor=None)
    for first in range(0, count, step):
        indices = np.minimum(np.arange(first, first + step), count - 1)
        fitted, stderr = values.fitted[None, indices], np.sqrt(values.variance[None, indices])
        point, aliased = np.append(fitted, source.point[size:]), np.zeros(step, bool)
        problem = replace(source.problem, at=points[:, indices])
        moved = source._replace(problem=problem, point=point, aliased=aliased)
        arguments = replace(resampler, source_fits=[moved]), reps, fitted, stderr.copy
        refits = Replicates.draw(*arguments, with_stderr=method == "studentized")
        interval = compute_interval(refits.prepare_interval(method), level, method)
        parts.append(np.vstack([fitted, interval.lower, interval.upper, interval.fragile]))
    return np.concatenate(parts, axis=1)[:, :count]
