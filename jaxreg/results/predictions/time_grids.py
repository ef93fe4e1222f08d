"""Output times that an ODE solver accepts."""

import numpy as np


def separate_equal_times(times: np.ndarray, end: np.ndarray | float) -> np.ndarray:
    """Make ascending `times` strictly ascending along the last axis, as `solve_ivp` requires.

    Only ties move, by a few rounding errors each, and none beyond `end` or the last time.
    """
    end = np.maximum(end, times[..., -1:])
    step = 16 * np.spacing(np.maximum(abs(times[..., :1]), abs(end)))
    offsets = step * np.arange(times.shape[-1])
    separated = np.maximum.accumulate(times - offsets, axis=-1) + offsets
    separated = np.minimum(separated, end - offsets[..., ::-1])
    return np.where(abs(separated - times) < step / 4, times, separated)
