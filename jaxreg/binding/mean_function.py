"""A user's mean function, traced with the values that it closes over at the time of the fit."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, cast

import jax
import numpy as np

from jaxreg.arrays import xp
from jaxreg.arrays.types import Array
from jaxreg.binding.examples import ExampleSource
from jaxreg.binding.option_values import MEAN
from jaxreg.binding.signature import Signature
from jaxreg.caching.memory import Cache
from jaxreg.core.parameters import ParameterLayout, Shapes
from jaxreg.data.table import Table
from jaxreg.errors import InputError
from jaxreg.regression.components import ComponentLayout, create_guess
from jaxreg.regression.guesses import Guess
from jaxreg.regression.predictors import Row
from jaxreg.tracing.config import use_config
from jaxreg.tracing.fast_functions import bind_fast_functions
from jaxreg.tracing.foreign.boundary import Adapter
from jaxreg.tracing.foreign.closures import may_trace_differently
from jaxreg.tracing.foreign.leaks import SavedState
from jaxreg.tracing.foreign.planning import AdaptedFunction, plan_adapters
from jaxreg.tracing.functions import (
    Constants,
    TracedFunction,
    explain_failure,
    has_same_operations,
    trace_function,
)
from jaxreg.tracing.jaxprs import Rule
from jaxreg.tracing.linearity import is_linear
from jaxreg.tracing.reachable_state import capture_state
from jaxreg.tracing.rowwise import get_symbolic_row_count, is_rowwise
from jaxreg.tracing.snapshot import take_snapshot
from jaxreg.tracing.structure import encode_value

ColumnTypes = tuple[tuple[tuple[int, ...], str], ...]  # the shape of one row, and a dtype
_NATIVE_DTYPES = {"integer": "int64", "boolean": "bool"}


@dataclass(frozen=True)
class MeanFunction:
    """The executable mean function, which forms, predictors and fit options all refer to.

    Call it as ``function(constants, columns, params)``, with flat parameters. Functions whose
    traces have the same structure are equal, so they share compiled programs.
    """

    traced: TracedFunction  # on one row, perhaps as scalars, if `rowwise`; otherwise on all rows
    shapes: Shapes
    column_types: ColumnTypes
    rowwise: bool  # each row's mean depends on that row only
    guess: Guess | ComponentLayout | None

    def __call__(self, constants: Constants, columns: tuple[Array, ...], params: Any) -> Array:
        evaluate = partial(self.evaluate, constants, params=params)
        is_vectorized = self.rowwise and not isinstance(columns, Row)
        return xp.vmap(evaluate)(columns) if is_vectorized else evaluate(columns)

    def evaluate(self, constants: Constants, columns: tuple[Array, ...], params: Any) -> Array:
        """Return the mean of one row if `rowwise`, and otherwise the means of all rows."""
        means = self.traced(constants, *self.convert_inputs(columns, params), rule=self.rule)
        return xp.reshape(means, () if self.rowwise else -1).astype(float)

    def convert_inputs(self, columns: Sequence[Array], params: Any) -> tuple[list, list]:
        """Return the columns and the parameters in the shapes and dtypes of the trace."""
        values, first = [], 0
        for _, shape in self.shapes:  # `params` may be a list of scalars
            last = first + math.prod(shape)
            values.append(xp.asarray(params[first:last]).reshape(shape) if shape else params[first])
            first = last
        pairs = zip(columns, self.traced.input_types, strict=False)
        return [xp.reshape(column, spec.shape).astype(spec.dtype) for column, spec in pairs], values

    @property
    def rule(self) -> Rule:
        return bind_fast_functions

    @property
    def accepts_row(self) -> bool:
        return self.rowwise

    @cached_property
    def names(self) -> tuple[str, ...]:
        return ParameterLayout(self.shapes).names

    @property
    def forward_only(self) -> bool:
        """Whether it has no reverse-mode derivative."""
        return self.traced.has_while_loop

    @property
    def reverses_by_row(self) -> bool:
        """Whether one reverse pass for each row can replace a forward pass for each parameter."""
        return self.rowwise and not self.traced.has_loop

    @property
    def has_independent_terms(self) -> bool:
        """Whether it is a sum of components that `reverses_by_row`."""
        is_sum = isinstance(self.guess, ComponentLayout)
        return is_sum and self.reverses_by_row and not self.traced.has_callback

    @property
    def periodic(self) -> bool:
        return self.traced.has_trigonometry

    @property
    def is_smooth(self) -> bool:
        return not (self.traced.has_branches or self.traced.has_callback)

    @cached_property
    def linear(self) -> tuple[int, ...]:
        """The indices of parameters in which the function is jointly linear, chosen greedily."""
        layout = ParameterLayout(self.shapes)
        is_chosen = np.zeros(layout.size, int)
        for index in range(layout.size):
            is_chosen[index] = 1
            is_chosen[index] = is_linear(self.traced, list(layout.unflatten(is_chosen).values()))
        return tuple(np.flatnonzero(is_chosen).tolist())


Trace = tuple[MeanFunction, Constants]
_TRACES: Cache[Trace | tuple[()]] = Cache(256)  # an empty tuple if there is no rowwise trace
_ADAPTED_TRACES: Cache[tuple[Trace, Signature]] = Cache(64)  # of functions that are not JAX code
_IS_ROWWISE: Cache[bool] = Cache(256)


@use_config()
def trace_mean(
    signature: Signature,
    shapes: Shapes,
    columns: ColumnTypes,
    row_count: int,
    examples: ExampleSource | None = None,
) -> Trace:
    """Trace on one row if possible, else on all. `columns` comes from `get_column_types`.

    With `examples`, the user's functions need not be JAX code.
    """
    digest = None
    if (state := take_snapshot(roots := signature.roots)) is None:
        # While this digest is unchanged JAX may reuse nested traces; an ODE solver's takes seconds.
        reachable = capture_state(roots)
        digest = None if reachable.unreadable_types else reachable.tree.digest
    tracer = _Tracer(signature, shapes, columns, digest)
    key = (state or digest, tuple(arg.name for arg in signature.arguments), shapes, columns)
    if result := _find_adapted_trace(signature, key, row_count):
        return result
    saved_state = SavedState(roots)
    try:
        direct: Trace | InputError = tracer.trace_cached(None if state is None else key, row_count)
    except InputError as error:
        direct = error
    if examples is not None and (isinstance(direct, InputError) or may_trace_differently(roots)):
        saved_state.discard_leaks()
        result = tracer.trace_adapted(examples, row_count)
    if not result and isinstance(direct, InputError):
        raise direct
    if result and key[0] is not None:
        _ADAPTED_TRACES.store(key if result[0].rowwise else (key, row_count), (result, signature))
    return result or cast(Trace, direct)


@use_config()
def trace_for_rows(
    signature: Signature, function: MeanFunction, columns: ColumnTypes, row_count: int
) -> Trace:
    """Trace the coupled `function` again, and call the user's functions in the same way."""
    if not (adapters := function.traced.adapters):
        return trace_mean(signature, function.shapes, columns, row_count)
    tracer = _Tracer(signature, function.shapes, columns, None, adapters, function.column_types)
    return tracer.trace_all_rows(row_count)


