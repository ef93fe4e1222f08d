"""From a formula and its columns to a `LocalProblem`."""

from dataclasses import dataclass, field, replace
from types import ModuleType
from typing import NamedTuple

import numpy as np

from jaxreg.arrays.types import Array, PyTree
from jaxreg.binding.builder import Columns, DescribeRow, FormulaForm, ProblemBuilder
from jaxreg.data.design import Design, Response
from jaxreg.errors import FitError, InputError
from jaxreg.models.local.problem import LocalProblem, SmootherConfig, get_points
from jaxreg.models.local.smoother import count_neighbours
from jaxreg.regression.predictors import LinearPredictor


class LocalConstants(NamedTuple):
    """The model's numeric options. They are program inputs, so new values compile nothing."""

    at: Columns
    width: Array | None  # as in `LocalProblem`


@dataclass(frozen=True)
class LocalForm(FormulaForm):
    """Its state is a pair of the formula's state and the `LocalConstants`."""

    @property
    def predictors(self) -> tuple[str, ...]:
        return self.names[self.design.has_intercept :]

    def learn_state(
        self, constants: PyTree, columns: Columns, counts: Array | None, xp: ModuleType
    ) -> tuple:
        return super().learn_state(None, columns, counts, xp), constants

    def build_predictor(self, columns: Columns, state: PyTree, xp: ModuleType) -> LinearPredictor:
        return super().build_predictor(columns, state[0], xp)

    def read_response(self, columns: Columns, state: PyTree, xp: ModuleType) -> Response:
        return super().read_response(columns, state[0], xp)

    def build_points(self, columns: Columns, state: PyTree, xp: ModuleType) -> Array:
        return get_points(self.build_predictor(columns, state, xp), xp)


def create_form(design: Design, max_predictors: int) -> LocalForm:
    """Raise an error unless each term of the `design` is one numeric predictor."""
    if design.smooths:
        raise InputError(f"{design.smooths[0][0]} is for jr.GAM. Here, name the column alone.")
    if design.has_offset:
        raise InputError("A smoother takes no offset. Subtract it in the response: I(y - o) ~ x.")
    if design.has_factors:
        raise InputError("A smoother takes no factor. For a curve in each group use fit_many(by=).")
    for (label, columns), atoms in zip(design.terms, design.atoms, strict=True):
        if len(atoms) > 1:
            raise InputError(f"A smoother has every interaction already. Leave out {label}.")
        if len(columns) > 1:
            raise InputError(f"{label} has several columns. Give each predictor a term of its own.")
    form = LocalForm(replace(design, terms=(), atoms=()))  # no parameter belongs to a term
    if not 1 <= (count := len(form.predictors)) <= max_predictors:
        raise InputError(f"This smoother takes 1 to {max_predictors} predictors, not {count}.")
    return form


@dataclass(frozen=True)
class LocalProblemBuilder(ProblemBuilder):
    form: LocalForm
    config: SmootherConfig = field(kw_only=True)

    traits, likelihood = LocalProblem.traits, None

    @property
    def auxiliary_count(self) -> int:
        return 1 if self.config.has_span else len(self.form.predictors)

    @property
    def auxiliary_names(self) -> tuple[str, ...]:
        return () if self.config.has_span else tuple(f"bandwidth {x}" for x in self.form.predictors)

    def build_problem(
        self, columns: Columns, state: PyTree, xp: ModuleType, row_mask: Array | None = None
    ) -> LocalProblem:
        regression, (at, width) = self.build_regression(columns, state, xp, row_mask), state[1]
        if xp is np and regression.dataset.weights is None:  # shares a weighted fit's program
            regression = regression.with_dataset(weights=np.ones(regression.dataset.row_count))
        counts = self.weighting.read_frequencies(columns) if width is None else None
        points = self.form.build_points(at, state, xp)
        return LocalProblem(regression, points, width, counts, self.config)

    def check_data(self, columns: Columns, state: PyTree, describe_row: DescribeRow) -> None:
        problem, names = self.build_problem(columns, state, np), self.form.predictors
        frequencies, span = problem.dataset.frequencies, problem.span
        counts = np.ones(problem.dataset.row_count) if frequencies is None else frequencies
        total, minimum = counts.sum(), self.config.count_min_rows(len(names), span)
        need = f"a local polynomial of degree {self.config.degree} needs {minimum}"
        if total < minimum:
            raise FitError(f"There are too few rows: {total:g}, where {need}.", "too_few_rows")
        if (count := count_neighbours(span, total, np)) < minimum:
            raise InputError(
                f"The span is too small: {span:g} of {total:,.0f} rows is {count:g}, but {need}. "
                f"Use a span of at least {np.ceil(1e4 * minimum / total) / 1e4:g}."
            )
        points = get_points(problem.predictor, np)[:, counts > 0]
        for name, values, at in zip(names, points, problem.at, strict=True):
            if (extent := np.ptp(values)) == 0:
                raise InputError(f"The predictor {name} is constant, at {values[0]:g}. Remove it.")
            if not 1e-70 < extent < 1e70:
                raise InputError(f"The predictor {name} has a range of {extent:g}. Rescale it.")
            if not np.isfinite(at).all():
                raise InputError(f"The predictor {name} is not finite at some of the points at=.")
