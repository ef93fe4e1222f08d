"""The parameters as the user declared them: as trees, and with the tied ones."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.arrays.types import Array
from jaxreg.binding.parameter_trees import build_tree, group_by_prefix, list_leaf_names
from jaxreg.binding.signature import Signature
from jaxreg.binding.ties import Tie, find_dependent_ties
from jaxreg.core.parameters import LabelledShape, ParameterLayout, Shapes


@dataclass(frozen=True)
class DeclaredLayout(ParameterLayout):
    """The layout of a function that has trees, ties, formulas or dotted names."""

    signature: Signature = field(compare=False)

    @cached_property
    def row_dependent_names(self) -> set[str]:
        """The tied parameters that depend on a formula, and so have no single value."""
        return find_dependent_ties(self.signature.ties, self.signature.formulas)

    @cached_property
    def constant_tie_names(self) -> list[str]:
        """The other tied parameters, in the order of the function's arguments."""
        names = {*self.signature.tied_names} - self.row_dependent_names
        return [name for name, _ in self.signature.arguments if name in names]

    @property
    def has_tied_leaves(self) -> bool:
        leaves = (leaf for node in self.signature.trees.values() for leaf in list_leaf_names(node))
        return not set(self.signature.tied_names).isdisjoint(leaves)

    def label_shape(self, name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Return the `shape` of a tied parameter, labelled if it has a value for each group."""
        if name not in find_dependent_ties(self.signature.ties, self._grouped_shapes):
            return shape
        labels = next(iter(self._grouped_shapes.values())).labels
        return LabelledShape.from_labels(labels, shape[1:])

    def assemble_tree(self, leaves: Mapping[str, Any]) -> dict[str, Any]:
        """Return the estimated arguments by name, given the free leaves and any tied ones."""
        signature, values = self.signature, self._add_constants(leaves)
        for name in signature.formulas:
            keys = (key for key in self.slices if key.startswith(f"{name}."))
            values[name] = {key[len(name) + 1 :]: values[key] for key in keys}
        values |= {name: build_tree(node, values) for name, node in signature.trees.items()}
        estimated = {*self.slices, *signature.formulas, *signature.trees}
        return {name: values[name] for name in signature.argument_names if name in estimated}

    def expand(self, vector: Array) -> tuple[dict[str, Any], dict[str, Any]]:
        leaves = self.unflatten(vector)
        leaves |= self._compute_ties(leaves)
        return self.assemble_tree(leaves), group_by_prefix(leaves) | leaves

    @cached_property
    def _grouped_shapes(self) -> dict[str, LabelledShape]:
        return {name: shape for name, shape in self.shapes if isinstance(shape, LabelledShape)}

    def _add_constants(self, leaves: Mapping[str, Any]) -> dict[str, Any]:
        undefined = dict.fromkeys([*self.signature.formulas, *self.signature.tied_names], np.nan)
        return self.signature.get_constants(leaves) | undefined | dict(leaves)

    def _compute_ties(self, leaves: Mapping[str, Array]) -> dict[str, Array]:
        values, grouped = self._add_constants(leaves), list(self._grouped_shapes)
        for tie in (tie for tie in self.signature.ties if tie.name in self.constant_tie_names):
            evaluate = partial(self._evaluate_tie, tie, values)
            if set(tie.dependencies).isdisjoint(grouped):
                values[tie.name] = evaluate({})
            else:
                values[tie.name] = jax.vmap(evaluate)({name: values[name] for name in grouped})
                grouped.append(tie.name)
        return {name: values[name] for name in self.constant_tie_names}

    def _evaluate_tie(self, tie: Tie, values: Mapping[str, Any], group: Mapping[str, Any]) -> Array:
        return jnp.asarray(tie.evaluate({**values, **group}, self.signature.trees), float)


def create_layout(shapes: Shapes, signature: Signature | None) -> ParameterLayout:
    """Return the plain layout unless the `signature` gives the parameters more structure."""
    if signature and (signature.trees or signature.ties or any("." in n for n, _ in shapes)):
        return DeclaredLayout(shapes, signature)
    return ParameterLayout(shapes)
