"""Block-arrow normal equations: s shared parameters, and a block of q parameters for each group.

Eliminating the blocks leaves a system in the shared parameters alone, so the cost is linear in
the number of groups.
"""

from typing import NamedTuple

from jaxreg.arrays import xp
from jaxreg.arrays.types import Array
from jaxreg.linalg.curvature import Step
from jaxreg.linalg.dense import Inverse, invert_semidefinite


class ArrowVector(NamedTuple):
    """One value for each parameter."""

    shared: Array  # (s,)
    per_group: Array  # (groups, q)


class Elimination(NamedTuple):
    blocks: Inverse  # with a leading axis of groups
    coupling: Array  # (groups, q, s): the derivative of each group's optimum in the shared ones
    corner: Array  # the Schur complement


class ArrowInverse(NamedTuple):
    elimination: Elimination
    shared: Inverse  # of the Schur complement
    border_root: Array  # (groups, q, s): the off-diagonal block of the covariance's root


class ArrowCurvature(NamedTuple):
    """A `Curvature` with `ArrowVector` vectors. It may be singular."""

    corner: Array  # (s, s)
    border: Array  # (groups, q, s)
    blocks: Array  # (groups, q, q)

    @property
    def column_norms(self) -> ArrowVector:
        parts = (self.corner, self.blocks)
        return ArrowVector(*(xp.sqrt(xp.diagonal(part, axis1=-2, axis2=-1)) for part in parts))

    def solve_step(
        self, gradient: ArrowVector, fixed_mask: ArrowVector, ridge: ArrowVector | None
    ) -> Step[ArrowVector]:
        (elimination, inverse, _), deviations = self.compute_covariance(fixed_mask, ridge)
        step, decrements = solve_with_root(elimination.blocks.root, gradient.per_group)
        reduced_gradient = gradient.shared + xp.sum(self.border * step[..., None], axis=(0, 1))
        shared_step, decrement = solve_with_root(inverse.root, reduced_gradient)
        step += batched_matvec(elimination.coupling, shared_step)
        return Step(ArrowVector(shared_step, step), decrement + decrements.sum(), deviations)

    def compute_covariance(
        self, fixed_mask: ArrowVector, ridge: ArrowVector | None = None
    ) -> tuple[ArrowInverse, ArrowVector]:
        elimination = self.eliminate(fixed_mask.per_group, ridge and ridge.per_group)
        corner = elimination.corner + (0 if ridge is None else xp.diag(ridge.shared**2))
        shared = invert_semidefinite(corner, fixed_mask.shared, self.column_norms.shared)
        border_root = batched_matmul(elimination.coupling, shared.root)
        variances = xp.sum(elimination.blocks.root**2, axis=2) + xp.sum(border_root**2, axis=2)
        deviations = ArrowVector(xp.sqrt(xp.sum(shared.root**2, axis=1)), xp.sqrt(variances))
        return ArrowInverse(elimination, shared, border_root), deviations

    def invert_blocks(self, fixed_mask: Array, ridge: Array | None = None) -> Inverse:
        """Invert each group's block plus diag(ridge²). Both arguments have shape (groups, q)."""
        blocks = self.blocks
        if ridge is not None:
            blocks = blocks + xp.eye(ridge.shape[1]) * ridge[:, None] ** 2
        column_norms = xp.sqrt(xp.diagonal(blocks, axis1=1, axis2=2))
        return xp.vmap(invert_semidefinite)(blocks, fixed_mask, column_norms)

    def eliminate(self, fixed_mask: Array, ridge: Array | None = None) -> Elimination:
        """Eliminate the groups' parameters. The arguments are those of `invert_blocks`."""
        inverse = self.invert_blocks(fixed_mask, ridge)
        whitened = batched_matmul(inverse.root.mT, self.border)
        stacked = whitened.reshape(whitened.shape[0] * whitened.shape[1], whitened.shape[2])
        coupling = -batched_matmul(inverse.root, whitened)
        return Elimination(inverse, coupling, self.corner - stacked.T @ stacked)


def batched_matmul(left: Array, right: Array) -> Array:
    """Multiply stacks of small matrices elementwise, which is faster than XLA's batched product."""
    return xp.sum(left[..., None] * right[..., None, :, :], axis=-2)


def batched_matvec(matrices: Array, vectors: Array) -> Array:
    return xp.sum(matrices * vectors[..., None, :], axis=-1)


def solve_with_root(root: Array, gradient: Array) -> tuple[Array, Array]:
    """Return the Newton step and its decrement, given the root of the inverse curvature."""
    whitened = batched_matvec(root.mT, gradient)
    return -batched_matvec(root, whitened), xp.sum(whitened**2, axis=-1)


def predict_gain(gradient: Array, curvature: Array, step: Array) -> Array:
    """Return the decrease of the objective under its quadratic model."""
    return -xp.sum(step * (gradient + batched_matvec(curvature, step) / 2), axis=-1)
