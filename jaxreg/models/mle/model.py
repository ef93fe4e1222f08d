"""The model of an arbitrary likelihood."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from jaxreg.binding.builder import Weighting
from jaxreg.binding.option_values import read_dict
from jaxreg.binding.signature import Signature, list_positional_names
from jaxreg.binding.spec import ModelSpec
from jaxreg.data.table import Table
from jaxreg.errors import InputError
from jaxreg.inference.covariance import check_leverage
from jaxreg.modeling.options import check_covariance
from jaxreg.models.mle.builder import DensityForm, DensityProblemBuilder
from jaxreg.models.mle.density import Density
from jaxreg.models.mle.fit import MLEFit
from jaxreg.models.mle.problem import DensityProblem
from jaxreg.models.mle.random_fit import RandomDensityFit
from jaxreg.models.mle.random_problem import RandomDensityBuilder, RandomDensityMean
from jaxreg.models.random_params.mean import with_random
from jaxreg.models.random_params.model import WithRandomParams
from jaxreg.models.random_params.options import RandomOptions
from jaxreg.results.fit import Fit
from jaxreg.solvers.indefinite import IndefiniteNewtonSolver

# Stored studies identify the model by this placeholder family, in this order of keys.
_STORED_FAMILY = {
    **{"name": "log-density's", "log_density": None, "sample": None, "link": "identity"},
    **{"dispersion": 1.0, "support": (-1e300, 1e300), "open_below": False},
}


class MLE(WithRandomParams):
    """Maximum likelihood, from the log-density of a row.

    Parameters
    ----------
    log_density : callable
        ``log_density(y, x, a, b, ...)``, in JAX, NumPy or SciPy: the response, the predictors,
        then the parameters. It gets whole columns and returns one value a row.
    x : str or list of str, optional
        The columns for the arguments after the response; by default the next argument's own name,
        unless that has a formula. ``x=[]`` says that there is no predictor.
    y : str or list of str
        The response column, or several for the first few arguments, such as a time and an event.
    mean : callable, optional
        ``mean(x, a, ...)``, with any of the parameters by name. Fitted values, residuals,
        predictions and plots need it.
    sample : callable, optional
        ``sample(key, x, a, ...)``, in JAX and with parameters by name, which draws the response or
        a tuple of its columns. The parametric bootstrap needs it.
    weights : str, optional
        A column that multiplies each row's log-density.
    cov : str, optional
        ``"model"``, the inverse of the observed information; or a sandwich: ``"HC0"``, ``"HC1"``,
        ``"HAC"``, or with `cluster` ``"CR0"`` or ``"CR1"``.
    start, bounds, fixed, tied, transforms, formulas, frequencies, cluster, lags
        As for `NLS`.
    random, random_cov, quadrature_nodes
        As for `NLS`. Give a random scale or probability a transform.
    solver : str or optax optimizer, optional
        ``"newton"`` or ``"lbfgs"``; the default is Newton's method up to 1,000 parameters.

    Examples
    --------
    >>> def tobit(y, x, a, b, sd):
    ...     return jnp.where(y > 0, norm.logpdf(y, a + b * x, sd), norm.logcdf(0, a + b * x, sd))
    >>> model = MLE(tobit, y="hours", x="age", start={"a": 0, "b": 0, "sd": 1})
    >>> model.fit(table).confint(method="profile")
    """

    random_fit_type, random_builder_type = RandomDensityFit, RandomDensityBuilder

    def __init__(
        self,
        log_density: Callable[..., Any],
        *,
        x: str | Sequence[str] | None = None,
        y: str | Sequence[str] = "y",
        start: Any = None,
        bounds: Mapping[str, Any] | None = None,
        fixed: Mapping[str, Any] | None = None,
        tied: Mapping[str, Callable[..., Any] | str] | None = None,
        transforms: Mapping[str, str | None] | None = None,
        formulas: Mapping[str, str] | None = None,
        random: Mapping[str, str | Sequence[str]] | None = None,
        random_cov: str | None = None,
        quadrature_nodes: int | None = None,
        mean: Callable[..., Any] | None = None,
        sample: Callable[..., Any] | None = None,
        weights: str | None = None,
        frequencies: str | None = None,
        cov: str | None = None,
        cluster: str | None = None,
        lags: int | None = None,
        solver: Any = None,
    ) -> None:
        responses, predictors = _read_columns(log_density, y, x, formulas)
        columns = (*responses, *predictors)
        signature = Signature.read(
            log_density,
            columns,
            start,
            bounds,
            fixed,
            "log-density",
            tied=tied,
            transforms=transforms,
            formulas=formulas,
        )
        unsupported = {"cluster": cluster, "lags": lags, "solver": solver}
        effects = RandomOptions.read(random, random_cov, quadrature_nodes, **unsupported)
        cov = (
            effects.read_cov(cov) if effects else check_covariance(cov, cluster, lags, frequencies)
        )
        check_leverage(cov, DensityProblem.traits)
        if isinstance(solver, str) and solver == "gauss_newton":
            raise InputError("A log-density has no residuals for 'gauss_newton'. Use 'newton'.")
        density = with_random(
            Density(signature, responses[0], responses, mean, sample), effects, RandomDensityMean
        )
        weighting = Weighting(weights, frequencies, cluster=cluster)
        super().__init__("Maximum likelihood", density, weighting=weighting, cov=cov, solver=solver)

    @property
    def fit_type(self) -> type[Fit]:  # type: ignore[override]
        return super().fit_type if self.random_options else MLEFit

    def customize_spec(
        self, spec: ModelSpec, table: Table, dataset_indices: np.ndarray | None
    ) -> ModelSpec:
        form, options = spec.mean.form, replace(spec.fit_options, is_density=True)
        assert isinstance(form, DensityForm)
        options = replace(options, primary_solver=IndefiniteNewtonSolver(), function=form.density)
        spec = ModelSpec(spec.mean, DensityProblemBuilder(form, weighting=self.weighting), options)
        return super().customize_spec(spec, table, dataset_indices)

    def serialize(self) -> dict[str, Any]:
        stored = {"name": "Maximum likelihood", "family": _STORED_FAMILY, "link": "identity"}
        return super().serialize() | stored


def _read_columns(
    function: Any, y: Any, x: Any, formulas: Any
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Return the names of the responses and of the predictors."""
    if not callable(function):
        raise InputError(f"The log-density must be a function f(y, x, a, b), not {function!r}.")
    positional, responses = list_positional_names(function), _read_names("y", y)
    if x is None:
        x = [
            n for n in positional[len(responses) :][:1] if n not in read_dict("formulas", formulas)
        ]
    predictors = _read_names("x", x)
    if not responses or len(responses) + len(predictors) > len(positional):
        raise InputError(
            f"The log-density must take its {len(responses) or 1} response(s) first, then its "
            f"{len(predictors)} predictor(s) and then the parameters, as in f(y, x, a, b)."
        )
    return responses, predictors


def _read_names(option: str, value: Any) -> tuple[str, ...]:
    names = [value] if isinstance(value, str) else value
    if not (isinstance(names, list | tuple) and all(isinstance(name, str) for name in names)):
        raise InputError(f"{option} must be a column name or a list of names. Data go to fit().")
    return tuple(names)