def _find_adapted_trace(signature: Signature, key: tuple, row_count: int) -> Trace | tuple[()]:
    if (entry := _ADAPTED_TRACES.find(key) or _ADAPTED_TRACES.find((key, row_count))) is None:
        return ()
    result, original = entry
    if not (hosts := result[0].traced.host_functions):
        return result
    # The steps of numerical derivatives keep within the bounds.
    limits = [(item.bounds, item.transforms) for item in (signature, original)]
    is_valid = encode_value(limits[0]) == encode_value(limits[1])
    return result if is_valid and all(host.is_unchanged() for host in hosts) else ()


def get_column_types(table: Table, names: Sequence[str]) -> ColumnTypes:
    """Return each column's row shape, and its kind as `Table.kind` names it."""
    return tuple((table.columns[name].shape[1:], table.get_kind(name)) for name in names)


def prepare_trace(signature: Signature, shapes: Shapes, types: ColumnTypes, rows: Any) -> tuple:
    """Return the arguments of `trace_function`. If `rows` is None there is no row axis."""

    def evaluate(columns: list[Array], values: list[Array]) -> Array:
        return signature.evaluate(columns, dict(zip(dict(shapes), values, strict=True)))

    row_axis = () if rows is None else (rows,)
    columns = [jax.ShapeDtypeStruct((*row_axis, *shape), dtype) for shape, dtype in types]
    return evaluate, columns, [jax.ShapeDtypeStruct(shape, float) for _, shape in shapes]


