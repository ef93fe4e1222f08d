"""Finding the loops that all lanes leave together, and which of their values differ by lane."""

from typing import NamedTuple

from jaxreg.tracing.jaxprs import Equation, Jaxpr, evaluate, list_equations
from jaxreg.tracing.lanes.axes import get_shapes, is_collective, is_short

INLINED = {"jit", "closed_call", "custom_jvp_call"}


class Loop(NamedTuple):
    body: Jaxpr
    condition: Jaxpr | None  # None for a fixed number of iterations
    condition_const_count: int
    carry_flags: list[bool]  # whether each carried value is batched


def match_uniform_loop(equation: Equation, flags: list[bool]) -> Loop | None:
    """Return a loop that all lanes leave at the same iteration. `flags` mark batched operands."""
    name, params, carry_start = equation.primitive.name, equation.params, -len(equation.outvars)
    if name == "while":
        body, condition, count = params["body_jaxpr"], params["cond_jaxpr"], params["cond_nconsts"]
    elif name == "scan" and _has_only_carry(equation):
        body, condition, count = params["jaxpr"], None, 0
    else:
        return None
    previous, carry_flags = None, flags[carry_start:]
    while carry_flags != previous:  # a fixed point, as one batched value can make others batched
        updated = _find_batched_outputs(body, flags[count:carry_start] + carry_flags)
        previous, carry_flags = carry_flags, list(map(max, carry_flags, updated))
    if condition is not None and _find_batched_outputs(condition, flags[:count] + carry_flags)[0]:
        return None
    return Loop(body, condition, count, carry_flags)


def _has_only_carry(scan: Equation) -> bool:
    body = scan.params["jaxpr"].jaxpr
    return get_shapes(body.invars + body.outvars) == get_shapes(scan.invars + scan.outvars)


def _find_batched_outputs(closed: Jaxpr, flags: list[bool]) -> list[bool]:
    """Return which outputs have a lane axis, given which inputs have one."""

    def propagate(equation: Equation, flags: list[bool]) -> list[bool]:
        if any(flags) and (loop := match_uniform_loop(equation, flags)):
            return loop.carry_flags
        return [any(flags) and not is_collective(equation)] * len(equation.outvars)

    return evaluate(closed, flags, propagate, lambda _: False, INLINED)


def is_small_body(body: Jaxpr) -> bool:
    """Return True if a loop's body has no row vectors and no loops."""
    return not any(
        equation.primitive.name in ("while", "scan")
        or not all(map(is_short, get_shapes(equation.outvars)))
        for equation in list_equations(body.jaxpr)
    )
