"""A model bound to the types of its columns, which determine its parameters and its solver."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from jaxreg.binding.builder import FormulaForm, ProblemBuilder
from jaxreg.binding.examples import ShapesWithValues
from jaxreg.binding.mean_function import MeanFunction
from jaxreg.binding.means import DeclaredMean, ResolvedMean, StartShapes
from jaxreg.binding.option_values import Bounds, read_initial_value
from jaxreg.binding.parameter_views import create_layout
from jaxreg.core.parameters import ParameterLayout, Shapes
from jaxreg.data.design import Design
from jaxreg.errors import InputError
from jaxreg.families.family import Family
from jaxreg.families.links import Link
from jaxreg.solvers.first_order import FirstOrderSolver
from jaxreg.solvers.newton import NewtonSolver
from jaxreg.solvers.step_rules import LevenbergMarquardt
from jaxreg.solvers.transforms import encode_transforms, get_domain
from jaxreg.strategies.interface import FitOptions

SOLVERS = ("gauss_newton", "newton", "lbfgs")
# Above these numbers of parameters the default is L-BFGS. A design is dense in any case, and only
# its information matrix reveals aliasing, so it gets the higher limit.
_MAX_DENSE_FUNCTION_SIZE, _MAX_DENSE_DESIGN_SIZE = 1000, 2500


@dataclass(frozen=True)
class ModelSpec:
    """All that is needed to fit tables of one schema. `Model.bind` creates it."""

    mean: ResolvedMean  # the parameters' shapes, their initial values, and the mean's constants
    builder: ProblemBuilder  # from columns to a problem
    fit_options: FitOptions  # the solver, the bounds and the strategy

    @cached_property
    def parameters(self) -> ParameterLayout:
        return create_layout(self.mean.shapes, self.mean.signature)

    @property
    def names(self) -> tuple[str, ...]:
        return self.parameters.names

    @property
    def design(self) -> Design | None:
        """None for a mean function."""
        form = self.builder.form
        return form.design if isinstance(form, FormulaForm) else None

    @property
    def is_linear(self) -> bool:
        """Whether it is least squares on a design, which linear algebra solves exactly."""
        is_standard = self.builder.traits.is_standard_glm
        return is_standard and self.fit_options.least_squares and self.design is not None


def get_derivative_method(spec: ModelSpec) -> str:
    """Return "numerical" if a function of the model is called on the host, or else "automatic"."""
    builder = spec.builder
    records = (vars(record).values() for record in (builder.family, builder.link) if record)
    functions = [value for values in records for value in values]
    functions.append(spec.fit_options)
    is_numerical = any(getattr(item, "has_numerical_derivatives", False) for item in functions)
    return "numerical" if is_numerical else "automatic"


@dataclass(frozen=True)
class InitialValues:
    """The `start` option of a fit: values by name, some with a leading axis of data sets."""

    values: Mapping[str, np.ndarray]
    shapes: StartShapes  # without that axis

    @classmethod
    def read(cls, start: Any, mean: DeclaredMean, labels: Any = None) -> "InitialValues":
        """`labels` is the pandas index of the data sets, if there are many."""
        if start is None:
            return NO_INITIAL_VALUES
        values, shapes, is_batch = {}, ShapesWithValues(), labels is not None
        for name, value in mean.flatten_start(start).items():
            declared = mean.get_declared_shape(name)
            if is_batch and hasattr(value, "iloc") and labels.isin(value.index).all():
                value = value.loc[labels]
            values[name] = array = read_initial_value(f"start[{name!r}]", value)
            is_stacked = is_batch and array.shape[:1] == (len(labels),) and array.shape != declared
            shapes[name] = array.shape[1:] if is_stacked else array.shape
            shapes.start[name] = array[0] if is_stacked and len(array) else array
            if declared not in (None, shapes[name]):
                batch_note = f" and there are {len(labels)} data sets" if is_batch else ""
                raise InputError(
                    f"start[{name!r}] has shape {array.shape}, but the parameter has shape "
                    f"{declared}{batch_note}."
                )
        return cls(values, shapes)

    @classmethod
    def from_flat(cls, params: np.ndarray, shapes: Shapes) -> "InitialValues":
        return cls(ParameterLayout(shapes).unflatten(params), dict(shapes))

    def select_dataset(self, index: int) -> "InitialValues":
        return InitialValues(
            {name: self._select_values(name, index) for name in self.values}, self.shapes
        )

    def flatten(self, mean: ResolvedMean, indices: Sequence[int] | np.ndarray) -> np.ndarray | None:
        """Return initial parameters for the data sets at `indices`, with NaN where to search."""
        if mean.start is None:
            return None
        params = mean.start.repeat(len(indices), axis=0)
        layout = ParameterLayout(mean.shapes)
        converted = [name for name in mean.constant_starts if name in self.values]
        for name in converted:
            params[:, mean.constant_starts[name].find_slice(layout)] = np.nan
        for name, columns in layout.slices.items() if self.values else ():
            if name in self.values:
                size = math.prod(self.shapes[name])
                values = self._select_values(name, indices).reshape(-1, size)
                # A value without the leading axis of groups is that of each group.
                params[:, columns] = np.tile(values, (columns.stop - columns.start) // size)
        for name in converted:
            mean.constant_starts[name].fill(layout, params, self._select_values(name, indices))
        return np.nan_to_num(params) if isinstance(mean.form, FormulaForm) else params

    def _select_values(self, name: str, indices: Any) -> np.ndarray:
        value = self.values[name]
        return value[indices] if value.ndim > len(self.shapes[name]) else value


NO_INITIAL_VALUES = InitialValues({}, {})


def create_fit_options(
    size: int,
    family: Family | None = None,
    link: Link | None = None,
    function: MeanFunction | None = None,
    limits: Bounds | None = None,
    solver: Any = None,
    transforms: Sequence[str | None] = (),
) -> FitOptions:
    """Return the standard options for `size` coefficients. Without `function` there is a design."""
    max_dense_size = _MAX_DENSE_DESIGN_SIZE if function is None else _MAX_DENSE_FUNCTION_SIZE
    is_dense = solver in ("gauss_newton", "newton") or size <= max_dense_size
    optimizer = None
    if solver not in (None, *SOLVERS):
        optimizer = FirstOrderSolver(solver)
    elif solver == "lbfgs" or not is_dense:
        optimizer = FirstOrderSolver()
    lower, upper = limits or (None, None)
    if (codes := encode_transforms(transforms)) is not None:
        lower, upper = np.clip(limits or ([-np.inf], [np.inf]), *get_domain(codes))
    if family and family.auxiliary_count:
        lower = np.append(np.full(size, -np.inf) if lower is None else lower, 0)
        upper = np.append(np.full(size, np.inf) if upper is None else upper, np.inf)
    primary_solver = NewtonSolver()
    if solver == "gauss_newton" or (function is not None and solver != "newton"):
        primary_solver = NewtonSolver(observed=False, step_rule=LevenbergMarquardt())
    options: dict[str, Any] = {"function": function, "lower": lower, "upper": upper}
    options["transforms"] = codes
    if family and link:
        options["least_squares"] = family.is_least_squares(link)
        options["separable"] = not options["least_squares"]
        options["can_reach_edge"] = family.has_edges and not math.isfinite(link.limits[0])
    return FitOptions(size, primary_solver, optimizer, is_dense, **options)
