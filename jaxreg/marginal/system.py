"""The Hessian H of a cluster's joint negative log-density in its spherical effects u.

With one grouping factor, a cluster is a group and H is one small matrix. With several, the leading
factor's part of H is block diagonal. It is eliminated, which leaves a dense matrix for the others.
"""

from typing import Any, NamedTuple, cast

from jaxreg import linalg
from jaxreg.arrays import xp
from jaxreg.arrays.types import Array
from jaxreg.marginal.algebra import compute_inverse_root, contract


class Structure(NamedTuple):
    """u holds the leading factor's effects, group by group, and then the dense ones."""

    leading_count: int  # of groups; zero with one factor
    leading_width: int  # effects for each group
    dense_size: int

    @property
    def leading_size(self) -> int:
        return self.leading_count * self.leading_width

    @property
    def size(self) -> int:
        return self.leading_size + self.dense_size


class Factorization(NamedTuple):
    root: Array  # S, where SSᵀ is the dense block of H⁻¹
    leading_roots: Array | None = None  # (group, width, width): likewise of each block's inverse
    coupling: Array | None = None  # (group, width, dense): their transposes times those rows of H

    def compute_log_determinant(self) -> Array:
        diagonal = linalg.get_diagonal(self.root)
        if self.leading_roots is not None:
            diagonal = xp.append(diagonal, xp.vmap(linalg.get_diagonal)(self.leading_roots))
        return -2 * xp.sum(xp.log(diagonal))

    def solve(self, vector: Array) -> Array:
        """Return H⁻¹·vector."""
        if self.leading_roots is None or self.coupling is None:
            return self._solve_dense(vector)
        size, roots = len(vector) - len(self.root), self.leading_roots
        whitened = contract("gef,ge->gf", roots, vector[:size].reshape(roots.shape[:2]))
        coupling = self.coupling.reshape(size, -1)
        dense = self._solve_dense(vector[size:] - linalg.matvec(coupling.T, whitened.reshape(-1)))
        whitened -= linalg.matvec(coupling, dense).reshape(whitened.shape)
        return xp.append(contract("gef,gf->ge", roots, whitened), dense)

    def invert(self) -> "Inverse":
        dense = contract("ik,jk->ij", self.root, self.root)
        if self.leading_roots is None or self.coupling is None:
            return Inverse(dense)
        gain = contract("gef,gfd->ged", self.leading_roots, self.coupling)
        blocks = contract("gek,gfk->gef", self.leading_roots, self.leading_roots)
        return Inverse(dense, blocks, gain, -_multiply_rows(gain, dense))

    def select_inverse(self, indices: Array | None) -> Array:
        """Return the entries of H⁻¹ among each unit's effects, as (effect, effect, unit)."""
        return self.invert().select_entries(indices)

    def _solve_dense(self, vector: Array) -> Array:
        return contract("ij,j->i", self.root, contract("ij,i->j", self.root, vector))


class Inverse(NamedTuple):
    """H⁻¹, where H has the block diagonal A for the leading factor, and B beside it."""

    dense: Array
    blocks: Any = None  # A⁻¹
    gain: Any = None  # A⁻¹B
    cross: Any = None  # the block of H⁻¹ that corresponds to B

    def select_entries(self, indices: Array | None) -> Array:
        """Return the entries among each unit's effects, as (effect, effect, unit)."""
        if indices is None:
            return self.dense[:, :, None]
        leading = self.blocks - contract("ged,gfd->gef", self.cross, self.gain)
        return _gather_entries(leading, self.cross, self.dense, indices)

    def select_tangent(self, tangent: "Hessian", indices: Array | None) -> Array:
        """Return the derivative of `select_entries`, given the derivative of H."""
        schur, coupling = tangent.dense, cast(Array, tangent.coupling)
        if indices is not None:
            product = contract("gef,gfd->ged", cast(Array, tangent.leading), self.gain)
            half = (coupling - product / 2).reshape(-1, len(schur))
            half = self.gain.reshape(half.shape).T @ half
            schur = schur - half - half.T
        dense = -contract("ij,jk->ik", contract("ij,jk->ik", self.dense, schur), self.dense)
        if indices is None:
            return dense[:, :, None]
        gain = contract("gef,gfd->ged", self.blocks, coupling - product)
        cross = -_multiply_rows(gain, self.dense) - _multiply_rows(self.gain, dense)
        leading = contract("gef,gfh->geh", self.blocks, cast(Array, tangent.leading))
        leading = contract("gef,gfh->geh", leading, self.blocks)
        leading += contract("ged,gfd->gef", cross, self.gain)
        leading += contract("ged,gfd->gef", self.cross, gain)
        return _gather_entries(-leading, cross, dense, indices)


