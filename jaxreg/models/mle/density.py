"""Traces a user's log-density, and the optional mean and sampler that go with it."""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.arrays.types import Array
from jaxreg.binding.builder import FunctionForm
from jaxreg.binding.examples import ExampleSource
from jaxreg.binding.mean_function import MeanFunction, get_column_types, prepare_trace
from jaxreg.binding.means import FunctionMean, ResolvedMean, StartShapes
from jaxreg.binding.signature import Signature
from jaxreg.data.table import Table
from jaxreg.errors import InputError
from jaxreg.models.mle.builder import DensityForm, DensityState, Sampler
from jaxreg.tracing.config import use_config
from jaxreg.tracing.foreign.boundary import call_function
from jaxreg.tracing.functions import explain_failure, trace_function
from jaxreg.tracing.host_random import get_key_dtype
from jaxreg.tracing.lazy_evaluation import get_signature
from jaxreg.tracing.scale_factors import ScaleGuard, find_scale_inputs
from jaxreg.tracing.snapshot import take_snapshot


@dataclass(frozen=True)
class LogDensity(MeanFunction):
    @property
    def linear(self) -> tuple[int, ...]:
        """Least squares cannot solve for any parameter of a density."""
        return ()

    @cached_property
    def rule(self) -> ScaleGuard:
        return ScaleGuard(self.traced)


