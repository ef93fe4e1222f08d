"""Compressing each cluster of a linear least-squares problem to a few rows.

An orthogonal transformation of a cluster's rows changes neither the estimates nor a clustered
covariance, and the R of their QR decomposition has at most one row more than there are
coefficients. So the cost of a scheme that keeps clusters intact is independent of the row count.
"""

import numpy as np

from jaxreg.core.problem import Problem
from jaxreg.regression.predictors import LinearPredictor
from jaxreg.regression.problem import RegressionProblem, get_regression


def get_linear_predictor(problem: Problem) -> LinearPredictor:
    predictor = get_regression(problem).predictor
    assert isinstance(predictor, LinearPredictor)
    return predictor


def get_design_matrix(problem: Problem) -> np.ndarray:
    blocks = get_linear_predictor(problem).blocks
    return blocks[0] if len(blocks) == 1 and blocks[0].ndim == 2 else np.column_stack(blocks)


def compress_clusters(problem: RegressionProblem, cluster_count: int) -> RegressionProblem:
    """Return `problem` unchanged if the gain is small. Its clusters must be numbered from 0."""
    dataset, offset = problem.dataset, get_linear_predictor(problem).offset
    design, codes = get_design_matrix(problem), np.asarray(dataset.clusters)
    width, sizes = design.shape[1] + 1, np.bincount(codes, minlength=cluster_count)
    if 1.5 * np.minimum(sizes, width + 1).sum() > dataset.row_count:
        return problem
    counts = np.ones(len(codes)) if dataset.frequencies is None else dataset.frequencies
    rows = np.column_stack([design, dataset.y if offset is None else dataset.y - offset])
    rows *= np.sqrt(counts if dataset.weights is None else counts * dataset.weights)[:, None]
    order, starts = np.argsort(codes, kind="stable"), np.cumsum(sizes) - sizes
    factors = np.zeros((cluster_count, width + 1, width))
    buckets = np.ceil(np.log2(np.maximum(sizes, width)))  # similar sizes share one batched QR
    for bucket in np.unique(buckets):
        clusters = np.flatnonzero(buckets == bucket)[:, None]
        offsets = np.arange(max(sizes[clusters].max(), width))
        stack = rows[order.take(starts[clusters] + offsets, mode="clip")]
        stack[offsets >= sizes[clusters]] = 0
        factors[clusters[:, 0], :width] = np.linalg.qr(stack, "r")
    # The frequency of a final row of zeros restores each cluster's number of observations.
    totals = np.bincount(codes, counts, cluster_count)
    frequencies = 1.0 * (np.arange(width + 1) < np.minimum(sizes, totals)[:, None])
    frequencies[:, :width][factors[:, :width].any(axis=2)] = 1
    frequencies[:, width] = totals - frequencies[:, :width].sum(axis=1)
    if (frequencies < 0).any():
        return problem
    kept = np.nonzero(frequencies)
    rows, codes = factors[kept], kept[0].astype(np.int32)
    predictor = LinearPredictor((np.ascontiguousarray(rows[:, :-1]),), None, False)
    return problem.with_regression(predictor=predictor).with_dataset(
        y=rows[:, -1].copy(), weights=None, frequencies=frequencies[kept], clusters=codes
    )
