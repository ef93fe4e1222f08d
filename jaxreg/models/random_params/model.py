"""The option `random` of `NLS`, `GLM` and `MLE`."""

from typing import ClassVar

import numpy as np

from jaxreg.binding.spec import ModelSpec
from jaxreg.data.table import Table
from jaxreg.errors import InputError
from jaxreg.modeling.model import Model
from jaxreg.models.random_params.builder import RandomParamsBuilder, create_random_spec
from jaxreg.models.random_params.fit import RandomParamsFit
from jaxreg.models.random_params.mean import RandomMean
from jaxreg.models.random_params.options import RandomOptions
from jaxreg.results.fit import Fit

_TITLES = {
    "Nonlinear least squares": "Nonlinear mixed model",
    "Generalized nonlinear model": "Generalized nonlinear mixed model",
}


class WithRandomParams(Model):
    """The base of the models whose `mean` may come from `with_random`. It precedes other bases."""

    random_fit_type: ClassVar[type[Fit]] = RandomParamsFit
    random_builder_type: ClassVar[type[RandomParamsBuilder]] = RandomParamsBuilder

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.mean, RandomMean):
            object.__setattr__(self, "title", _TITLES.get(self.title, self.title))

    @property
    def random_options(self) -> RandomOptions | None:
        return self.mean.random if isinstance(self.mean, RandomMean) else None

    @property
    def fit_type(self) -> type[Fit]:  # type: ignore[override]
        if not isinstance(self.mean, RandomMean):
            return super().fit_type
        return self.random_fit_type

    @property
    def layout_columns(self) -> tuple[str, ...]:
        return options.columns if (options := self.random_options) else super().layout_columns

    @property
    def no_estimate_reason(self) -> str | None:
        if self.random_options is None:
            return super().no_estimate_reason
        return (
            "estimate() cannot take random=, because the number of quadrature nodes is chosen "
            "between solves. Use fit(), or the model itself as a study's method."
        )

    def customize_spec(
        self, spec: ModelSpec, table: Table, dataset_indices: np.ndarray | None
    ) -> ModelSpec:
        spec = super().customize_spec(spec, table, dataset_indices)
        if not isinstance(self.mean, RandomMean):
            return spec
        spec = create_random_spec(
            self.random_builder_type, spec, self.mean.random, table, dataset_indices
        )
        if self.cov != "model" and not spec.builder.is_clustered:
            raise InputError(f"cov={self.cov!r} needs independent groups, but these are crossed.")
        return spec
