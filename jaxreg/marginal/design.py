"""The random part of a model: each row's groups and columns, and its slot in the layout."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import accumulate
from types import ModuleType

import jax
import numpy as np

from jaxreg import linalg
from jaxreg.arrays import xp
from jaxreg.arrays.types import Array
from jaxreg.core.grouping import number_groups
from jaxreg.core.problem import STATIC
from jaxreg.linalg.reductions import RowMap
from jaxreg.marginal.integrand import Effects
from jaxreg.marginal.layout import Layout, assign_slots, plan_layout, rank_cluster_sizes
from jaxreg.marginal.system import Structure


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class RandomDesign:
    """Tuples have an entry for each grouping factor, the one with the most effects first."""

    slots: Array  # from `assign_slots`
    codes: tuple[Array, ...]  # numbered so that the groups of one cluster are consecutive
    columns: Array | None  # (row, effect); None for ones
    targets: tuple[int, ...] = field(metadata=STATIC)  # as in `Effects`
    term_widths: tuple[tuple[int, ...], ...] = field(metadata=STATIC)  # of uncorrelated sets
    capacities: tuple[int, ...] = field(metadata=STATIC)  # the most groups in the data set
    cluster_capacities: tuple[int, ...] = field(metadata=STATIC)  # and in one cluster
    layout: Layout = field(metadata=STATIC)

    @property
    def block_widths(self) -> tuple[int, ...]:
        return sum(self.term_widths, ())

    @property
    def factor_slices(self) -> list[slice]:
        """Each factor's part of the effects."""
        return list(_slice_consecutively([sum(widths) for widths in self.term_widths]))

    def map_rows(self, function: RowMap) -> "RandomDesign":
        slots, codes, columns = jax.tree.map(function, (self.slots, self.codes, self.columns))
        return replace(self, slots=slots, codes=codes, columns=columns)

    def index_clusters(self, xp: ModuleType = xp) -> Array:
        """Return each row's cluster, numbered as in the layout."""
        counts, widths = np.array(self.layout).T
        return xp.asarray(np.arange(counts.sum()).repeat(widths.repeat(counts)))[
            xp.maximum(self.slots, 0)
        ]

    def replan_layout(self) -> "RandomDesign":
        """On the host, return the design with a slot for each row, after rows were repeated."""
        clusters = number_groups(self.index_clusters(np), None, np)
        layout = plan_layout(rank_cluster_sizes(clusters, None))
        return replace(self, slots=assign_slots(clusters, None, layout, np), layout=layout)

    def pack_covariance(self, matrix: Array) -> Array:
        """Return the lower triangle of each factor's block of `matrix`."""
        parts = self.factor_slices
        return xp.concatenate(
            [matrix[part, part][np.tril_indices(part.stop - part.start)] for part in parts]
        )

    def compute_scale(self, counts: Array) -> Array:
        """Return the matrix that makes each correlated set of `columns` orthonormal on average.

        Λ acts on the scaled columns, so that its conditioning does not depend on their origins.
        """
        if self.columns is None:
            return xp.eye(len(self.targets))
        roots = []
        for block in _slice_consecutively(self.block_widths):
            columns = self.columns[:, block]
            gram = (columns * counts[:, None]).T @ columns / xp.sum(counts)
            norms = xp.sqrt(linalg.get_diagonal(gram))
            roots.append(linalg.invert_semidefinite(gram, xp.zeros(len(gram), bool), norms).root)
        return xp.block_diag(*roots)

    def index_effects(self, rows: Array) -> tuple[Effects, Array | None]:
        """Return the effects of a class with these `rows`, and the `indices` of its clusters."""
        widths = [sum(widths) for widths in self.term_widths]
        if len(widths) == 1:
            return Effects(self.targets, self.block_widths, Structure(0, 0, widths[0])), None
        counts = [min(capacity, rows.shape[1]) for capacity in self.cluster_capacities]
        offset, indices = 0, []
        for codes, count, width in zip(self.codes, counts, widths, strict=True):
            local = codes[rows] - xp.min(codes[rows], axis=1)[:, None]
            local = xp.minimum(local, count - 1)  # beyond it, `fits_capacity` is False
            indices.append(offset + local[:, None] * width + np.arange(width)[:, None])
            offset += count * width
        structure = Structure(counts[0], widths[0], offset - counts[0] * widths[0])
        return Effects(self.targets, self.block_widths, structure), xp.concatenate(indices, axis=1)

    def fits_capacity(self, rows: Array) -> Array:
        """Return False if a cluster with these `rows` has more groups than it has room for."""
        pairs = zip(self.codes, self.cluster_capacities, strict=True)
        spans = (
            xp.max(codes[rows], axis=1) - xp.min(codes[rows], axis=1) < n for codes, n in pairs
        )
        return xp.all(xp.stack(list(spans)))

    def draw_effects(self, key: Array, loadings: Array) -> Array:
        """Return new effects b as (row, effect), in JAX code."""
        keys, effects = jax.random.split(key, len(self.codes)), []
        for j, part in enumerate(self.factor_slices):
            spherical = jax.random.normal(keys[j], (self.capacities[j], part.stop - part.start))
            effects.append((spherical @ loadings[part, part].T)[self.codes[j]])
        return xp.concatenate(effects, axis=1)


def _slice_consecutively(sizes: list[int] | tuple[int, ...]) -> Iterator[slice]:
    stops = accumulate(sizes)
    return (slice(stop - size, stop) for size, stop in zip(sizes, stops, strict=True))
