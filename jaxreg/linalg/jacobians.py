"""The Jacobian J of a predictor in its parameters, stored in the form that multiplies fastest."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal, Self

import jax
import numpy as np

from jaxreg.arrays import xp
from jaxreg.arrays.types import Array
from jaxreg.linalg import reductions
from jaxreg.linalg.dense import unpack_symmetric
from jaxreg.linalg.reductions import FEW_COLUMNS, RowMap, add_all, apply_optimization_barrier

# In a batch, a design is "shared" by all data sets or is each one's "own". "tiled" suits any.
type JacobianLayout = Literal["tiled", "shared", "own"]
_PANEL_WIDTH = 64  # columns
_SIMD_WIDTH = 8  # XLA multiplies more slowly if the column count is not a multiple of this
_MANY_ROWS, _STRIP_SIZE = 1 << 16, 1024
_MAX_NARROW_WIDTH = 16  # columns; a wider product gains from running on several threads


@dataclass(frozen=True)
class ColumnJacobian:
    """A few separate columns. Their products fuse into sums that vectorize across a batch."""

    columns: Sequence[Array]

    @property
    def matrix(self) -> Array:
        return xp.stack(self.columns, axis=1)

    def matvec(self, vector: Array) -> Array:
        """Return J·vector."""
        return add_all(column * vector[j] for j, column in enumerate(self.columns))

    def rmatvec(self, values: Array) -> Array:
        """Return Jᵀ·values."""
        values = apply_optimization_barrier(values)
        return xp.stack(reductions.sum_vectors([values * column for column in self.columns]))

    def compute_gram(self, weights: Array) -> Array:
        """Return Jᵀ·diag(weights)·J."""
        return reductions.compute_column_gram(self.columns, apply_optimization_barrier(weights))

    def transform_columns(self, root: Array) -> "ColumnJacobian":
        """Return J·root."""
        return ColumnJacobian([self.matvec(root[:, j]) for j in range(len(root))])

    def compute_squared_row_norms(self) -> Array:
        return add_all(column**2 for column in self.columns)

    def mask_rows(self, row_mask: Array) -> "ColumnJacobian":
        """Return J with zeros where `row_mask` is False."""
        return ColumnJacobian([xp.where(row_mask, column, 0) for column in self.columns])


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class BlockJacobian:
    """Blocks of columns side by side. The methods are those of `ColumnJacobian`."""

    blocks: Sequence[Array]  # each (n, k)
    is_shared: bool = field(default=False, metadata={"static": True})  # by all data sets of a batch

    @property
    def matrix(self) -> Array:
        return xp.concatenate(self.blocks, axis=1)

    def matvec(self, vector: Array) -> Array:
        offsets = np.cumsum([block.shape[1] for block in self.blocks[:-1]], dtype=int)
        pairs = zip(xp.split(vector, offsets), self.blocks, strict=True)
        # Under vmap, this order of the factors leaves the batch on the first axis.
        return add_all(xp.inner(part, block) for part, block in pairs)

    def rmatvec(self, values: Array) -> Array:
        multiply = _multiply_padded if self.is_shared else xp.matmul
        return xp.concatenate([multiply(values, block) for block in self.blocks])

    def compute_gram(self, weights: Array) -> Array:
        size = sum(block.shape[1] for block in self.blocks)
        if self.is_shared:
            return _compute_shared_gram(self.matrix, weights, _multiply_padded)
        if len(weights) <= _MANY_ROWS or size > _MAX_NARROW_WIDTH:
            return _compute_block_gram(weights, *self.blocks)

        def add_strip(total: Array, get_strip: RowMap) -> Array:
            return total + _compute_block_gram(*map(get_strip, (weights, *self.blocks)))

        return reductions.fold_strips(add_strip, xp.zeros((size, size)), len(weights), _STRIP_SIZE)

    def transform_columns(self, root: Array) -> "BlockJacobian":
        return BlockJacobian([self.matrix @ root])

    def compute_squared_row_norms(self) -> Array:
        return xp.sum(self.matrix**2, axis=1)

    def mask_rows(self, row_mask: Array) -> "BlockJacobian":
        return BlockJacobian([xp.where(row_mask[:, None], block, 0) for block in self.blocks])


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class TransposedJacobian(BlockJacobian):
    """Two copies that a tile's loop makes once, where XLA would transpose in every iteration."""

    padded: Array = field(kw_only=True)  # to a multiple of `_SIMD_WIDTH` columns
    transposed: Array = field(kw_only=True)

    @classmethod
    def from_blocks(cls, blocks: Sequence[Array], width: int) -> Self:
        # Zeros as padding would tie the copies to the innermost loop.
        filler = blocks[0].reshape(len(blocks[0]), -1)[:, 0]
        # Without the barriers, XLA fuses these copies into scalar code, and repeats them.
        parts = [*blocks, *[filler] * (-width % _SIMD_WIDTH)]
        padded = apply_optimization_barrier(xp.column_stack(apply_optimization_barrier(parts)))
        transposed = apply_optimization_barrier(padded[:, :width].T.ravel())
        return cls([padded[:, :width]], padded=padded, transposed=transposed.reshape(width, -1))

    def matvec(self, vector: Array) -> Array:
        return vector @ self.transposed

    def rmatvec(self, values: Array) -> Array:
        return self.transposed @ values

    def compute_gram(self, weights: Array) -> Array:
        weighted = apply_optimization_barrier(self.transposed * weights)
        return (weighted @ self.padded)[:, : len(weighted)]


