"""Variance functions: the factor by which a row's SD depends on its mean.

The SD is σ·factor(mean, params)/√weight. A function is static and hashable; `typical_mean` is the
magnitude of the response, which makes its parameters independent of the units.
"""

import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.arrays import xp
from jaxreg.arrays.types import Array, Scalar
from jaxreg.errors import InputError
from jaxreg.runtime import hardware
from jaxreg.runtime.programs import run_program
from jaxreg.tracing.config import use_config
from jaxreg.tracing.derivatives import compute_partial
from jaxreg.tracing.foreign.boundary import call_function
from jaxreg.tracing.functions import FrozenFunction, explain_failure
from jaxreg.tracing.staging import traced

_LOG_ROOT_2PI = math.log(2 * math.pi) / 2


def compute_log_density(standardized: Array, log_sd: Array) -> Array:
    """Return each row's normal log-density, given its residual over its SD, and the log of that."""
    return -(standardized**2) / 2 - log_sd - _LOG_ROOT_2PI


class LogFactorDerivatives(NamedTuple):
    """Derivatives of log(factor) by row. Index 0 is the mean, and the others are the parameters."""

    first: Sequence[Scalar]
    second: Sequence[Sequence[Scalar]]  # the lower triangle


@dataclass(frozen=True)
class ConstantVariance:
    """The interface of a variance function. The default methods give a factor of one."""

    label: ClassVar[str] = "constant"
    vanishes_at_zero: ClassVar[bool] = False  # a mean of zero has an SD of zero
    bounds: ClassVar[tuple[float, float]] = (-math.inf, math.inf)  # of each parameter

    @property
    def names(self) -> tuple[str, ...]:
        """The names of the results of `report_params`."""
        return ()

    @property
    def starts(self) -> np.ndarray:
        """Candidate start values, with a column for each parameter."""
        return np.zeros((1, 0))

    def compute_log_factor(self, mean: Array, params: Array, typical_mean: Array) -> Array:
        return xp.zeros_like(mean)

    def differentiate(
        self, mean: Array, params: Array, typical_mean: Array
    ) -> LogFactorDerivatives:
        return LogFactorDerivatives([0.0], [[0.0]])

    def report_params(self, sigma: Array, params: Array, typical_mean: Array) -> list[Array]:
        """Return the estimates that users see, besides σ."""
        return list(params)

    def predict_factors(self, mean: np.ndarray, sigma: Scalar, reported: np.ndarray) -> Scalar:
        """On the host, return the factors at `mean` (..., rows), given `reported` (..., names)."""
        return 1.0


@dataclass(frozen=True)
class ProportionalVariance(ConstantVariance):
    label, vanishes_at_zero = "proportional", True

    def compute_log_factor(self, mean: Array, params: Array, typical_mean: Array) -> Array:
        return xp.log(xp.abs(mean))

    def differentiate(
        self, mean: Array, params: Array, typical_mean: Array
    ) -> LogFactorDerivatives:
        inverse = 1 / mean
        return LogFactorDerivatives([inverse], [[-(inverse**2)]])

    def predict_factors(self, mean: np.ndarray, sigma: Scalar, reported: np.ndarray) -> Scalar:
        return np.abs(mean)


@dataclass(frozen=True)
class PowerVariance(ConstantVariance):
    label, vanishes_at_zero = "power", True

    @property
    def names(self) -> tuple[str, ...]:
        return ("power",)

    @property
    def starts(self) -> np.ndarray:
        return np.array([[0], [0.4], [0.8], [1.2]])

    def compute_log_factor(self, mean: Array, params: Array, typical_mean: Array) -> Array:
        return params[0] * xp.log(xp.abs(mean))

    def differentiate(
        self, mean: Array, params: Array, typical_mean: Array
    ) -> LogFactorDerivatives:
        inverse = 1 / mean
        slope = params[0] * inverse
        first = [slope, xp.log(xp.abs(mean))]
        return LogFactorDerivatives(first, [[-slope * inverse], [inverse, 0.0]])

    def predict_factors(self, mean: np.ndarray, sigma: Scalar, reported: np.ndarray) -> Scalar:
        return np.abs(mean) ** reported


