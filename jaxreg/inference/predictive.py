"""Prediction limits for a new response of a generalized linear model.

The variance of the estimated mean is added to that of the response, within the family or its
usual mixture: Poisson counts become negative binomial, and binomial counts beta-binomial.
"""

import numpy as np

from jaxreg.arrays.types import Array, Scalar

FAMILY_NAMES = ("poisson", "negative_binomial", "binomial", "gamma", "inverse_gaussian")


@np.errstate(all="ignore")
def compute_predictive_limits(
    family_name: str, mean: Array, mean_variance: Array, dispersion: Scalar, tail: Scalar
) -> np.ndarray:
    """Return the quantiles at the probabilities `tail` and 1 - `tail`, as two rows.

    `dispersion` is already divided by each row's weight. For counts it is 1/theta.
    """
    from scipy import stats

    probabilities = np.stack([tail + 0 * mean, 1 - tail + 0 * mean])
    relative_variance = mean_variance / mean**2
    if family_name == "gamma":
        shape = 1 / (dispersion + relative_variance)
        return stats.gamma.ppf(probabilities, shape) * mean / shape
    if family_name == "inverse_gaussian":
        squared_cv = dispersion * mean + relative_variance
        return stats.invgauss.ppf(probabilities, squared_cv) * mean / squared_cv
    if family_name == "binomial":
        trials = np.round(1 / (dispersion + 0 * mean))
        if not np.any(mean_variance):  # which is much faster than the beta-binomial
            return stats.binom.ppf(probabilities, trials, mean) / trials
        size = np.clip(mean * (1 - mean) / mean_variance - 1, 1e-2, 1e9)
        limits = stats.betabinom.ppf(probabilities, trials, mean * size, (1 - mean) * size) / trials
        return np.where((mean == 0) | (mean == 1), mean, limits)
    size = 1 / np.maximum(dispersion + relative_variance, 1e-9 / mean)
    return np.where(mean == 0, 0, stats.nbinom.ppf(probabilities, size, size / (size + mean)))
