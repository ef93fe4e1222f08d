"""A short form of the guards by which a derivative takes 0·∞ as zero (`tracing/derivatives.py`).

Their tests of both factors would be a third of a curve's kernel. Plain arithmetic on a finite value
has no other likely source of NaN, so the product alone is tested, and only the last of a chain.
"""

import numpy as np
from jax import lax

from jaxreg.tracing.lanes.axes import ELEMENTWISE
from jaxreg.tracing.lanes.graph import Graph, Kind, Node
from jaxreg.tracing.lanes.moves import MOVES

_PLAIN_EQUATIONS = ELEMENTWISE | MOVES.keys() | {"optimization_barrier"}


class NanGuards:
    def __init__(self, graph: Graph) -> None:
        self._graph, self._products = graph, dict[Node, Node]()  # by guard

    def add_guard(self, product: Node) -> Node | None:
        """Return `product` with zero for NaN, or None if that could hide another function's NaN."""
        graph, factors = self._graph, product.operands
        if product.kind is not Kind.OPERATION or any(map(_is_external, factors)):
            return None
        primitive, params = product.attribute
        left, right = (self._products.get(factor, factor) for factor in factors)
        right = right if primitive is lax.mul_p else factors[1]  # a divisor's zero must stay
        product = graph.add_operation(primitive, params, product.dtype, left, right)
        is_number = graph.add_operation(lax.eq_p, (), np.dtype(bool), product, product)
        zero = graph.add_constant(np.zeros(()))
        guard = graph.add_operation(lax.select_n_p, (), product.dtype, is_number, zero, product)
        self._products[guard] = product
        return guard


def _is_external(node: Node) -> bool:
    """Return True for the result of a special function or a callback, or a part of it."""
    source = node.operands[0] if node.kind is Kind.ELEMENT else node
    if source.kind is not Kind.RESULT or source.operands[0].kind is not Kind.EQUATION:
        return False
    return source.operands[0].attribute.primitive.name not in _PLAIN_EQUATIONS
