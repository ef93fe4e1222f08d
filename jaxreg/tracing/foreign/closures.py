"""What a Python function reads through its globals and closure, and a copy that keeps it."""

import dis
import functools
from collections.abc import Iterator
from contextlib import suppress
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

from jaxreg.tracing.bytecode import summarize_code
from jaxreg.tracing.code_origins import get_module_name, get_origin, get_package_name

_JAX_PACKAGES = frozenset({"diffrax", "equinox", "jax", "jaxlib", "lineax", "optimistix"})
_ODE_SOLVERS = frozenset({"diffeqsolve", "odeint", "solve_ivp"})
_TYPE_TESTS = frozenset({"hasattr", "isinstance", "isscalar", "type"})
_IN_PLACE_CODES = frozenset(
    instruction.arg
    for instruction in dis.Bytecode("x += x; x -= x; x *= x; x /= x; x **= x")
    if instruction.opname == "BINARY_OP"
)


def uses_jax(function: Any) -> bool:
    """Return True if the user's code in `function` refers to JAX or to a library built on it."""
    names = {
        get_module_name(value if isinstance(value, ModuleType | FunctionType) else type(value))
        for value in list_reachable(function)
    }
    has_curves = not names.isdisjoint(("jaxreg", "jaxreg.curves"))
    return has_curves or any(name.partition(".")[0] in _JAX_PACKAGES for name in names)


def may_trace_differently(function: Any) -> bool:
    """Return True if code without JAX could treat a tracer otherwise than a NumPy array.

    That is code that tests types, catches exceptions or operates in place.
    """
    for value in _list_user_functions(function):
        summary = summarize_code(value.__code__)
        if not _TYPE_TESTS.isdisjoint({*summary.global_names, *summary.attribute_names}) or any(
            name == "PUSH_EXC_INFO" or (name == "BINARY_OP" and argument in _IN_PLACE_CODES)
            for name, argument in summary.instructions
        ):
            return not uses_jax(function)
    return False


def uses_trigonometry(function: Any) -> bool:
    return not _collect_names(function).isdisjoint(("cos", "sin", "tan"))


def uses_ode_solver(function: Any) -> bool:
    aliased = {value.__name__ for value in list_reachable(function) if type(value) is FunctionType}
    return not _ODE_SOLVERS.isdisjoint(_collect_names(function) | aliased)


def _collect_names(function: Any) -> set[str]:
    summaries = (summarize_code(value.__code__) for value in _list_user_functions(function))
    return {name for item in summaries for name in (*item.global_names, *item.attribute_names)}


def freeze_bindings(function: Any, copies: dict[int, Any] | None = None) -> Any:
    """Return a copy of `function` that does not see its globals and closure being reassigned.

    The objects that they refer to stay shared, as do variables that the function itself assigns.
    """
    copies = {} if copies is None else copies
    if type(function) is functools.partial:
        inner, *args = (freeze_bindings(item, copies) for item in (function.func, *function.args))
        return functools.partial(inner, *args, **function.keywords)
    if type(function) is MethodType:
        return MethodType(freeze_bindings(function.__func__, copies), function.__self__)
    # One of jaxreg's closures may wrap the user's function.
    if type(function) is not FunctionType or not (
        get_origin(function) == "user"
        or (get_package_name(function) == "jaxreg" and function.__closure__)
    ):
        return function
    if id(function) in copies:
        return copies[id(function)]
    code, summary = function.__code__, summarize_code(function.__code__)
    if any(name == "STORE_GLOBAL" for name, _ in summary.instructions):
        return function
    assigned = {value for name, value in summary.instructions if name == "STORE_DEREF"}
    originals = function.__closure__ or ()
    pairs = zip(code.co_freevars, originals, strict=True)
    cells = tuple(cell if name in assigned else CellType() for name, cell in pairs)
    scope = dict(function.__globals__)
    if not {"eval", "globals"} & set(summary.global_names):  # keep no unrelated data alive
        scope = {k: v for k, v in scope.items() if k in summary.global_names or k[:2] == "__"}
    copy = copies[id(function)] = FunctionType(code, scope, None, function.__defaults__, cells)
    copy.__kwdefaults__, copy.__dict__ = function.__kwdefaults__, function.__dict__
    for name in scope.keys() & summary.global_names:
        scope[name] = freeze_bindings(scope[name], copies)
    for cell, original in zip(cells, originals, strict=True):
        with suppress(ValueError):  # an empty cell
            if cell is not original:
                cell.cell_contents = freeze_bindings(original.cell_contents, copies)
    return copy


def _list_user_functions(root: Any) -> Iterator[FunctionType]:
    functions = (value for value in list_reachable(root) if type(value) is FunctionType)
    return (function for function in functions if get_origin(function) != "library")


def list_reachable(root: Any) -> Iterator[Any]:
    """Yield `root`, and the values of the variables that it and the functions in them read."""
    pending, visited = [root], {}
    while pending:
        if id(value := pending.pop()) in visited:
            continue
        visited[id(value)] = value
        yield value
        if isinstance(value, functools.partial):
            pending += [value.func, *value.args]
        elif type(value) is MethodType:
            pending.append(value.__func__)
        elif type(value) is FunctionType:
            for cell in value.__closure__ or ():
                with suppress(ValueError):  # an empty cell
                    pending.append(cell.cell_contents)
            if get_origin(value) != "library":
                pending += map(value.__globals__.get, summarize_code(value.__code__).global_names)
        elif isinstance(value, tuple | list | dict) and len(value) <= 64:
            pending += value.values() if isinstance(value, dict) else value
        elif callable(value) and not isinstance(value, type):
            pending += [type(value).__call__, *getattr(value, "__dict__", {}).values()]
