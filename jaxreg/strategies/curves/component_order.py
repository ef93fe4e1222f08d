"""Labelling the like components of a sum: by the user's start, and otherwise in ascending order."""

from functools import cache
from itertools import combinations
from typing import Any

import numpy as np

from jaxreg.arrays import xp
from jaxreg.arrays.types import Array
from jaxreg.core.problem import Problem
from jaxreg.regression.components import Component, ComponentLayout
from jaxreg.strategies.curves.problems import get_curve

_ORDER_WEIGHT = 1e-9  # so that any preference of a start decides first


@cache
def list_swaps(layout: ComponentLayout) -> np.ndarray:
    """Return, for each pair of like components, the permutation of their common parameters."""
    orders = []
    for group in _list_groups(layout):
        for first, second in combinations(map(Component.map_names, group), 2):
            orders.append(order := np.arange(layout.size))
            for name in first.keys() & second.keys():
                order[[first[name], second[name]]] = second[name], first[name]
    return np.array(orders, int).reshape(-1, layout.size)


def find_improving_swaps(layout: ComponentLayout, point: Array, start: Array, xp: Any) -> tuple:
    """Return the images of `point` under `list_swaps`, and by how much each is better labelled.

    `point` and `start` may have leading axes. `xp` is NumPy or the array namespace.
    """
    images = point[..., list_swaps(layout)]
    point, start = point[..., None, :], start[..., None, :]
    gains = xp.zeros(images.shape[:-1])
    for group in _list_groups(layout):
        key_name = _find_key_name(group)
        index_maps = [component.map_names() for component in group]
        roles = {name: role for c in group for name, role in zip(c.names, c.roles, strict=True)}
        for name, role in roles.items():
            indices = np.array([index_map[name] for index_map in index_maps if name in index_map])
            old, new, reference = (values[..., indices] for values in (point, images, start))
            if role.kind == "location":
                scale = _measure_scale(group, point, old, xp)
                old_costs, new_costs = (((v - reference) / scale) ** 2 for v in (old, new))
            else:
                # One amplitude alone is more often a placeholder than a label.
                is_comparable = xp.sum(xp.isfinite(reference), axis=-1, keepdims=True) > 1
                is_comparable = is_comparable | (role.kind not in ("amplitude", "linear"))
                old_costs, new_costs = (
                    (v * reference < 0) + 0.1 * is_comparable * xp.log(xp.abs(v / reference)) ** 2
                    for v in (old, new)
                )
            changes = old_costs - new_costs
            change = xp.sum(xp.where(xp.isfinite(changes), changes, 0), axis=-1)
            gains = gains + xp.where(xp.abs(change) > 1e-7, change, 0)
            if name == key_name:
                gains = gains + _ORDER_WEIGHT * (_count_inversions(old) - _count_inversions(new))
    return images, gains


def order_components(layout: ComponentLayout, problem: Problem, arguments: tuple) -> Array:
    """Swap like components while that improves the labels and keeps the curve and the bounds."""
    point, start, bounds = arguments
    if not len(list_swaps(layout)):
        return point
    curve, is_counted = get_curve(problem), problem.dataset.counts > 0

    def evaluate_curve(params: Array) -> Array:
        return xp.where(is_counted, curve.evaluate(params).T, 0)

    means = evaluate_curve(point)

    def apply_best_swap(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        point, _, swap_count = carry
        images, gains = find_improving_swaps(layout, point, start, xp)
        errors = xp.vmap(lambda image: xp.abs(evaluate_curve(image) - means).max())(images)
        is_valid = errors <= 1e-11 * xp.abs(means).max()
        gains = xp.where(is_valid & xp.all(bounds.clip(images) == images, axis=1), gains, 0)
        is_better = gains.max() > 0
        return xp.where(is_better, images[gains.argmax()], point), is_better, swap_count + 1

    max_count = 3 * len(layout.components)
    initial = (point, True, 0)
    return xp.while_loop(lambda c: c[1] & (c[2] < max_count), apply_best_swap, initial)[0]


@cache
def _list_groups(layout: ComponentLayout) -> list[list[Component]]:
    groups: dict[int, list[Component]] = {}
    for component in layout.components:
        groups.setdefault(component.function_id, []).append(component)
    return [group for group in groups.values() if len(group) > 1]


def _find_key_name(group: list[Component]) -> str | None:
    """Return the parameter that orders a group: its location, or else its first nonlinear one."""
    pairs = [pair for c in group for pair in zip(c.names, c.roles, strict=True)]
    nonlinear = [name for name, role in pairs if role.kind not in ("amplitude", "linear")]
    return next(iter([name for name, role in pairs if role.kind == "location"] + nonlinear), None)


def _measure_scale(group: list[Component], point: Array, locations: Array, xp: Any) -> Array:
    """Return the distance at which a location differs as much as a width by a factor of 24."""
    widths = [
        xp.abs(point[..., index, None] / role.factor) ** (1 / role.power)
        for component in group
        for index, role in zip(component.indices, component.roles, strict=True)
        if role.kind == "width"
    ]
    if widths:
        return xp.concatenate(widths, -1).mean(axis=-1)[..., None]
    return (locations.max(axis=-1, keepdims=True) - locations.min(axis=-1, keepdims=True)) / 4


def _count_inversions(values: Array) -> Array:
    first, second = np.triu_indices(values.shape[-1], 1)
    return (values[..., first] > values[..., second]).sum(axis=-1)
