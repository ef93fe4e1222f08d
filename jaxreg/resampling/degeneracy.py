"""Quantities that a scheme cannot vary, such as one cluster's mean under a cluster bootstrap.

Their replicates differ only by rounding error, which does not estimate a sampling error.
"""

import numpy as np

from jaxreg.resampling.acceleration import linearize_fit
from jaxreg.resampling.preparation import SourceFit, get_row_counts
from jaxreg.solvers.interfaces import Status
from jaxreg.strategies.interface import FitOptions

_MIN_RELATIVE_SPREAD = 1e-6  # the replicates' standard deviation over the model-based one


@np.errstate(all="ignore")
def find_degenerate(
    source: SourceFit | None, options: FitOptions, spread: np.ndarray, gradients: np.ndarray | None
) -> np.ndarray:
    """Return True where `spread`, the standard deviation of the replicates, is rounding error.

    `spread` refers to the coefficients, or to the functions with these `gradients`. A coefficient
    on a bound may stay there in every replicate, so it is treated as constant.
    """
    if source is None or source.status in (Status.SEPARATED, Status.UNBOUNDED):
        return np.zeros(len(spread), bool)
    if options.lower is not None:
        on_bound = (source.point == options.lower) | (source.point == options.upper)
        source = source._replace(aliased=source.aliased | on_bound[: options.size])
    effects, slopes, weights, _ = linearize_fit(source)
    counts, weights = get_row_counts(source.problem), np.abs(weights)
    effects = effects if gradients is None else effects @ np.nan_to_num(gradients).T
    dispersion = counts @ slopes**2 / (counts @ weights)
    return spread < _MIN_RELATIVE_SPREAD * np.sqrt(dispersion * (counts * weights) @ effects**2)
