"""The time step of an AR(1) correlation, and its estimate from residual products summed by lag."""

from functools import cache

import jax
import numpy as np

from jaxreg.arrays import xp
from jaxreg.arrays.types import Array
from jaxreg.models.gee.strips import sort_panel
from jaxreg.runtime.hardware import round_up_groups

# Real-valued lags are interpolated between nodes that are equally spaced in log(lag).
_NODE_COUNT = 1024
_LOG_LAG_RANGE = 16.0  # the nodes run from exp(-16) to exp(16) time steps
_NODE_SPACING = 2 * _LOG_LAG_RANGE / (_NODE_COUNT - 1)
_GRID_SPACING = 0.4  # of the initial values of the log decay rate, log(-log|α|)
_MIN_LOG_RATE = -16.0  # |α| = 1 - 1e-7, which is inadmissible


def measure_lags(
    groups: np.ndarray, times: np.ndarray, max_group_size: int, is_pooled: bool
) -> tuple[float, int, bool]:
    """Return the time step, the number of lag bins, and whether all lags are integer steps.

    The step is the longest that divides all lags, or else a power of ten near the gaps. Pooled
    data may be a sample of the data sets of a study, so they get spare bins for longer lags.
    """
    if not (finite_mask := np.isfinite(times)).all():
        groups, times = groups[finite_mask], times[finite_mask]
    order = sort_panel(groups, times)
    groups, times = groups[order], times[order]
    del order
    is_same_group = groups[1:] == groups[:-1]
    gaps = np.diff(times)[is_same_group & (times[1:] > times[:-1])]
    if not len(gaps):
        return 1.0, 1, True
    max_lag = (times[np.r_[~is_same_group, True]] - times[np.r_[True, ~is_same_group]]).max()
    max_time = float(max(times.max(), -times.min()))
    del groups, times  # which may be sorted copies
    min_step = max_lag / max(_NODE_COUNT, 4 * max_group_size)
    step = _find_common_step(gaps, min_step, max_time)
    if step is None:
        return 10.0 ** round(np.log10(gaps).mean()), _NODE_COUNT, False
    spare_factor = 2 if is_pooled and gaps.max() > 1.5 * step else 1
    return step, round_up_groups(spare_factor * round(max_lag / step)), True


def _find_common_step(gaps: np.ndarray, min_step: float, max_time: float) -> float | None:
    """Return the longest step that divides all `gaps`, within the rounding error of `max_time`."""
    min_gap, rounding_error = gaps.min(), 2 * np.spacing(max_time)
    if min_gap < min_step:
        return None
    gaps = np.unique(gaps[gaps > min_gap + rounding_error])
    for step in min_gap / np.arange(1, int(min_gap / min_step) + 1):
        tolerance = 1e-6 + rounding_error / step * (1 + gaps / min_gap)
        if np.all(np.abs(gaps / step - np.round(gaps / step)) < tolerance):
            digit_count = int(np.clip(-np.log10(rounding_error / min_gap), 6, 12))
            return float(f"{step:.{digit_count}g}")
    return None


def interpolate_lags(lags: Array) -> list[tuple[Array, Array]]:
    """Return the indices and quadratic Lagrange weights of the three nodes nearest each lag."""
    position = (xp.log(xp.maximum(lags, 1e-300)) + _LOG_LAG_RANGE) / _NODE_SPACING
    position = xp.clip(position, 1, _NODE_COUNT - 2)
    index = xp.round(position).astype(int)
    offset = position - index
    weights = offset * (offset - 1) / 2, 1 - offset**2, offset * (offset + 1) / 2
    return list(zip((index - 1, index, index + 1), weights, strict=True))


def fit_autoregression(products: Array, weights: Array, has_integer_lags: bool) -> Array:
    """Return the α that minimizes Σ weights·α^(2·lag) − 2·products·α^lag.

    With integer lags 1, 2, ..., α may be negative. Otherwise the lags are the interpolation nodes.
    The search is in the log decay rate, in which the loss has the same scale for all lags.
    """
    lags, log_rates, signs, powers = _build_grid(len(products), has_integer_lags)
    best_index = (xp.matmul(powers**2, weights) - 2 * xp.matmul(powers, products)).argmin()
    sign = xp.asarray(signs)[best_index]
    products = xp.where(lags % 2 == 1, sign, 1) * products

    def compute_loss(log_rate: Array) -> Array:
        correlations = xp.exp(-xp.exp(log_rate) * lags)
        return correlations @ (weights * correlations - 2 * products)

    def take_newton_step(_: Array, log_rate: Array) -> Array:
        slope, curvature = jax.jvp(jax.grad(compute_loss), (log_rate,), (xp.ones(()),))
        step = slope / xp.maximum(xp.abs(curvature), 1e-150)
        step = xp.clip(step, -_GRID_SPACING / 2, _GRID_SPACING / 2)
        return xp.clip(log_rate - step, log_rates.min(), log_rates.max())

    log_rate = xp.fori_loop(0, 7, take_newton_step, xp.asarray(log_rates)[best_index])
    return xp.where(weights.any(), sign * xp.exp(-xp.exp(log_rate)), 0)


@cache
def _build_grid(lag_count: int, has_integer_lags: bool) -> tuple[np.ndarray, ...]:
    """Return the lags; and for each initial value its log rate, its sign and α^lag."""
    # The largest rates give α = 1e-10 for integer lags, and 1e-117 where lags can be far below one.
    log_rates = np.arange(_MIN_LOG_RATE, 3.3 if has_integer_lags else 5.7, _GRID_SPACING)
    if has_integer_lags:
        lags, signs = np.arange(1.0, lag_count + 1), np.repeat([1.0, -1.0], len(log_rates))
        log_rates = np.tile(log_rates, 2)
    else:
        lags = np.exp(np.linspace(-_LOG_LAG_RANGE, _LOG_LAG_RANGE, lag_count))
        signs = np.ones(len(log_rates))
    powers = np.exp(-np.exp(log_rates)[:, None] * lags) * np.where(lags % 2 == 1, signs[:, None], 1)
    return lags, log_rates, signs, powers
