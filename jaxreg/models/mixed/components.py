"""The covariances of the random effects, from `auxiliary`, which may have an axis of data sets."""

from collections.abc import Sequence

import numpy as np

from jaxreg.models.mixed.builder import Factor
from jaxreg.report.types import Index


def unpack_covariances(factors: Sequence[Factor], auxiliary: np.ndarray) -> list[np.ndarray]:
    matrices, stop = [], 0
    for factor in factors:
        rows, columns = np.tril_indices(len(factor.names))
        matrices.append(matrix := np.zeros((*auxiliary.shape[:-1], *[len(factor.names)] * 2)))
        entries = auxiliary[..., stop : (stop := stop + len(rows))]
        matrix[..., rows, columns] = matrix[..., columns, rows] = entries
    return matrices


def assemble_covariance(
    factors: Sequence[Factor], auxiliary: np.ndarray
) -> tuple[Index, np.ndarray]:
    """Return the labels of all effects, and their block-diagonal covariance."""
    import pandas as pd

    labels = pd.MultiIndex.from_tuples([(f.label, name) for f in factors for name in f.names])
    matrix, stop = np.zeros((*auxiliary.shape[:-1], len(labels), len(labels))), 0
    for block in unpack_covariances(factors, auxiliary):
        where = slice(stop, stop := stop + block.shape[-1])
        matrix[..., where, where] = block
    return labels if len(factors) > 1 else labels.droplevel(0), matrix
