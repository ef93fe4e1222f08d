"""The local smoothers `Loess` and `Kernel`."""

import copy
from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any, ClassVar

import numpy as np

from jaxreg.binding.builder import FormulaForm, Weighting
from jaxreg.binding.means import FormulaMean
from jaxreg.binding.option_values import read_finite_floats
from jaxreg.binding.spec import ModelSpec
from jaxreg.data.formula import Formula
from jaxreg.data.table import Table
from jaxreg.errors import InputError, format_values
from jaxreg.families.builtin import GAUSSIAN
from jaxreg.families.links import LINKS
from jaxreg.modeling.model import Model
from jaxreg.models.local.builder import LocalConstants, LocalProblemBuilder, create_form
from jaxreg.models.local.fit import LocalFit
from jaxreg.models.local.points import PointSpec, format_points, parse_points, resolve_points
from jaxreg.models.local.problem import SmootherConfig
from jaxreg.models.local.strategy import LocalStrategy
from jaxreg.models.local.surface import check_cov
from jaxreg.results.fits import Fits
from jaxreg.strategies.interface import FitOptions


class _LocalModel(Model):
    fit_type = LocalFit
    supports_smooths = True  # so that `create_form` raises the more specific error
    no_estimate_reason = "estimate is not available for a smoother, which solves no equations."
    max_predictors: ClassVar[int]
    at: PointSpec | None
    degree: int
    robust: bool

    def __init__(
        self, title: str, formula: str, at: Any, weights: Any, frequencies: Any, cov: str | None
    ) -> None:
        vars(self)["at"], cov = parse_points(at), check_cov(cov, self.robust)
        mean, weighting = FormulaMean(Formula(formula)), Weighting(weights, frequencies)
        super().__init__(title, mean, GAUSSIAN, LINKS["identity"], weighting, cov)

    @property
    def needs_all_datasets(self) -> bool:
        return self.at is None

    def fit_many(self, data: Any = None, **options: Any) -> Fits:
        fits, model = super().fit_many(data, **options), copy.copy(self)
        # So that `fits[key]` reports at the batch's points, and not at its own default points.
        vars(model)["at"] = parse_points(fits._batch.spec.mean.constants.at)
        fits._batch.model = model
        return fits

    fit_many.__doc__ = Model.fit_many.__doc__

    def customize_spec(
        self, spec: ModelSpec, table: Table, dataset_indices: np.ndarray | None
    ) -> ModelSpec:
        if spec.mean.start is not None:
            raise InputError("A smoother takes no start values.")
        assert isinstance(spec.mean.form, FormulaForm)
        form = create_form(spec.mean.form.design, self.max_predictors)
        at = resolve_points(self.at, form.variables, table.columns)
        constants = LocalConstants(at, self._get_width(form.predictors))
        shapes = tuple((name, ()) for name in format_points(at))
        config = SmootherConfig(isinstance(self, Loess), self.degree, self.robust)
        return ModelSpec(
            spec.mean._replace(form=form, constants=constants, shapes=shapes),
            LocalProblemBuilder(form, self.family, self.link, self.weighting, config=config),
            FitOptions(len(shapes), least_squares=True, strategy=LocalStrategy()),
        )

    def _get_width(self, predictors: tuple[str, ...]) -> np.ndarray | None:
        """Return `LocalProblem.width`."""
        raise NotImplementedError


