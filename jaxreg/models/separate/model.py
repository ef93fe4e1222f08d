"""The option `separate` of `NLS` and `GLM`."""

from typing import Any

import numpy as np

from jaxreg.binding.means import FunctionMean
from jaxreg.binding.spec import ModelSpec
from jaxreg.data.table import Table
from jaxreg.errors import InputError
from jaxreg.modeling.model import Model
from jaxreg.models.separate.fit import SeparateFit
from jaxreg.models.separate.mean import SeparateForm, SeparateMean
from jaxreg.models.separate.strategy import create_grouped_spec
from jaxreg.results.fit import Fit


def with_separate(mean: FunctionMean, separate: Any, solver: Any) -> FunctionMean:
    """Return `mean` with the option `separate` applied, which may be None."""
    if separate is None:
        return mean
    if not (solver is None or (isinstance(solver, str) and solver == "gauss_newton")):
        raise InputError(f"separate needs solver='gauss_newton' or None, not {solver!r}.")
    return SeparateMean.read(mean, separate)


class Separable(Model):
    """The base of the models whose `mean` may come from `with_separate`."""

    supports_separate = True

    @property
    def fit_type(self) -> type[Fit]:  # type: ignore[override]
        return SeparateFit if isinstance(self.mean, SeparateMean) else Fit

    @property
    def no_estimate_reason(self) -> str | None:
        if not isinstance(self.mean, SeparateMean):
            return None
        return (
            "estimate() cannot take separate parameters, whose number depends on the labels in "
            "the data. Use fit(), or index an array parameter by a column of integers."
        )

    def customize_spec(
        self, spec: ModelSpec, table: Table, dataset_indices: np.ndarray | None
    ) -> ModelSpec:
        return create_grouped_spec(spec) if isinstance(spec.builder.form, SeparateForm) else spec
