"""Dense, QR and block factorizations."""

# ruff: noqa: F401
from jaxreg.linalg.curvature import create_curvature, solve_least_squares, solve_normal_equations
from jaxreg.linalg.dense import (
    Inverse,
    compute_column_norms,
    compute_qr_factor,
    get_diagonal,
    invert_semidefinite,
    matvec,
    unpack_symmetric,
)
from jaxreg.linalg.reductions import FEW_COLUMNS, apply_optimization_barrier, fold_strips
