"""Groups the operations of a graph into few kernels, and orders them among its other nodes."""

from bisect import bisect_right, insort
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from jaxreg.tracing.lanes.axes import Shape
from jaxreg.tracing.lanes.graph import Kind, Node

_MAX_REPEATED_OPERATIONS = 24


class Kernel(NamedTuple):
    """Operations on scalars, or operations on row vectors and their sums."""

    shape: Shape  # () or (row_count,)
    nodes: list[Node]
    inputs: list[Node]  # without the constant scalars
    outputs: list[Node]


def schedule_nodes(
    nodes: Sequence[Node], targets: Sequence[Node], max_inputs: float
) -> list[Node | Kernel]:
    """Return the steps that compute `nodes`, which are in the order of their indices."""
    levels, groups = _assign_levels(nodes), defaultdict(list)
    for node in nodes:
        groups[levels[node], _get_loop_shape(node)].append(node)
    steps: list[Node | Kernel] = []
    for (_, shape), group in sorted(groups.items(), key=lambda item: item[0][0]):
        group = _include_operands(group, levels) if shape else group
        steps += group if shape is None else _create_kernels(shape, group, max_inputs)
    exported = set(targets)
    for step in steps:
        exported.update(step.inputs if isinstance(step, Kernel) else step.operands)
    for kernel in (step for step in steps if isinstance(step, Kernel)):
        kernel.outputs.extend(node for node in kernel.nodes if node in exported)
        exported.difference_update(kernel.outputs)
    return steps


def _include_operands(group: list[Node], levels: dict[Node, int]) -> list[Node]:
    """Add the row vectors of earlier kernels if they are cheap. A kernel that stores none of its
    vectors runs about twice as fast."""
    members, pending = set(group), list(group)
    while pending:
        for node in pending.pop().operands:
            if node not in members and node in levels and node.shape and _get_loop_shape(node):
                members.add(node)
                pending.append(node)
    is_cheap = len(members) - len(group) <= _MAX_REPEATED_OPERATIONS
    return sorted(members, key=lambda node: node.index) if is_cheap else group


def _create_kernels(shape: Shape, nodes: list[Node], max_inputs: float) -> list[Kernel]:
    """Return kernels of consecutive `nodes`, still without their outputs."""
    kernels: list[Kernel] = []
    known: set[Node] = set()
    for node in nodes:
        if not kernels or len(kernels[-1].inputs) + len(node.operands) > max_inputs:
            kernels.append(Kernel(shape, [], [], []))
            known = set()
        for operand in node.operands:
            if operand not in known and (operand.shape or operand.kind is not Kind.CONSTANT):
                kernels[-1].inputs.append(operand)
                known.add(operand)
        kernels[-1].nodes.append(node)
        known.add(node)
    return kernels


def _assign_levels(nodes: Sequence[Node]) -> dict[Node, int]:
    """An operation joins the last kernel that precedes its uses, or else starts the earliest."""
    earliest: dict[Node, int] = {}
    for node in nodes:
        bounds = (earliest[x] + _count_gap(x, node) for x in node.operands if x in earliest)
        earliest[node] = max(bounds, default=0)
    latest = dict.fromkeys(nodes, len(nodes))
    kernel_levels: dict[Shape, list[int]] = defaultdict(list)
    levels = {}
    for node in sorted(nodes, key=lambda node: (earliest[node], node.index), reverse=True):
        levels[node] = latest[node]
        if (shape := _get_loop_shape(node)) is not None:
            candidates = kernel_levels[shape]
            if position := bisect_right(candidates, latest[node]):
                levels[node] = candidates[position - 1]
            else:
                levels[node] = earliest[node]
                insort(candidates, earliest[node])
        for operand in filter(latest.__contains__, node.operands):
            latest[operand] = min(latest[operand], levels[node] - _count_gap(operand, node))
    return levels


def _get_loop_shape(node: Node) -> Shape | None:
    """Return the shape of the kernel that can compute `node`, or None if there is none."""
    if node.is_batched and node.kind in (Kind.OPERATION, Kind.SUM):
        return node.operands[0].shape if node.kind is Kind.SUM else node.shape
    return None


def _count_gap(operand: Node, user: Node) -> bool:
    """Return whether `user` must be at a later level than `operand`."""
    return operand.kind is Kind.SUM or _get_loop_shape(operand) != _get_loop_shape(user)
