"""An array of one lane, as a node for the whole of it, as a node for each element, or as both."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxreg.tracing.lanes.axes import Shape
from jaxreg.tracing.lanes.graph import Graph, Kind, Node

MAX_UNROLLED_LENGTH = 16  # a longer axis counts as rows, which stay in vectors
# In one array. Matrix products serve wider ones better on a CPU; a GPU saves their launches.
MAX_CPU_ROW_VECTORS, MAX_GPU_ROW_VECTORS = 8, 64
_MAX_FEW_ROWS = 128  # with more, a GPU too is better served by matrix products
_DTYPES = tuple(map(np.dtype, ("float64", "int64", "int32", "uint64", "uint32", "bool")))


@dataclass(eq=False, slots=True)
class Symbol:
    shape: Shape
    dtype: Any
    is_batched: bool
    whole: Node | None = None  # computed without splitting any array
    elements: np.ndarray | None = None  # of nodes, with length 1 at the row axis
    cost: int = 0  # the operations in `whole` that `elements` repeat

    @classmethod
    def from_node(cls, node: Node) -> "Symbol":
        return cls(node.shape, node.dtype, node.is_batched, node)

    @property
    def constant(self) -> np.ndarray | None:
        return self.whole.attribute if self.whole and self.whole.kind is Kind.CONSTANT else None


def find_row_axis(shape: Shape) -> int | None:
    return next((j for j, length in enumerate(shape) if length > MAX_UNROLLED_LENGTH), None)


def get_element_shape(shape: Shape) -> Shape:
    """Return the shape of `Symbol.elements`."""
    return tuple(1 if length > MAX_UNROLLED_LENGTH else length for length in shape)


def can_split(array: Any, max_elements: int, max_vectors: int = MAX_CPU_ROW_VECTORS) -> bool:
    """Return True if a symbol or an abstract value consists of few scalars or row vectors."""
    row_axis_count = sum(length > MAX_UNROLLED_LENGTH for length in array.shape)
    if find_row_axis(array.shape) is not None and max(array.shape) > _MAX_FEW_ROWS:
        max_vectors = MAX_CPU_ROW_VECTORS
    limit = min(max_elements, max_vectors) if row_axis_count else max_elements
    is_small = row_axis_count <= 1 and 0 < math.prod(get_element_shape(array.shape)) <= limit
    return is_small and isinstance(array.dtype, np.dtype) and array.dtype in _DTYPES


def create_node_array(nodes: Any, shape: Shape) -> np.ndarray:
    """Return the `elements` of an array of `shape`, given its nodes in row-major order."""
    return np.array(list(nodes), object).reshape(get_element_shape(shape))


def split_symbol(graph: Graph, symbol: Symbol) -> np.ndarray:
    """Return the node of each element."""
    if symbol.elements is None:
        indices = np.ndindex(get_element_shape(symbol.shape))
        nodes = (_add_element(graph, join_symbol(graph, symbol), index) for index in indices)
        symbol.elements = create_node_array(nodes, symbol.shape)
    return symbol.elements


def join_symbol(graph: Graph, symbol: Symbol) -> Node:
    """Return the node of the whole array."""
    if symbol.whole is not None:
        return symbol.whole
    nodes = list(split_symbol(graph, symbol).flat)
    if len(nodes) == 1 and nodes[0].shape == symbol.shape:
        return nodes[0]
    return graph.add_node(
        Kind.STACK, find_row_axis(symbol.shape), nodes, symbol.shape, symbol.dtype
    )


def _add_element(graph: Graph, array: Node, index: tuple[int, ...]) -> Node:
    axis = find_row_axis(array.shape)
    shape = () if axis is None else (array.shape[axis],)
    if shape == array.shape:
        return array
    key = tuple(None if j == axis else position for j, position in enumerate(index))
    if array.kind is Kind.CONSTANT:
        return graph.add_constant(array.attribute[(*to_slices(key), ...)])
    return graph.add_node(Kind.ELEMENT, key, [array], shape, array.dtype)


def to_slices(index: tuple[int | None, ...]) -> tuple[int | slice, ...]:
    """Return the index of a `Kind.ELEMENT` as NumPy takes it."""
    return tuple(slice(None) if position is None else position for position in index)
