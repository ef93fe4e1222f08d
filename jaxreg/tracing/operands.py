"""Analyses of the operands of a traced function's nonlinear operations."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

from jaxreg.arrays.types import Array
from jaxreg.tracing.functions import TracedFunction
from jaxreg.tracing.jaxprs import JIT, Equation, bind, evaluate

_NONLINEAR = frozenset(
    "abs atan cos div erf erfc exp exp2 expm1 log log1p logistic max min pow "
    "rsqrt sin sqrt tanh".split()
)


def collect_phases(function: Callable[[Array], Array], argument: Array) -> list[Array]:
    """Return the operand of each sine, cosine and tangent that `function(argument)` computes."""
    phases = []

    def record_phase(equation: Equation, inputs: list[Any]) -> Sequence[Any]:
        if equation.primitive.name in ("sin", "cos", "tan"):
            phases.append(inputs[0])
        return bind(equation, inputs)

    evaluate(jax.make_jaxpr(function)(argument), [argument], record_phase, inlined=JIT)
    return phases


class _Dependence(NamedTuple):
    on_column: bool = False
    on_parameter: bool = False
    depth: int = 0  # of nested nonlinear operations on values that depend on both


def has_parallel_terms(traced: TracedFunction, column_count: int) -> bool:
    """Return True if a nonlinear operation on columns and parameters occurs twice at one depth, as
    in a sum of exponentials. The first `column_count` arguments are the columns."""
    counts: Counter[tuple[str, int]] = Counter()

    def propagate(equation: Equation, inputs: list[_Dependence]) -> list[_Dependence]:
        name = equation.primitive.name
        result = _Dependence(*map(max, zip(_Dependence(), _Dependence(), *inputs, strict=True)))
        operand = inputs[1] if name == "div" else result
        if name in _NONLINEAR and operand.on_column and operand.on_parameter:
            counts[name, operand.depth] += 1
            result = result._replace(depth=result.depth + 1)
        return [result] * len(equation.outvars)

    indices = range(len(traced.jaxpr.invars))
    arguments = [_Dependence(index < column_count, index >= column_count) for index in indices]
    evaluate(traced.jaxpr, arguments, propagate, lambda _: _Dependence(), JIT)
    return any(count > 1 for count in counts.values())
