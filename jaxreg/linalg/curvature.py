"""The curvature H of an objective (its Hessian or information), in the forms that solvers use."""

from typing import NamedTuple, Protocol

from jaxreg.arrays import xp
from jaxreg.arrays.types import Array
from jaxreg.linalg import dense
from jaxreg.linalg.dense import Inverse, apply_inverse, matvec


class Step[Vector](NamedTuple):
    direction: Vector  # −H⁻¹g
    decrement: Array  # gᵀH⁻¹g, which is twice the predicted gain
    deviations: Vector  # the square roots of the diagonal of H⁻¹


class Curvature[Vector, Factors](Protocol):
    """A `Vector` has a value for each parameter, and `Factors` represents the inverse of H.

    Parameters at `fixed_mask` are omitted: their steps and their variances are zero.
    """

    @property
    def column_norms(self) -> Vector:
        """The square roots of the diagonal of H: the norms of the weighted Jacobian's columns."""

    def solve_step(
        self, gradient: Vector, fixed_mask: Vector, ridge: Vector | None
    ) -> Step[Vector]:
        """Return the Newton step, damped by adding diag(ridge²) to H."""

    def compute_covariance(self, fixed_mask: Vector) -> tuple[Factors, Vector]:
        """Return H⁻¹ in factored form, and the square roots of its diagonal."""


class DenseCurvature:
    """H as a matrix. It is fast, but its inverse is NaN unless H is positive definite."""

    def __init__(self, matrix: Array) -> None:
        self.matrix = matrix

    @property
    def column_norms(self) -> Array:
        return xp.sqrt(xp.abs(dense.get_diagonal(self.matrix)))

    def solve_step(self, gradient: Array, fixed_mask: Array, ridge: Array | None) -> Step[Array]:
        inverse = self.invert(fixed_mask, ridge)
        ascent, decrement = apply_inverse(inverse.root, gradient)
        return Step(-ascent, decrement, self._compute_deviations(inverse))

    def compute_covariance(self, fixed_mask: Array) -> tuple[Inverse, Array]:
        inverse = self.invert(fixed_mask)
        return inverse, self._compute_deviations(inverse)

    def compute_quadratic_form(self, vector: Array) -> Array:
        """Return vᵀHv."""
        return xp.sum(matvec(self.matrix, vector) * vector)

    def invert(self, fixed_mask: Array, ridge: Array | None = None) -> Inverse:
        """Invert H + diag(ridge²)."""
        size, identity = len(self.matrix), xp.eye(len(self.matrix))
        matrix = self.matrix if ridge is None else self.matrix + identity * ridge**2
        matrix = xp.where(fixed_mask | fixed_mask[:, None], identity, matrix)
        root = xp.where(fixed_mask, 0, dense.compute_inverse_cholesky(matrix, identity))
        return Inverse(root, xp.zeros(size, bool), xp.zeros((size, size)))

    def _compute_deviations(self, inverse: Inverse) -> Array:
        return xp.sqrt(xp.sum(inverse.root**2, axis=1))


class QRCurvature(DenseCurvature):
    """H = RᵀR, where `matrix` is R. It keeps twice the digits, and omits aliased parameters."""

    @property
    def column_norms(self) -> Array:
        return dense.compute_column_norms(self.matrix)

    def compute_quadratic_form(self, vector: Array) -> Array:
        product = matvec(self.matrix, vector)
        return xp.sum(product * product)

    def invert(self, fixed_mask: Array, ridge: Array | None = None) -> Inverse:
        factor = self.matrix
        if ridge is not None:
            factor = xp.concatenate([factor, xp.eye(len(factor)) * ridge])
        return dense.invert_by_gram_schmidt(xp.where(fixed_mask, 0, factor), fixed_mask)

    def _compute_deviations(self, inverse: Inverse) -> Array:
        return dense.compute_column_norms(inverse.root.T)


def create_curvature(matrix: Array, factored: bool) -> DenseCurvature:
    """Wrap H, or R if `factored`. Problems return plain arrays, which blocks of rows can merge."""
    return QRCurvature(matrix) if factored else DenseCurvature(matrix)


def solve_normal_equations(gram: Array, products: Array, relative_ridge: float) -> Array:
    """Solve gram·x = products. The ridge keeps the solution finite if columns are dependent."""
    curvature = DenseCurvature(gram)
    column_norms = curvature.column_norms
    inverse = curvature.invert(column_norms == 0, relative_ridge * column_norms)
    return apply_inverse(inverse.root, products)[0]


def solve_least_squares(matrix: Array) -> Array:
    """Return the coefficients of the last column of `matrix` on the others, computed by QR."""
    factor = dense.compute_qr_factor(matrix)[:-1]
    root = QRCurvature(factor[:, :-1]).invert(xp.zeros(len(factor), bool)).root
    return matvec(root, matvec((factor[:, :-1] @ root).T, factor[:, -1]))
