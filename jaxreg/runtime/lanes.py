"""`vmap_lanes`, and compiling its result, for the device of this thread."""

from collections.abc import Callable
from typing import Any

import jax

from jaxreg.arrays import xp
from jaxreg.arrays.types import PyTree, Scalar
from jaxreg.runtime.compiler import Executable, compile_function
from jaxreg.runtime.hardware import is_on_accelerator
from jaxreg.tracing.lanes.axes import LANE_AXIS
from jaxreg.tracing.lanes.execution import MIN_VECTOR_WIDTH
from jaxreg.tracing.lanes.mapping import CPU_COMPILER_OPTIONS, vmap_lanes

_MIN_ACCELERATOR_WIDTH = 2048


def map_lanes(function: Callable[..., Any], width: int, batched: PyTree, shared: PyTree) -> PyTree:
    return vmap_lanes(function, width, batched, shared, not is_on_accelerator())


def is_in_wide_tile() -> bool:
    """Return True while `map_lanes` traces a tile whose lanes alone fill the device."""
    return _get_lane_count() >= (
        _MIN_ACCELERATOR_WIDTH if is_on_accelerator() else MIN_VECTOR_WIDTH
    )


def is_any_lane_set(flag: Scalar) -> Scalar:
    """Return `flag`, or in a tile whether any lane's is set. A loop on that result is fused."""
    return jax.lax.psum(xp.asarray(flag, int), LANE_AXIS) > 0 if _get_lane_count() else flag


def _get_lane_count() -> int:
    try:
        return 0 if xp.targets_numpy() else jax.lax.axis_size(LANE_AXIS)
    except NameError:  # the axis is unbound
        return 0


def compile_lanes(function: Callable[..., Any], *arguments: PyTree) -> Executable:
    """Compile a `function` that calls `map_lanes`."""
    options = None if is_on_accelerator() else CPU_COMPILER_OPTIONS
    return compile_function(function, *arguments, options=options)
