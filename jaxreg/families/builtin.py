"""The built-in families."""

import math
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import jax

from jaxreg.arrays import xp
from jaxreg.arrays.types import Array, Scalar
from jaxreg.families import samplers, special
from jaxreg.families.family import Family, Rows
from jaxreg.families.links import LINKS, Link
from jaxreg.families.special import compute_log_factorial_excess, log1p_ratio, xlogy
from jaxreg.tracing.derivatives import differentiate_elementwise


@dataclass(frozen=True, repr=False)
class _BuiltIn(Family):
    quasi: bool = False

    def serialize(self) -> dict[str, Any]:
        return super().serialize() | {"quasi": self.quasi}

    @property
    def has_likelihood(self) -> bool:
        return not self.quasi

    @property
    def has_sampler(self) -> bool:
        return not self.quasi

    def is_canonical(self, link: Link) -> bool:
        return link is LINKS[str(self.link)]

    def __reduce__(self) -> tuple:
        """Pickle by name, so that the copy equals the original and shares its programs."""
        fields = {name: value for name, value in vars(self).items() if not callable(value)}
        return _restore_family, (self.name, fields)


def _restore_family(name: str, fields: dict[str, Any]) -> Family:
    return replace(FAMILIES[name], **fields)


class _Gaussian(_BuiltIn):
    def can_draw_with(self, weights: Array) -> bool:
        return True

    def is_least_squares(self, link: Link) -> bool:
        return self.is_canonical(link)

    def compute_half_deviance(self, rows: Rows) -> Array:
        return self.deviance(rows.y, rows.mean) / 2

    def compute_loglik(self, rows: Rows, deviance: Array, nobs: Array, weight_sum: Array) -> Array:
        if self.dispersion:
            return self.compute_log_density(rows, self.dispersion)
        return -(xp.log(2 * math.pi * deviance / nobs / rows.weights) + 1) / 2

    def compute_log_density(self, rows: Rows, dispersion: Any) -> Array:
        variance = dispersion / rows.weights
        return -xp.log(2 * math.pi * variance) / 2 - self.compute_half_deviance(rows) / variance

    def draw_response(self, key: Array, rows: Rows, dispersion: Array) -> Array:
        noise = jax.random.normal(key, rows.y.shape)
        return rows.mean + xp.sqrt(dispersion / rows.weights) * noise


class _Binomial(_BuiltIn):
    def can_draw_with(self, weights: Array) -> bool:
        return not (weights % 1).any()

    def compute_half_deviance(self, rows: Rows) -> Array:
        y, eta, link = rows.y, rows.eta, rows.link
        if self.is_canonical(link):  # the same sum with a third of the `where` operations
            heaviside = (eta >= 0).astype(float)
            loglik = _multiply_log(y - heaviside, eta) - xp.log1p(xp.exp((1 - 2 * heaviside) * eta))
        else:
            loglik = _multiply_log(y, link.compute_log_mean(eta))
            loglik += _multiply_log(1 - y, link.compute_log_complement(eta))
        loss = xlogy(y, y) + xlogy(1 - y, 1 - y) - loglik
        return (
            loss if link.limits == (0, 1) else _mask_infeasible(self.is_in_support(rows.mean), loss)
        )

    def compute_information(self, rows: Rows) -> Array:
        # μ′² / (μ(1 − μ)) is the product of these slopes, which stay accurate in both tails.
        slope = differentiate_elementwise(rows.link.compute_log_mean, rows.eta)[1]
        return -slope * differentiate_elementwise(rows.link.compute_log_complement, rows.eta)[1]

    def compute_magnitude(self, y: Array) -> Array:
        return xp.ones_like(y)

    def compute_loglik(self, rows: Rows, deviance: Array, nobs: Array, weight_sum: Array) -> Array:
        # As in R, the weights of a proportion are its trials.
        trials = rows.weights * xp.ones_like(rows.y) if rows.trials is None else rows.trials
        excess = compute_log_factorial_excess
        saturated = excess(trials) - excess(trials * rows.y) - excess(trials * (1 - rows.y))
        return rows.weights * (saturated / trials - self.compute_half_deviance(rows))

    def draw_response(self, key: Array, rows: Rows, dispersion: Array) -> Array:
        if rows.trials is None and isinstance(rows.weights, float):
            return (jax.random.uniform(key, rows.y.shape) < rows.mean).astype(float)
        trials = xp.maximum(rows.weights, 1)
        return samplers.sample_binomial(key, trials, rows.mean) / trials


class _Poisson(_BuiltIn):
    def compute_half_deviance(self, rows: Rows) -> Array:
        return _mask_infeasible(rows.mean >= 0, _compute_log_ratio(rows) - (rows.y - rows.mean))

    def compute_loglik(self, rows: Rows, deviance: Array, nobs: Array, weight_sum: Array) -> Array:
        return -rows.weights * (self.compute_loss(rows) + compute_log_factorial_excess(rows.y))

    def draw_response(self, key: Array, rows: Rows, dispersion: Array) -> Array:
        return samplers.sample_poisson(key, rows.mean)


