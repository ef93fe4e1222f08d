"""Step acceptance and Levenberg–Marquardt damping, elementwise over independent subproblems.

`gain` is the actual decrease of the objective, `predicted` is the decrease under the quadratic
model, and `noise` is the objective's rounding error.
"""

from jaxreg.arrays import xp
from jaxreg.arrays.types import Array, Scalar

INITIAL_DAMPING = 1e-3


def is_sufficient_gain(gain: Array, predicted: Array, noise: Array) -> Array:
    """Return True where a step meets Armijo's condition, up to rounding error."""
    return gain >= 1e-4 * xp.maximum(predicted, 0) - noise


def update_damping(
    damping: Array, gain: Array, predicted: Array, noise: Array, accepted: Array, growth: Scalar
) -> Array:
    """Apply Nielsen's (1999) rule, but let the damping fall tenfold after an accurate prediction.

    A rejected step multiplies it by `growth`. An accepted step with a NaN gain leaves it unchanged.
    """
    ratio = (gain + 2 * noise) / (xp.abs(predicted) + noise)
    factor = xp.where(ratio > 0.9, 0.1, 1 - (2 * xp.clip(ratio, 0, 1) - 1) ** 3)
    return xp.clip(damping * xp.nan_to_num(xp.where(accepted, factor, growth), nan=1), 1e-30, 1e30)


def evaluate_step(gain: Array, predicted: Array, noise: Array, damping: Array) -> tuple:
    """Return whether to accept a step, and the next damping by a three-level schedule.

    For block steps: under Nielsen's rule some of their fits never leave a plateau.
    """
    accepted = is_sufficient_gain(gain, predicted, noise)
    ratio = xp.nan_to_num((gain + 2 * noise) / (xp.abs(predicted) + noise), nan=1)
    eased = xp.where(ratio > 0.75, 0.1, xp.where(ratio > 0.25, 1, 4)) * damping
    return accepted, xp.clip(xp.where(accepted, eased, xp.maximum(10 * damping, 1e-6)), 1e-16, 1e20)
