"""A jaxpr as a flat list of NumPy operations, which needs no compilation and can be pickled."""

import inspect
from collections.abc import Callable, Hashable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core

from jaxreg.arrays.host_array import HostArray
from jaxreg.arrays.mode import UnsupportedOnHostError, override_mode
from jaxreg.tracing import host_factorizations, host_random, host_slicing  # noqa: F401 (rules)
from jaxreg.tracing.host_primitives import RULES
from jaxreg.tracing.jaxprs import CALLS, Equation, Jaxpr, get_callee, interpret

# The name of a jitted function that changes only the NaNs in its first operand.
NAN_GUARD_NAME = "jaxreg_nan_guard"
_IDENTITIES = {"copy", "name", "optimization_barrier", "random_clone", "stop_gradient"}
# Parameters that do not affect the result, or that `_is_supported_dtype` covers, as it does `impl`.
# Any other that a rule lacks must be None.
_HINTS = frozenset(
    "accuracy branches_platforms conjugate_a ft_in ft_out impl indices_are_sorted is_stable "
    "linear memory_space num_carry num_consts out_sharding precision sharding unique_indices "
    "unroll update_consts update_jaxpr weak_type _split_transpose".split()
)


class Instruction(NamedTuple):
    primitive: str
    params: dict[str, Any]
    operands: tuple[int, ...]  # slots
    target: int


class HostProgram:
    """Call it with one `HostArray` for each input of the jaxpr. The inputs have the first slots."""

    def __init__(
        self, constants: dict[int, Any], instructions: list[Instruction], outputs: list[int]
    ) -> None:
        self._definition, self._outputs = (constants, instructions, outputs), outputs
        slot_count = 1 + max([*constants, *outputs, *(step.target for step in instructions), 0])
        self._initial_values: list[Any] = [None] * slot_count
        for slot, value in constants.items():
            self._initial_values[slot] = HostArray(value)
        self._steps, live = [], set(outputs)
        for primitive, params, operands, target in reversed(instructions):
            # Releasing a temporary early lets the next one reuse memory that is in the cache.
            released = tuple(set(operands) - live)
            live.update(operands)
            rule = partial(RULES[primitive], **params) if params else RULES[primitive]
            self._steps.append((rule, operands, target, released))
        self._steps.reverse()

    def __call__(self, *inputs: HostArray) -> list[HostArray]:
        values = self._initial_values.copy()
        values[: len(inputs)] = inputs
        for function, operands, target, released in self._steps:
            values[target] = function(*[values[slot] for slot in operands])
            for slot in released:
                values[slot] = None
        return [values[slot] for slot in self._outputs]

    def __reduce__(self) -> tuple:
        return HostProgram, self._definition


def translate_jaxpr(closed: Jaxpr) -> HostProgram:
    """Inline calls, merge repeated operations and drop unused ones.

    Raise `UnsupportedOnHostError` if an output needs a primitive or dtype without a NumPy rule.
    """
    input_count = len(closed.jaxpr.invars)
    translator = _Translator(input_count)
    outputs = translator.inline(closed, range(input_count))
    live, instructions = set(outputs), []
    for equation, operands, target in reversed(translator.operations):
        if target in live:
            live.update(operands)
            instructions.append(Instruction(*_convert_equation(equation), operands, target))
    constants = {slot: value for slot, value in translator.constants.items() if slot in live}
    return HostProgram(constants, instructions[::-1], outputs)


def evaluate_equation(equation: Equation, operands: Sequence[Any]) -> list[np.ndarray]:
    """Return the results on NumPy arrays, or raise `UnsupportedOnHostError`."""
    name, params = _convert_equation(equation)
    with np.errstate(all="ignore"), override_mode(on_host=True, targets_numpy=True, depth=0):
        results = RULES[name](*(HostArray(np.asarray(x)) for x in operands), **params)
    return [x.data for x in (results if equation.primitive.multiple_results else [results])]


class _Translator:
    def __init__(self, input_count: int) -> None:
        self.constants: dict[int, Any] = {}
        # An integer in place of an equation selects one of several results.
        self.operations: list[tuple[Any, tuple[int, ...], int]] = []
        self._slots: dict[Hashable, int] = {index: index for index in range(input_count)}

    def inline(self, closed: Jaxpr, inputs: Sequence[int]) -> list[int]:
        constants = [self._add_constant(value) for value in getattr(closed, "consts", ())]
        jaxpr = getattr(closed, "jaxpr", closed)
        return interpret(jaxpr, [*constants, *inputs], self._add_equation, self._add_literal)

    def _add_literal(self, literal: Any) -> int:
        return self._add_constant(np.asarray(literal.val, literal.aval.dtype))

    def _add_constant(self, value: Any) -> int:
        data = host_random.to_host_data(value)
        key = (data.dtype, data.tobytes()) if not data.ndim else object()
        slot = self._slots.setdefault(key, len(self._slots))
        self.constants[slot] = data
        return slot

    def _add_equation(self, equation: Equation, operands: list[int]) -> list[int]:
        name, params = equation.primitive.name, equation.params
        if equation.effects:
            raise UnsupportedOnHostError(f"{name} has side effects")
        if name in CALLS and not is_nan_guard(equation):
            return self.inline(get_callee(equation), operands)
        if name == "custom_linear_solve":  # its other jaxprs serve only its derivatives
            counts = params["const_lengths"]
            inputs = operands[counts.matvec + counts.vecmat :][: counts.solve]
            return self.inline(params["jaxprs"].solve, inputs + operands[sum(counts) :])
        if name == "call_hi_primitive":
            lower = jax.make_jaxpr(partial(equation.primitive.to_lojax, **params))
            return self.inline(lower(*(atom.aval for atom in equation.invars)), operands)
        if name == "reduce" and _is_variadic_sum(equation):
            add_up = jax.make_jaxpr(partial(_sum_separately, params["dimensions"]))
            return self.inline(add_up(*(atom.aval for atom in equation.invars)), operands)
        if name in _IDENTITIES or _is_redundant(equation):
            return operands
        if name == "mul" and (factor := self._drop_unit_factor(equation, operands)) is not None:
            return [factor]
        slot = self._add_operation(equation, tuple(operands), (name, tuple(params.items())))
        if not equation.primitive.multiple_results or is_nan_guard(equation):
            return [slot]
        return [self._add_operation(j, (slot,), j) for j in range(len(equation.outvars))]

    def _drop_unit_factor(self, equation: Equation, operands: list[int]) -> int | None:
        """Return the other operand's slot if one is the constant 1, as an initial tangent is."""
        for side in (0, 1):
            value = self.constants.get(operands[side])
            same_type = equation.invars[1 - side].aval.dtype == equation.outvars[0].aval.dtype
            if value is not None and not value.ndim and value == 1 and same_type:
                return operands[1 - side]
        return None

    def _add_operation(self, equation: Any, operands: tuple[int, ...], identity: Hashable) -> int:
        key = (identity, operands)
        if key not in self._slots:
            self._slots[key] = len(self._slots)
            self.operations.append((equation, operands, self._slots[key]))
        return self._slots[key]


