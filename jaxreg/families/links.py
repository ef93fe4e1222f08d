"""Links between the mean and the linear predictor."""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

from jaxreg.arrays import xp
from jaxreg.arrays.types import Array
from jaxreg.tracing.normal_tail import compute_log_normal_cdf

type Function = Callable[[Array], Array]


@dataclass(frozen=True, repr=False)
class Link:
    """A link function and its inverse, both elementwise and written with NumPy or JAX.

    Parameters
    ----------
    name : str
    function, inverse : callable
        From the mean to the linear predictor, and back. No derivative is needed.
    log_mean, log_complement : callable, optional
        log(mean) and log(1 - mean) from the linear predictor, where they can be computed more
        accurately than through `inverse`.
    limits : (float, float), optional
        The mean as the linear predictor tends to -inf and to inf. The separation test needs them.

    Examples
    --------
    >>> cauchit = Link("cauchit", lambda mean: jnp.tan(jnp.pi * (mean - 0.5)),
    ...                lambda eta: 0.5 + jnp.arctan(eta) / jnp.pi)
    """

    name: str
    function: Function
    inverse: Function
    _: KW_ONLY
    log_mean: Function | None = None
    log_complement: Function | None = None
    limits: tuple[float, float] = (math.nan, math.nan)

    def compute_log_mean(self, eta: Array) -> Array:
        return self.log_mean(eta) if self.log_mean else xp.log(self.inverse(eta))

    def compute_log_complement(self, eta: Array) -> Array:
        return self.log_complement(eta) if self.log_complement else xp.log1p(-self.inverse(eta))

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A built-in link is recognized by its identity, which pickling has to keep."""
        is_built_in = self is LINKS.get(self.name)
        return (_get_link, (self.name,)) if is_built_in else super().__reduce_ex__(protocol)

    def __repr__(self) -> str:
        return f"Link({self.name!r})"


def _get_link(name: str) -> Link:
    return LINKS[name]


def _identity(values: Array) -> Array:
    return values


def _abs(eta: Array) -> Array:
    # Unlike abs and maximum, one test for both branches keeps derivatives right at zero.
    return xp.where(eta >= 0, eta, -eta)


def _compute_log_logistic(eta: Array, sign: int) -> Array:
    linear = xp.where(eta >= 0, 0, eta) if sign > 0 else xp.where(eta >= 0, -eta, 0)
    return linear - xp.log1p(xp.exp(-_abs(eta)))


def _log1mexp(eta: Array) -> Array:
    return xp.where(eta > -0.7, xp.log(-xp.expm1(eta)), xp.log1p(-xp.exp(eta)))


def _compute_log_gumbel_cdf(eta: Array) -> Array:
    return xp.where(eta < -40, eta, _log1mexp(-xp.exp(xp.minimum(eta, 7))))


_BUILT_IN_LINKS = (
    Link("identity", _identity, _identity),
    Link("log", xp.log, xp.exp, log_mean=_identity, log_complement=_log1mexp, limits=(0, math.inf)),
    Link(
        "logit",
        lambda mean: xp.log(mean / (1 - mean)),
        xp.logistic,
        log_mean=lambda eta: _compute_log_logistic(eta, 1),
        log_complement=lambda eta: _compute_log_logistic(eta, -1),
        limits=(0, 1),
    ),
    Link(
        "probit",
        xp.ndtri,
        lambda eta: xp.erfc(-eta / math.sqrt(2)) / 2,
        log_mean=lambda eta: compute_log_normal_cdf(eta, 1),
        log_complement=lambda eta: compute_log_normal_cdf(eta, -1),
        limits=(0, 1),
    ),
    Link(
        "cloglog",
        lambda mean: xp.log(-xp.log1p(-mean)),
        lambda eta: -xp.expm1(-xp.exp(eta)),
        log_mean=_compute_log_gumbel_cdf,
        log_complement=lambda eta: -xp.exp(eta),
        limits=(0, 1),
    ),
    Link("inverse", lambda mean: 1 / mean, lambda eta: 1 / eta, limits=(math.nan, 0)),
    Link("inverse_squared", lambda mean: mean**-2, xp.rsqrt, limits=(math.nan, 0)),
    Link("sqrt", xp.sqrt, lambda eta: xp.where(eta >= 0, eta**2, xp.nan)),
)
LINKS = {link.name: link for link in _BUILT_IN_LINKS}
