"""The public nonlinear least-squares model."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jaxreg.binding.builder import Weighting
from jaxreg.binding.means import FunctionMean
from jaxreg.binding.signature import Signature
from jaxreg.binding.spec import ModelSpec
from jaxreg.data.table import Table
from jaxreg.errors import InputError
from jaxreg.families.links import LINKS
from jaxreg.modeling.options import read_dtype
from jaxreg.models.error_model.model import ErrorModel, WithErrorModel
from jaxreg.models.nls.robust import RobustLoss, choose_loss
from jaxreg.models.nls.variants import apply_variant, choose_fit_type
from jaxreg.models.orthogonal.builder import OrthogonalWeighting, with_x_sd
from jaxreg.models.random_params.mean import with_random
from jaxreg.models.random_params.model import WithRandomParams
from jaxreg.models.random_params.options import RandomOptions
from jaxreg.models.responses.model import (
    apply_responses,
    check_components,
    choose_response_fit_type,
    read_responses,
)
from jaxreg.models.separate.model import Separable, with_separate
from jaxreg.results.fit import Fit


class NLS(WithRandomParams, WithErrorModel, Separable):
    """Nonlinear least squares.

    Parameters
    ----------
    mean : callable
        ``mean(x, a, b, ...)``, with NumPy, SciPy or JAX: predictors first, then parameters. It
        gets whole columns and returns one mean for each row. An argument with a default is a
        constant unless `start` names it.
    x : str or list of str, optional
        The columns for the first arguments; by default the first argument's own name.
    y : str or list of str
        The response column, which may be complex or have any shape. For a list, `mean` returns a
        tuple, and each response has its own residual SD and its own missing values.
    start : dict, optional
        Start values; those left out are searched for. An array makes an array parameter. A dict,
        named tuple, dataclass or equinox module makes a pytree, whose leaves are named by path, as
        in ``p.rate``. It also names the parameters in ``**params``.
    bounds : dict, optional
        ``(low, high)`` by parameter, with None for an open end.
    fixed : dict, optional
        Values of arguments that are not to be estimated.
    tied : dict, optional
        Parameters as functions of others, by name, as in ``{"w2": lambda w1: 2 * w1}``.
    transforms : dict, optional
        ``"log"`` or ``"logit"`` by parameter: the scale on which it is solved for and its Wald
        interval is formed. None overrides the default of a built-in curve.
    formulas : dict, optional
        Parameters as linear predictors on the scale of their transforms, as in
        ``{"top": "sex + age"}``. The coefficients are named ``top.Intercept``, ``top.age``, ...
    separate : dict, optional
        Parameters that take one value for each level of a column, as in ``{"ec50": "compound"}``.
        The others are shared.
    random : dict, optional
        Parameters with a normal random effect for each level of a column, on the scale of their
        transforms, as in ``{"ka": "subject"}``. ``"site/subject"`` nests two columns, and a list
        gives several. The fit maximizes the marginal likelihood, and is a `RandomParamsFit`.
    random_cov : {"full", "diagonal"}, optional
        Whether the effects of one column are correlated, as they are by default.
    quadrature_nodes : int, optional
        The nodes for each effect; 1 gives the Laplace approximation. By default one column with up
        to three effects gets as many as accuracy needs, and any other model gets 1.
    known_sd : str or list of str, optional
        A column of known standard deviations, or one for each response. Standard errors are then
        not rescaled.
    x_sd : str, list or dict, optional
        A column of the predictor's known standard deviations, which gives orthogonal distance
        regression. It requires `known_sd`. For several predictors, a dict by predictor, or a list
        with None for an exact one.
    variance : str or callable, optional
        How the SD depends on the mean: ``"power"`` (`residual_sd` · abs(mean)^power),
        ``"proportional"``, ``"combined"`` (an additive and a proportional variance), or a function
        of the mean and further parameters that returns the factor on `residual_sd`. Its defaults
        are start values. The fit is by maximum likelihood, and `auxiliary` has the estimates.
    correlation : {"ar1", "exchangeable"}, optional
        The correlation of the errors within `groups`, whose ``alpha`` is fitted by maximum
        likelihood. Under ``"ar1"``, rows d apart in `time` have the correlation alpha^d.
    groups, time : str, optional
        Columns for `correlation`. By default the rows are one series, in the order of the table.
    weights, frequencies : str, optional
        Columns of precision weights and of repeat counts.
    loss : str, optional
        ``"huber"``, ``"soft_l1"`` or ``"cauchy"``, to reduce the influence of outliers.
    loss_scale : float, optional
        The residual above which the loss is no longer quadratic, like SciPy's ``f_scale``. By
        default it comes from `known_sd`, or else from the median absolute residual.
    cov : str, optional
        ``"model"``, ``"HC0"`` to ``"HC3"``, ``"HAC"``, or with `cluster` ``"CR0"`` to ``"CR3"``.
    cluster : str, optional
        A column whose equal values mark dependent rows. It makes ``"CR1"`` the default.
    lags : int, optional
        The largest lag of ``"HAC"``, in rows; by default 4·(n/100)^(2/9), rounded down.
    solver : str or optax optimizer, optional
        ``"gauss_newton"``, ``"newton"`` or ``"lbfgs"``; by default the first, or the last above
        1,000 parameters.
    dtype : {"float64", "float32"}
        ``"float32"`` takes the steps in single precision, for GPUs that are slow in double. A
        gradient in float64 checks that a converged fit is within 0.01 standard errors of the
        optimum; any other is fitted again in float64. Not with `loss`, `separate`, `x_sd`,
        `variance`, `correlation` or optax.

    Examples
    --------
    >>> def decay(time, top, rate):
    ...     return top * jnp.exp(-rate * time)
    >>> NLS(decay, y="signal").fit(table).params
    """

    supports_dtype = True

    def __init__(
        self,
        mean: Callable[..., Any],
        *,
        x: str | Sequence[str] | None = None,
        y: str | Sequence[str] = "y",
        start: Any = None,
        bounds: Mapping[str, Any] | None = None,
        fixed: Mapping[str, Any] | None = None,
        tied: Mapping[str, Callable[..., Any] | str] | None = None,
        transforms: Mapping[str, str | None] | None = None,
        formulas: Mapping[str, str] | None = None,
        separate: Mapping[str, str] | None = None,
        random: Mapping[str, str | Sequence[str]] | None = None,
        random_cov: str | None = None,
        quadrature_nodes: int | None = None,
        known_sd: str | Sequence[str] | None = None,
        x_sd: str | Sequence[str | None] | Mapping[str, str] | None = None,
        variance: str | Callable[..., Any] | None = None,
        correlation: str | None = None,
        groups: str | None = None,
        time: str | None = None,
        loss: str | None = None,
        loss_scale: float | None = None,
        weights: str | Sequence[str] | None = None,
        frequencies: str | None = None,
        cov: str | None = None,
        cluster: str | None = None,
        lags: int | None = None,
        solver: Any = None,
        dtype: Any = "float64",
    ) -> None:
        if known_sd is not None and weights is not None:
            raise InputError("Give known_sd or weights, not both: known_sd sets the weights.")
        family = choose_loss(loss, loss_scale, known_sd is not None)
        unsupported: dict[str, object] = {"loss": loss if family.is_robust else None}
        unsupported["dtype='float32'"] = read_dtype(dtype) == "float32" or None
        y, known_sd, weights = read_responses(y, known_sd, weights, **unsupported)
        title = "Robust nonlinear regression" if family.is_robust else "Nonlinear least squares"
        signature = Signature.read(
            mean, x, start, bounds, fixed, tied=tied, transforms=transforms, formulas=formulas
        )
        pooled_mean = FunctionMean(signature, y)
        declared_mean = with_separate(pooled_mean, separate, solver=solver)
        link, weighting = LINKS["identity"], Weighting(weights, frequencies, known_sd, cluster)
        loss = loss if family.is_robust else None
        weighting = with_x_sd(weighting, x_sd, pooled_mean.predictors, loss=loss)
        title = title if x_sd is None else "Orthogonal distance regression"
        errors = ErrorModel.read(
            variance, correlation, groups, time, loss=loss, separate=separate, x_sd=x_sd
        )
        unsupported = {"loss": loss, "separate": separate, "x_sd": x_sd, "correlation": correlation}
        unsupported |= {"cluster": cluster, "lags": lags, "solver": solver}
        effects = RandomOptions.read(random, random_cov, quadrature_nodes, **unsupported)
        declared_mean = with_random(declared_mean, effects)
        weighting, plain_cov = self.set_error_model(
            errors, weighting, None if effects else cov, lags
        )
        cov = effects.read_cov(cov) if effects else plain_cov
        dtype = read_dtype(
            dtype,
            variance=variance,
            correlation=correlation,
            loss=loss,
            separate=separate,
            x_sd=x_sd,
            random=random,
        )
        super().__init__(title, declared_mean, family, link, weighting, cov, solver, dtype)

    @property
    def fit_type(self) -> type[Fit]:  # type: ignore[override]
        if self.random_options:
            return super().fit_type
        y, fit_type = (
            self.mean.response_variables[0],
            choose_fit_type(self.weighting, super().fit_type),
        )
        return choose_response_fit_type(y, self.weighting.known_sd, fit_type)

    def customize_spec(self, spec: ModelSpec, table: Table, dataset_indices: Any) -> ModelSpec:
        has_x_sd = isinstance(self.weighting, OrthogonalWeighting)
        unsupported = {"x_sd": has_x_sd, "variance or correlation": self.errors is not None}
        check_components(table.layout, self.cov, **unsupported)
        spec = apply_variant(super().customize_spec(spec, table, dataset_indices))
        return apply_responses(spec, table.layout)

    def serialize(self) -> dict[str, Any]:
        is_robust = isinstance(self.family, RobustLoss)
        name = "Robust nonlinear regression" if is_robust else "Nonlinear least squares"
        return super().serialize() | {"name": name}
