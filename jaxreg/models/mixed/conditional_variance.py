"""The variance of a combination of random effects given the data, by forward substitution."""

from typing import NamedTuple

import numpy as np

from jaxreg.models.mixed.elimination import LevelFactor
from jaxreg.models.mixed.nesting import order_factors

_CHUNK_SIZE = 1 << 22  # numbers in a temporary array


class EffectPrecision(NamedTuple):
    """The Cholesky factor L of I + UᵀU, as in `Elimination`, in NumPy arrays."""

    levels: list[LevelFactor]
    dense_lower: np.ndarray | None
    nested_indices: tuple[int, ...]  # the factor of each level

    def compute_variance(self, codes: list, columns: list, capacities: list[int]) -> np.ndarray:
        """Return |L⁻¹u|² for each row u. The lists have one entry for each factor, and the
        `columns` are zero where `codes` is -1."""
        order, variance = order_factors(self.nested_indices, len(codes)), np.zeros(len(codes[0]))
        size = max(level.lower[0].size + level.coupling[0].size for level in self.levels)
        chunk_size = max(_CHUNK_SIZE // size, 1)
        for start in range(0, len(variance), chunk_size):
            rows = slice(start, start + chunk_size)
            factors = [(np.maximum(codes[j][rows], 0), columns[j][rows]) for j in order]
            variance[rows] = self._solve_rows(factors, [capacities[j] for j in order])
        return variance

    def _solve_rows(self, factors: list[tuple], capacities: list[int]) -> np.ndarray:
        from scipy.linalg import solve_triangular

        # A new row may pair a group with another than its ancestor. So each level's entries of u
        # are substituted along their own path of ancestors, and are added where the paths meet.
        paths: list[tuple[list[np.ndarray], np.ndarray]] = []
        variance, level_count = np.zeros(len(factors[0][0])), len(self.levels)
        for (lower, coupling, ancestors), (codes, columns) in zip(self.levels, factors):  # noqa: B905
            size, solutions = columns.shape[1], list[tuple[np.ndarray, np.ndarray]]()
            padded = np.pad(columns, ((0, 0), (0, coupling.shape[2])))
            paths.append(([codes, *(parents[codes] for parents in ancestors)], padded))
            for index, ((groups, *outer_groups), values) in enumerate(paths):
                solution = np.linalg.solve(lower[groups], values[:, :size, None])[:, :, 0]
                variance += np.sum(solution**2, axis=1)
                for other_groups, other in solutions:
                    variance += 2 * (groups == other_groups) * np.sum(solution * other, axis=1)
                solutions.append((groups, solution))
                update = np.einsum("ij,ijk->ik", solution, coupling[groups])
                paths[index] = outer_groups, values[:, size:] - update
        if self.dense_lower is None:
            return variance
        dense, offset = np.sum([values for _, values in paths], axis=0), 0
        pairs = zip(factors[level_count:], capacities[level_count:], strict=True)
        for (codes, columns), capacity in pairs:
            size = columns.shape[1]
            effects = offset + size * codes[:, None] + np.arange(size)
            dense[np.arange(len(dense))[:, None], effects] += columns
            offset += capacity * size
        return variance + np.sum(solve_triangular(self.dense_lower, dense.T, lower=True) ** 2, 0)

    def merge_datasets(self) -> "EffectPrecision":
        """Remove the leading axis of data sets, and number their groups consecutively."""
        capacities, levels = [level.lower.shape[1] for level in self.levels], []
        for index, (lower, coupling, ancestors) in enumerate(self.levels):
            slots = np.arange(len(lower))[:, None]
            pairs = zip(ancestors, capacities[index + 1 :], strict=True)
            shifted = [(codes + slots * capacity).ravel() for codes, capacity in pairs]
            count = len(slots) * capacities[index]
            stacks = (stack.reshape(count, *stack.shape[2:]) for stack in (lower, coupling))
            levels.append(LevelFactor(next(stacks), next(stacks), shifted))
        return EffectPrecision(levels, None, self.nested_indices)
