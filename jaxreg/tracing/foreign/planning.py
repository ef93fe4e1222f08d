"""Choosing how a trace calls each user's function: directly, through dispatch, or on the host."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jaxreg.arrays.host_array import HostArray
from jaxreg.arrays.mode import UnsupportedOnHostError, override_mode
from jaxreg.arrays.types import PyTree
from jaxreg.errors import InputError
from jaxreg.tracing import jaxprs
from jaxreg.tracing.config import bypass_trace_caches
from jaxreg.tracing.foreign import closures, probes
from jaxreg.tracing.foreign.boundary import Adapter, call_directly, use_adapter
from jaxreg.tracing.foreign.dispatch import call_with_dispatch
from jaxreg.tracing.foreign.evaluation import Evaluator, Operands, RowMode, are_close, select_rows
from jaxreg.tracing.foreign.examples import Example
from jaxreg.tracing.foreign.host_function import REPEAT_TOLERANCE, HostFunction, prepare_real_calls
from jaxreg.tracing.foreign.leaks import SavedState
from jaxreg.tracing.foreign.packing import ArgumentLayout, ResultLayout, list_results, list_tracers
from jaxreg.tracing.foreign.primitive import call_on_host
from jaxreg.tracing.host_program import translate_jaxpr

_TRACE_TOLERANCE = 1e-9  # between a trace and a real call
_REFERENCE_ROW_COUNT = 256


@dataclass(frozen=True)
class AdaptedFunction:
    """`function`, with an adapter for each of its calls of `call_function`, in their order."""

    function: Callable[..., Any]
    adapters: tuple[Adapter, ...]

    def __call__(self, *arguments: PyTree) -> PyTree:
        remaining = iter(self.adapters)
        with use_adapter(lambda *call: next(remaining, _intercept_call)(*call)):
            return self.function(*arguments)


class _InterceptedCall(BaseException):
    """Ends a trace at the first call that has no adapter yet. No user's code may catch it."""


