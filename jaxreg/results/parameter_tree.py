"""The estimates in the structure of `start`, and the tied parameters with their uncertainty."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from jaxreg.binding.parameter_views import DeclaredLayout
from jaxreg.core.parameters import ParameterLayout
from jaxreg.report.types import DataFrame
from jaxreg.results.analysis.hypotheses import apply_delta_method
from jaxreg.results.quantities import trace_quantity
from jaxreg.results.uncertainty import Uncertainty


def build_param_tree(layout: ParameterLayout, params: np.ndarray) -> dict[str, Any]:
    """Return a copy of `params` as a tree. Its leading axes become those of every estimate."""
    leaves = _split_vector(layout, params.copy())
    if not isinstance(layout, DeclaredLayout):
        return leaves
    if layout.has_tied_leaves and layout.constant_tie_names:
        select, shapes = _select_ties(layout)
        values = trace_quantity(select, layout)[0].evaluate(params)
        leaves |= _split_vector(ParameterLayout(tuple(shapes.items())), values)
    return layout.assemble_tree(leaves)


def tabulate_ties(uncertainty: Uncertainty) -> DataFrame | None:
    """Return the columns of `Fit.delta` for the tied parameters, or None if there are none."""
    layout = uncertainty.solution.spec.parameters
    if not (isinstance(layout, DeclaredLayout) and layout.constant_tie_names):
        return None
    select, shapes = _select_ties(layout)
    table = apply_delta_method(uncertainty, select, 0.95, 0, "two-sided")
    labelled = tuple((name, layout.label_shape(name, shape)) for name, shape in shapes.items())
    return table.set_axis(ParameterLayout(labelled).names)


def describe_ties(layout: ParameterLayout) -> list[str]:
    """Return the line that names the tied parameters that `tabulate_ties` cannot list."""
    if not (isinstance(layout, DeclaredLayout) and layout.row_dependent_names):
        return []
    return [f"Tied, with a value for each row: {', '.join(sorted(layout.row_dependent_names))}"]


def _select_ties(layout: DeclaredLayout) -> tuple[Callable, dict[str, tuple[int, ...]]]:
    """Return a function for `trace_quantity`, and a dict that tracing fills with its shapes."""
    shapes: dict[str, tuple[int, ...]] = {}

    def select(all_params: Mapping[str, Any]) -> dict[str, Any]:
        values = {name: all_params[name] for name in layout.constant_tie_names}
        shapes.update({name: np.shape(value) for name, value in values.items()})
        return values

    return select, shapes


def _split_vector(layout: ParameterLayout, vector: np.ndarray) -> dict[str, Any]:
    leading, slices = vector.shape[:-1], layout.slices
    return {n: vector[..., slices[n]].reshape((*leading, *shape))[()] for n, shape in layout.shapes}
