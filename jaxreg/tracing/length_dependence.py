"""Detecting Python control flow that depends on a symbolic number of rows.

A symbolic dimension is unequal to every integer, so `if x.size == 40` takes its else branch without
an error, and leaves nothing in the jaxpr.
"""

import dis
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any

import jax

_TOOL_IDS = (4, 3)  # those that `sys.monitoring` reserves for no kind of tool
_TRUSTED_PACKAGES = {"jax", "jaxlib", "jaxreg", "numpy", "opt_einsum", *sys.stdlib_module_names}
_COMPARISONS = ("__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__")
_OTHER_OPERATORS = ("__hash__", "__add__", "__sub__", "__rsub__", "__mod__", "__floordiv__")
_SHAPE_GETTER = vars(jax.core.Tracer)["shape"].fget.__code__
_LOCK = threading.RLock()
_recordings: dict[int, list[str]] = {}  # by thread


@contextmanager
def record_length_uses(dimension: Any) -> Iterator[list[str]]:
    """Yield a list that receives the name of each function that may branch on `dimension`.

    That is one that compares it, hashes it, computes with it, or catches a shape error.
    """
    with _LOCK:
        if _recordings:  # a nested use, which counts for the enclosing block too
            yield _recordings[threading.get_ident()]
            return
        uses = _recordings[threading.get_ident()] = []
        try:
            with _monitor_operators(type(dimension)) as is_monitored:
                if not is_monitored:
                    uses.append("unknown")
                yield uses
        finally:
            _recordings.clear()


@contextmanager
def _monitor_operators(dimension_type: type) -> Iterator[bool]:
    monitoring, events = sys.monitoring, sys.monitoring.events
    tool_id = next((index for index in _TOOL_IDS if monitoring.get_tool(index) is None), None)
    if tool_id is None:
        yield False
        return
    codes = [getattr(dimension_type, name).__code__ for name in _COMPARISONS + _OTHER_OPERATORS]
    codes.append(_SHAPE_GETTER)
    monitoring.use_tool_id(tool_id, "jaxreg")
    try:
        monitoring.register_callback(tool_id, events.PY_START, _record_operator)
        monitoring.register_callback(tool_id, events.EXCEPTION_HANDLED, _record_exception)
        monitoring.set_events(tool_id, events.EXCEPTION_HANDLED)
        for code in codes:
            monitoring.set_local_events(tool_id, code, events.PY_START)
        yield True
    finally:
        for code in codes:
            monitoring.set_local_events(tool_id, code, events.NO_EVENTS)
        monitoring.set_events(tool_id, events.NO_EVENTS)
        monitoring.free_tool_id(tool_id)


def _record_operator(code: CodeType, offset: int) -> None:
    frame = sys._getframe(1)
    if frame.f_back is None or _is_trusted(frame.f_back):
        return
    if code is _SHAPE_GETTER and frame.f_back.f_lineno not in _find_lookups(frame.f_back.f_code):
        return
    if code.co_name in _COMPARISONS:
        left, right = (frame.f_locals[name] for name in code.co_varnames[:2])
        # A test for empty data, or of two columns' lengths, has one result for all data.
        if type(right) is type(left) or (isinstance(right, int) and right == 0):
            return
    _record_use(frame.f_back)


@lru_cache(maxsize=256)
def _find_lookups(code: CodeType) -> set[int | None]:
    """Return the lines that may look up a whole shape, whose cached hash calls no operator."""
    shape_lines, lookup_lines = set(), set()
    for instruction in dis.get_instructions(code):
        line = instruction.positions and instruction.positions.lineno
        attribute = instruction.opname == "LOAD_ATTR" and instruction.argval
        if attribute == "shape":
            shape_lines.add(line)
        elif attribute == "get" or instruction.opname == "CONTAINS_OP":
            lookup_lines.add(line)
    return shape_lines & lookup_lines


def _record_exception(code: CodeType, offset: int, error: BaseException) -> None:
    frame = sys._getframe(1)
    is_shape_error = isinstance(error, TypeError | ValueError | IndexError)
    if is_shape_error and not _is_trusted(frame):
        _record_use(frame)


def _record_use(frame: FrameType) -> None:
    if (uses := _recordings.get(threading.get_ident())) is not None:
        uses.append(frame.f_code.co_qualname)


def _is_trusted(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] in _TRUSTED_PACKAGES
