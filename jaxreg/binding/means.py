"""The two ways to declare a mean, which a model holds before it sees data."""

import copy
import math
import re
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from inspect import Parameter
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from jaxreg.arrays.types import PyTree
from jaxreg.binding.builder import FormulaForm, FunctionForm
from jaxreg.binding.examples import ExampleSource
from jaxreg.binding.mean_function import ColumnTypes, Trace, get_column_types, trace_mean
from jaxreg.binding.option_values import Bounds, check_names, read_dict
from jaxreg.binding.parameter_formulas import (
    ConstantStart,
    bind_designs,
    create_constant_starts,
    flatten_coefficient_options,
    list_formula_variables,
    parse_formulas,
)
from jaxreg.binding.parameter_trees import is_under
from jaxreg.binding.row_evaluation import trace_by_row
from jaxreg.binding.signature import Signature
from jaxreg.core.parameters import ParameterLayout, Shapes
from jaxreg.data.design import Design
from jaxreg.data.formula import Formula
from jaxreg.data.table import Table, require_binary, require_numeric
from jaxreg.errors import InputError
from jaxreg.tracing.snapshot import take_snapshot

StartShapes = Mapping[str, tuple[int, ...]]
type DeclaredMean = FormulaMean | FunctionMean
_FACTOR_CALL = re.compile(r"\b(factor|C|cut)\s*\(")


class ResolvedMean(NamedTuple):
    """What the `bind` method of a mean derives from the types of a table's columns."""

    form: FormulaForm | FunctionForm
    constants: PyTree  # for `form.learn_state`
    shapes: Shapes  # of the parameters
    start: np.ndarray | None  # one row, NaN where to search; None if the problem computes its own
    limits: Bounds | None
    fixed_values: Mapping[str, Any]  # of the arguments that are not estimated
    response_levels: tuple | None
    signature: Signature | None = None  # of a mean function
    constant_starts: Mapping[str, ConstantStart] = {}  # by parameter that has a formula

    @property
    def transforms(self) -> tuple[str | None, ...]:
        """The transform of each element of the parameter vector, or None for the natural scale."""
        by_name = self.signature.transforms if self.signature else {}
        return tuple(by_name.get(n) for n, shape in self.shapes for _ in range(math.prod(shape)))


@dataclass(frozen=True)
class FormulaMean:
    formula: Formula
    needs_dataset_indices: ClassVar[bool] = False  # `bind` takes a `PooledTable`

    @property
    def text(self) -> str:
        return self.formula.text

    @property
    def response_variables(self) -> tuple[str, ...]:
        return self.formula.response_variables

    @property
    def learns_levels(self) -> bool:
        """Whether the design may depend on which values occur in the data."""
        has_factor_call = _FACTOR_CALL.search(self.text)
        return self.formula.has_categorical_response or bool(has_factor_call)

    def list_variables(self, available: Sequence[str], start: Collection[str]) -> tuple[str, ...]:
        """Return the columns to read. A dot stands for those `available`."""
        return self.formula.list_columns(available)

    def name_parameters(self, design: Design) -> tuple[str, ...]:
        """Override if the parameters are not the columns of the `design`."""
        return design.names

    def get_declared_shape(self, name: str) -> tuple[int, ...] | None:
        """Return a parameter's shape, or None if a fit's `start` may set it."""
        return ()

    def adapt_to_start(self, start: Any) -> Self:
        """Return the mean for a fit's `start`, which may declare parameters."""
        return self

    def flatten_start(self, start: Any) -> dict[str, Any]:
        """Return a fit's `start` with an entry for each leaf of a tree."""
        return read_dict("start", start)

    def serialize(self) -> dict[str, Any]:
        """Return the mean's entries of the "options" in `Model.serialize`."""
        return {}

    def get_cache_key(self) -> Hashable | None:
        """Return a key that changes whenever `bind` would, given equal column types, or None."""
        is_plain = type(self) is FormulaMean  # a subclass may read the values
        return self.text if is_plain and not self.learns_levels else None

    def bind(
        self, table: Table, available: Sequence[str], start: StartShapes, binary: bool
    ) -> ResolvedMean:
        """With `binary`, the response may be text with two levels."""
        design = self.formula.bind(table, available)
        if not design.names:
            raise InputError(f"The formula {self.text!r} has no coefficient to estimate.")
        if design.response_levels is not None and not self.formula.has_categorical_response:
            (require_binary if binary else require_numeric)(table, self.response_variables[0])
        check_names("start", start, names := self.name_parameters(design))
        shapes = tuple((name, ()) for name in names)
        zeros = np.zeros((1, len(shapes))) if start else None
        return ResolvedMean(
            FormulaForm(design), None, shapes, zeros, None, {}, design.response_levels
        )


