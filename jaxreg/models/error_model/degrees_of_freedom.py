"""Satterthwaite's degrees of freedom under a correlation, from the uncertainty of σ and z."""

from jaxreg import linalg
from jaxreg.arrays import xp
from jaxreg.arrays.types import Array
from jaxreg.models.error_model.likelihood import Likelihood


def compute_covariance_changes(
    likelihood: Likelihood, jacobian: Array, root: Array, z_stderr: Array, df_resid: Array
) -> Array:
    """Return the changes of root·rootᵀ by one standard error of σ² and of z, stacked.

    `jacobian` is that of the mean times `root`. The estimate of σ² moves with z.
    """
    size = len(root)
    columns = xp.column_stack([jacobian * likelihood.root_weights[:, None], likelihood.pearson])
    slopes = (columns.T * likelihood.counts) @ likelihood.precision.multiply(columns, 1)
    by_sigma, by_z = xp.zeros((size, size)), -slopes[:size, :size]
    if not likelihood.structure.is_sd_known:
        by_sigma = xp.sqrt(2 / df_resid) * xp.eye(size)
        by_z += slopes[-1, -1] / likelihood.deviance * xp.eye(size)
    return xp.stack([root @ change @ root.T for change in (by_sigma, by_z * z_stderr)])


def compute_coefficient_df(changes: Array, root: Array) -> Array:
    """Return each coefficient's degrees of freedom, given `compute_covariance_changes`."""
    relative_changes = xp.vmap(linalg.get_diagonal)(changes) / xp.sum(root**2, axis=1)
    return 2 / xp.sum(relative_changes**2, axis=0)
