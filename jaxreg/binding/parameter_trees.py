"""Splits a pytree of parameters into leaves that are named by path, and rebuilds it from them."""

import copy
import dataclasses
import re
from collections.abc import Collection, Mapping
from numbers import Real
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.core.parameters import ParameterLayout
from jaxreg.errors import InputError

# A node is (kind, metadata, children). Plain tuples let a snapshot compare two structures.
type TreeNode = tuple[str, Any, tuple[TreeNode, ...]]

_INTEGER_ANNOTATION = re.compile(r"\b[iI]nt\b")


def is_tree(value: Any) -> bool:
    """Return True for a container of parameters, and False for what NumPy reads as one array."""
    if type(value) in (list, tuple):
        return any(map(is_tree, value)) or len({np.shape(item) for item in value}) > 1
    if value is None or _is_numeric(value) or isinstance(value, str):
        return False
    is_registered = not jax.tree_util.all_leaves([value])
    return is_registered or isinstance(value, Mapping) or _is_dataclass_instance(value)


def split_tree(
    path: str, value: Any, split_paths: Collection[str] = ()
) -> tuple[TreeNode, dict[str, Any]]:
    """Return the structure and the leaves. Each element of an array in `split_paths` is a leaf."""
    leaves: dict[str, Any] = {}

    def visit(path: str, value: Any, is_leaf: bool = False) -> TreeNode:
        if not (is_leaf or _is_numeric(value)):
            kind, metadata, children = _list_children(value)
            return kind, metadata, tuple(visit(path + key, child) for key, child in children)
        if path in split_paths and (shape := np.shape(value)):
            pairs = zip(list_element_names(path, shape), np.ravel(value), strict=True)
            return "array", shape, tuple(visit(name, element) for name, element in pairs)
        if path in leaves:
            raise InputError(f"Two leaves have the path {path!r}. Rename a key.")
        leaves[path] = value
        return "leaf", path, ()

    return visit(path, value, not is_tree(value)), leaves


def build_tree(node: TreeNode, leaves: Mapping[str, Any]) -> Any:
    """The inverse of `split_tree`. The `leaves` may be traced."""
    kind, metadata, child_nodes = node
    children = [build_tree(child, leaves) for child in child_nodes]
    match kind:
        case "leaf":
            return leaves[metadata]
        case "static":
            return metadata
        case "array":
            is_concrete = all(isinstance(child, Real | np.ndarray) for child in children)
            return (np if is_concrete else jnp).stack(children).reshape(metadata)
        case "dict":
            return dict(zip(metadata, children, strict=True))
        case "sequence":
            return children if metadata == "list" else tuple(children)
        case "dataclass":
            return _build_dataclass(metadata[0], dict(zip(metadata[1], children, strict=True)))
    treedef, constants = metadata
    remaining = iter(children)
    return treedef.unflatten(
        constants[j] if j in constants else next(remaining) for j in range(treedef.num_leaves)
    )


def list_leaf_names(node: TreeNode) -> list[str]:
    kind, metadata, children = node
    return [metadata] if kind == "leaf" else [n for c in children for n in list_leaf_names(c)]


def list_element_names(path: str, shape: tuple[int, ...]) -> tuple[str, ...]:
    return ParameterLayout(((path, shape),)).names


def is_under(name: str, path: str) -> bool:
    """Return True if `name` is `path`, or a leaf or an element below it."""
    return name.startswith(path) and name[len(path) :][:1] in ("", ".", "[")


class ParameterGroup(dict):
    """The parameters whose names share a prefix, as in ``left.centre`` or ``left["centre"]``."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"There is no parameter {name!r}, only: {', '.join(self)}.")
        return self[name]


def group_by_prefix(values: Mapping[str, Any]) -> dict[str, ParameterGroup]:
    """Return a group for each prefix before a dot that is not itself a key of `values`."""
    groups: dict[str, ParameterGroup] = {}
    for name, value in values.items():
        prefix, dot, suffix = name.partition(".")
        if dot and prefix.isidentifier() and prefix not in values:
            groups.setdefault(prefix, ParameterGroup())[suffix] = value
    for group in groups.values():
        group.update(group_by_prefix(group))
    return groups


def _is_numeric(value: Any) -> bool:
    """Return True for a number, an array of numbers, or nested lists of numbers."""
    if type(value) in (list, tuple):
        are_plain = all(_is_numeric(item) and not getattr(item, "ndim", 0) for item in value)
        return bool(value) and are_plain and len({np.shape(item) for item in value}) == 1
    if isinstance(dtype := getattr(value, "dtype", None), np.dtype) and hasattr(value, "shape"):
        return dtype.kind in "iufc" or dtype.name == "bfloat16"
    return isinstance(value, Real | complex) and not isinstance(value, bool)


def _is_dataclass_instance(value: Any) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type)


def _list_children(value: Any) -> tuple[str, Any, list[tuple[str, Any]]]:
    """Return the kind and the metadata of a node, and its children with their path suffixes."""
    is_registered = value is not None and not jax.tree_util.all_leaves([value])
    if isinstance(value, dict) or (isinstance(value, Mapping) and not is_registered):
        # JAX would sort the keys.
        return "dict", tuple(value), [(_format_key(key), value[key]) for key in value]
    if type(value) in (list, tuple):
        return "sequence", type(value).__name__, [(f"[{j}]", v) for j, v in enumerate(value)]
    sizes = _find_integer_fields(value)
    if is_registered:
        pairs, treedef = jax.tree.flatten_with_path(value, lambda child: child is not value)
        keyed = [(_format_key(keys[0]), child) for keys, child in pairs]
        constants = {j: child for j, (key, child) in enumerate(keyed) if key[1:] in sizes}
        children = [pair for j, pair in enumerate(keyed) if j not in constants]
        return "registered", (treedef, constants), children
    if _is_dataclass_instance(value):
        names = tuple(f.name for f in dataclasses.fields(value) if f.init and f.name not in sizes)
        children = [(f".{name}", getattr(value, name)) for name in names]
        return "dataclass", (copy.copy(value), names), children
    return "static", value, []


def _find_integer_fields(value: Any) -> set[str]:
    """Return the fields that are annotated as integers: sizes and indices, not parameters."""
    if _is_dataclass_instance(value):
        annotations = {field.name: field.type for field in dataclasses.fields(value)}
    else:
        annotations = (
            getattr(type(value), "__annotations__", {}) if isinstance(value, tuple) else {}
        )
    texts = {name: str(annotation) for name, annotation in annotations.items()}
    return {
        n for n, text in texts.items() if _INTEGER_ANNOTATION.search(text) and "float" not in text
    }


def _format_key(key: Any) -> str:
    match key:
        case jax.tree_util.GetAttrKey():
            key = key.name
        case jax.tree_util.SequenceKey():
            key = key.idx
        case jax.tree_util.DictKey() | jax.tree_util.FlattenedIndexKey():
            key = key.key
    return f".{key}" if isinstance(key, str) else f"[{key}]"


def _build_dataclass(template: Any, values: Mapping[str, Any]) -> Any:
    """Bypass the constructor, whose checks may reject traced values, unless it derives fields."""
    fields = dataclasses.fields(template)
    attribute_names = {*getattr(template, "__dict__", ()), *(field.name for field in fields)}
    if attribute_names - {field.name for field in fields if field.init}:
        return dataclasses.replace(template, **values)
    instance = copy.copy(template)
    for name, value in values.items():
        object.__setattr__(instance, name, value)
    return instance