@dataclass(frozen=True)
class FunctionMean:
    """It has the members of `FormulaMean`, where they are documented."""

    signature: Signature
    y: str
    needs_dataset_indices: ClassVar[bool] = False

    def __post_init__(self) -> None:
        if not isinstance(self.y, str):
            raise InputError(
                "y must be the name of a column, or for NLS a list of names. The data go to fit()."
            )
        parse_formulas(self.signature, self.response_variables)

    @cached_property
    def formulas(self) -> dict[str, Formula]:
        return parse_formulas(self.signature, self.response_variables)

    @property
    def learns_levels(self) -> bool:
        return bool(self.signature.formulas)

    @property
    def text(self) -> str:
        name = getattr(self.signature.function, "__name__", "f").replace("<lambda>", "f")
        arguments = [*self.signature.columns, *self.signature.argument_names]
        return f"{self.y} ~ {name}({', '.join(arguments)})"

    @property
    def response_variables(self) -> tuple[str, ...]:
        return (self.y,)

    @property
    def predictors(self) -> tuple[str, ...]:
        return self.signature.columns

    def list_variables(self, available: Sequence[str], start: Collection[str]) -> tuple[str, ...]:
        signature = self.signature
        for argument in signature.arguments:
            if (name := argument.name) not in available:
                continue
            options = (start, signature.start, signature.fixed, signature.formulas)
            has_value = any(name in names for names in (*options, signature.tied_names))
            if not has_value and argument.default is Parameter.empty:
                raise InputError(
                    f"{name!r} is both a column and a parameter of the {signature.noun}. If it is "
                    "a predictor, put it among the first arguments and pass "
                    f"x={[*self.predictors, name]}. If it is a parameter, give it a start value."
                )
        variables = list_formula_variables(self.formulas, self._list_dot_columns(available))
        return (*signature.columns, self.y, *variables)

    def list_numeric_variables(self, available: Sequence[str]) -> set[str]:
        """Return the columns that are read as numbers, and not as labels."""
        columns = self._list_dot_columns(available)
        numeric = (formula.split_variables(columns)[1] for formula in self.formulas.values())
        return {*self.signature.columns, *self.response_variables}.union(*numeric)

    def get_declared_shape(self, name: str) -> tuple[int, ...] | None:
        if self._has_formula(name):
            return ()
        return self.signature.start[name].shape if name in self.signature.start else None

    def adapt_to_start(self, start: Any) -> Self:
        signature = self.signature.adapt_to_start(start)
        return self if signature is self.signature else replace(self, signature=signature)

    def flatten_start(self, start: Any) -> dict[str, Any]:
        return self.signature.flatten_start(start)

    def serialize(self) -> dict[str, Any]:
        return self.signature.serialize()

    def get_cache_key(self) -> Hashable | None:
        return None if self.formulas else take_snapshot(self.signature.roots)

    def bind(
        self, table: Table, available: Sequence[str], start: StartShapes, binary: bool
    ) -> ResolvedMean:
        if not self.formulas:
            return self._bind_function(table, available, start, binary)
        plain_start: Any = copy.copy(start)  # which keeps the values of a `ShapesWithValues`
        for name in start.keys() - self.formulas.keys():
            if self._has_formula(name):
                del plain_start[name]
        plain = self._bind_function(table, available, plain_start, binary)
        assert isinstance(plain.form, FunctionForm)
        signature, columns = self._get_bounded_signature(plain), self._list_dot_columns(available)
        designs = bind_designs(signature, self.formulas, table, columns, plain.shapes)
        check_names("start", start, [*dict(designs.shapes), *self.formulas], signature.noun)
        starts = create_constant_starts(designs, table)
        initial_params, limits = flatten_coefficient_options(signature, designs.shapes, starts)
        constants = {**plain.fixed_values, **signature.coefficient_options["fixed"]}
        bound = plain._replace(form=plain.form.with_designs(designs), shapes=designs.shapes)
        bound = bound._replace(start=initial_params, limits=limits, fixed_values=constants)
        return bound._replace(constant_starts=starts)

    def _get_bounded_signature(self, plain: ResolvedMean) -> Signature:
        """Override to add bounds that the function implies. A parameter that has both a formula
        and bounds must be positive."""
        return self.signature

    def _has_formula(self, name: str) -> bool:
        """Return True for a parameter that has a formula, and for its coefficients."""
        return any(is_under(name, parameter) for parameter in self.signature.formulas)

    def _list_dot_columns(self, available: Sequence[str]) -> list[str]:
        """Return the columns that a dot in a parameter's formula stands for."""
        own = (*self.signature.columns, *self.response_variables)
        return [name for name in available if name not in own]

    def _trace_function(
        self, signature: Signature, shapes: Shapes, types: ColumnTypes, examples: ExampleSource
    ) -> Trace:
        trace = trace_mean(signature, shapes, types, examples.table.row_count, examples)
        if trace[0].rowwise or not self.formulas:
            return trace
        return trace_by_row(signature, shapes, types, examples, self.predictors)

    def _bind_function(
        self, table: Table, available: Sequence[str], start: StartShapes, binary: bool
    ) -> ResolvedMean:
        """Bind the function as if no parameter had a formula."""
        signature, levels = self.signature, table.levels.get(self.y)
        check_names("start", start, signature.free_names, signature.noun)
        for name in signature.columns:
            require_numeric(table, name)
        if levels is not None:
            (require_binary if binary else require_numeric)(table, self.y)
        y_shape = table.columns[self.y].shape
        if self.y not in signature.columns and y_shape[1:] not in ((), (1,), (2,)):
            raise InputError(
                f"The response {self.y!r} has shape {y_shape}, not one value a row. For many data "
                "sets use fit_many."
            )
        shapes, types = signature.list_shapes(start), get_column_types(table, signature.columns)
        examples = ExampleSource(table, start)
        function, constants = self._trace_function(signature, shapes, types, examples)
        form = FunctionForm(function, signature.columns, self.y)
        initial_params = ParameterLayout(shapes).flatten(signature.start)[None]
        bounds, fixed = signature.flatten_bounds(shapes), signature.get_constants(dict(shapes))
        return ResolvedMean(
            form, constants, shapes, initial_params, bounds, fixed, levels, signature
        )