@dataclass(frozen=True)
class Density(FunctionMean):
    """The signature's columns begin with the `responses`, of which `y` is the first."""

    responses: tuple[str, ...]
    mean: Callable[..., Any] | None
    sample: Callable[..., Any] | None

    def __post_init__(self) -> None:
        super().__post_init__()
        for option in ("mean", "sample"):
            if getattr(self, option) is not None:
                self._adapt_signature(option)

    @property
    def text(self) -> str:
        return super().text.partition(" ~ ")[2]

    @property
    def response_variables(self) -> tuple[str, ...]:
        return self.responses

    @property
    def predictors(self) -> tuple[str, ...]:
        return self.signature.columns[len(self.responses) :]

    def list_variables(self, available: Sequence[str], start: Collection[str]) -> tuple[str, ...]:
        if len(names := self.predictors) == 1 and self.y in available and names[0] not in available:
            raise InputError(
                f"There is no column {names[0]!r}. The log-density's argument after the response "
                "is a predictor: name its column in x=, or pass x=[] if there is none."
            )
        return super().list_variables(available, start)

    def get_cache_key(self) -> Hashable | None:
        return (
            None
            if self.formulas
            else take_snapshot((*self.signature.roots, self.mean, self.sample))
        )

    @use_config()
    def _bind_function(
        self, table: Table, available: Sequence[str], start: StartShapes, binary: bool
    ) -> ResolvedMean:
        bound, signature = super()._bind_function(table, available, start, binary), self.signature
        assert isinstance(bound.form, FunctionForm)
        plain = bound.form.function
        density = LogDensity(plain.traced, plain.shapes, plain.column_types, plain.rowwise, None)
        mean, mean_constants = self._trace_mean(table, density) if self.mean else (None, None)
        sampler, sampler_constants = self._trace_sampler(density) if self.sample else (None, None)
        prediction = mean or density, self.predictors or self.responses, self.y
        count, has_mean = len(self.responses), mean is not None
        form = DensityForm(*prediction, density, signature.columns, count, has_mean, sampler)
        limits = self._get_bounded_signature(bound).flatten_bounds(plain.shapes)
        state = DensityState(bound.constants, mean_constants, sampler_constants)
        return bound._replace(form=form, constants=state, limits=limits)

    def _get_bounded_signature(self, plain: ResolvedMean) -> Signature:
        """A scale stays positive, unless its bounds or its start value allow otherwise."""
        form: Any = plain.form
        signature, density = self.signature, getattr(form, "density", form.function)
        scales = find_scale_inputs(density.traced, plain.shapes)
        positive = (np.zeros(()), np.array(np.inf))
        scales -= signature.transforms.keys()
        bounds = {name: positive for name in scales if np.all(signature.start.get(name, 1) > 0)}
        return replace(signature, bounds={**bounds, **signature.bounds})

    def _trace_mean(self, table: Table, density: MeanFunction) -> tuple[MeanFunction, Any]:
        count, columns = len(self.predictors), self.predictors or self.responses
        signature = self._adapt_signature("mean")
        column_count = 1 if self.formulas and not count else len(columns)
        mean = signature.function

        def compute_means(*args: Any, **kwargs: Any) -> Any:
            means = call_function(mean, *args[:count], *args[column_count:], **kwargs)
            return means if jnp.ndim(means) else jnp.broadcast_to(means, args[0].shape[:1])

        signature = replace(signature, function=compute_means, columns=columns, noun="mean")
        types = get_column_types(table, columns)
        if self.formulas and not count:  # a linear predictor is the placeholder for a column
            signature, types = replace(signature, columns=columns[:1]), (((), "real"),)
        examples = ExampleSource(table)
        function, constants = self._trace_function(signature, density.shapes, types, examples)
        if density.rowwise and not function.rowwise:
            raise InputError("The mean couples its rows, though the log-density does not.")
        return function, constants

    def _trace_sampler(self, density: MeanFunction) -> tuple[Sampler, Any]:
        if not density.rowwise:
            raise InputError("sample= draws row by row, but this log-density couples its rows.")
        names, sampler = self.responses, self._adapt_signature("sample")
        _, columns, param_types = prepare_trace(sampler, density.shapes, density.column_types, 1)

        def draw_row(key: Array, row: list[Array], values: list[Array]) -> list[Array]:
            row = [value.reshape(column.shape) for value, column in zip(row, columns, strict=True)]
            params = dict(zip(dict(density.shapes), values, strict=True))
            drawn = sampler.evaluate([key, *row[len(names) :]], params)
            drawn = [drawn[name] for name in names] if isinstance(drawn, Mapping) else drawn
            drawn = drawn if isinstance(drawn, list | tuple) else [drawn]
            drawn = [jnp.asarray(value, float) for value in drawn]
            if [value.size for value in drawn] != [value.size for value in row[: len(names)]]:
                raise ValueError(f"it must return one value a row for each of {list(names)}")
            return drawn

        vector_type = jax.ShapeDtypeStruct((len(density.names),), float)
        row_types = jax.eval_shape(density.convert_inputs, columns, vector_type)[0]
        key_type = jax.ShapeDtypeStruct((), get_key_dtype())
        try:
            traced, constants = trace_function(draw_row, key_type, row_types, param_types)
        except Exception as error:
            raise explain_failure("sample", error) from error
        return Sampler(traced, density), constants

    def _adapt_signature(self, option: str) -> Signature:
        """Return the signature of `mean` or `sample`, which may name only some parameters."""
        function, leading_count = getattr(self, option), len(self.predictors) + (option == "sample")
        usage = "mean(x, a, b, ...)" if option == "mean" else "sample(key, x, a, b, ...)"
        if not callable(function):
            raise InputError(f"{option} must be a function such as {usage}, not {function!r}.")
        arguments = list(get_signature(function).parameters.values())
        if any(arg.kind == arg.VAR_POSITIONAL for arg in arguments):
            return replace(self.signature, function=function)
        names = self.signature.argument_names
        trailing = [arg for arg in arguments[leading_count:] if arg.kind != arg.VAR_KEYWORD]
        unknown = [a.name for a in trailing if a.name not in names and a.default is a.empty]
        if unknown or len(arguments) < leading_count:
            detail = f" It has no {unknown[0]!r}." if unknown else ""
            raise InputError(
                f"Write {usage}, with the predictors first and then any of the log-density's "
                f"parameters by name: {', '.join(names)}.{detail}"
            )
        if all(arg.kind != arg.VAR_KEYWORD for arg in arguments):
            names = tuple(arg.name for arg in trailing if arg.name in names)
        return replace(self.signature, function=function, positional_names=(), keyword_names=names)