class Loess(_LocalModel):
    """Local polynomial regression on the nearest rows, as R's ``loess(surface="direct")``.

    Parameters
    ----------
    formula : str
        With one to four numeric predictors. Several are scaled by their trimmed deviations.
    span : float
        The fraction of the rows in each local fit. Above 1, all rows, with flatter weights.
    degree : {1, 2}
        Of the local polynomials.
    robust : bool
        Give outliers less weight, as R's ``family="symmetric"``.
    at : array or dict of arrays, optional
        Values of the formula's columns. The fit at these points is reported as `params`. By
        default they are a few round quantiles of all the data.
    weights, frequencies : str, optional
        Columns of precision weights and of repeat counts.
    cov : str, optional
        ``"model"``, or ``"HC0"`` to ``"HC3"`` where the variance is not constant.

    Examples
    --------
    >>> Loess("accel ~ times", span=0.3).fit(crash).predict_interval(times=[10, 20])
    """

    max_predictors = 4
    span: float

    def __init__(
        self,
        formula: str,
        span: float = 0.75,
        degree: int = 2,
        robust: bool = False,
        *,
        at: Any = None,
        weights: str | None = None,
        frequencies: str | None = None,
        cov: str | None = None,
    ) -> None:
        if not (isinstance(span, Real) and 0 < float(span) < np.inf):
            raise InputError(f"span must be a positive number, such as 0.75, not {span!r}.")
        if not isinstance(robust, bool | np.bool_):
            raise InputError(f"robust must be True or False, not {robust!r}.")
        degree, title = _read_degree(degree, (1, 2)), "Robust loess" if robust else "Loess"
        vars(self).update(span=float(span), degree=degree, robust=bool(robust))
        super().__init__(title, formula, at, weights, frequencies, cov)

    def serialize(self) -> dict[str, Any]:
        options = {"span": self.span, "degree": self.degree, "robust": self.robust, "at": self.at}
        name = "Robust loess" if self.robust else "Loess"
        return super().serialize() | {"name": name, "options": options}

    def _get_width(self, predictors: tuple[str, ...]) -> np.ndarray:
        return np.array([self.span])


class Kernel(_LocalModel):
    """Regression with a Gaussian kernel, as statsmodels' ``KernelReg``.

    Parameters
    ----------
    formula : str
        With one to eight numeric predictors.
    bandwidth : float, list or dict, optional
        The kernel's standard deviation, for all predictors or for each. By default, or with
        ``"cv"``, it minimizes the leave-one-out squared error.
    degree : {0, 1, 2}
        0 is the Nadaraya–Watson average, and 1 a local line.
    at, weights, frequencies, cov
        As for `Loess`.

    Examples
    --------
    >>> Kernel("food ~ income").fit(households).bandwidth
    """

    max_predictors = 8
    bandwidth: Any

    def __init__(
        self,
        formula: str,
        bandwidth: Any = None,
        degree: int = 1,
        *,
        at: Any = None,
        weights: str | None = None,
        frequencies: str | None = None,
        cov: str | None = None,
    ) -> None:
        bandwidth, degree = _read_bandwidth(bandwidth), _read_degree(degree, (0, 1, 2))
        vars(self).update(bandwidth=bandwidth, degree=degree, robust=False)
        super().__init__("Kernel regression", formula, at, weights, frequencies, cov)

    def serialize(self) -> dict[str, Any]:
        options = {
            "bandwidth": self.bandwidth,
            "degree": self.degree,
            "robust": False,
            "at": self.at,
        }
        return super().serialize() | {"name": "Kernel regression", "options": options}

    def _get_width(self, predictors: tuple[str, ...]) -> np.ndarray | None:
        if (values := self.bandwidth) is None:
            return None
        if isinstance(values, Mapping):
            values = [values[name] for name in predictors] if set(values) == set(predictors) else ()
        if len(values) not in (1, len(predictors)):
            raise InputError(
                f"bandwidth must be one number, or one each for {format_values(predictors)}."
            )
        return np.ones(len(predictors)) * values


def _read_degree(degree: Any, allowed: tuple[int, ...]) -> int:
    if not (isinstance(degree, Integral) and degree in allowed):
        choices = ", ".join(map(str, allowed[:-1]))
        raise InputError(f"degree must be {choices} or {allowed[-1]}, not {degree!r}.")
    return int(degree)


def _read_bandwidth(bandwidth: Any) -> Any:
    if bandwidth is None or (isinstance(bandwidth, str) and bandwidth == "cv"):
        return None
    names = list(bandwidth.keys()) if hasattr(bandwidth, "keys") else None
    values = [bandwidth[name] for name in names] if names else bandwidth
    values = np.atleast_1d(read_finite_floats("bandwidth", values))
    if values.ndim > 1 or not (values > 0).all():
        raise InputError(f"bandwidth must be positive, or 'cv', not {bandwidth!r}.")
    return dict(zip(names, values.tolist(), strict=True)) if names else tuple(values.tolist())
