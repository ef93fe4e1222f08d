"""The members of `modeling.model.Model` that lower layers use. They are documented there."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from jaxreg.binding.builder import Weighting
from jaxreg.binding.means import FormulaMean, FunctionMean
from jaxreg.binding.spec import InitialValues, ModelSpec
from jaxreg.data.table import Table


class BindableModel(Protocol):
    @property
    def title(self) -> str: ...
    @property
    def mean(self) -> FormulaMean | FunctionMean: ...
    @property
    def weighting(self) -> Weighting: ...
    @property
    def layout_columns(self) -> tuple[str, ...]: ...
    @property
    def cov(self) -> str: ...
    @property
    def needs_all_datasets(self) -> bool: ...

    def read(
        self,
        data: Any,
        columns: Mapping[str, Any],
        start_names: Collection[str],
        stacked: bool = False,
        skip: Sequence[str] = (),
        shared: Collection[str] = (),
    ) -> tuple[Table, list[str]]: ...

    def bind(
        self,
        table: Table,
        available: Sequence[str],
        initial_values: InitialValues,
        dataset_indices: np.ndarray | None = None,
    ) -> ModelSpec: ...
