"""The option `formulas`: parsing it, and binding it to a table."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from jaxreg.binding.option_values import (
    Bounds,
    check_names,
    read_constant,
    read_initial_value,
    read_interval,
)
from jaxreg.binding.parameter_designs import ParameterDesign, ParameterDesigns
from jaxreg.binding.signature import Signature
from jaxreg.core.parameters import ParameterLayout, Shapes
from jaxreg.data.formula import Formula
from jaxreg.data.table import Table
from jaxreg.errors import InputError
from jaxreg.regression.coefficients import ParameterLink, compute_design_gram, fill_coefficients

_RESPONSE = "_linear_predictor"  # a placeholder, since the parser requires a response


class ConstantStart(NamedTuple):
    """Converts a start value of a parameter to start values of its coefficients."""

    names: tuple[str, ...]
    link: ParameterLink
    gram: np.ndarray

    def find_slice(self, layout: ParameterLayout) -> slice:
        return slice(layout.slices[self.names[0]].start, layout.slices[self.names[-1]].stop)

    def fill(self, layout: ParameterLayout, params: np.ndarray, value: np.ndarray) -> None:
        """Replace NaN coefficients in place, rounded so that they can identify a stored study."""
        coefficients = params[:, self.find_slice(layout)]
        filled = fill_coefficients(coefficients, self.link.transform_start(value), self.gram)
        coefficients[:] = np.where(np.isnan(coefficients), filled.astype(np.float32), coefficients)


def parse_formulas(signature: Signature, responses: Collection[str]) -> dict[str, Formula]:
    """Return the formulas by parameter. Each is a right-hand side, with or without the tilde."""
    formulas = {}
    for name, text in signature.formulas.items():
        with _prefix_formula_errors(name):
            if "~" in (terms := text.strip().removeprefix("~")) or not terms.strip():
                raise InputError(f"give only the terms, such as 'sex + age' or '1', not {text!r}.")
            if np.ndim(signature.start.get(name, 0)):
                raise InputError("the parameter must be a single number in each row, not an array.")
            formulas[name] = Formula(f"{_RESPONSE} ~ {terms}")
            for column in set(formulas[name].list_columns(())) & set(responses):
                raise InputError(f"the response {column!r} cannot be a predictor.")
    return formulas


def list_formula_variables(formulas: Mapping[str, Formula], available: Sequence[str]) -> list[str]:
    """Return the columns that the `formulas` read. A dot stands for those `available`."""
    names = (name for formula in formulas.values() for name in formula.list_columns(available))
    return [name for name in dict.fromkeys(names) if name != _RESPONSE]


def bind_designs(
    signature: Signature,
    formulas: Mapping[str, Formula],
    table: Table,
    available: Sequence[str],
    shapes: Shapes,
) -> ParameterDesigns:
    """Return the designs for a function with the parameters `shapes`."""
    placeholder = np.broadcast_to(0.0, table.row_count)
    table = replace(table, columns=table.columns | {_RESPONSE: placeholder})
    known, slices = signature.coefficient_options["fixed"], ParameterLayout(shapes).slices
    designs, expanded_shapes = [], []
    for name, shape in shapes:
        if name not in formulas:
            expanded_shapes.append((name, shape))
            continue
        link = ParameterLink(slices[name].start, signature.transforms.get(name))
        link = link._replace(is_positive=name in signature.bounds and not link.transform)
        with _prefix_formula_errors(name):
            text = formulas[name].text.partition("~")[2].strip()
            entry = ParameterDesign(name, text, formulas[name].bind(table, available), link, ())
            names = enumerate(entry.column_names)
            fixed = tuple((j, float(read_constant(n, known[n]))) for j, n in names if n in known)
            designs.append(entry := replace(entry, fixed=fixed))
            if entry.design.smooths:
                raise InputError("a smooth needs jr.GAM. Use bs(x, df=5).")
            if not entry.names:
                raise InputError("there is no coefficient to estimate.")
        expanded_shapes += [(coefficient, ()) for coefficient in entry.names]
    all_names = [name for entry in designs for name in entry.column_names]
    for option, values in signature.coefficient_options.items():
        check_names(option, values, all_names, "formulas")
    return ParameterDesigns(tuple(designs), tuple(expanded_shapes), signature.columns)


def create_constant_starts(designs: ParameterDesigns, table: Table) -> dict[str, ConstantStart]:
    """Return the conversion for each parameter, from evenly spaced rows of `table`."""
    columns = designs.sample_rows(table)
    matrices = designs.compute_matrices(columns, designs.learn_state(None, columns, None, np), np)
    starts = {}
    for entry, matrix in zip(designs, matrices, strict=True):
        gram = compute_design_gram(matrix, np.isfinite(matrix).all(axis=1).astype(float), np)
        starts[entry.parameter] = ConstantStart(entry.names, entry.link, gram)
    return starts


def flatten_coefficient_options(
    signature: Signature, shapes: Shapes, starts: Mapping[str, ConstantStart]
) -> tuple[Any, Bounds | None]:
    """Return the vectors of start values and bounds, with those of coefficients included."""
    layout, options = ParameterLayout(shapes), signature.coefficient_options
    start = {
        name: read_initial_value(f"start[{name!r}]", v) for name, v in options["start"].items()
    }
    bounds = {name: read_interval(name, pair) for name, pair in options["bounds"].items()}
    for name, value in start.items():
        if value.ndim:
            raise InputError(f"start[{name!r}] must be one number, not of shape {value.shape}.")
    start, bounds = {**signature.start, **start}, {**signature.bounds, **bounds}
    bounds = {name: pair for name, pair in bounds.items() if name not in signature.formulas}
    fixed = {**signature.fixed, **options["fixed"]}
    limits = replace(signature, start=start, bounds=bounds, fixed=fixed).flatten_bounds(shapes)
    params = layout.flatten(start)[None]
    for name in starts.keys() & start.keys():
        starts[name].fill(layout, params, start[name])
    return params, limits


@contextmanager
def _prefix_formula_errors(name: str) -> Iterator[None]:
    """Name the parameter in any `InputError`, also in place of the placeholder response."""
    try:
        yield
    except InputError as error:
        raise InputError(f"In formulas[{name!r}]: {str(error).replace(_RESPONSE, name)}") from None
