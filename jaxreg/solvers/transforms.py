"""The log and logit scales of parameters.

Parameters and covariances are always stored on the natural scale. Only solver steps and intervals
use these functions. `codes` has the code of each parameter's transform, and broadcasts to values.
"""

from collections.abc import Sequence
from types import ModuleType

import numpy as np

from jaxreg.arrays.types import Array, Scalar

IDENTITY, LOG, LOGIT = 0, 1, 2
_CODES = {None: IDENTITY, "log": LOG, "logit": LOGIT}
_MAX_STEP = 2.0  # on the transformed scale; a linearization says little about longer steps


def encode_transforms(names: Sequence[str | None]) -> np.ndarray | None:
    """Return the codes of the named transforms, or None if there are none."""
    return np.array([_CODES[name] for name in names]) if any(names) else None


def get_domain(codes: Array, xp: ModuleType = np) -> tuple[Array, Array]:
    """Return the lower and the upper ends of the parameters' domains."""
    return xp.where(codes == IDENTITY, -np.inf, 0.0), xp.where(codes == LOGIT, 1.0, np.inf)


def compute_slopes(values: Array, codes: Array, xp: ModuleType = np) -> Array:
    """Return the derivatives of `values` in their transforms.

    They are zero at an end of the domain, and negative outside it or without a transform.
    """
    return xp.where(codes == LOG, values, xp.where(codes == LOGIT, values * (1 - values), -1.0))


def shift_values(values: Array, shifts: Array, codes: Array, xp: ModuleType = np) -> Array:
    """Add `shifts` on the transformed scale to `values`, which must be inside their domains."""
    weights = xp.where(codes == LOGIT, values, 0.0)
    return values / (weights + (1 - weights) * xp.exp(-shifts))


def take_step(params: Array, step: Array, codes: Array, xp: ModuleType) -> tuple[Array, Array]:
    """Return the point that `step` reaches along the transformed scale, and the step as limited.

    Both steps are tangents in natural units, so the quadratic model predicts their gain.
    """
    codes = _pad_codes(codes, len(params), xp)
    slopes = compute_slopes(params, codes, xp)
    limit = xp.where(slopes > 0, _MAX_STEP * slopes, np.inf)
    step = xp.clip(step, -limit, limit)
    point = xp.where(slopes == 0, xp.clip(params + step, *get_domain(codes, xp)), params + step)
    return xp.where(slopes > 0, shift_values(params, step / slopes, codes, xp), point), step


def crosses_domain(old: Array, new: Array, codes: Array, xp: ModuleType) -> Array:
    """Return a mask of the parameters that are in their domains at `old`, but not at `new`."""
    codes = _pad_codes(codes, len(old), xp)
    return (compute_slopes(old, codes, xp) >= 0) & (compute_slopes(new, codes, xp) < 0)


def _pad_codes(codes: Array, size: int, xp: ModuleType) -> Array:
    """Auxiliary parameters have no transform."""
    return xp.append(codes, xp.zeros(size - len(codes), int)) if size > len(codes) else codes


@np.errstate(all="ignore")
def apply_transforms(values: Array, codes: Array) -> np.ndarray:
    """Return `values` on the transformed scale; NaN outside the domain."""
    logs = np.log(values) - np.log1p(-np.where(codes == LOGIT, values, 0))
    return np.where(codes == IDENTITY, values, logs)


@np.errstate(all="ignore")
def invert_transforms(values: Array, codes: Array) -> np.ndarray:
    return np.where(codes == IDENTITY, values, 1 / ((codes == LOGIT) + np.exp(-values)))


@np.errstate(all="ignore")
def compute_differences(estimates: Array, values: Scalar, codes: Array | None) -> Array:
    """Return the numerators of Wald statistics whose denominators are natural standard errors.

    That is the difference on the transformed scale, times the slope at the estimate. A value at or
    beyond an end of the domain, such as zero under a log, gives the natural difference.
    """
    if codes is None:
        return estimates - values
    values, slopes = np.asarray(values, float), compute_slopes(estimates, codes)
    scaled = slopes * (apply_transforms(estimates, codes) - apply_transforms(values, codes))
    is_transformed = (slopes >= 0) & (slopes < np.inf) & (compute_slopes(values, codes) > 0)
    return np.where(is_transformed, np.where(slopes == 0, 0, scaled), estimates - values)


@np.errstate(all="ignore")
def add_margins(estimates: Array, margins: Array, codes: Array | None) -> Array:
    """Return Wald limits, given signed `margins` in natural units, which may be infinite."""
    if codes is None:
        return estimates + margins
    slopes, (lower, upper) = compute_slopes(estimates, codes), get_domain(codes)
    ends = np.where(margins < 0, lower, np.where(margins > 0, upper, estimates + margins))
    limits = np.where(slopes > 0, shift_values(estimates, margins / slopes, codes), ends)
    return np.where(slopes >= 0, limits, estimates + margins)
