"""The order of attempts for errors in the predictors."""

from dataclasses import dataclass, replace

import numpy as np

from jaxreg.arrays import xp
from jaxreg.arrays.types import Array
from jaxreg.backends.interface import Backend
from jaxreg.models.orthogonal.problem import OrthogonalProblem
from jaxreg.strategies.curves.problems import to_least_squares
from jaxreg.strategies.interface import Estimates, FitOptions, FitStrategy
from jaxreg.strategies.standard import fit_problems


@dataclass(frozen=True)
class OrthogonalStrategy:
    """The `FitStrategy`: least squares with exact predictors, then the standard strategy.

    Distances are a poor guide to a start, because a steep or oscillating curve is near every row.
    """

    inner: FitStrategy | None = None  # replaces the standard one in both stages

    def fit_problems(
        self, backend: Backend, options: FitOptions, start: np.ndarray | None
    ) -> Estimates:
        assert start is not None
        options, indices = replace(options, strategy=self.inner), np.arange(backend.dataset_count)
        squares = backend.transform_problems(to_least_squares)
        ordinary = fit_problems(squares, options, start.copy())
        points = np.where(ordinary.solve_result.is_regular[:, None], ordinary.params, start)
        if not np.isnan(start).all():
            points = backend.map_problems(_choose_start, indices, (points, start), 2)
        estimates = fit_problems(backend, options, points)
        estimates.searched |= np.isnan(start).any(axis=1)
        return estimates


def _choose_start(problem: OrthogonalProblem, candidates: tuple[Array, Array]) -> Array:
    """Return the second of the `candidates` only if it is nearer to the rows."""
    first, second = xp.map_sequentially(problem.compute_objective, xp.stack(candidates))
    return xp.where(second < first, candidates[1], candidates[0])
