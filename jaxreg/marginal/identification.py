"""Variance components that the data cannot determine, whatever the solver would find."""

import numpy as np

from jaxreg import linalg
from jaxreg.arrays import xp
from jaxreg.arrays.types import Array
from jaxreg.marginal.design import RandomDesign
from jaxreg.marginal.integrand import index_loadings


def find_aliased_components(random: RandomDesign, counts: Array, scale: Array) -> Array:
    """Return a mask of the covariances of the effects that can change without changing that of the
    linear predictor, V = Σ σₖVₖ. `scale` is from `RandomDesign.compute_scale`.

    The matrices Vₖ have the same linear dependencies as their products with a generic vector.
    """
    rows, columns = index_loadings(random.block_widths)
    size = len(random.targets)
    design = xp.ones((len(counts), size)) if random.columns is None else random.columns @ scale
    design = xp.where(counts[:, None] > 0, design, 0)
    probe = xp.asarray(np.random.default_rng(0).standard_normal((len(counts), 1)))
    parts = zip(random.factor_slices, random.codes, random.capacities, strict=True)
    sums = xp.concatenate(
        [
            xp.segment_sum(design[:, part] * probe, codes, count)[codes]
            for part, codes, count in parts
        ],
        axis=1,
    )
    images = design[:, rows] * sums[:, columns] + design[:, columns] * sums[:, rows]
    gram = images.T @ images
    norms = xp.sqrt(linalg.get_diagonal(gram))
    # Orthonormal columns give images of similar sizes, so a tiny one is rounding error.
    is_used = norms > 1e-7 * xp.max(norms)
    null = linalg.invert_semidefinite(
        gram * is_used * is_used[:, None], xp.zeros(len(rows), bool), norms
    ).null
    indicators = np.zeros((len(rows), size, size))
    indicators[np.arange(len(rows)), rows, columns] = 1
    changes = (null.T @ (indicators + indicators.swapaxes(1, 2)).reshape(len(rows), -1)).reshape(
        -1, size, size
    )
    threshold = 1e-6 * (xp.abs(scale) @ xp.abs(changes) @ xp.abs(scale).T)
    is_absent = ~xp.any(scale != 0, axis=1)  # a column that earlier ones span
    return (
        xp.any(xp.abs(scale @ changes @ scale.T) > threshold, axis=0)
        | is_absent
        | is_absent[:, None]
    )


def find_variance_limits(random: RandomDesign, counts: Array, sides: Array) -> Array:
    """Return for each effect ∞ if its variance is unbounded, NaN if it is arbitrary, and else zero.

    `sides` is ±1 for a row that is fitted ever better as its predictor goes to ±∞, and otherwise
    zero. If all rows of each group have one side, the likelihood increases with the correlation
    that a random intercept causes, unless no group has two observations to correlate.
    """
    limits, is_counted = [], counts > 0
    for part, codes, count in zip(
        random.factor_slices, random.codes, random.capacities, strict=True
    ):
        sizes, balances = (
            xp.segment_sum(values, codes, count) for values in (counts, counts * sides)
        )
        limit = xp.where(xp.max(sizes) > 1, xp.inf, xp.nan)
        has_limit = xp.broadcast_to(xp.all(xp.abs(balances) == sizes), (part.stop - part.start,))
        if random.columns is not None:
            has_limit &= xp.all((random.columns[:, part] == 1) | ~is_counted[:, None], axis=0)
        limits.append(xp.where(has_limit | ~xp.any(is_counted), limit, 0))
    return xp.concatenate(limits)
