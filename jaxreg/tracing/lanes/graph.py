"""The operations of one lane as a graph without duplicates."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np
from jax import lax

from jaxreg.tracing.lanes.axes import Shape


class Kind(Enum):
    """What a node computes. The comments describe its `attribute`."""

    CONSTANT = auto()  # a NumPy array
    ARGUMENT = auto()  # None; an input of the graph, or a value that a loop carries
    OPERATION = auto()  # an elementwise primitive and its parameters, on scalars and row vectors
    SUM = auto()  # None; the sum of a row vector
    ELEMENT = auto()  # an index, which has None at the row axis
    STACK = auto()  # the row axis or None; the operands are the array's elements
    EQUATION = auto()  # any equation, on whole arrays
    LOOP = auto()  # a `LoopBody`; the operands are the initial values, then those that it captures
    RESULT = auto()  # the index of a result of an equation or a loop


@dataclass(eq=False, slots=True)
class Node:
    kind: Kind
    attribute: Any
    operands: tuple["Node", ...]
    shape: Shape  # in one lane
    dtype: Any
    is_batched: bool  # it differs between lanes
    depth: int  # the number of loops in which it must be computed
    index: int  # greater than those of its operands
    is_exact: bool = False  # a discontinuous function reads it, so it must be rounded correctly


class LoopBody(NamedTuple):
    arguments: tuple[Node, ...]
    results: tuple[Node, ...]  # the next value of each argument
    condition: Node | int  # on the arguments; or the number of iterations
    depth: int
    is_small: bool  # it has no row vectors and no loops


class TooManyOperationsError(Exception):
    """The graph has exceeded its `max_operations`."""


class Graph:
    """Creates nodes. One that depends on nothing that a loop changes is placed before the loop."""

    def __init__(self, max_operations: float) -> None:
        self.nodes: list[Node] = []
        self._remaining_operations = max_operations
        self._existing: dict[Any, Node] = {}

    def add_argument(self, shape: Shape, dtype: Any, is_batched: bool, depth: int) -> Node:
        return self._append(Kind.ARGUMENT, None, (), shape, dtype, is_batched, depth)

    def add_constant(self, value: np.ndarray) -> Node:
        key = (value.dtype, value.shape, value.tobytes())
        if key not in self._existing:
            fields = (Kind.CONSTANT, value, (), value.shape, value.dtype)
            self._existing[key] = self._append(*fields, False, 0)
        return self._existing[key]

    def add_node(
        self,
        kind: Kind,
        attribute: Any,
        operands: Iterable[Node],
        shape: Shape,
        dtype: Any,
        is_batched: bool | None = None,
        identity: Any = None,
    ) -> Node:
        """Return the node, which is batched by default if an operand is. `identity` stands for
        an `attribute` that does not compare by value."""
        operands = tuple(operands)
        key = (kind, attribute if identity is None else identity, operands, shape)
        if key not in self._existing:
            if is_batched is None:
                is_batched = any(node.is_batched for node in operands)
            depth = max((node.depth for node in operands), default=0)
            fields = (kind, attribute, operands, shape, dtype)
            self._existing[key] = self._append(*fields, is_batched, depth)
        return self._existing[key]

    def add_operation(self, primitive: Any, params: tuple, dtype: Any, *operands: Node) -> Node:
        """Return an elementwise operation, or the operand that is known to be its result."""
        known = [node for node in operands if node.kind is Kind.CONSTANT and not node.shape]
        if primitive is lax.select_n_p and known and known[0] is operands[0]:
            return operands[1 + int(known[0].attribute)]
        if primitive is lax.select_n_p and len(set(operands[1:])) == 1:
            return operands[1]
        if primitive in (lax.and_p, lax.or_p) and known and dtype == np.bool_:
            is_decisive = bool(known[0].attribute) == (primitive is lax.or_p)
            return known[0] if is_decisive else operands[operands[0] is known[0]]
        if primitive in (lax.add_p, lax.mul_p):  # so that a symmetric matrix shares its entries
            operands = tuple(sorted(operands, key=lambda node: node.index))
        shape = max(node.shape for node in operands)
        return self.add_node(Kind.OPERATION, (primitive, params), operands, shape, dtype)

    def _append(self, *fields: Any) -> Node:
        self._remaining_operations -= fields[0] is Kind.OPERATION
        if self._remaining_operations < 0:
            raise TooManyOperationsError
        self.nodes.append(Node(*fields, len(self.nodes)))  # type: ignore[call-arg]
        return self.nodes[-1]


def collect_nodes(targets: Iterable[Node], depth: int) -> tuple[list[Node], list[Node]]:
    """Return the nodes at `depth` that `targets` need, and the outer nodes that they read."""
    found, pending = set(), list(targets)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += node.operands if node.depth == depth else ()
    nodes = sorted(found, key=lambda node: node.index)
    return [n for n in nodes if n.depth == depth], [n for n in nodes if n.depth < depth]
