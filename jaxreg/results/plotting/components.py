"""The terms of a fitted sum of components, each evaluated as a mean function of its own."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, cast

import numpy as np

from jaxreg.binding.component_sum import ComponentSum
from jaxreg.errors import InputError
from jaxreg.families.links import LINKS
from jaxreg.results.distribution import get_link
from jaxreg.results.interfaces import FitView
from jaxreg.results.predictions.new_rows import NewRows, predict_means


def evaluate_components(fit: FitView, rows: NewRows) -> Mapping[str, np.ndarray]:
    """Bind the model's mean again for each term, so that ties, formulas and groups apply to it."""
    solution, mean = fit._solution, get_component_mean(fit)
    signature, table = cast(Any, solution.spec.mean.signature), solution.table
    shapes = {
        n: tuple(shape) for n, shape in solution.spec.mean.shapes if n in signature.free_names
    }
    values = {}
    for name in signature.function.components:
        selected = replace(signature, function=signature.function.select_component(name))
        bound = replace(mean, signature=selected).bind(table, list(table.columns), shapes, False)
        state = bound.form.learn_state(bound.constants, table.columns, solution.observed.counts, np)
        values[name] = predict_means(replace(rows, form=bound.form, state=state).retrace())
    return values


def get_component_mean(fit: FitView) -> Any:
    """Return the model's declared mean, which must be a sum of components."""
    spec = fit._solution.spec
    if not isinstance(getattr(spec.mean.signature, "function", None), ComponentSum):
        raise InputError("plot.components needs a mean from jr.curves.sum_components.")
    if fit._solution.table.component_count > 1:
        raise InputError("plot.components needs one real response.")
    if (link := get_link(spec.builder)) is not LINKS["identity"]:
        raise InputError(
            f"plot.components needs link='identity'; under link={link.name!r} the components do "
            "not add up to the mean."
        )
    return fit.model.mean
