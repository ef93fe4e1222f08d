"""Random draws in float64 whose i-th element depends only on the key and the i-th parameters.

So padding a data set leaves its draws unchanged. JAX's Poisson sampler works in float32, and in its
rejection loops one element's number of attempts changes another element's value.
"""

from collections.abc import Callable, Sequence

import jax
from jax.extend.random import threefry2x32_p

from jaxreg.arrays import xp
from jaxreg.arrays.types import Array, Scalar
from jaxreg.families.special import compute_log_factorial_excess, compute_poisson_half_deviance
from jaxreg.tracing.staging import traced

_MIN_REJECTION_MEAN = 10  # smaller means are sampled by inversion
_PENDING = -1.0  # marks an element that has no accepted proposal yet

# From two uniform arrays and the distribution's parameters to draws and their acceptance mask.
type Proposal = Callable[..., tuple[Array, Array]]


def create_row_keys(key: Array, row_count: int) -> Array:
    return xp.vmap(jax.random.fold_in, (None, 0))(key, xp.arange(row_count))


@traced
def sample_uniform_pair(key: Array, size: int) -> tuple[Array, Array]:
    """Return two uniform arrays in (0, 1), from the halves of one 64-bit draw per element."""
    return _sample_uniform_pair_at(key, xp.arange(size, dtype=xp.uint32))


def sample_poisson(key: Array, mean: Array) -> Array:
    """Sample by inversion, or by Hörmann's (1993) transformed rejection, PTRS."""
    is_small = ~(mean >= _MIN_REJECTION_MEAN)
    rate = xp.where(is_small, mean, 0)
    inverted = _sample_by_inversion(key, xp.exp(-rate), lambda count: rate * (1 / (count + 1)))

    def propose(u: Array, v: Array, mean: Array) -> tuple[Array, Array]:
        b = 0.931 + 2.53 * xp.sqrt(mean)
        a, height = -0.059 + 0.02483 * b, 1.1239 + 1.1328 / (b - 3.4)
        count, log_height = _sample_under_hat(u, v, a, b, mean + 0.43, height)
        log_mass = -compute_poisson_half_deviance(count, mean) - compute_log_factorial_excess(count)
        return count, (count >= 0) & (log_height <= log_mass)

    draws = xp.where(is_small, inverted, _sample_by_rejection(key, is_small, propose, mean))
    return xp.where(mean >= 0, draws, xp.nan)


def sample_binomial(key: Array, trials: Array, probability: Array) -> Array:
    """Sample by inversion, or by Hörmann's (1993) transformed rejection, BTRS."""
    p = xp.minimum(probability, 1 - probability)  # of the rarer outcome
    is_small = ~(trials * p >= _MIN_REJECTION_MEAN)
    zero_mass, odds = xp.exp(xp.where(is_small, trials * xp.log1p(-p), 0)), is_small * p / (1 - p)
    inverted = _sample_by_inversion(key, zero_mass, lambda k: (trials - k) * odds * (1 / (k + 1)))

    def compute_log_mass(count: Array, trials: Array, mean: Array) -> Array:
        """Omits a term that does not depend on `count`."""
        failures, excess = trials - count, compute_log_factorial_excess
        half_deviance = compute_poisson_half_deviance(count, mean)
        half_deviance += compute_poisson_half_deviance(failures, trials - mean)
        return -excess(count) - excess(failures) - half_deviance

    def propose(u: Array, v: Array, trials: Array, p: Array, peak: Array) -> tuple[Array, Array]:
        sd = xp.sqrt(trials * p * (1 - p))
        b = 1.15 + 2.53 * sd
        a, height = -0.0873 + 0.0248 * b + 0.01 * p, (2.83 + 5.1 / b) * sd
        count, log_height = _sample_under_hat(u, v, a, b, trials * p + 0.5, height)
        log_mass = compute_log_mass(count, trials, trials * p)
        return count, (count >= 0) & (log_height + peak <= log_mass)

    peak = compute_log_mass(xp.floor((trials + 1) * p), trials, trials * p)
    count = _sample_by_rejection(key, is_small, propose, trials, p, peak)
    count = xp.where(is_small, inverted, count)
    is_valid = (p >= 0) & (trials >= 0) & (trials % 1 == 0)
    return xp.where(is_valid, xp.where(probability > 0.5, trials - count, count), xp.nan)


@traced
def sample_gamma(key: Array, shape: Array) -> Array:
    """Return unit-scale draws, by the method of Marsaglia and Tsang (2000)."""
    is_boosted = shape < 1  # sampled with shape + 1, then scaled by uniform ** (1 / shape)

    def propose(u: Array, v: Array, centre: Array) -> tuple[Array, Array]:
        normal = jax.lax.erf_inv(2 * u - 1) * 2**0.5
        cube = (1 + normal / xp.sqrt(9 * centre)) ** 3
        return centre * cube, xp.log(v) < normal**2 / 2 + centre * (1 - cube + xp.log(cube))

    def scale_draws(draws: Array) -> Array:
        return draws * xp.where(is_boosted, xp.exp(xp.log(_sample_uniform(key, shape)) / shape), 1)

    draws = _sample_by_rejection(key, ~(shape > 0), propose, shape + is_boosted - 1 / 3)
    return jax.lax.cond(is_boosted.any(), scale_draws, lambda draws: draws, draws)


