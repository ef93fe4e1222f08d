"""Every `Curvature` gives the steps and covariances that NumPy gives for the same matrix."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.linalg import block_diag

from jaxreg import linalg
from jaxreg.linalg.block_arrow import ArrowCurvature, ArrowVector
from jaxreg.linalg.curvature import DenseCurvature, QRCurvature
from jaxreg.runtime.programs import run_program, to_host

RNG = np.random.default_rng(0)
# Two shared columns, then two columns for each of three groups, so every form can represent it.
DESIGN = np.column_stack([RNG.normal(size=(18, 2)), block_diag(*RNG.normal(size=(3, 6, 2)))])
GRAM, GRADIENT, RIDGE = DESIGN.T @ DESIGN, RNG.normal(size=8), RNG.uniform(size=8)
FIXED_MASK = np.isin(np.arange(8), [1, 4])


def split_vector(vector):
    return ArrowVector(vector[:2], vector[2:].reshape(3, 2))


def join_vector(vector):
    return np.append(*vector) if isinstance(vector, ArrowVector) else vector


def solve_and_invert(curvature, gradient, fixed_mask, ridge):
    steps = [curvature.solve_step(gradient, fixed_mask, damping) for damping in (None, ridge)]
    return curvature.column_norms, curvature.compute_covariance(fixed_mask)[1], steps


def evaluate_dense(matrix, *vectors):
    return solve_and_invert(DenseCurvature(matrix.T @ matrix), *vectors)


def evaluate_qr(matrix, *vectors):
    return solve_and_invert(QRCurvature(linalg.compute_qr_factor(matrix)), *vectors)


def evaluate_arrow(matrix, *vectors):
    gram, groups = matrix.T @ matrix, np.arange(2, 8).reshape(3, 2)
    blocks = gram[groups[:, :, None], groups[:, None]]
    curvature = ArrowCurvature(gram[:2, :2], gram[2:, :2].reshape(3, 2, 2), blocks)
    return solve_and_invert(curvature, *map(split_vector, vectors))


def invert_free_part(matrix):
    inverse, free = np.zeros((8, 8)), np.ix_(~FIXED_MASK, ~FIXED_MASK)
    inverse[free] = np.linalg.inv(matrix[free])
    return inverse


@pytest.mark.parametrize("evaluate", [evaluate_dense, evaluate_qr, evaluate_arrow])
def test_curvature_obeys_the_protocol(evaluate):
    norms, deviations, steps = to_host(run_program(evaluate, DESIGN, GRADIENT, FIXED_MASK, RIDGE))
    assert_allclose(join_vector(norms), np.linalg.norm(DESIGN, axis=0))
    assert_allclose(join_vector(deviations) ** 2, invert_free_part(GRAM).diagonal())
    for step, matrix in zip(steps, (GRAM, GRAM + np.diag(RIDGE**2)), strict=True):
        inverse = invert_free_part(matrix)
        assert_allclose(join_vector(step.direction), -inverse @ GRADIENT)
        assert_allclose(step.decrement, GRADIENT @ inverse @ GRADIENT)
        assert_allclose(join_vector(step.deviations) ** 2, inverse.diagonal())


def invert_by_each_method(matrix, fixed_mask):
    dense = DenseCurvature(matrix.T @ matrix)
    return (
        QRCurvature(linalg.compute_qr_factor(matrix)).invert(fixed_mask),
        linalg.invert_semidefinite(dense.matrix, fixed_mask, dense.column_norms),
        DenseCurvature(-dense.matrix).invert(fixed_mask).root,
    )


def test_the_later_of_aliased_columns_is_dropped():
    matrix = np.column_stack([DESIGN[:, :2], DESIGN[:, :2] @ [1e3, -2], DESIGN[:, 2]])
    *inverses, indefinite_root = to_host(
        run_program(invert_by_each_method, matrix, np.zeros(4, bool))
    )
    kept = [0, 1, 3]
    for root, aliased, null in inverses:
        assert_array_equal(aliased, [False, False, True, False])
        assert_allclose(null[:, 2] / -null[2, 2], [1e3, -2, -1, 0], rtol=1e-6)
        assert_allclose(root[kept] @ root[kept].T, np.linalg.inv(GRAM[:3, :3]))
    assert np.isnan(indefinite_root).any()


def solve_by_each_method(matrix):
    design, y = matrix[:, :-1], matrix[:, -1]
    by_gram = linalg.solve_normal_equations(design.T @ design, y @ design, 1e-7)
    return by_gram, linalg.solve_least_squares(matrix)


def test_least_squares_solvers_agree_with_lstsq(each_tier):
    matrix = DESIGN[:, :4]
    for solution in run_program(solve_by_each_method, matrix):
        assert_allclose(solution, np.linalg.lstsq(matrix[:, :-1], matrix[:, -1])[0])


@pytest.mark.parametrize("scale", [1e-200, 1, 1e200])
def test_column_norms_neither_overflow_nor_underflow(scale):
    with np.errstate(over="ignore"):
        norms = linalg.compute_column_norms(scale * DESIGN, np)
    assert_allclose(norms, scale * np.linalg.norm(DESIGN, axis=0))