@dataclass(frozen=True, repr=False)
class NegativeBinomial(_Poisson):
    """Its shape is alpha = 1/theta, so that the Poisson limit is an ordinary bound at zero."""

    theta: float | None = None
    loss_is_not_deviance: ClassVar[bool] = True

    def serialize(self) -> dict[str, Any]:
        return super().serialize() | {"theta": self.theta}

    @property
    def auxiliary_count(self) -> int:
        return int(self.theta is None)

    def is_canonical(self, link: Link) -> bool:
        return False

    def compute_half_deviance(self, rows: Rows) -> Array:
        y, mean, alpha = rows.y, rows.mean, self._get_alpha(rows)
        shift = (y - mean) / (1 + alpha * mean)
        loss = _compute_log_ratio(rows) - (1 + alpha * y) * shift * log1p_ratio(alpha * shift)
        return _mask_infeasible(mean >= 0, loss)

    def compute_loss(self, rows: Rows) -> Array:
        """Return the negative log-likelihood, without its term log(y!) − y·log(y) + y."""
        y, mean, alpha = rows.y, rows.mean, self._get_alpha(rows)
        mixing = (1 + alpha * y) * mean * log1p_ratio(alpha * mean)
        mixing -= special.compute_log_rising_factorial(y, alpha)
        return _mask_infeasible(mean >= 0, _compute_log_ratio(rows) - y + mixing)

    def compute_variance(self, rows: Rows) -> Array:
        return rows.mean * (1 + self._get_alpha(rows) * rows.mean)

    def compute_magnitude(self, y: Array) -> Array:
        return 10 * y

    def compute_initial_shape(self, rows: Rows, frequencies: Array) -> Array:
        mean = rows.mean
        overdispersion = xp.sum(frequencies * (((rows.y - mean) ** 2 - mean) / (1 + mean) ** 2))
        moment_estimate = overdispersion / xp.sum(frequencies * (mean / (1 + mean)) ** 2)
        return xp.clip(xp.nan_to_num(moment_estimate / 2), 0, 1)[None][: self.auxiliary_count]

    def draw_response(self, key: Array, rows: Rows, dispersion: Array) -> Array:
        theta = xp.full_like(rows.mean, 1 / self._get_alpha(rows))
        return samplers.sample_negative_binomial(key, rows.mean, theta)

    def _get_alpha(self, rows: Rows) -> Scalar:
        return rows.shape[0] if self.theta is None else 1 / self.theta


class _Gamma(_BuiltIn):
    def compute_half_deviance(self, rows: Rows) -> Array:
        if rows.link.log_mean:
            log_mean = rows.link.log_mean(rows.eta)
            return rows.y * xp.exp(-log_mean) - 1 + log_mean - xp.log(rows.y)
        return super().compute_half_deviance(rows)

    def compute_loglik(self, rows: Rows, deviance: Array, nobs: Array, weight_sum: Array) -> Array:
        shape = weight_sum / deviance
        saturated = xp.log(shape / rows.y) - compute_log_factorial_excess(shape)
        return rows.weights * (saturated - shape * self.compute_half_deviance(rows))

    def draw_response(self, key: Array, rows: Rows, dispersion: Array) -> Array:
        shape = rows.weights / dispersion * xp.ones_like(rows.y)
        return samplers.sample_gamma_with_mean(key, rows.mean, shape)


class _InverseGaussian(_BuiltIn):
    def compute_loglik(self, rows: Rows, deviance: Array, nobs: Array, weight_sum: Array) -> Array:
        return -rows.weights * (xp.log(2 * math.pi * deviance / weight_sum * rows.y**3) + 1) / 2

    def compute_log_density(self, rows: Rows, dispersion: Any) -> Array:
        normalizer = xp.log(2 * math.pi * dispersion * rows.y**3) / 2
        return -rows.weights * (normalizer + self.compute_half_deviance(rows) / dispersion)

    def draw_response(self, key: Array, rows: Rows, dispersion: Array) -> Array:
        return samplers.sample_inverse_gaussian(key, rows.mean, rows.weights / dispersion)


def _multiply_log(factor: Array, logarithm: Array) -> Array:
    return xp.where(factor == 0, 0, factor * logarithm)


def _mask_infeasible(is_feasible: Array, loss: Array) -> Array:
    return xp.where(is_feasible, loss, xp.inf)


def _compute_log_ratio(rows: Rows) -> Array:
    """Return y·log(y/μ)."""
    return _multiply_log(rows.y, xp.log(rows.y) - rows.link.compute_log_mean(rows.eta))


def _compute_count_deviance(y: Array, mean: Array) -> Array:
    return 2 * special.compute_poisson_half_deviance(y, mean)


_POSITIVE = (0, math.inf)
GAUSSIAN = _Gaussian("gaussian", xp.ones_like, lambda y, mean: (y - mean) ** 2)
_BINOMIAL = _Binomial(
    "binomial",
    lambda mean: mean * (1 - mean),
    lambda y, mean: _compute_count_deviance(y, mean) + _compute_count_deviance(1 - y, 1 - mean),
    link="logit",
    dispersion=1.0,
    support=(0, 1),
)
_POISSON = _Poisson(
    "poisson", xp.positive, _compute_count_deviance, link="log", dispersion=1.0, support=_POSITIVE
)
_BUILT_IN_FAMILIES = (
    GAUSSIAN,
    _BINOMIAL,
    _POISSON,
    replace(NegativeBinomial(**vars(_POISSON)), name="negative_binomial"),
    _Gamma(
        "gamma",
        xp.square,
        lambda y, mean: 2 * (y / mean - 1 - xp.log(y / mean)),
        link="inverse",
        support=_POSITIVE,
        open_below=True,
    ),
    _InverseGaussian(
        "inverse_gaussian",
        lambda mean: mean**3,
        lambda y, mean: (y / mean - 1) ** 2 / y,
        link="inverse_squared",
        support=_POSITIVE,
        open_below=True,
    ),
    replace(_POISSON, name="quasipoisson", dispersion=None, quasi=True),
    replace(_BINOMIAL, name="quasibinomial", dispersion=None, quasi=True),
)
FAMILIES = {family.name: family for family in _BUILT_IN_FAMILIES}
