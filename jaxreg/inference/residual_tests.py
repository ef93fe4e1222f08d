"""Test statistics of the residuals of a linearized model, on the host."""

import math

import numpy as np
from scipy.special import ndtr

from jaxreg.arrays.types import Array
from jaxreg.inference.meat import WhitenedScores
from jaxreg.linalg import compute_column_norms

_MAX_EXACT_ROWS = 500  # beyond it, the normal approximation of Durbin–Watson is accurate


def compute_basis(columns: Array, tolerance: float = 1e-12, rescale: bool = True) -> Array:
    """Return an orthonormal basis. Without `rescale`, a short column counts as rounding error."""
    if not columns.shape[1]:
        return columns
    scales = compute_column_norms(columns, np) if rescale else np.ones(columns.shape[1])
    vectors, singular_values, _ = np.linalg.svd(columns / np.where(scales > 0, scales, 1), False)
    return vectors[:, singular_values > tolerance]


def compute_explained_squares(columns: np.ndarray, values: np.ndarray) -> tuple[float, int]:
    """Return the sum of squares of the projection of `values` on `columns`, and their rank."""
    basis = compute_basis(columns)
    return float(np.sum((values @ basis) ** 2)), basis.shape[1]


def fit_group_effects(scores: WhitenedScores, codes: np.ndarray) -> tuple[float, float, int]:
    """Add a constant for each group. Return the explained and the residual χ², and the added df."""
    root_weights = scores.root_weights
    totals = np.bincount(codes, root_weights**2)

    def center_in_groups(values: np.ndarray) -> np.ndarray:
        means = np.bincount(codes, root_weights**2 * values) / np.where(totals > 0, totals, 1)
        return root_weights * (values - means[codes])

    working_residuals = scores.slopes / np.where(scores.weights > 0, scores.weights, np.inf)
    columns = np.column_stack([center_in_groups(column) for column in scores.jacobian.T])
    basis, residuals = compute_basis(columns, 1e-7, False), center_in_groups(working_residuals)
    remainder = float(np.sum((residuals - basis @ (residuals @ basis)) ** 2))
    df = np.count_nonzero(totals) + basis.shape[1] - np.count_nonzero(scores.jacobian.any(axis=0))
    return float(np.sum((root_weights * working_residuals) ** 2)) - remainder, remainder, int(df)


def compute_koenker(columns: np.ndarray, residuals: np.ndarray, counts: np.ndarray) -> tuple:
    """Return n·R² of the squared residuals on `columns` and a constant, and its df."""
    root_counts, squares = np.sqrt(counts), residuals**2
    squares = root_counts * (squares - np.average(squares, weights=counts))
    design = np.column_stack([root_counts, columns * root_counts[:, None]])
    (explained, rank), total = compute_explained_squares(design, squares), float(squares @ squares)
    return float(counts.sum()) * explained / total if total else math.nan, rank - 1


def compute_durbin_watson(columns: np.ndarray, residuals: np.ndarray) -> tuple[float, float, float]:
    """Return the statistic, and its lower and upper tail probabilities given `columns`."""
    statistic = float(np.sum(np.diff(residuals) ** 2) / np.sum(residuals**2))
    basis = compute_basis(columns)
    row_count, rank = basis.shape
    if row_count <= _MAX_EXACT_ROWS:
        from scipy.linalg import null_space

        differences = np.diff(null_space(basis.T), axis=0)
        weights = np.linalg.eigvalsh(differences.T @ differences) - statistic
        tail = _compute_negative_probability(weights if weights.sum() > 0 else -weights)
        return (statistic, tail, 1 - tail) if weights.sum() > 0 else (statistic, 1 - tail, tail)
    differences, df = np.diff(basis, axis=0), row_count - rank
    gram = differences.T @ differences
    second_differences = np.diff(np.pad(differences, ((1, 1), (0, 0))), axis=0)
    trace = 2 * (row_count - 1) - np.trace(gram)
    square_trace = 2 * (3 * row_count - 4) - 2 * np.sum(second_differences**2) + np.sum(gram**2)
    z = (statistic - trace / df) / math.sqrt(2 * (square_trace - trace**2 / df) / df / (df + 2))
    return statistic, float(ndtr(z)), float(ndtr(-z))


def _compute_negative_probability(weights: np.ndarray) -> float:
    """Return P(Σ weight·χ²₁ < 0). Inversion through the saddle point keeps small tails accurate."""
    from scipy.integrate import quad
    from scipy.optimize import minimize_scalar

    if weights.min() >= 0:
        return 0.0

    def log_f(s: complex) -> complex:
        return complex(-np.sum(np.log(1 + 2 * s * weights)) / 2 - np.log(s))

    pole = -0.5 / weights.min()
    saddle = pole * minimize_scalar(lambda u: log_f(u * pole).real, bounds=(0, 1)).x
    peak = log_f(saddle).real
    area = quad(lambda t: np.exp(log_f(saddle * (1 + 1j * t)) - peak).real, 0, np.inf, limit=200)[0]
    return min(math.exp(peak) * saddle * area / math.pi, 1.0)