@dataclass
class _Tracer:
    signature: Signature
    shapes: Shapes
    columns: ColumnTypes
    cache_key: str | None
    adapters: tuple[Adapter, ...] = ()
    adapted_types: ColumnTypes | None = None  # those for which the `adapters` were chosen

    def trace_cached(self, key: tuple | None, row_count: int) -> Trace:
        """Trace on one row, or else on all. With a `key`, reuse an earlier result."""
        if key is None:
            return self.trace_rowwise() or self.trace_all_rows(row_count)
        result = _TRACES.get(key, self.trace_rowwise)
        result = result or _TRACES.get((key, row_count), partial(self.trace_all_rows, row_count))
        assert result
        return result

    def trace_adapted(self, examples: ExampleSource, row_count: int) -> Trace | tuple[()]:
        """Return an empty tuple if the user's functions are best traced directly."""
        errors, subject = [], f"The {self.signature.noun}"
        for types in self._list_candidate_types():
            evaluate, *arguments = self._prepare_trace(types, row_count)
            example = examples.create_example(self.signature, self.shapes, types)
            try:
                if not (adapters := plan_adapters(subject, evaluate, tuple(arguments), example)):
                    return ()
                tracer = replace(self, cache_key=None, adapters=adapters, adapted_types=types)
                return tracer.trace_cached(None, row_count)
            except InputError as error:
                errors.append(error)
        raise errors[0]

    def _prepare_trace(self, types: ColumnTypes, rows: Any) -> tuple:
        evaluate, *arguments = prepare_trace(self.signature, self.shapes, types, rows)
        return AdaptedFunction(evaluate, self.adapters) if self.adapters else evaluate, *arguments

    def trace_rowwise(self) -> Trace | tuple[()]:
        for types in self._list_candidate_types():
            if self._is_rowwise(types):
                try:
                    return self._drop_row_axis(*self._trace_mean(types, 1, rowwise=True))
                except InputError:
                    break  # the trace on all rows gives a message with the real shapes
        return ()

    def trace_all_rows(self, row_count: int) -> Trace:
        errors = []
        for types in self._list_candidate_types():
            try:
                return self._trace_mean(types, row_count, rowwise=False)
            except InputError as error:
                errors.append(error)
        raise errors[0]

    def _list_candidate_types(self) -> list[ColumnTypes]:
        """Return the ways to pass the columns, best first: as float vectors, so that integers
        cannot overflow; then with integers, for indexing; then with (n, 1) columns as matrices."""
        if self.adapted_types is not None:
            return [self.adapted_types]
        candidates = (
            tuple(
                (() if flatten and shape == (1,) else shape, dtypes.get(kind, "float64"))
                for shape, kind in self.columns
            )
            for flatten in (True, False)
            for dtypes in ({}, _NATIVE_DTYPES)
        )
        return list(dict.fromkeys(candidates))

    def _is_rowwise(self, types: ColumnTypes) -> bool:
        """Only the answer is cached, since the check has to see every nested function run."""
        key = (self.cache_key, self.shapes, types)
        arguments = self._prepare_trace(types, get_symbolic_row_count())
        check = partial(is_rowwise, *arguments)
        return check() if self.cache_key is None else _IS_ROWWISE.get(key, check)

    def _drop_row_axis(self, function: MeanFunction, constants: Constants) -> Trace:
        """Trace on scalars if that is equivalent: an axis of length one hides repeated work from
        XLA. It is not if the function indexes its columns or branches on their `ndim`."""
        if any(shape for shape, _ in function.column_types):
            return function, constants
        if self.adapters and may_trace_differently(self.signature.roots):  # scalars are immutable
            return function, constants
        arguments = self._prepare_trace(function.column_types, None)
        try:
            scalar, values = trace_function(*arguments, cache_key=self.cache_key)
        except Exception:
            return function, constants
        is_scalar = getattr(scalar.output_shapes, "shape", None) == ()
        if is_scalar and has_same_operations((scalar, values), (function.traced, constants)):
            return replace(function, traced=scalar), values
        return function, constants

    def _trace_mean(self, types: ColumnTypes, row_count: int, rowwise: bool) -> Trace:
        signature, subject = self.signature, f"The {self.signature.noun}"
        arguments = self._prepare_trace(types, row_count)
        try:
            traced, constants = trace_function(*arguments, cache_key=self.cache_key)
        except InputError:
            raise
        except Exception as error:
            raise explain_failure(subject, error) from error
        output = traced.output_shapes
        allowed_shapes = [(row_count,), *((row_count, 1) for shape, _ in types if shape == (1,))]
        if (shape := getattr(output, "shape", None)) not in allowed_shapes:
            actual = f"is a {type(output).__name__}" if shape is None else f"has shape {shape}"
            is_mean = signature.noun == MEAN
            advice = "For a constant mean, write a + 0 * x." if is_mean else "Do not sum."
            if is_mean and isinstance(output, tuple | list):
                advice = "For several responses, list their columns in the y of NLS."
            raise InputError(
                f"{subject} must return one value a row, an array of shape ({row_count},), but its "
                f"result {actual}. {advice}"
            )
        if jax.dtypes.issubdtype(output.dtype, np.complexfloating):
            raise InputError(f"{subject} returns complex numbers, but the response is real.")
        guess = create_guess(signature.function, ParameterLayout(self.shapes).names)
        return MeanFunction(traced, self.shapes, types, rowwise, guess), constants
