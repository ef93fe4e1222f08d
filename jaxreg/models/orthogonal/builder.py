"""The option `x_sd` of `NLS`: its columns, and the builder of its problem."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from jaxreg.arrays.types import Array, PyTree
from jaxreg.binding.builder import Columns, FunctionForm, ProblemBuilder, Weighting
from jaxreg.errors import InputError, format_values
from jaxreg.models.orthogonal.problem import OrthogonalProblem


@dataclass(frozen=True)
class OrthogonalWeighting(Weighting):
    x_sd: tuple[tuple[str, str], ...] = ()  # predictors in order, each with the column of its SDs

    @property
    def x_sd_columns(self) -> dict[str, str]:
        return dict(self.x_sd)

    @property
    def roles(self) -> dict[str, str | None]:
        return super().roles | {f"SD of {predictor}": column for predictor, column in self.x_sd}

    def find_violations(self, columns: Columns) -> list[tuple[str, Array, str]]:
        rule = "A standard deviation in x_sd cannot be negative."
        masks = [(name, ~(columns[name].reshape(-1) >= 0), rule) for _, name in self.x_sd]
        return super().find_violations(columns) + masks


class OrthogonalProblemBuilder(ProblemBuilder):
    weighting: OrthogonalWeighting

    traits = OrthogonalProblem.traits

    def build_problem(
        self, columns: Columns, state: PyTree, xp: Any, row_mask: Array | None = None
    ) -> OrthogonalProblem:
        x_sd = tuple(columns[name].reshape(-1) for _, name in self.weighting.x_sd)
        indices = tuple(self.form.variables.index(name) for name, _ in self.weighting.x_sd)
        return OrthogonalProblem(self.build_regression(columns, state, xp, row_mask), x_sd, indices)


def with_x_sd(
    weighting: Weighting, x_sd: Any, predictors: Sequence[str], **unsupported: Any
) -> Weighting:
    """Return `weighting` with the option `x_sd`, which may be None. The `unsupported` options of
    the model must be None if it is not."""
    if x_sd is None:
        return weighting
    for option in (option for option, value in unsupported.items() if value is not None):
        raise InputError(f"x_sd is unsupported with {option}. Leave one out.")
    if weighting.known_sd is None:
        raise InputError(
            "x_sd requires known_sd, the column of the response's standard deviations: the fit "
            "depends on the ratio of the two."
        )
    return OrthogonalWeighting(**vars(weighting), x_sd=_read_x_sd(x_sd, predictors))


def check_predictors(builder: ProblemBuilder) -> None:
    """Raise an error unless each row can be moved along the predictors that have errors."""
    form, weighting = builder.form, builder.weighting
    assert isinstance(form, FunctionForm)
    assert isinstance(weighting, OrthogonalWeighting)
    if not form.rowwise:
        raise InputError(
            "x_sd requires a mean function whose value in each row depends only on that row, and "
            "this one couples its rows."
        )
    for name in weighting.x_sd_columns:
        shape, dtype = form.get_column_types()[name]
        for entry in form.designs or ():
            if name in entry.design.predictor_variables:
                raise InputError(
                    f"x_sd names {name!r}, which formulas[{entry.parameter!r}] uses. The columns "
                    "of formulas must be exact."
                )
        if shape not in ((), (1,)):
            raise InputError(f"x_sd requires one value of {name!r} a row, but each has {shape}.")
        if dtype != "float64":
            raise InputError(f"x_sd names {name!r}, but the mean function needs it as {dtype}.")


def _read_x_sd(x_sd: Any, predictors: Sequence[str]) -> tuple[tuple[str, str], ...]:
    x_sd = [x_sd] if isinstance(x_sd, str) else x_sd
    columns = x_sd.values() if isinstance(x_sd, Mapping) else x_sd
    is_collection = isinstance(x_sd, Mapping | list | tuple)
    if not (is_collection and all(isinstance(column, str | None) for column in columns)):
        raise InputError(
            "x_sd must be the name of a column, or a list or dict of names. The data go to fit()."
        )
    if not isinstance(x_sd, Mapping):
        if len(x_sd) != len(predictors):
            raise InputError(
                f"x_sd needs an entry for each of the predictors {format_values(predictors)}, with "
                f"None for an exact one, or a dict such as {{{predictors[0]!r}: 'sd'}}."
            )
        x_sd = dict(zip(predictors, x_sd, strict=True))
    for name in x_sd:
        if predictors.count(name) != 1:
            raise InputError(
                f"x_sd names {name!r}, which is not one of the predictors "
                f"{format_values(predictors)}."
            )
    if not (pairs := tuple((name, x_sd[name]) for name in predictors if x_sd.get(name))):
        raise InputError("x_sd names no column. Use None for exact predictors.")
    return pairs
