"""Moves the logarithm of a power such as (x / k) ** h out of a solver's loop."""

from jax import lax

from jaxreg.tracing.lanes.graph import Graph, Kind, Node

_COMBINATIONS = {lax.mul_p: lax.add_p, lax.div_p: lax.sub_p}


def split_logarithm(graph: Graph, params: tuple, operand: Node) -> Node | None:
    """Return log|a·b| or log|a / b| as two terms, if one factor has rows and the other has none.

    The term of the rows then depends on the data alone. Any other `operand` gives None.
    """
    if _get_primitive(operand) is not lax.abs_p:
        return None
    factors, product = operand.operands[0].operands, _get_primitive(operand.operands[0])
    if product not in _COMBINATIONS or factors[0].shape == factors[1].shape:
        return None
    sizes = (graph.add_operation(lax.abs_p, (), operand.dtype, factor) for factor in factors)
    terms = (graph.add_operation(lax.log_p, params, operand.dtype, size) for size in sizes)
    return graph.add_operation(_COMBINATIONS[product], (), operand.dtype, *terms)


def _get_primitive(node: Node) -> object:
    return node.attribute[0] if node.kind is Kind.OPERATION else None
