"""BFGS steps on the host, without a line search, from a good estimate of the curvature."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxreg.arrays.types import Array, Scalar

_RESCALED_UPDATE_COUNT = 2  # the first steps change all weights by a common factor


class BfgsState(NamedTuple):
    params: Array
    inverse: Array  # of the Hessian per observation
    update_count: int = 0


def run_bfgs(
    sum_gradient: Callable[[Array], tuple[Array, Array]],
    start: BfgsState,
    dispersion: Scalar,
    distance: Scalar,
    first: Any = None,
) -> BfgsState | None:
    """Return a state about `distance` standard errors from the optimum, or else the best one after
    two steps that fail to halve the decrement, or None if no gradient is finite.

    `sum_gradient` also returns the number of observations. `first` is its result at `start`.
    """
    (params, inverse, update_count), best, previous, failure_count = start, None, None, 0
    min_decrement: Scalar = np.inf
    while failure_count < 2:
        (gradient, nobs), first = first or sum_gradient(params), None
        if not np.isfinite(gradient).all():
            break
        gradient = gradient / nobs
        if previous is not None:
            update_count += 1
            rescale = update_count <= _RESCALED_UPDATE_COUNT
            inverse = _update_inverse(inverse, previous[0], gradient - previous[1], rescale)
        step = -inverse @ gradient
        decrement = -nobs * gradient @ step / dispersion
        if 0 < decrement**2 / min_decrement < distance**2:
            return BfgsState(params + step, inverse, update_count)
        failure_count += not decrement < min_decrement / 2
        if decrement < min_decrement:
            best, min_decrement = BfgsState(params, inverse, update_count), decrement
        params, previous = params + step, (step, gradient)
    return best


def _update_inverse(inverse: Array, step: Array, gradient_change: Array, rescale: bool) -> Array:
    """With `rescale`, first correct the common factor of `inverse`, as Oren and Luenberger do."""
    if not (curvature := step @ gradient_change) > 0:
        return inverse
    if rescale:
        inverse = inverse * (curvature / (gradient_change @ inverse @ gradient_change))
    image = inverse @ gradient_change
    factor = (1 + gradient_change @ image / curvature) / 2
    update = np.outer(step, factor * step - image) / curvature
    return inverse + update + update.T