def _multiply_rows(blocks: Array, matrix: Array) -> Array:
    return (blocks.reshape(-1, len(matrix)) @ matrix).reshape(blocks.shape)


def _gather_entries(leading: Array, cross: Array, dense: Array, indices: Array) -> Array:
    count, width, size = cross.shape
    first, rest = indices[:width], indices[width:] - count * width
    leading = leading[first[0] // width].transpose(1, 2, 0)
    cross = cross.reshape(-1)[first[:, None] * size + rest]
    dense = dense.reshape(-1)[rest[:, None] * size + rest]
    rows = (leading, cross), (cross.transpose(1, 0, 2), dense)
    return xp.concatenate([xp.concatenate(row, axis=1) for row in rows])


class Hessian(NamedTuple):
    """H less the identity, in the blocks of `Factorization`."""

    dense: Array
    leading: Array | None = None
    coupling: Array | None = None

    def factor(self, damping: Array | None = None) -> Factorization:
        """Factor H, with `damping` times the size of its diagonal added. NaN if indefinite."""

        def add_prior(matrix: Array) -> Array:
            extra = 0 if damping is None else damping * (1 + xp.abs(matrix))
            return matrix + xp.eye(len(matrix)) * (1 + extra)

        dense = add_prior(self.dense)
        if self.leading is None or self.coupling is None:
            return Factorization(compute_inverse_root(dense))
        roots = xp.vmap(lambda block: compute_inverse_root(add_prior(block)))(self.leading)
        coupling = contract("gef,ged->gfd", roots, self.coupling)
        rows = coupling.reshape(-1, len(dense))
        return Factorization(compute_inverse_root(dense - rows.T @ rows), roots, coupling)


def expand_effects(effects: Array, indices: Array | None) -> Array:
    """Return each unit's entries of a vector like u, as (effect, unit)."""
    return effects[:, None] if indices is None else effects[indices]


def sum_by_effect(values: Array, indices: Array | None, structure: Structure) -> Array:
    """The transpose of `expand_effects`."""
    if indices is None:
        return xp.sum(values, axis=1)
    return _scatter_sums(values, indices, structure.size)


def assemble_hessian(values: Array, indices: Array | None, structure: Structure) -> Hessian:
    """Add up each unit's Hessian in its own effects, given as (effect, effect, unit)."""
    if indices is None:
        return Hessian(xp.sum(values, axis=2))
    count, width, size = structure
    first, rest = indices[:width], indices[width:] - structure.leading_size
    dense = _scatter_sums(values[width:, width:], rest[:, None] * size + rest, size * size)
    entries = first[:, None] * width + xp.arange(width)[:, None]
    leading = _scatter_sums(values[:width, :width], entries, count * width * width)
    entries = first[:, None] * size + rest
    coupling = _scatter_sums(values[:width, width:], entries, count * width * size)
    shape = (count, width, -1)
    return Hessian(dense.reshape(size, size), leading.reshape(shape), coupling.reshape(shape))


def _scatter_sums(values: Array, indices: Array, size: int) -> Array:
    return xp.segment_sum(values.reshape(-1), indices.reshape(-1), size)


def create_zero_hessian(structure: Structure) -> Hessian:
    count, width, size = structure
    leading = [xp.zeros((count, width, last)) for last in (width, size) if count]
    return Hessian(xp.zeros((size, size)), *leading)
