"""The options `variance`, `correlation`, `groups` and `time` of `NLS` and `OLS`."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jaxreg.binding.builder import Weighting
from jaxreg.binding.spec import ModelSpec
from jaxreg.data.table import Table
from jaxreg.errors import InputError, check_choice, format_values
from jaxreg.inference.covariance import CLUSTERED_COV_TYPES
from jaxreg.modeling.model import Model
from jaxreg.modeling.options import check_covariance
from jaxreg.models.error_model.builder import ErrorModelBuilder
from jaxreg.models.error_model.correlation import MAX_Z
from jaxreg.models.error_model.fit import ErrorModelFit
from jaxreg.models.error_model.strategy import ErrorModelStrategy
from jaxreg.models.error_model.variance import (
    VARIANCE_FUNCTIONS,
    ConstantVariance,
    read_defaults,
    trace_variance,
)
from jaxreg.results.fit import Fit
from jaxreg.solvers.indefinite import IndefiniteNewtonSolver

_INCOMPATIBILITIES = {
    "loss": "a robust loss has no likelihood",
    "separate": "the error model couples the groups. Use formulas= with the column as a factor",
    "x_sd": "both determine the weights of the rows",
}


@dataclass(frozen=True)
class ErrorModel:
    """The validated options. At least one of `variance` and `correlation` is set."""

    variance: str | Callable[..., Any] | None
    correlation: str | None
    groups: str | None
    time: str | None

    @classmethod
    def read(
        cls, variance: Any, correlation: Any, groups: Any, time: Any, **unsupported: Any
    ) -> "ErrorModel | None":
        """Return None for independent errors of equal variance. With any other errors, each of the
        `unsupported` options must be None."""
        for option, column in (("groups", groups), ("time", time)):
            if column is not None and correlation is None:
                raise InputError(f"{option}= needs correlation='ar1' or 'exchangeable'.")
            if not (column is None or isinstance(column, str)):
                raise InputError(f"{option} must be the name of a column. The data go to fit().")
        if variance is None and correlation is None:
            return None
        if correlation is not None:
            check_choice("correlation", correlation, ("ar1", "exchangeable"))
        if correlation == "exchangeable" and groups is None:
            raise InputError("correlation='exchangeable' needs groups=, the name of a column.")
        if variance is not None:
            _check_variance(variance, correlation is not None)
        errors = cls(variance, correlation, groups, time if correlation == "ar1" else None)
        for option, value in unsupported.items():
            if value is not None:
                reason = _INCOMPATIBILITIES[option]
                raise InputError(f"{errors.option} is unsupported with {option}=: {reason}.")
        return errors

    @property
    def option(self) -> str:
        """The name by which messages refer to this error model."""
        return "correlation=" if self.variance is None else "variance="

    def resolve_variance(self) -> ConstantVariance:
        if callable(self.variance):
            return trace_variance(self.variance)
        return VARIANCE_FUNCTIONS[self.variance] if self.variance else ConstantVariance()

    def resolve_weighting(self, weighting: Weighting, cov: Any, lags: Any) -> tuple[Weighting, str]:
        """Return the model's `weighting` with the groups and times, and its covariance's name."""
        cluster = weighting.cluster
        if self.variance == "combined" and weighting.known_sd is not None:
            raise InputError(
                "variance='combined' is unsupported with known_sd=, because it estimates the "
                "scale of both components. Use weights= for relative precisions."
            )
        if self.correlation is not None:
            if weighting.frequencies is not None:
                raise InputError(
                    "correlation= is unsupported with frequencies=: repeats of a row have no "
                    "position in their group. Repeat the rows instead."
                )
            if cluster not in (None, self.groups):
                raise InputError(
                    f"With correlation=, cluster must be the column of groups=; got {cluster!r}. "
                    "For larger clusters, fit first and then call with_cov('CR1', cluster=...)."
                )
            weighting = replace(weighting, cluster=self.groups, time=self.time)
            cov = "model" if cov is None and cluster is None else cov
            if cov not in (None, "model", *CLUSTERED_COV_TYPES * (self.groups is not None)):
                raise InputError(
                    "With correlation=, cov must be 'model', or with groups= 'CR0' to 'CR3'; got "
                    f"{cov!r}."
                )
        cov = check_covariance(cov, weighting.cluster, lags, weighting.frequencies)
        if self.variance is not None and cov in ("HC2", "HC3", "CR2", "CR3"):
            raise InputError(
                f"cov={cov!r} is unsupported with variance=, whose scores have no leverages. Use "
                f"'{cov[:2]}1'."
            )
        return weighting, cov

    def create_spec(self, spec: ModelSpec) -> ModelSpec:
        """Return the least-squares `spec` with this error model."""
        variance, options = self.resolve_variance(), spec.fit_options
        builder = ErrorModelBuilder(
            **vars(spec.builder), variance=variance, correlation=self.correlation
        )
        bounds = [variance.bounds] * variance.starts.shape[1]
        bounds += [(-MAX_Z, MAX_Z)] * (self.correlation is not None)
        lower, upper = np.reshape(bounds, (-1, 2)).T
        unbounded = np.full(options.size, np.inf)
        options = replace(
            options,
            primary_solver=IndefiniteNewtonSolver(),
            optimizer=None,
            dense=True,
            least_squares=False,
            lower=np.append(-unbounded if options.lower is None else options.lower, lower),
            upper=np.append(unbounded if options.upper is None else options.upper, upper),
            strategy=ErrorModelStrategy(
                options, self.variance is not None, self.correlation == "exchangeable"
            ),
        )
        return ModelSpec(spec.mean, builder, options)

    def serialize(self) -> dict[str, Any]:
        variance: Any = self.variance
        if callable(variance):
            traced = trace_variance(variance)
            variance = traced.function.fingerprint, traced.defaults
        options = {"variance": variance, "correlation": self.correlation}
        return {name: value for name, value in options.items() if value is not None}


class WithErrorModel(Model):
    """The base of the models that take an error model. It precedes their other bases."""

    errors: ErrorModel | None = None

    def set_error_model(
        self, errors: ErrorModel | None, weighting: Weighting, cov: Any, lags: Any
    ) -> tuple[Weighting, str]:
        """In a constructor, store `errors`. Return the weighting and the covariance's name."""
        if errors is None:
            return weighting, check_covariance(cov, weighting.cluster, lags, weighting.frequencies)
        object.__setattr__(self, "errors", errors)
        return errors.resolve_weighting(weighting, cov, lags)

    @property
    def fit_type(self) -> type[Fit]:  # type: ignore[override]
        return super().fit_type if self.errors is None else ErrorModelFit

    def customize_spec(
        self, spec: ModelSpec, table: Table, dataset_indices: np.ndarray | None
    ) -> ModelSpec:
        spec = super().customize_spec(spec, table, dataset_indices)
        return spec if self.errors is None else self.errors.create_spec(spec)

    def serialize(self) -> dict[str, Any]:
        keys = super().serialize()
        if self.errors is None:
            return keys
        return keys | {"options": keys["options"] | self.errors.serialize()}


def _check_variance(variance: Any, is_correlated: bool) -> None:
    if callable(variance):
        reserved = ("residual_sd", *("alpha",) * is_correlated)
        if names := [name for name, _ in read_defaults(variance) if name in reserved]:
            raise InputError(
                f"The variance function has a parameter named {format_values(names)}, which is "
                "another estimate of this model. Rename it."
            )
    elif not (isinstance(variance, str) and variance in VARIANCE_FUNCTIONS):
        raise InputError(
            f"variance must be one of {format_values(VARIANCE_FUNCTIONS)} or a function of the "
            f"mean, not {variance!r}."
        )
