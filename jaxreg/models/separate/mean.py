"""A mean function with separate parameters: its declaration, its form and its problem builder."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property, partial
from types import ModuleType
from typing import Any, ClassVar, cast

import numpy as np

from jaxreg.arrays.types import Array, PyTree
from jaxreg.binding.builder import Columns, FunctionForm, ProblemBuilder
from jaxreg.binding.means import FunctionMean, ResolvedMean, StartShapes
from jaxreg.binding.option_values import check_names
from jaxreg.binding.parameter_trees import is_under
from jaxreg.binding.solution import Solution
from jaxreg.core.parameters import LabelledShape, ParameterLayout, Shapes
from jaxreg.data.table import Table, check_exact_labels
from jaxreg.errors import InputError, format_list, format_values
from jaxreg.models.separate.function import GroupedFunction, GroupedPredictor
from jaxreg.models.separate.groups import Groups
from jaxreg.models.separate.groupwise import Retrace, bind_by_group
from jaxreg.models.separate.problem import GroupedProblem
from jaxreg.solvers.interfaces import Status


@dataclass(frozen=True)
class SeparateForm(FunctionForm):
    """Its constants and its state are those of `pooled`, in which all parameters are shared."""

    function: GroupedFunction  # type: ignore[assignment]
    _: KW_ONLY
    pooled: FunctionForm
    groups: Groups

    has_fixed_row_count = False

    @property
    def group_column(self) -> str:
        return self.groups.column

    @cached_property
    def shapes(self) -> Shapes:
        return tuple(
            (name, LabelledShape.from_labels(self.groups.labels, shape))
            if name in self.function.separate_names
            else (name, shape)
            for name, shape in self.function.inner.shapes
        )

    @cached_property
    def names(self) -> tuple[str, ...]:
        return ParameterLayout(self.shapes).names

    def learn_state(
        self, constants: PyTree, columns: Columns, counts: Array | None, xp: Any
    ) -> PyTree:
        return self.pooled.learn_state(constants, columns, counts, xp)

    def read_arguments(self, columns: Columns, state: PyTree, xp: Any) -> tuple[PyTree, tuple]:
        constants, arrays = self.pooled.read_arguments(columns, state, xp)
        return constants, (*arrays, self.groups.find_codes(columns, xp)[0])

    def build_predictor(self, columns: Columns, state: PyTree, xp: ModuleType) -> GroupedPredictor:
        return GroupedPredictor(self.function, *self.read_arguments(columns, state, xp))

    def recode_table(self, table: Table) -> Table:
        name, recoded = self.groups.column, self.pooled.recode_table(table)
        levels = {other: labels for other, labels in recoded.levels.items() if other != name}
        columns = recoded.columns | {name: self.groups.recode_column(table)}
        return replace(recoded, columns=columns, levels=levels)

    def resize(
        self, state: PyTree, columns: Columns, row_count: int, retrace: Retrace
    ) -> tuple["SeparateForm", PyTree]:
        pooled, state = self.pooled.resize(state, columns, row_count, retrace)
        function = replace(self.function, inner=pooled.function)
        return replace(self, function=function, pooled=pooled), state


@dataclass(frozen=True)
class SeparateProblemBuilder(ProblemBuilder):
    form: SeparateForm

    traits = GroupedProblem.traits

    def build_problem(
        self, columns: Columns, state: PyTree, xp: ModuleType, row_mask: Array | None = None
    ) -> GroupedProblem:
        """A group that did not occur when the model was bound makes the data invalid."""
        problem = super().build_problem(columns, state, xp, row_mask)
        y = xp.where(self.form.groups.find_codes(columns, xp)[1], problem.dataset.y, np.nan)
        return self.add_groups(problem.with_dataset(y=y))

    def add_groups(self, problem: Any) -> GroupedProblem:
        """Return the grouped counterpart of the `problem` that the next base class builds."""
        return GroupedProblem(problem)

    def describe_status(self, solution: Solution) -> str | None:
        """List only the first few parameters of each kind, as there may be thousands."""
        if solution.status not in (Status.UNBOUNDED, Status.UNIDENTIFIED):
            return None
        result, names = solution.solve_result, np.array(self.form.names)
        aliased, divergent = result.nonidentifiable_mask, result.collinear
        masks = divergent & ~aliased, aliased & ~divergent, aliased & divergent
        causes = (
            "have no finite optimum, so the fit is unbounded; bounds would stop them",
            "are unidentified, as the rows do not determine them",
            "were left out with their rows, where the mean is non-finite at every start",
        )
        pairs = ((cause, names[mask]) for cause, mask in zip(causes, masks, strict=True))
        return " ".join(f"These parameters {c}: {format_list(n)}." for c, n in pairs if len(n))


@dataclass(frozen=True)
class SeparateMean(FunctionMean):
    """The parameters `separate` have a value for each label in `column`."""

    separate: tuple[str, ...]
    column: str
    learns_levels: ClassVar[bool] = True
    needs_dataset_indices = True  # for the groups' sizes in each data set

    @classmethod
    def read(cls, pooled: FunctionMean, separate: Any) -> "SeparateMean":
        """Validate the option `separate`."""
        columns = list(separate.values()) if isinstance(separate, Mapping) else []
        if not columns or not all(isinstance(name, str) for name in (*separate, *columns)):
            raise InputError(
                "separate must map parameters to the column of their groups, as in "
                f"{{'ec50': 'compound'}}, not {separate!r}."
            )
        if len(columns := list(dict.fromkeys(columns))) > 1:
            raise InputError(
                f"separate takes one column of groups, not {format_values(columns)}. Combine them, "
                "or index array parameters by them in the mean function."
            )
        if (column := columns[0]) in (*pooled.predictors, pooled.y):
            raise InputError(f"Column {column!r} cannot both form the groups and enter the mean.")
        signature = pooled.signature
        for option, names in (("tied", signature.tied_names), ("fixed", signature.fixed)):
            for name in separate.keys() & names:
                raise InputError(f"{name!r} is in both separate and {option}. Leave one out.")
        known = [name for name, _ in signature.list_shapes({})]
        check_names("separate", (p for p in separate if not select_leaves(known, [p])), known)
        for name in select_leaves(list(signature.formulas), separate):
            raise InputError(
                f"{name!r} is in both separate and formulas. Add {column!r} to its formula."
            )
        return cls(signature, pooled.y, select_leaves(known, separate), column)

    @property
    def text(self) -> str:
        def mark_argument(name: str) -> str:
            leaves = select_leaves([argument.name for argument in self.signature.arguments], [name])
            if not set(leaves) & set(self.separate):
                return name
            return ", ".join(n + f"[{self.column}]" * (n in self.separate) for n in leaves)

        head, _, arguments = super().text[:-1].rpartition("(")
        return f"{head}({', '.join(map(mark_argument, arguments.split(', ')))})"

    def list_variables(self, available: Sequence[str], start: Collection[str]) -> tuple[str, ...]:
        return (*super().list_variables(available, start), self.column)

    def get_declared_shape(self, name: str) -> tuple[int, ...] | None:
        return None if name in self.separate else super().get_declared_shape(name)

    def get_cache_key(self) -> None:
        """There is none, because `bind` depends on which groups occur."""

    def bind(
        self, table: Table, available: Sequence[str], start: StartShapes, binary: bool
    ) -> ResolvedMean:
        check_exact_labels(table, [self.column])
        groups, shapes = Groups.read(table, self.column), dict(self.signature.list_shapes({}))
        for name in self.separate:
            if start.get(name, ()) not in ((), shape := shapes[name], (len(groups), *shape)):
                expected = f"have the shape {shape}" if shape else "be one number"
                raise InputError(
                    f"start[{name!r}] must {expected}, or have such a value for each of the "
                    f"{len(groups):,} groups of {self.column!r}, but its shape is {start[name]}. "
                    "The model's own start sets the shape of a separate parameter."
                )
        start = {name: shapes[name] if name in self.separate else start[name] for name in start}
        return separate_params(super().bind(table, available, start, binary), self.separate, groups)

    def _bind_function(
        self, table: Table, available: Sequence[str], start: StartShapes, binary: bool
    ) -> ResolvedMean:
        bind = partial(super()._bind_function, available=available, start=start, binary=binary)
        if self.formulas:  # the function is then evaluated row by row
            return bind(table)
        try:
            return bind_by_group(bind, table, Groups.read(table, self.column))
        except InputError as error:
            shapes = dict(self.signature.list_shapes({}))
            if not (arrays := [name for name in self.separate if math.prod(shapes[name]) > 1]):
                raise
            raise InputError(
                f"{error} The model's start makes {arrays[0]!r} an array in each group; start "
                "values that differ by group go to fit(start=)."
            ) from error


def select_leaves(names: Sequence[str], paths: Collection[str]) -> tuple[str, ...]:
    """Return those of `names` that are among `paths`, or in a tree or a component among them."""
    return tuple(name for name in names if any(is_under(name, path) for path in paths))


def separate_params(pooled: ResolvedMean, names: Sequence[str], groups: Groups) -> ResolvedMean:
    """Return the mean in which the parameters `names` have a value for each of the `groups`."""
    inner = cast(FunctionForm, pooled.form)
    function = GroupedFunction(inner.function, tuple(names), len(groups))
    variables = tuple(dict.fromkeys((*inner.variables, groups.column)))
    form = SeparateForm(
        function, variables, inner.response_name, designs=inner.designs, pooled=inner, groups=groups
    )
    return _select_params(pooled._replace(form=form, shapes=form.shapes), function.inner_indices)


def pool_params(mean: ResolvedMean, form: SeparateForm) -> ResolvedMean:
    """The inverse of `separate_params`."""
    mean = mean._replace(form=form.pooled, shapes=form.pooled.function.shapes)
    return _select_params(mean, form.function.first_indices)


def _select_params(mean: ResolvedMean, indices: np.ndarray) -> ResolvedMean:
    limits = mean.limits and (mean.limits[0][indices], mean.limits[1][indices])
    return mean._replace(start=np.asarray(mean.start)[:, indices], limits=limits)
