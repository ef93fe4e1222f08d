"""The record that describes a response distribution."""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, NamedTuple

from jaxreg.arrays import xp
from jaxreg.arrays.types import Array, Scalar
from jaxreg.families.links import Link
from jaxreg.families.samplers import create_row_keys
from jaxreg.tracing.derivatives import differentiate_elementwise


class Rows(NamedTuple):
    """The arguments of a family's methods: the response, its predictor and its weights."""

    y: Array
    eta: Array
    link: Link
    shape: Array  # other parameters of the distribution, such as 1/theta
    weights: Array  # precision weights times binomial trials; the float 1.0 if there are none
    trials: Array | None

    @property
    def mean(self) -> Array:
        return self.link.inverse(self.eta)


@dataclass(frozen=True, repr=False)
class Family:
    """A response distribution, as elementwise functions written with NumPy or JAX.

    Parameters
    ----------
    name : str
    variance : callable
        ``variance(mean)``, without the dispersion.
    deviance : callable
        ``deviance(y, mean)``, the unit deviance. No derivative is needed.
    log_density : callable, optional
        ``log_density(y, mean, dispersion)``. Without it `loglik`, `aic` and `bic` are NaN.
    sample : callable, optional
        ``sample(key, mean, dispersion)``, one draw. The parametric bootstrap needs it.
    link : str or Link
        The default link.
    dispersion : float, optional
        Its value if known; by default it is estimated.
    support : (float, float)
        The lowest and highest response.
    open_below : bool
        Whether the lowest value of `support` is itself impossible.

    Examples
    --------
    >>> tweedie = Family("tweedie", lambda mean: mean**1.5,
    ...                  lambda y, mean: 4 * (y**0.5 - mean**0.5) ** 2 / mean**0.5,
    ...                  link="log", support=(0, jnp.inf))
    """

    name: str
    variance: Callable[[Array], Array]
    deviance: Callable[[Array, Array], Array]
    _: KW_ONLY
    log_density: Callable[[Array, Array, Scalar], Array] | None = None
    sample: Callable[[Array, Array, Array], Array] | None = None
    link: str | Link = "identity"
    dispersion: float | None = None
    support: tuple[float, float] = (-math.inf, math.inf)
    open_below: bool = False

    loss_is_not_deviance: ClassVar[bool] = False
    is_robust: ClassVar[bool] = False  # a loss of y − mean, whose shape is a scale fixed in a solve

    def serialize(self) -> dict[str, Any]:
        """Return the fields that identify it in a study store. Keys and order cannot change."""
        keys = "name variance deviance log_density sample link dispersion support open_below"
        return {key: getattr(self, key) for key in keys.split()}

    # Built-in families override these methods for speed, and to keep their tails on the log scale.

    @property
    def auxiliary_count(self) -> int:
        """The number of shape parameters that are estimated along with the coefficients."""
        return 0

    @property
    def has_edges(self) -> bool:
        """True if a response can lie on an end of the mean's range."""
        return math.isfinite(self.support[0]) and not self.open_below

    @property
    def has_likelihood(self) -> bool:
        return self.log_density is not None

    @property
    def has_sampler(self) -> bool:
        return self.sample is not None

    def can_draw_with(self, weights: Array) -> bool:
        """On the host, return True if these weights define a distribution to sample from."""
        return self.dispersion is None or bool(((weights == 1) | (weights == 0)).all())

    def is_canonical(self, link: Link) -> bool:
        """Return True if the Hessian is known to equal the expected information."""
        return False

    def is_least_squares(self, link: Link) -> bool:
        return False

    def is_in_support(self, y: Array) -> Array:
        low, high = self.support
        return ((y > low) if self.open_below else (y >= low)) & (y <= high)

    def compute_half_deviance(self, rows: Rows) -> Array:
        return xp.where(self.is_in_support(rows.mean), self.deviance(rows.y, rows.mean) / 2, xp.inf)

    def compute_loss(self, rows: Rows) -> Array:
        """Return each row's term of the objective, before weighting."""
        return self.compute_half_deviance(rows)

    def compute_variance(self, rows: Rows) -> Array:
        return self.variance(rows.mean)

    def compute_information(self, rows: Rows) -> Array:
        """Return the expected second derivative of the loss in eta."""
        slopes = differentiate_elementwise(rows.link.inverse, rows.eta)[1]
        return slopes**2 / self.compute_variance(rows)

    def compute_magnitude(self, y: Array) -> Array:
        """Return the size of the terms that cancel in the loss, which sets its rounding error."""
        ratio = y**2 / self.variance(y)
        return xp.where(ratio < xp.inf, ratio, 0)

    def compute_initial_shape(self, rows: Rows, frequencies: Array) -> Array:
        return xp.zeros(0)

    def compute_loglik(self, rows: Rows, deviance: Array, nobs: Array, weight_sum: Array) -> Array:
        """Return each row's term. As in R, it is weighted, and uses deviance / `weight_sum`."""
        assert self.log_density
        dispersion = self.dispersion or deviance / weight_sum
        return rows.weights * self.log_density(rows.y, rows.mean, dispersion)

    def compute_log_density(self, rows: Rows, dispersion: Any) -> Array:
        """Return each row's term of the log-likelihood at any `dispersion`."""
        return self.compute_loglik(rows, dispersion, xp.ones(()), xp.ones(()))

    def draw_response(self, key: Array, rows: Rows, dispersion: Array) -> Array:
        """Return a random response for each row."""
        assert self.sample
        keys = create_row_keys(key, len(rows.y))
        dispersions = xp.broadcast_to(dispersion / rows.weights, rows.y.shape)
        return xp.vmap(self.sample)(keys, rows.mean, dispersions)

    def __repr__(self) -> str:
        return f"Family({self.name!r})"