def _intercept_call(function: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
    raise _InterceptedCall(function, ArgumentLayout.read(args, kwargs), list_tracers(args, kwargs))


def plan_adapters(
    subject: str, function: Callable[..., Any], arguments: tuple, example: Example
) -> tuple[Adapter, ...]:
    """Return the adapters under which `function` can be traced on the types in `arguments`.

    Return none if it is best traced as it is. Raise an `InputError` that names `subject` if a
    user's function cannot be called at all.
    """
    adapters: list[Adapter] = []
    with bypass_trace_caches():
        while site := _find_next_call(AdaptedFunction(function, tuple(adapters)), arguments):
            adapters.append(_CallPlanner(subject, *site, example).choose_adapter())
    return () if all(adapter is call_directly for adapter in adapters) else tuple(adapters)


def _find_next_call(
    function: AdaptedFunction, arguments: tuple
) -> tuple[Any, ArgumentLayout, jaxprs.Jaxpr] | None:
    """Return a user's function, its `ArgumentLayout`, and the jaxpr that computes its operands."""
    site: list[Any] = []

    def compute_operands(*inputs: PyTree) -> list:
        try:
            function(*inputs)
        except _InterceptedCall as call:
            site.extend(call.args[:2])
            return call.args[2]
        except Exception:
            return []  # not in a user's function; the trace that follows reports it
        return []

    closed = jax.make_jaxpr(compute_operands)(*arguments)
    return (site[0], site[1], closed) if site else None


def _create_runner(closed: jaxprs.Jaxpr) -> Callable[[Operands], list[np.ndarray]]:
    """Return a function that evaluates the jaxpr, in NumPy if possible."""
    try:
        program = translate_jaxpr(closed)
    except UnsupportedOnHostError:
        compiled = jax.jit(core.jaxpr_as_fun(closed))
        return lambda inputs: [np.asarray(output) for output in compiled(*inputs)]

    def run_in_numpy(inputs: Operands) -> list[np.ndarray]:
        with override_mode(on_host=True, depth=0, host_functions=[]), np.errstate(all="ignore"):
            return [np.asarray(output.data) for output in program(*map(HostArray, inputs))]

    return run_in_numpy


class _Sample(NamedTuple):
    """A real call that succeeded."""

    operands: list[np.ndarray]
    results: ResultLayout
    values: np.ndarray  # packed


@dataclass
class _CallPlanner:
    subject: str
    function: Callable[..., Any]
    arguments: ArgumentLayout
    operand_jaxpr: jaxprs.Jaxpr
    example: Example

    def choose_adapter(self) -> Adapter:
        direct = self._trace(call_directly)
        is_trusted = direct is not None and not closures.may_trace_differently(self.function)
        if is_trusted or not self.operand_jaxpr.out_avals:
            return call_directly
        try:
            samples = self._collect_samples(self._call_whole)
        except InputError:
            if direct is not None:
                return call_directly
            with suppress(InputError):
                if any(axis is not None for axis in self._row_axes):
                    return self._create_host_adapter(
                        self._collect_samples(self._call_row), "scalar"
                    )
            raise
        if direct is not None and self._matches(direct, samples):
            return call_directly
        self._check_deterministic(samples[0])
        if (traced := self._trace(call_with_dispatch)) is not None and self._matches(
            traced, samples
        ):
            return call_with_dispatch
        return self._create_host_adapter(samples, "vector")

    def _trace(self, adapter: Adapter) -> jaxprs.Jaxpr | None:
        def call(*operands: Any) -> list:
            parts = list_results(adapter(self.function, *self.arguments.restore(operands)))
            if self.example.columns and any(isinstance(part, list) for part in parts):
                raise TypeError("A list with an element for each row would be unrolled.")
            return list(map(jnp.asarray, parts))

        traced, saved_state = None, SavedState(self.function)
        with suppress(Exception), use_adapter(None):
            traced = jax.make_jaxpr(call)(*self.operand_jaxpr.out_avals)
        # A function that keeps its arguments must get real ones, unless it is JAX code.
        has_leak = saved_state.discard_leaks()
        return None if has_leak and not closures.uses_jax(self.function) else traced

    def _matches(self, traced: jaxprs.Jaxpr, samples: Sequence[_Sample]) -> bool:
        run = _create_runner(traced)
        for operands, results, expected in samples:
            outputs = tuple(run(operands))
            if ResultLayout.read(outputs).shapes != results.shapes:
                return False
            with np.errstate(all="ignore"):
                if not are_close(_pack_result(outputs)[1], expected, _TRACE_TOLERANCE):
                    return False
        return True

    @cached_property
    def _compute_operands(self) -> Callable[[np.ndarray], list[np.ndarray]]:
        run = _create_runner(self.operand_jaxpr)
        return lambda params: run(self.example.create_leaves(params))

    @cached_property
    def _reads_columns(self) -> list[bool]:
        flags = [j < len(self.example.columns) for j in range(len(self.operand_jaxpr.in_avals))]
        return jaxprs.propagate_flags(self.operand_jaxpr, flags)

    @cached_property
    def _row_axes(self) -> tuple[int | None, ...]:
        """The axis of each operand that has the rows; all None if one of them is ambiguous."""
        row_count = len(self.example.columns[0]) if self.example.columns else 0
        pairs = zip(self.operand_jaxpr.out_avals, self._reads_columns, strict=True)
        counts = [
            (aval.shape, aval.shape.count(row_count) if flag else None) for aval, flag in pairs
        ]
        is_clear = all(count in (None, 1) for _, count in counts)
        return tuple(shape.index(row_count) if is_clear and n else None for shape, n in counts)

    def _call_whole(self, operands: Operands) -> Any:
        return self.arguments.bind(self.function)(*(x.copy()[()] for x in operands))

    def _call_row(self, operands: Operands) -> Any:
        """Call the function on the scalars of the middle row."""
        pairs = zip(operands, self._row_axes, strict=True)
        rows = [x if axis is None else x.take(x.shape[axis] // 2, axis) for x, axis in pairs]
        return self._call_whole(list(map(np.asarray, rows)))

    def _collect_samples(self, call: Callable[[Operands], Any]) -> list[_Sample]:
        """Return two informative calls, or else the best that succeeded."""
        informative, others, errors = list[_Sample](), list[_Sample](), list[Exception]()
        for params in self.example.generate_params():
            operands = self._compute_operands(params)
            try:
                with prepare_real_calls():
                    sample = _Sample(operands, *_pack_result(call(operands)))
            except Exception as error:
                errors.append(error)
                continue
            has_rows = call == self._call_whole and bool(self.example.columns)
            is_usable = probes.is_informative(sample.values) and sample.values.size > has_rows
            (informative if is_usable else others).append(sample)
            if len(informative) == 2:
                break
        if samples := informative or sorted(others, key=lambda item: -item.values.size)[:1]:
            return [sample for sample in samples if sample.results == samples[0].results]
        if isinstance(errors[0], InputError):
            raise errors[0]
        reason = str(errors[0]).partition("\n")[0].rstrip(".")
        raise InputError(
            f"{self.subject} failed with {type(errors[0]).__name__}: {reason}. It failed at all "
            f"{len(errors)} sets of parameter values that were tried."
        ) from errors[0]

    def _check_deterministic(self, sample: _Sample) -> None:
        try:
            with prepare_real_calls():
                repeated = _pack_result(self._call_whole(sample.operands))[1]
                is_same = are_close(repeated, sample.values, REPEAT_TOLERANCE)
        except Exception:
            return  # as at any other trial point
        if not is_same:
            raise InputError(
                f"{self.subject} returned different values for the same arguments. Draw any random "
                "numbers once, outside it, and do not let it edit the arrays that it reads."
            )

    def _create_host_adapter(self, samples: Sequence[_Sample], mode: RowMode) -> Adapter:
        with prepare_real_calls():
            evaluator = self._create_evaluator(samples, mode)
            examples = [_add_batch_axes(sample.operands, evaluator.row_axes) for sample in samples]
            rows = np.unique(
                np.linspace(
                    0, max(x.shape[1] for x in examples[0]) - 1, _REFERENCE_ROW_COUNT
                ).astype(int)
            )
            examples = [select_rows(operands, rows) for operands in examples]
            pairs = zip(examples[0], self._reads_columns, strict=True)
            is_param = [x.dtype.kind == "f" and not flag for x, flag in pairs]
            bounds = self._map_bounds(examples[0], is_param)
            host = HostFunction(
                evaluator,
                tuple(operand.shape[2:] for operand in examples[0]),
                bounds,
                probes.find_linear_elements(evaluator, examples, is_param, bounds),
                max(probes.estimate_noise(evaluator, operands, is_param) for operands in examples),
                closures.uses_trigonometry(self.function),
                (evaluator, [operand.copy() for operand in examples[0]], evaluator(examples[0])),
            )
        return partial(call_on_host, host)

    def _create_evaluator(self, samples: Sequence[_Sample], mode: RowMode) -> Evaluator:
        """Return an evaluator in `mode`, or in the mode "coupled" if "vector" is not safe."""
        function, results = closures.freeze_bindings(self.function), samples[0].results
        evaluator = Evaluator(function, self.arguments, results, mode, self._row_axes)
        if mode == "scalar":
            return evaluator
        row_count = len(self.example.columns[0]) if self.example.columns else 0
        has_rows = all(shape[:1] == (row_count,) for shape in results.shapes) and row_count > 2
        if has_rows and any(axis is not None for axis in self._row_axes):
            row_results = replace(results, shapes=tuple(shape[1:] for shape in results.shapes))
            rowwise = replace(evaluator, results=row_results)
            if all(_is_shown_rowwise(rowwise, sample.operands) for sample in samples):
                return rowwise
        return replace(evaluator, mode="coupled", row_axes=(None,) * len(self._row_axes))

    def _map_bounds(self, operands: Operands, is_param: Sequence[bool]) -> tuple[np.ndarray, ...]:
        """Return the bounds of the operands' elements that are copies of bounded parameters."""
        example, size = self.example, len(self.example.start)
        ends = np.column_stack(np.broadcast_arrays(example.lower, example.upper, example.start)[:2])
        tags = np.random.default_rng(0).uniform(0.5, 1, size)
        by_tag, unbounded = dict(zip(tags, ends, strict=True)), (-np.inf, np.inf)
        tagged = self._compute_operands(tags)
        return tuple(
            np.array([by_tag.get(tag, unbounded) for tag in values.flat]).reshape(-1, 2)
            if flag
            else np.broadcast_to(unbounded, (operand[0, 0].size, 2))
            for operand, values, flag in zip(operands, tagged, is_param, strict=True)
        )


def _is_shown_rowwise(evaluator: Evaluator, operands: Operands) -> bool:
    batch = _add_batch_axes(operands, evaluator.row_axes)
    values = evaluator(batch)
    return probes.is_informative(values) and probes.has_independent_rows(evaluator, batch, values)


def _add_batch_axes(operands: Operands, row_axes: Sequence[int | None]) -> list[np.ndarray]:
    pairs = zip(operands, row_axes, strict=True)
    return [x[None, None] if axis is None else np.moveaxis(x, axis, 0)[None] for x, axis in pairs]


def _pack_result(result: Any) -> tuple[ResultLayout, np.ndarray]:
    layout = ResultLayout.read(result)
    pairs = zip(list_results(result), layout.dtypes, strict=True)
    return layout, layout.pack([np.array(part, dtype, order="C") for part, dtype in pairs], ())