@dataclass(frozen=True)
class CombinedVariance(ConstantVariance):
    """The variance is additive_sd² + (proportional_sd·mean)². The one parameter is the additive
    share of it at `typical_mean`, so that either component can reach zero at a bound."""

    label, bounds = "combined", (0.0, 1.0)

    @property
    def names(self) -> tuple[str, ...]:
        return ("additive_sd", "proportional_sd")

    @property
    def starts(self) -> np.ndarray:
        return np.array([0.8, 0.3, 0.05, 5e-3, 3e-4, 1e-5, 1e-7, 1e-10])[:, None]

    def compute_log_factor(self, mean: Array, params: Array, typical_mean: Array) -> Array:
        return xp.log(params[0] + (1 - params[0]) * (mean / typical_mean) ** 2) / 2

    def differentiate(
        self, mean: Array, params: Array, typical_mean: Array
    ) -> LogFactorDerivatives:
        share, ratio = params[0], mean / typical_mean
        inverse = 1 / (share + (1 - share) * ratio**2)
        by_mean = (1 - share) / typical_mean * ratio * inverse
        by_share = (1 - ratio**2) * inverse / 2
        by_mean_twice = (1 - share) / typical_mean**2 * inverse - 2 * by_mean**2
        by_both = -ratio * inverse**2 / typical_mean
        second = [[by_mean_twice], [by_both, -2 * by_share**2]]
        return LogFactorDerivatives([by_mean, by_share], second)

    def report_params(self, sigma: Array, params: Array, typical_mean: Array) -> list[Array]:
        return [sigma * xp.sqrt(params[0]), sigma * xp.sqrt(1 - params[0]) / typical_mean]

    def predict_factors(self, mean: np.ndarray, sigma: Scalar, reported: np.ndarray) -> Scalar:
        return np.hypot(reported[..., :1], reported[..., 1:] * mean) / sigma


@dataclass(frozen=True)
class CustomVariance(ConstantVariance):
    """A user's function of the mean and of scalar parameters. The sign of its result is ignored."""

    function: FrozenFunction
    defaults: tuple[tuple[str, float], ...]  # each parameter's name and start value

    label = "custom"

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(name for name, _ in self.defaults)

    @property
    def starts(self) -> np.ndarray:
        return np.array([[value for _, value in self.defaults]])

    def compute_log_factor(self, mean: Array, params: Array, typical_mean: Array) -> Array:
        return xp.vmap(lambda value: _compute_log_factor(self.function, [value, *params]))(mean)

    def differentiate(
        self, mean: Array, params: Array, typical_mean: Array
    ) -> LogFactorDerivatives:
        return xp.vmap(lambda value: _differentiate_twice(self.function, [value, *params]))(mean)

    def predict_factors(self, mean: np.ndarray, sigma: Scalar, reported: np.ndarray) -> Scalar:
        arrays = np.broadcast_arrays(mean, *np.moveaxis(reported, -1, 0)[..., None])
        size = arrays[0].size
        columns = [np.resize(array, hardware.round_up_rows(size)) for array in arrays]
        return np.abs(run_program(self.function, *columns))[:size].reshape(arrays[0].shape)


VARIANCE_FUNCTIONS = {
    function.label: function
    for function in (PowerVariance(), ProportionalVariance(), CombinedVariance())
}


def read_defaults(function: Callable[..., Any]) -> tuple[tuple[str, float], ...]:
    """Return the name and the start value of each argument after the mean."""
    if isinstance(function, np.ufunc):  # its other arguments are options
        return ()
    try:
        arguments = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):  # a built-in function
        return ()
    if not arguments or any(a.kind in (a.VAR_POSITIONAL, a.VAR_KEYWORD) for a in arguments):
        raise InputError(
            "A variance function takes the mean and then named parameters, as in "
            "lambda mean, offset=1.0: offset + mean."
        )
    defaults = []
    for argument in arguments[1:]:
        value = 1.0 if argument.default is argument.empty else argument.default
        if not (isinstance(value, Real) and math.isfinite(value)):
            raise InputError(
                f"The default of {argument.name!r} in the variance function is its start value, "
                f"so it must be a finite number, not {value!r}."
            )
        defaults.append((argument.name, float(value)))
    return tuple(defaults)


@use_config()
def trace_variance(function: Callable[..., Any]) -> CustomVariance:
    """Trace a user's variance function with the values that it closes over now."""
    defaults = read_defaults(function)
    scalars = [jax.ShapeDtypeStruct((), float)] * (1 + len(defaults))
    call = partial(_call_by_name, function, [name for name, _ in defaults])
    try:
        return CustomVariance(FrozenFunction(call, *scalars), defaults)
    except Exception as error:
        raise explain_failure("The variance function", error) from error


def _call_by_name(function: Callable, names: list[str], mean: Array, *params: Array) -> Array:
    keywords = dict(zip(names, params, strict=True))
    return jnp.asarray(call_function(function, mean, **keywords), float).reshape(())


def _compute_log_factor(function: FrozenFunction, scalars: list[Array]) -> Array:
    return xp.log(xp.abs(function(*scalars)))


@traced
def _differentiate_twice(function: FrozenFunction, scalars: list[Array]) -> LogFactorDerivatives:
    evaluate, indices = partial(_compute_log_factor, function), range(len(scalars))
    first = [partial(compute_partial, evaluate, i) for i in indices]
    second = [[compute_partial(first[i], j, scalars) for j in range(i + 1)] for i in indices]
    return LogFactorDerivatives([derivative(scalars) for derivative in first], second)
