"""What the functions of this package read from a model and from a fit."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike

from jaxreg.binding.interface import BindableModel
from jaxreg.binding.solution import Solution
from jaxreg.report.hypothesis import HypothesisTest
from jaxreg.report.markup import Section
from jaxreg.report.types import DataFrame
from jaxreg.results.capabilities import HasCapabilities
from jaxreg.results.uncertainty import Uncertainty

type Labels = ArrayLike | None  # the name of a column, or a label for each row
type Names = str | Sequence[str] | None  # one name, several, or None for all


class FittableModel(BindableModel, Protocol):
    @property
    def fit_type(self) -> Any: ...  # a subclass of `Fit`


@dataclass(frozen=True)  # which makes the attributes read-only, so properties implement them
class FitView(HasCapabilities, Protocol):
    """The members of `Fit` that printouts, plots and bootstraps use, including its overrides."""

    cov_type: str
    status: str
    path: DataFrame | None
    _solution: Solution
    _uncertainty: Uncertainty
    model: FittableModel
    nobs: int
    df_resid: float
    deviance: float
    null_deviance: float
    dispersion: float
    loglik: float
    aic: float
    bic: float
    r2: float
    adj_r2: float
    original_r2: float
    theta: float
    theta_stderr: float
    fitted: np.ndarray
    _summary_indices: list[int]

    def residuals(self, kind: str) -> np.ndarray: ...
    def influence(self, *, columns: Names) -> DataFrame: ...
    def profile(self, params: Names, level: float) -> DataFrame: ...
    def slopes(self, variables: Names, at: Mapping[str, Any], *, level: float) -> DataFrame: ...
    def t_test(self) -> DataFrame: ...
    def test(self) -> HypothesisTest: ...
    def _create_profiler(self) -> Any: ...
    def _compute_bands(self, *arguments: Any) -> DataFrame: ...
    def _format_model_facts(self) -> list[str]: ...
    def _format_measures(self) -> list[str]: ...
    def _create_extra_sections(self) -> list[Section]: ...
