"""Standard errors and Wald statistics of functions of the parameters, on the host.

`whitened` holds their gradients times the root of the inverse information, one function in each
row. Every argument may have a leading axis of data sets.
"""

import numpy as np
from scipy.special import chdtrc, fdtrc

from jaxreg.arrays.types import Array, Scalar
from jaxreg.inference.covariance import find_undefined
from jaxreg.inference.meat import Meat
from jaxreg.linalg import compute_column_norms


@np.errstate(all="ignore")
def compute_test(chi_squared: Scalar, df: Scalar, df_resid: Scalar) -> tuple[Array, Array]:
    """Return the statistic and the p-value: of F where `df_resid` is finite, and else of χ²."""
    chi_squared = np.where(np.greater(df, 0), np.maximum(chi_squared, 0), np.nan)
    ratio, is_known = chi_squared / np.maximum(df, 1), np.isinf(df_resid)
    pvalue = np.where(is_known, chdtrc(df, chi_squared), fdtrc(df, df_resid, ratio))
    return np.where(is_known, chi_squared, ratio), pvalue


def normalize_vectors(vectors: Array) -> tuple[np.ndarray, np.ndarray]:
    """Return the vectors in the last axis scaled to unit length, and their norms."""
    norms = compute_column_norms(vectors.T, np).T
    return vectors / np.where(norms == 0, 1, norms)[..., None], norms


@np.errstate(all="ignore")
def compute_contrast_stderr(whitened: Array, meat: Meat, factor: Scalar) -> tuple[Array, ...]:
    """Return the standard errors, the unit rows of `whitened`, and where the former are undefined.

    The covariance is `factor`·root·meat·rootᵀ.
    """
    directions, norms = normalize_vectors(whitened)
    variances = np.einsum("...j,...j->...", directions @ meat.squares, directions)
    undefined = ~np.isfinite(norms) | find_undefined(directions, variances, meat, np)
    stderr = norms * np.sqrt(np.maximum(variances, 0)) * np.sqrt(factor)[..., None]
    return stderr, directions, undefined


@np.errstate(all="ignore")
def compute_joint_wald(
    values: Array, whitened: Array, meat: Meat, factor: Scalar
) -> tuple[Array, Array, Array]:
    """Return Wald's χ² for `values` = 0, or NaN if it is undefined; its df; and an orthonormal
    basis of the restrictions, followed by a row of zeros for each redundant one."""
    directions, norms = normalize_vectors(whitened)
    is_valid = (np.isfinite(norms) & np.isfinite(values)).all(axis=-1) & norms.any(axis=-1)
    directions = np.where(is_valid[..., None, None], directions, 0)
    left, singular_values, basis = np.linalg.svd(directions, full_matrices=False)
    mask = singular_values > 1e-12
    scaled = np.einsum("...i,...ij->...j", values / np.where(norms > 0, norms, 1), left)
    scaled, basis = np.where(mask, scaled / singular_values, 0), basis * mask[..., None]
    gram, rank = np.nan_to_num(basis @ meat.squares @ basis.mT), mask.sum(axis=-1)
    # A redundant restriction gets the mean variance, which leaves the extreme ones unchanged.
    mean_variance = np.trace(gram, axis1=-2, axis2=-1) / np.maximum(rank, 1)
    gram += np.eye(mask.shape[-1]) * (mean_variance[..., None] * ~mask)[..., None]
    variances, axes = np.linalg.eigh(gram)
    is_defined = is_valid & ~find_undefined(axes.mT @ basis, variances, meat, np).any(axis=-1)
    is_defined &= variances[..., 0] > 1e-12 * variances[..., -1]  # not with too few clusters
    statistic = np.sum(np.einsum("...i,...ij->...j", scaled, axes) ** 2 / variances, axis=-1)
    rank = np.where(is_valid, rank, values.shape[-1])
    return np.where(is_defined, statistic / factor, np.nan), rank, basis


@np.errstate(all="ignore")
def apply_hotelling(statistic: Array, rank: Array, wishart_df: Array) -> tuple[Array, Array]:
    """Return Wald's χ² and the denominator df of F under CR2, by Hotelling's approximation."""
    df = np.where(wishart_df > rank - 1, wishart_df - rank + 1, np.nan)
    return statistic * df / wishart_df, df