def sample_gamma_with_mean(key: Array, mean: Array, shape: Array) -> Array:
    # A tiny shape puts mass below the smallest float, and zero is not a possible response.
    return xp.where(mean > 0, mean, xp.nan) * xp.maximum(sample_gamma(key, shape) / shape, 1e-200)


def sample_negative_binomial(key: Array, mean: Array, theta: Array) -> Array:
    gamma_key, poisson_key = jax.random.split(key)
    theta = xp.minimum(theta, 1e12)
    return sample_poisson(poisson_key, mean * sample_gamma(gamma_key, theta) / theta)


def sample_inverse_gaussian(key: Array, mean: Array, precision: Array) -> Array:
    """Sample by the method of Michael, Schucany and Haas (1976)."""
    half = mean * jax.random.normal(jax.random.fold_in(key, 1), mean.shape) ** 2 / (2 * precision)
    ratio = 1 + half + xp.sqrt(half * (half + 2))
    draws = xp.where(_sample_uniform(key, mean) * (1 + ratio) <= ratio, mean / ratio, mean * ratio)
    return xp.where((mean > 0) & (precision > 0), draws, xp.nan)


def _sample_uniform(key: Array, template: Array) -> Array:
    return jax.random.uniform(jax.random.fold_in(key, 0), template.shape)


def _sample_uniform_pair_at(key: Array, indices: Array) -> tuple[Array, Array]:
    first, second = jax.random.key_data(key)
    words = threefry2x32_p.bind(first, second, xp.zeros_like(indices), indices)
    high, low = jax.lax.optimization_barrier(words)  # beside floats, half as many fit a register
    return (high.astype(float) + 0.5) / 2.0**32, (low.astype(float) + 0.5) / 2.0**32


def _sample_by_inversion(key: Array, zero_mass: Array, ratio: Callable[[Array], Array]) -> Array:
    """Sample from 0, 1, ..., given P(0) and `ratio(k)` = P(k + 1) / P(k)."""
    uniform = _sample_uniform(key, zero_mass)

    def add_terms(carry: tuple) -> tuple:
        value, mass, cumulative, count = carry
        for _ in range(8):  # several terms per iteration keep the arrays in registers
            mass = mass * ratio(value)
            count += uniform > xp.where(mass > 0, cumulative, 1)
            value, cumulative = value + 1, cumulative + mass
        return value, mass, cumulative, count

    # While the condition ignores the draws, replicates with equal means share the masses too.
    carry = (0.0, zero_mass, zero_mass, xp.zeros_like(uniform))
    carry = xp.while_loop(lambda c: xp.any((c[2] < 1 - 1e-6) & (c[1] > 0)), add_terms, carry)
    return xp.while_loop(lambda c: xp.any((c[2] < uniform) & (c[1] > 1e-20)), add_terms, carry)[3]


def _sample_under_hat(
    u: Array, v: Array, a: Array, b: Array, centre: Array, height: Array
) -> tuple[Array, Array]:
    """Return a count, and the logarithm of a uniform height under Hörmann's hat function there."""
    margin = 0.5 - xp.abs(u - 0.5)
    count = xp.floor((2 * a / margin + b) * (u - 0.5) + centre)
    return count, xp.log(v * height / (a / margin**2 + b))


def _sample_by_rejection(key: Array, skip_mask: Array, propose: Proposal, *params: Array) -> Array:
    """Return each element's first accepted proposal; NaN if skipped or if `params` are invalid.

    A few elements need many attempts, so the last fifth are gathered into a short array.
    """
    size, indices = len(skip_mask), xp.arange(len(skip_mask), dtype=xp.uint32)
    capacity = size // 5 if size >= 100 else 0

    def run_attempts(
        attempt: Scalar, draws: Array, indices: Array, params: Sequence[Array], max_pending: int
    ) -> tuple[Array, Array]:
        def run_attempt(carry: tuple) -> tuple:
            attempt, draws = carry
            uniforms = _sample_uniform_pair_at(jax.random.fold_in(key, attempt), indices)
            proposal, accepted = propose(*uniforms, *params)
            return attempt + 1, xp.where(accepted & (draws == _PENDING), proposal, draws)

        def should_continue(carry: tuple) -> Array:
            return (xp.sum(carry[1] == _PENDING, dtype=xp.int32) > max_pending) & (carry[0] < 99)

        return xp.while_loop(should_continue, run_attempt, (attempt, draws))

    draws = xp.where(skip_mask, xp.nan, _PENDING)
    attempt, draws = run_attempts(1, draws, indices, params, capacity)
    if capacity:
        is_pending = draws == _PENDING
        slots = xp.where(is_pending, xp.cumsum(is_pending, dtype=xp.int32) - 1, capacity)
        indices = xp.zeros(capacity + 1, xp.uint32).at[slots].set(indices, mode="drop")[:capacity]
        gathered = xp.where(xp.arange(capacity) < is_pending.sum(), _PENDING, xp.nan)
        gathered = run_attempts(attempt, gathered, indices, [x[indices] for x in params], 0)[1]
        draws = xp.where(is_pending, gathered[xp.minimum(slots, capacity - 1)], draws)
    return xp.where(draws == _PENDING, xp.nan, draws)
