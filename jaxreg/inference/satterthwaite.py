"""Satterthwaite's degrees of freedom. Every array may have a leading axis of data sets."""

import numpy as np

from jaxreg.arrays.types import Array, Scalar


def invert_root(root: Array) -> np.ndarray:
    """Return the inverse of the root's block of estimated coefficients, with zeros elsewhere."""
    is_estimated = root.any(axis=-2)
    mask = is_estimated[..., None] & is_estimated[..., None, :]
    return np.where(mask, np.linalg.inv(np.where(mask, root, np.eye(root.shape[-1]))), 0)


def whiten_sensitivity(root: Array, sensitivity: Array, dispersion: Scalar) -> np.ndarray:
    """Return the covariance's changes, in the coordinates that make it the identity."""
    inverse = invert_root(root)[..., None, :, :]
    return inverse @ sensitivity @ inverse.mT / np.asarray(dispersion)[..., None, None, None]


def compute_contrast_df(directions: Array, whitened_sensitivity: Array) -> np.ndarray:
    directions = directions[..., None, :, :]
    changes = np.sum(directions @ whitened_sensitivity * directions, axis=-1)
    return 2 / np.sum(changes**2, axis=-2)


@np.errstate(all="ignore")
def combine_dfs(dfs: Array, mask: Array) -> np.ndarray:
    """Return the denominator df of a joint test from those of the contrasts in `mask`, which
    come first. This is the method of Fai and Cornelius (1996), as in lmerTest."""
    rank, expectation = mask.sum(axis=-1), np.sum(dfs / (dfs - 2), axis=-1, where=mask)
    df = np.where((mask & (dfs <= 2)).any(axis=-1), 2, 2 * expectation / (expectation - rank))
    return np.where(rank == 1, dfs[..., 0], df)
