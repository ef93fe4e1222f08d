"""Detecting the arguments in which a traced function is linear.

Each value has a degree: 0 for constant, 1 for linear, and 2 for anything else. The degree is kept
for each element while an array of parameters is sliced, and as one number afterwards.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxreg.tracing.functions import TracedFunction
from jaxreg.tracing.jaxprs import HOST_CALLBACK, JIT, Equation, evaluate

_ADDITIVE = frozenset(
    "add add_any broadcast_in_dim complex concatenate conj copy cumsum dynamic_slice gather imag "
    "neg pad real reduce_sum reshape rev select_n slice split squeeze stack sub transpose "
    "unstack".split()
)
_MULTIPLICATIVE = frozenset({"mul", "dot_general", "conv_general_dilated"})


def is_linear(traced: TracedFunction, masks: Sequence[np.ndarray]) -> bool:
    """Return True if the outputs are jointly linear in the elements that `masks` select.

    There is one mask, of the argument's shape, for each of the trailing arguments.
    """
    degrees = [0] * (len(traced.input_types) - len(masks)) + [mask.astype(int) for mask in masks]
    outputs = evaluate(traced.jaxpr, degrees, _propagate_degree, lambda _: 0, JIT)
    return max(int(np.max(output)) for output in outputs) == 1


def _propagate_degree(equation: Equation, inputs: list[Any]) -> list[Any]:
    name, params = equation.primitive.name, equation.params
    if name == HOST_CALLBACK:
        pairs = zip(inputs, params["host"].linear_masks, strict=True)
        degrees = [np.max(np.ravel(degree) * (2 - mask.ravel())) for degree, mask in pairs]
        return [min(int(max(degrees)), 2)]
    if inputs and np.ndim(inputs[0]):
        if name == "broadcast_in_dim" and np.size(inputs[0]) == equation.outvars[0].aval.size:
            return [np.reshape(inputs[0], params["shape"])]
        if name == "slice":
            strides = params["strides"] or [1] * inputs[0].ndim
            window = tuple(map(slice, params["start_indices"], params["limit_indices"], strides))
            return [inputs[0][window]]
        if name == "squeeze":
            return [np.squeeze(inputs[0], params["dimensions"])]
        if name == "unstack":
            return list(np.moveaxis(inputs[0], params["axis"], 0))
    degrees = [int(np.max(operand, initial=0)) for operand in inputs] or [0]
    is_exact_cast = name == "convert_element_type" and params["new_dtype"] in (float, complex)
    if name in _ADDITIVE or is_exact_cast:
        result = max(degrees)
    elif name in _MULTIPLICATIVE:
        result = sum(degrees)
    elif name == "div":
        result = degrees[0] + 2 * degrees[1]
    elif name == "polynomial":
        result = 2 * degrees[0] + max(degrees[1:])
    else:
        result = 2 * max(degrees)
    return [min(result, 2)] * len(equation.outvars)