@dataclass(frozen=True)
class HostJacobian:
    """One matrix, for the NumPy tier, where each product should be a single call."""

    matrix: Array

    def matvec(self, vector: Array) -> Array:
        return self.matrix @ vector

    def rmatvec(self, values: Array) -> Array:
        return values @ self.matrix

    def compute_gram(self, weights: Array) -> Array:
        # A `HostArray`'s depth counts its batch axes.
        is_shared = weights.depth > self.matrix.depth == 0  # type: ignore[attr-defined]
        if is_shared and self.matrix.shape[1] <= _MAX_NARROW_WIDTH:
            return _compute_shared_gram(self.matrix, weights, xp.matmul)
        return (self.matrix.T * weights) @ self.matrix

    def transform_columns(self, root: Array) -> "HostJacobian":
        return HostJacobian(self.matrix @ root)

    def compute_squared_row_norms(self) -> Array:
        return xp.einsum("ij,ij->i", self.matrix, self.matrix)

    def mask_rows(self, row_mask: Array) -> "HostJacobian":
        return HostJacobian(xp.where(row_mask, self.matrix.T, 0).T)


type Jacobian = ColumnJacobian | BlockJacobian | HostJacobian


def create_jacobian(blocks: Sequence[Array], layout: JacobianLayout = "tiled") -> Jacobian:
    """Join blocks of shape (n,) or (n, k) into the form that suits their width and the tier."""
    if xp.is_on_host():
        return HostJacobian(xp.column_stack(blocks))
    if xp.targets_numpy() or layout == "shared":
        return BlockJacobian([xp.column_stack(blocks)], is_shared=not xp.targets_numpy())
    if (width := sum(block.size // len(block) for block in blocks)) <= FEW_COLUMNS:
        groups = ([block] if block.ndim == 1 else list(block.T) for block in blocks)
        return ColumnJacobian([column for group in groups for column in group])
    if layout == "own" and width < 2 * _PANEL_WIDTH and len(blocks[0]) <= _MANY_ROWS:
        return TransposedJacobian.from_blocks(blocks, width)
    if len(blocks) <= 2:  # such as an intercept and a matrix, which are not worth a copy
        return BlockJacobian([block.reshape(len(block), -1) for block in blocks])
    return BlockJacobian([xp.column_stack(blocks)])


def select_columns(jacobian: Jacobian, indices: Sequence[int] | None) -> Jacobian:
    """Return the columns at `indices`, or all for None."""
    return jacobian if indices is None else create_jacobian([jacobian.matrix[:, np.array(indices)]])


def _compute_shared_gram(matrix: Array, weights: Array, multiply: Callable[..., Array]) -> Array:
    """Under vmap, one matrix product with the pairwise column products serves the whole batch."""
    left, right = np.tril_indices(matrix.shape[1])
    # Without the barrier, a GPU would form the products again in each iteration.
    products = apply_optimization_barrier(matrix[:, left] * matrix[:, right])
    return unpack_symmetric(multiply(weights, products), matrix.shape[1])


def _multiply_padded(values: Array, matrix: Array) -> Array:
    width = matrix.shape[1]
    return (values @ xp.pad(matrix, ((0, 0), (0, -width % _SIMD_WIDTH))))[:width]


def _compute_block_gram(weights: Array, *blocks: Array) -> Array:
    """Split wide blocks into panels, and compute only one triangle of their symmetric product."""
    panels: list[Array] = []
    for block in blocks:
        panel_count = min(block.shape[1] // _PANEL_WIDTH, 4)
        panels += xp.array_split(block, panel_count, axis=1) if panel_count > 1 else [block]
    weighted, indices = [panel * weights[:, None] for panel in panels], range(len(panels))
    lower = {(i, j): weighted[j].T @ panels[i] for i in indices for j in indices[: i + 1]}
    return xp.block([[lower[j, i] if i <= j else lower[i, j].T for j in indices] for i in indices])