def _is_variadic_sum(equation: Equation) -> bool:
    """Return True if a `reduce` adds up each of its operands, as that of `sum_vectors` does."""
    body = getattr(equation.params["jaxpr"], "jaxpr", equation.params["jaxpr"])
    count = len(body.outvars)
    sums = zip(body.invars[:count], body.invars[count:], body.outvars, strict=True)
    steps = [(step.primitive.name, *step.invars, *step.outvars) for step in body.eqns]
    return steps == [("add", *variables) for variables in sums]


def _sum_separately(axes: Sequence[int], *operands: Any) -> list[Any]:
    """`operands` are the arrays, and then their initial values."""
    pairs = zip(operands[: len(operands) // 2], operands[len(operands) // 2 :], strict=True)
    return [jax.lax.reduce_sum(array, axes) + initial for array, initial in pairs]


def _is_redundant(equation: Equation) -> bool:
    """Return True for a change of shape or dtype that changes neither."""
    is_reshape = equation.primitive.name == "reshape" and equation.params["dimensions"] is None
    if not (is_reshape or equation.primitive.name == "convert_element_type"):
        return False
    before, after = equation.invars[0].aval, equation.outvars[0].aval
    return (before.shape, before.dtype) == (after.shape, after.dtype)


def is_nan_guard(equation: Equation) -> bool:
    """A derivative of the guard keeps its name, and has more operands."""
    return (
        equation.primitive.name == "jit"
        and equation.params["name"] == NAN_GUARD_NAME
        and (len(equation.invars), len(equation.outvars)) == (3, 1)
        and equation.invars[0].aval.shape == equation.outvars[0].aval.shape
        and equation.invars[0].aval.dtype == equation.outvars[0].aval.dtype
    )


def _convert_equation(equation: Equation | int) -> tuple[str, dict[str, Any]]:
    """Return the rule's name and its parameters, which hold no jaxprs."""
    if isinstance(equation, int):
        return "select_result", {"index": equation}
    name, params = equation.primitive.name, equation.params
    if is_nan_guard(equation):
        return "replace_nan", {"jaxpr": translate_jaxpr(params["jaxpr"])}
    if name not in RULES:
        raise UnsupportedOnHostError(f"the primitive {name} has no NumPy rule")
    if name == "scatter" and params["update_jaxpr"] is not None:
        raise UnsupportedOnHostError("`at[].apply` has no NumPy rule")
    is_hermitian = name == "eigh" or params.get("conjugate_a", False)
    if is_hermitian and equation.invars[0].aval.dtype.kind == "c":
        raise UnsupportedOnHostError(f"{name} of a conjugated matrix has no NumPy rule")
    for atom in (*equation.invars, *equation.outvars):
        # In float32, NumPy and XLA would differ by enough to change a discrete random draw.
        if not _is_supported_dtype(atom.aval.dtype):
            raise UnsupportedOnHostError(f"{name} uses the dtype {atom.aval.dtype}")
    expected = _get_parameter_names(RULES[name])
    for key, value in params.items():
        if key not in expected and key not in _HINTS and value is not None:
            raise UnsupportedOnHostError(f"{name} has the parameter {key}={value!r}")
    if name == "scan":
        params = params | {"counts": count_scan_operands(equation)}
    return name, {key: _convert_param(params[key]) for key in expected if key in params}


def count_scan_operands(scan: Equation) -> tuple[int, ...]:
    """Return the numbers of constants and of carried values."""
    if "num_consts" in scan.params:  # in older releases of JAX
        return scan.params["num_consts"], scan.params["num_carry"]
    return tuple(map(len, scan.params["ft_in"].update(scan.invars).unpack()[:2]))


@cache
def _is_supported_dtype(dtype: Any) -> bool:
    if isinstance(dtype, np.dtype):
        return dtype.kind in "biu" or dtype in (np.float64, np.complex128)
    return dtype == host_random.get_key_dtype()


@cache
def _get_parameter_names(rule: Callable[..., Any]) -> tuple[str, ...]:
    parameters = inspect.signature(rule).parameters.values()
    return tuple(item.name for item in parameters if item.kind is item.KEYWORD_ONLY)


def _convert_param(value: Any) -> Any:
    if isinstance(value, core.ClosedJaxpr):
        return translate_jaxpr(value)
    if type(value) is tuple and value and isinstance(value[0], core.ClosedJaxpr):
        return tuple(map(translate_jaxpr, value))
    return value
