"""Finds the quotients that a kernel must not compute from a shared reciprocal.

49 · (1 / 49) is below 1 by a rounding error, which `floor` or a comparison turns into a large one.
"""

from collections.abc import Sequence

import numpy as np

from jaxreg.tracing.jaxprs import Equation
from jaxreg.tracing.lanes.graph import Kind, Node
from jaxreg.tracing.lanes.symbols import Symbol

_INEQUALITIES = {"ge", "gt", "le", "lt"}
_COMPARISONS = _INEQUALITIES | {"eq", "ne"}
_ROUNDINGS = {"ceil", "floor", "rem", "round"}
_SIGN_CHANGES = {"abs", "neg"}
_ARITHMETIC = _SIGN_CHANGES | {"add", "div", "max", "min", "mul", "select_n", "sub"}


def mark_exact_quotients(equation: Equation, inputs: Sequence[Symbol]) -> None:
    """If `equation` is discontinuous, set `is_exact` on the operations that compute `inputs`."""
    name = equation.primitive.name
    is_truncation = name == "convert_element_type" and equation.params["new_dtype"].kind in "iu"
    if name in _ROUNDINGS or is_truncation:
        _mark_operations(_list_row_operations(inputs), _ARITHMETIC)
    elif name in _COMPARISONS and inputs[0] is not inputs[1] and not any(map(_is_limit, inputs)):
        _mark_operations(_list_row_operations(inputs), _SIGN_CHANGES)
    elif name in _INEQUALITIES or name == "sign":  # only a difference's sign depends on rounding
        nodes = _list_row_operations(inputs)
        _mark_operations([node for node in nodes if node.attribute[0].name == "sub"], {"sub"})


def _is_limit(symbol: Symbol) -> bool:
    """Return True for zero or infinity, with which NaN guards compare every factor."""
    return symbol.elements is not None and all(
        node.kind is Kind.CONSTANT and np.isin(node.attribute, (0, np.inf, -np.inf)).all()
        for node in symbol.elements.flat
    )


def _is_row_operation(node: Node) -> bool:
    return node.kind is Kind.OPERATION and bool(node.shape)


def _list_row_operations(inputs: Sequence[Symbol]) -> list[Node]:
    nodes = (node for x in inputs if x.elements is not None for node in x.elements.flat)
    return list(filter(_is_row_operation, nodes))


def _mark_operations(pending: list[Node], traversed: set[str]) -> None:
    """Mark the `pending` nodes, and recursively the operands of the primitives in `traversed`."""
    visited = set[Node]()
    while pending:
        if (node := pending.pop()) not in visited:
            visited.add(node)
            node.is_exact = True
            if node.attribute[0].name in traversed:
                pending += filter(_is_row_operation, node.operands)
