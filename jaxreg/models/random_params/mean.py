"""Declaring a function with random parameters, and binding one that couples its rows."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import partial
from types import ModuleType
from typing import Any, ClassVar

from jaxreg.arrays.types import Array
from jaxreg.binding.builder import Columns
from jaxreg.binding.examples import ExampleSource
from jaxreg.binding.mean_function import ColumnTypes, Trace
from jaxreg.binding.means import FunctionMean, ResolvedMean, StartShapes
from jaxreg.binding.row_evaluation import trace_by_row
from jaxreg.binding.signature import Signature
from jaxreg.core.grouping import number_groups
from jaxreg.core.parameters import Shapes
from jaxreg.data.table import Table, check_exact_labels
from jaxreg.errors import InputError
from jaxreg.models.random_params.options import RandomOptions
from jaxreg.models.separate.groups import Groups
from jaxreg.models.separate.groupwise import GroupwiseForm, bind_by_group


@dataclass(frozen=True)
class RandomMean(FunctionMean):
    random: RandomOptions = field(kw_only=True)
    learns_levels: ClassVar[bool] = True
    needs_dataset_indices = True  # for the groups' sizes in each data set

    def __post_init__(self) -> None:
        super().__post_init__()
        self.random.check_signature(self.signature, self.response_variables)

    @property
    def text(self) -> str:
        factors: dict[tuple[str, ...], list[str]] = {}
        for name, groups in self.random.terms:
            factors.setdefault(groups, []).append(name)
        bar = "||" if self.random.is_diagonal else "|"
        terms = (f"({' + '.join(names)} {bar} {':'.join(key)})" for key, names in factors.items())
        return f"{super().text} with {', '.join(terms)}"

    def list_variables(self, available: Sequence[str], start: Collection[str]) -> tuple[str, ...]:
        return (*super().list_variables(available, start), *self.random.columns)

    def serialize(self) -> dict[str, Any]:
        return super().serialize() | self.random.serialize()

    def get_cache_key(self) -> None:
        """There is none, because `bind` may depend on the groups' sizes."""

    def bind(
        self, table: Table, available: Sequence[str], start: StartShapes, binary: bool
    ) -> ResolvedMean:
        if table.layout:
            raise InputError(
                "random= needs one real response with a value in each row. Reshape the data to a "
                "long table; stack several responses in one column, selected by another."
            )
        check_exact_labels(table, self.random.columns)
        return super().bind(table, available, start, binary)

    @property
    def _evaluates_by_row(self) -> bool:
        """Whether a function that couples its rows is called for one row at a time."""
        return bool(self.formulas) or len(self.random.columns) > 1

    def _list_dot_columns(self, available: Sequence[str]) -> list[str]:
        return [n for n in super()._list_dot_columns(available) if n not in self.random.columns]

    def _trace_function(
        self, signature: Signature, shapes: Shapes, types: ColumnTypes, examples: ExampleSource
    ) -> Trace:
        trace = super()._trace_function(signature, shapes, types, examples)
        if trace[0].rowwise or not self._evaluates_by_row:
            return trace
        try:
            return trace_by_row(signature, shapes, types, examples, self.predictors)
        except InputError as error:
            raise InputError(
                f"With random= on a log-density or several grouping columns, the {signature.noun} "
                "must compute each row by itself, but this one couples its rows or is not finite "
                "at the start. Start an ODE from a constant time such as t0=0, and give start."
            ) from error

    def _bind_function(
        self, table: Table, available: Sequence[str], start: StartShapes, binary: bool
    ) -> ResolvedMean:
        bind = partial(super()._bind_function, available=available, start=start, binary=binary)
        if self._evaluates_by_row:
            return bind(table)
        [column] = self.random.columns
        bound = bind_by_group(bind, table, Groups.read(table, column))
        if not isinstance(bound.form, GroupwiseForm):
            return bound
        groups: Any = _AnyGroups(column, 0)
        values = {item.name: getattr(bound.form, item.name) for item in fields(bound.form)}
        return bound._replace(form=SeriesForm(**values | {"groups": groups}))


@dataclass(frozen=True)
class _AnyGroups:
    """Like `Groups`, for whichever labels occur in the rows at hand."""

    column: str
    capacity: int

    def __len__(self) -> int:
        return self.capacity

    def find_codes(self, columns: Columns, xp: ModuleType) -> tuple[Array, bool]:
        return number_groups(columns[self.column].reshape(-1), None, xp), True


@dataclass(frozen=True)
class SeriesForm(GroupwiseForm):
    """The rows of each label are one series, whether or not the fit had that label."""

    def read_arguments(self, columns: Columns, state: Any, xp: Any) -> tuple[Any, tuple]:
        groups: Any = _AnyGroups(self.group_column, len(columns[self.group_column]))
        return GroupwiseForm.read_arguments(replace(self, groups=groups), columns, state, xp)

    def recode_table(self, table: Table) -> Table:
        levels = {name: v for name, v in table.levels.items() if name != self.group_column}
        return replace(table, levels=levels)


def with_random[Mean: FunctionMean](
    mean: Mean, options: RandomOptions | None, mean_type: Any = RandomMean
) -> Mean:
    """Return `mean` with the random effects of `options`, which may be None."""
    if options is None:
        return mean
    return mean_type(*(getattr(mean, item.name) for item in fields(mean)), random=options)
