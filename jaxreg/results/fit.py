"""The result of fitting one data set."""

import math
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from typing import Any, ClassVar, Protocol, Self, cast

import numpy as np
from numpy.typing import ArrayLike

from jaxreg.arrays.types import Array
from jaxreg.binding.interface import BindableModel
from jaxreg.binding.pandas_labels import create_frame, create_named_series
from jaxreg.binding.solution import Solution
from jaxreg.binding.spec import get_derivative_method
from jaxreg.binding.status_messages import describe_fit_status, raise_if_failed, warn_about_statuses
from jaxreg.data.observations import ResponseLayout
from jaxreg.errors import check_choice
from jaxreg.families.links import LINKS
from jaxreg.inference.covariance import CLUSTERED_COV_TYPES
from jaxreg.inference.wald import check_level, compute_two_sided_pvalue
from jaxreg.report.hypothesis import HypothesisTest
from jaxreg.report.markup import Section
from jaxreg.report.summary import Printable, Summary
from jaxreg.report.types import DataFrame, Series
from jaxreg.resampling.scheme_selection import Scheme
from jaxreg.results import measures
from jaxreg.results import summary as text
from jaxreg.results.analysis import checks, hypotheses, influence
from jaxreg.results.analysis.anova import ADJUSTED_KINDS, tabulate_anova
from jaxreg.results.analysis.curvature import Curvature, measure_curvature
from jaxreg.results.analysis.influence import RESIDUAL_MEASURES, CrossValidation
from jaxreg.results.analysis.profiles import Profiler
from jaxreg.results.analysis.terms import find_param_indices
from jaxreg.results.capabilities import (
    ALL_CAPABILITIES,
    Capability,
    check_capabilities,
    find_missing_reason,
    requires,
)
from jaxreg.results.distribution import get_link
from jaxreg.results.interfaces import Labels, Names
from jaxreg.results.means.result import MarginalMeans
from jaxreg.results.means.scales import MeanScale, create_predictor_scale
from jaxreg.results.parameter_tree import build_param_tree
from jaxreg.results.plotting.plots import Plots
from jaxreg.results.predictions import response_scale
from jaxreg.results.predictions.calibration import read_query, tabulate_inversion
from jaxreg.results.predictions.intervals import check_interval_options, predict_limits
from jaxreg.results.predictions.new_rows import NewRows, predict_means
from jaxreg.results.predictions.response_scale import retransform_means
from jaxreg.results.predictions.slopes import SumLinkedMeans, tabulate_slopes
from jaxreg.results.resampling import null_tests
from jaxreg.results.resampling.bootstrap import Bootstrap, compute_bands
from jaxreg.results.resampling.jackknife import Jackknife, count_units
from jaxreg.results.resampling.null_tests import ResamplingTest
from jaxreg.results.resampling.replicates import Replicates, ResamplingRun
from jaxreg.results.selection.record import Selection
from jaxreg.results.simulation.generator import FitGenerator, create_generator
from jaxreg.results.simulation.simulator import Simulator
from jaxreg.results.uncertainty import Uncertainty, get_detail, warn_of_undefined_stderr
from jaxreg.runtime.pickling import Picklable
from jaxreg.runtime.streams import check_reps, choose_seed
from jaxreg.solvers.interfaces import STATUS_NAMES, Status


class Fit(Printable, Picklable):
    """Estimates and inference for one data set, as returned by a model's `fit`.

    A member that does not apply to the model raises an `InputError` that says why.

    Attributes
    ----------
    model : Model
    cov_type : str
        The covariance that `cov`, `stderr`, the tests and the intervals use.
    status : str
        ``"converged"``, ``"boundary"``, ``"separated"``, ``"unbounded"`` or ``"unidentified"``.
    path : DataFrame or None
        The steps by which `select` chose the model.

    Examples
    --------
    >>> fit = OLS("y ~ x + g").fit(table)
    >>> print(fit.summary())
    """

    # A model's subclass declares these four, and may override the hooks at the end of the class.
    uncertainty_type: ClassVar[type[Uncertainty]] = Uncertainty
    simulator_type: ClassVar[type[Simulator]] = Simulator
    _capabilities: ClassVar[Capability] = ALL_CAPABILITIES
    _missing_reasons: ClassVar[Mapping[Capability, str]] = {}
    # The subclass of `Fits` with the same overrides. A batch refuses any member that it lacks.
    batch_type: ClassVar[Any] = None

    def __init__(self, model: BindableModel, uncertainty: Uncertainty) -> None:
        self.model: Any = model  # a subclass reads the options of its own model
        self.cov_type, self.status = uncertainty.cov_type, STATUS_NAMES[uncertainty.solution.status]
        self.path: DataFrame | None = None
        self._uncertainty, self._solution = uncertainty, uncertainty.solution
        self._names = self._solution.spec.names
        self._selection: Selection | None = None

    # Estimates and their covariance

    @property
    def params(self) -> Series:
        """The estimates, by name."""
        return create_named_series(self._solution.estimates.params[0], self._names)

    @property
    def param_tree(self) -> dict[str, Any]:
        """The estimates by argument, in the structure of `start`, which also accepts them.

        A pytree includes its fixed and tied leaves. A parameter with a formula is a dict of its
        coefficients.
        """
        return build_param_tree(self._solution.spec.parameters, self._solution.estimates.params[0])

    @property
    def stderr(self) -> Series:
        """The standard errors, under `cov_type`."""
        return create_named_series(self._uncertainty.stderr, self._names)

    @property
    def derivative_method(self) -> str:
        """``"numerical"`` if a function could not be traced, and otherwise ``"automatic"``."""
        return get_derivative_method(self._solution.spec)

    @property
    def cov(self) -> DataFrame:
        """The covariance of the estimates, under `cov_type`."""
        return create_frame(self._uncertainty.matrix, self._names, self._names)

    @property
    def statistics(self) -> Series:
        """The estimates over their standard errors: t if the dispersion is estimated, else z."""
        return self.params / self.stderr

    @property
    def pvalues(self) -> Series:
        """The p-value of each parameter's two-sided Wald test against zero."""
        pvalues = compute_two_sided_pvalue(self.statistics.to_numpy(), self._uncertainty.df)
        return create_named_series(pvalues, self._names)

    @property
    def df_test(self) -> float | Series:
        """The degrees of freedom of tests and intervals; infinite for the normal distribution.

        Under CR2 they are Satterthwaite's, as a Series by parameter.
        """
        df = self._uncertainty.df
        return create_named_series(df, self._names) if np.ndim(df) else df

    @property
    def n_clusters(self) -> int:
        """The number of clusters of a clustered covariance; if two-way, the smaller number."""
        if self.cov_type not in CLUSTERED_COV_TYPES:
            raise AttributeError("Only a fit with a clustered covariance has n_clusters.")
        return min(self._uncertainty.cluster_counts)

    def with_cov(self, cov: str, cluster: Labels = None, *, lags: int | None = None) -> Self:
        """Return the same fit under another covariance, without refitting.

        Parameters
        ----------
        cov : str
            ``"model"``, ``"HC0"`` to ``"HC3"``, ``"HAC"`` or ``"CR0"`` to ``"CR3"``.
        cluster : str, list of two str, or array, optional
            Any column of the fitted table, two columns for two-way clustering, or a label for each
            row. By default the fit keeps its clusters.
        lags : int, optional
            The maximum lag of ``"HAC"``, in rows. The default follows Newey and West (1994).

        Examples
        --------
        >>> fit.with_cov("CR1", cluster=["firm", "year"]).summary()
        """
        fit = type(self)(self.model, self._uncertainty.with_cov_type(cov, cluster, lags))
        fit.path, fit._selection = self.path, self._selection
        warn_of_undefined_stderr(fit._uncertainty, fit.df_resid)
        return fit

    @property
    def theta(self) -> float:
        """The negative binomial's theta. The variance is mean + mean² / theta."""
        return float(measures.compute_theta(self._solution.spec, self._solution.solve_result.point))

    @property
    def theta_stderr(self) -> float:
        """The standard error of `theta` with the coefficients held fixed, as in R's MASS."""
        theta, information = self.theta, get_detail(self._solution).shape_information
        information = information[: len(self._solution.family_params)]
        return float(measures.compute_theta_stderr(theta, information))

    @property
    def auxiliary(self) -> Series:
        """The estimates besides `params`: the parameters of an error model, variance components,
        a working correlation, or the effective degrees of freedom of smooths."""
        values = self._solution.solve_result.auxiliary
        names = self._solution.spec.builder.auxiliary_names
        return create_named_series(np.empty(0) if values is None else values, names)

    @property
    @requires(Capability.ITERATIONS)
    def history(self) -> DataFrame:
        """The estimates and the ``objective`` (usually half the deviance) at each iteration."""
        records = self._solution.get_history()
        names = self._names[: records.shape[1] - 1]
        table = create_frame(records[:, [*range(len(names)), -1]], None, (*names, "objective"))
        return table.rename_axis("iteration")

    # Goodness of fit

    @property
    def nobs(self) -> int:
        """The number of rows with a positive weight, each counted by its frequency."""
        return int(self._solution.solve_result.nobs)

    @property
    def df_resid(self) -> float:
        """`nobs` minus the number of coefficients that the data determine."""
        return int(self._solution.df_resid)

    @property
    def dropped_rows(self) -> list[int]:
        """The positions of the rows that had missing values."""
        return self._solution.rows.dropped_positions.tolist()

    @property
    def deviance(self) -> float:
        """The deviance, which under least squares is the residual sum of squares."""
        return float(self._solution.solve_result.deviance)

    @property
    @requires(Capability.NULL_MODEL | Capability.DEVIANCE)
    def null_deviance(self) -> float:
        """The deviance of the intercept and offset alone; for a mean function, of a constant."""
        return self._solution.null_deviance

    @property
    @requires(Capability.VARIANCE)
    def dispersion(self) -> float:
        """The family's known dispersion, or else Pearson's χ² over `df_resid`."""
        result, builder = self._solution.solve_result, self._solution.spec.builder
        return float(builder.report_dispersion(result.dispersion, result.auxiliary))

    @property
    @requires(Capability.VARIANCE)
    def residual_sd(self) -> float:
        """The square root of `dispersion`."""
        return math.sqrt(self.dispersion)

    @property
    @requires(Capability.LIKELIHOOD)
    def loglik(self) -> float:
        """The maximized log-likelihood; NaN for a quasi family."""
        return float(self._solution.describe()[0].log_likelihood)

    @property
    @requires(Capability.LIKELIHOOD)
    def aic(self) -> float:
        """Akaike's information criterion. An estimated dispersion counts as a parameter."""
        return float(measures.compute_aic(self.loglik, self._parameter_count))

    @property
    @requires(Capability.LIKELIHOOD)
    def bic(self) -> float:
        """The Bayesian information criterion, with parameters counted as in `aic`."""
        return float(measures.compute_bic(self.loglik, self._parameter_count, self.nobs))

    @property
    @requires(Capability.NULL_MODEL)
    def r2(self) -> float:
        """The fraction of the null deviance that the model explains. For a least-squares mean
        function, it is the squared correlation of the response with the fitted values."""
        if measures.uses_correlation(self._solution.spec):
            y, weights = self._solution.response
            return float(measures.compute_squared_correlation(y, self.fitted, weights))
        return float(measures.compute_deviance_r2(self.deviance, self.null_deviance))

    @property
    @requires(Capability.NULL_MODEL | Capability.DEVIANCE)
    def adj_r2(self) -> float:
        """`r2`, adjusted for the residual degrees of freedom."""
        return float(measures.adjust_r2(self._solution.spec, self.r2, self.nobs, self.df_resid))

    @property
    @requires(Capability.SCALAR_MEAN)
    def original_r2(self) -> float:
        """The squared correlation of y with its prediction, after inverting any ``log(y)`` or
        ``sqrt(y)``. This is Wooldridge's R², which is comparable with that of a model for y."""
        y, weights = self._solution.response
        return float(response_scale.compute_original_r2(self._solution, y, self.fitted, weights))

    # Tests and intervals

    def confint(self, level: float = 0.95, method: str = "wald", params: Names = None) -> DataFrame:
        """Return confidence intervals, with the columns ``lower`` and ``upper``.

        Parameters
        ----------
        level : float
        method : {"wald", "profile"}
            A Wald interval is symmetric on the scale of the parameter's transform, if it has one.
            A profile interval holds the values that a likelihood-ratio test does not reject. A
            limit that the data do not determine is infinite, or is the parameter's bound.
        params : str or list of str, optional
            Parameters or terms; by default all.

        Examples
        --------
        >>> fit.confint(0.9, method="profile", params="ec50")
        """
        check_choice("method", method, ("wald", "profile"))
        indices, uncertainty = find_param_indices(self._solution, params), self._uncertainty
        if method == "profile":
            limits = self._create_profiler().compute_intervals(indices, level)
        else:
            columns = uncertainty.compute_wald_columns(level)
            limits = np.column_stack([columns["lower"], columns["upper"]])[indices]
        return create_frame(limits, tuple(self._names[j] for j in indices), ("lower", "upper"))

    @requires(Capability.COEFFICIENTS)
    def profile(self, params: Names = None, level: float = 0.99, points: int = 21) -> DataFrame:
        """Return the profiles of `params`, on grids of `points` values that span their intervals.

        Each row fixes a ``param`` at a ``value``, and has the ``signed_root`` of the increase in
        scaled deviance. Where Wald inference is exact, that is linear in the value.
        """
        indices = find_param_indices(self._solution, params)
        return self._create_profiler().tabulate_curves(indices, level, points)

    def t_test(
        self, null: Any = 0, alternative: str = "two-sided", level: float = 0.95
    ) -> DataFrame:
        """Return the Wald test of each parameter, with the corresponding interval.

        Parameters
        ----------
        null : float or dict
            The value under the hypothesis: one for all parameters, or by name for some. It is
            tested on the scale of a parameter's transform if it lies inside that domain.
        alternative : {"two-sided", "less", "greater"}
        level : float

        Examples
        --------
        >>> fit.t_test({"log(area)": 1}, alternative="less")
        """
        return hypotheses.run_t_tests(self._uncertainty, null, alternative, level)

    def test(self, hypothesis: Any = None, method: str = "wald") -> HypothesisTest:
        """Test several restrictions jointly: by F if the dispersion is estimated, and else by χ².

        Parameters
        ----------
        hypothesis : str, list, dict or callable, optional
            Parameters or terms that are zero; values by parameter; or a function of the
            parameters, as for `delta`, that is zero. By default the model is tested against the
            null model, by the F or G test, or under a robust covariance by Wald's. A term that an
            interaction contains is tested at the reference level or zero of the other variables,
            as the result's `remark` says. List the interaction too to test it at all values.
        method : {"wald", "lr", "score"}

        Examples
        --------
        >>> fit.test(["region", "age"], method="lr")
        >>> fit.test(lambda p: p["labour"] + p["capital"] - 1)
        """
        return hypotheses.run_test(self._uncertainty, hypothesis, method)

    def delta(
        self,
        function: Callable,
        level: float = 0.95,
        null: ArrayLike = 0,
        alternative: str = "two-sided",
    ) -> DataFrame:
        """Return a function of the parameters, with its standard error by the delta method.

        Parameters
        ----------
        function : callable
            Written with NumPy or JAX. It names parameters as its arguments, or takes them all as
            one dict. It returns a number, an array, or a dict that names its results.
        level, null, alternative
            As for `t_test`, whose columns the result has.

        Examples
        --------
        >>> fit.delta(lambda p: {"ED50": -p["Intercept"] / p["dose"]})
        """
        return hypotheses.apply_delta_method(self._uncertainty, function, level, null, alternative)

    @requires(Capability.COEFFICIENTS | Capability.LINK)
    def ratios(self, level: float = 0.95, method: str = "wald") -> DataFrame:
        """Return the factor by which a unit of each column multiplies the odds, rate or response.

        The columns are the ``ratio`` and the ``percent`` change, with the limits from `confint`.

        Examples
        --------
        >>> GLM("died ~ dose", "binomial").fit(table).ratios(method="profile")
        """
        factor, name = response_scale.get_ratio_scale(self._solution)
        limits = self.confint(level, method).to_numpy()
        columns = measures.compute_ratios(factor, self.params.to_numpy(), limits)
        values = np.column_stack(list(columns.values()))
        return create_frame(values, self._names, tuple(columns)).rename_axis(columns=name)

    @requires(Capability.COEFFICIENTS)
    def anova(self, kind: str = "sequential") -> DataFrame:
        """Return the analysis of variance or deviance. A robust covariance gives Wald tests.

        Parameters
        ----------
        kind : {"sequential", "drop", "total", "II", "III"}
            Add the terms in the formula's order; drop each from the full model, unless an
            interaction contains it; or show the regression, the residuals and their total. A mean
            function is one term, unless its parameters have `formulas`. Type II tests each term
            after all that do not contain it. Type III tests it after all others, averaged with
            equal weights over the levels of factors, under any contrasts.
        """
        if kind not in ADJUSTED_KINDS:
            check_capabilities(self, "anova", Capability.NULL_MODEL)
        return tabulate_anova(self._uncertainty, kind)

    @requires(Capability.COEFFICIENTS)
    def estimate_means(
        self,
        factors: str | Sequence[str],
        by: Names = None,
        *,
        at: Mapping[str, Any] | None = None,
        scale: str | None = None,
        level: float = 0.95,
    ) -> MarginalMeans:
        """Return estimated marginal means, with `to_frame`, `compare_pairs` and `plot`.

        As in R's emmeans, the linear predictor is averaged with equal weights over the levels of
        the other factors. Covariates are at their means, and random effects at zero.

        Parameters
        ----------
        factors : str or list of str
            Columns of the data. Each combination of their levels gets a mean.
        by : str or list of str, optional
            Further such columns. Comparisons stay within each of their levels.
        at : dict, optional
            By column: values, ``"mean"`` or ``"sd"`` for a covariate, or some levels of a factor.
        scale : {"link", "response"}, optional
            The default is ``"link"``, except that `Multinomial` gives probabilities.
            ``"response"`` inverts the link, or a response such as ``log(y)``, after averaging.
        level : float

        Examples
        --------
        >>> fit.estimate_means("dose", by="sex", at={"age": 50}).compare_pairs()
        """
        options = factors, by, at, scale, level
        return MarginalMeans(self._uncertainty, self._create_mean_scale, *options)

    # Prediction

    @property
    def fitted(self) -> np.ndarray:
        """The fitted mean of each row that was used; a proportion if there are trials."""
        return self._solution.describe()[1].copy()

    def predict(self, data: Any = None, *, retransform: str | None = None, **columns: Any) -> Array:
        """Return the mean of new rows, on the scale of the response; NaN for an incomplete row.

        Parameters
        ----------
        data, **columns
            As for a model's `fit`; by default the rows that were fitted.
        retransform : {"smearing", "normal", "median"}, optional
            For ``log(y) ~`` or ``sqrt(y) ~``, predict y itself: its mean by Duan's smearing, its
            mean under normal errors (the factor exp(σ²/2)), or its median.

        Examples
        --------
        >>> OLS("log(wage) ~ age").fit(table).predict(age=[30, 40], retransform="smearing")
        """
        means = self._predict_means(self._read_new_rows(data, columns))
        if retransform is None:
            return means
        return retransform_means(self._solution, means, retransform)

    def predict_interval(
        self,
        data: Any = None,
        kind: str = "confidence",
        level: float = 0.95,
        *,
        weights: ArrayLike | None = None,
        retransform: str | None = None,
        **columns: Any,
    ) -> DataFrame:
        """Return predictions as ``fit``, ``lower`` and ``upper``. ``columns.name`` is their scale.

        Parameters
        ----------
        data, retransform, **columns
            As for `predict`.
        kind : {"confidence", "prediction"}
            An interval for the mean, or for one new response.
        weights : float or array, optional
            For a prediction interval: the precision weights of the new rows, or their numbers of
            binomial trials. By default they are read from the columns that the model names.

        Examples
        --------
        >>> fit.predict_interval(dose=[1, 10], kind="prediction")
        """
        check_interval_options(kind, weights)
        solution, rows = self._solution, self._read_new_rows(data, columns)
        values = self._predict_limits(rows, kind, check_level(level), weights)
        response = solution.spec.builder.form.response_name
        if retransform is not None:
            scale, limits = response_scale.require_response_scale(solution), values[1:]
            values, response = retransform_means(solution, values, retransform), scale.column
            if kind == "prediction":  # quantiles need no correction for bias
                values[1:] = scale.invert(limits)
        index = rows.index if rows else solution.rows.labels
        table = create_frame(values.T, index, ("fit", "lower", "upper"))
        return table.rename_axis(columns=response)

    @requires(Capability.SCALAR_MEAN)
    def predict_inverse(
        self,
        y: ArrayLike,
        level: float = 0.95,
        kind: str = "prediction",
        *,
        weights: ArrayLike | None = None,
        bounds: tuple[float | None, float | None] | None = None,
        **columns: Any,
    ) -> DataFrame:
        """Return the predictor's value at each response, as ``estimate``, ``lower`` and ``upper``.

        The interval holds the values around the estimate at which `predict_interval` contains `y`.
        A limit that the data do not determine is the end of the predictor's domain, or infinite.

        Parameters
        ----------
        y : float or array
            Responses, on the scale of `predict`. One that the curve never reaches gives NaN.
        level : float
        kind : {"prediction", "confidence"}
            Whether each `y` is a new measurement, or a value of the mean.
        weights : float or array, optional
            As for `predict_interval`. For the average of m measurements, give m.
        bounds : (low, high), optional
            The range in which to solve, which selects a branch of a curve that is not monotone.
        **columns
            Values of the other predictors: one, or one for each `y`. A factor that is left out
            gives rows for each of its levels.

        Examples
        --------
        >>> fit.predict_inverse([0.35, 0.80], weights=3, plate="B")
        """
        check_choice("kind", kind, ("confidence", "prediction"))
        arguments = y, kind, level, bounds, weights, columns
        return tabulate_inversion(self, read_query(self._solution, self._read_new_rows, *arguments))

    @requires(Capability.COEFFICIENTS | Capability.SCALAR_MEAN)
    def estimate_effective_dose(
        self,
        fractions: ArrayLike = 0.5,
        level: float = 0.95,
        *,
        bounds: tuple[float | None, float | None] | None = None,
        **columns: Any,
    ) -> DataFrame:
        """Return the doses at `fractions` of the curve's span, with the columns of
        `predict_inverse`.

        The span runs from the left asymptote, or else from the mean at dose zero, to the right
        asymptote. Intervals are by the delta method, in log(dose) if the curve begins at zero.

        Parameters
        ----------
        fractions : float or array
            Between 0 and 1; 0.9 gives the ED90.
        level : float
        bounds : (low, high), optional
            Doses at which the span ends instead, as for a curve without an asymptote.
        **columns
            As for `predict_inverse`.

        Examples
        --------
        >>> fit.estimate_effective_dose([0.1, 0.5, 0.9])
        """
        arguments = fractions, None, level, bounds, None, columns
        return tabulate_inversion(self, read_query(self._solution, self._read_new_rows, *arguments))

    @requires(Capability.COEFFICIENTS)
    def slopes(
        self, variables: Names = None, at: Any = None, scale: str = "response", level: float = 0.95
    ) -> DataFrame:
        """Return average marginal effects, with the columns of `t_test`.

        The effect of a predictor is the derivative of the mean, through all terms that use it,
        averaged over the rows. For a factor or a 0/1 column it is each level's difference from the
        reference, and for a step function such as ``I(age >= 65)`` each step's from the first.

        Parameters
        ----------
        variables : str or list of str, optional
            Columns of the data; by default all predictors.
        at : dict or "mean", optional
            Fix some predictors first: each at values, at its ``"mean"``, or with ``"sd"`` at its
            mean and one standard deviation on either side. ``"mean"`` fixes all numeric ones.
        scale : {"response", "link"}

        Examples
        --------
        >>> OLS("y ~ x * z + I(x^2)").fit(table).slopes("x", at={"z": "sd"})
        """
        check_choice("scale", scale, ("response", "link"))
        builder = self._solution.spec.builder
        link, title = get_link(builder), builder.form.response_name
        if scale == "link":
            title = title if link.name == "identity" else f"{link.name}({title})"
            link = LINKS["identity"]
        return tabulate_slopes(self._uncertainty, variables, at, level, SumLinkedMeans(link), title)

    # Diagnostics

    def residuals(self, kind: str = "response") -> np.ndarray:
        """Return the residual of each row that was used.

        Parameters
        ----------
        kind : {"response", "pearson", "deviance", "standardized", "studentized"}
            The last two are those of `influence`.
        """
        check_choice("kind", kind, ("response", "pearson", "deviance", *RESIDUAL_MEASURES))
        solution = self._solution
        if kind == "response":
            return solution.observed.y - solution.describe()[1]
        table = self.influence(columns=kind) if kind in RESIDUAL_MEASURES else solution.residuals
        return np.array(table[kind])

    @requires(Capability.ROW_DIAGNOSTICS)
    def influence(self, exact: bool = False, *, columns: Names = None) -> DataFrame:
        """Return influence measures for each row.

        The columns are ``leverage``, the ``standardized`` and ``studentized`` residuals,
        ``cooks_distance``, ``dffits``, and each parameter's ``dfbeta[name]`` and ``dfbetas[name]``.

        Parameters
        ----------
        exact : bool
            Refit without each row. The default is R's one-step approximation, exact for `OLS`.
        columns : str or list of str, optional
            Compute only these, which saves time and memory. ``"dfbeta"`` and ``"dfbetas"`` each
            stand for one column for each parameter.

        Examples
        --------
        >>> fit.influence().nlargest(3, "cooks_distance")
        """
        return influence.tabulate_influence(self._solution, exact, columns)

    @property
    @requires(Capability.ROW_DIAGNOSTICS)
    def press(self) -> float:
        """The weighted sum of squared leave-one-out errors, computed from the leverages. It is
        exact for `OLS`. For other models, ``cross_validate(None)`` refits."""
        weights, leverage = self._solution.response[1], self._solution.compute_scores().leverage
        return float(influence.compute_press(self.residuals(), weights, leverage))

    @requires(Capability.ROW_DIAGNOSTICS)
    def cross_validate(self, folds: Labels = 10, seed: int | None = None) -> CrossValidation:
        """Predict each fold from a refit on the others. Each refit repeats any `select`.

        Parameters
        ----------
        folds : int, str, array or None
            A number of random folds; a column or an array with each row's fold; or None to leave
            out one observation at a time.
        seed : int, optional
        """
        reselect = self._selection.refit_folds if self._selection else None
        return influence.cross_validate(self._solution, folds, seed, reselect)

    @requires(Capability.COEFFICIENTS | Capability.VARIANCE | Capability.UNPENALIZED)
    def vif(self, adjusted: bool = False) -> Series:
        """Return generalized variance inflation factors by term; for a function, by parameter.

        If `adjusted`, return their roots of order 2·df, which are comparable across terms.
        """
        return checks.compute_vif(self._solution, adjusted)

    @requires(Capability.COEFFICIENTS | Capability.VARIANCE)
    def condition_number(self, scaled: bool = True) -> float:
        """Return the condition number of the weighted design or Jacobian.

        If `scaled`, the columns have unit length, and a value above 30 indicates collinearity.
        """
        return checks.compute_condition_number(self._solution, scaled)

    @requires(Capability.ROW_DIAGNOSTICS | Capability.UNPENALIZED)
    def lack_of_fit(self, bins: int | None = None, by: str | None = None) -> HypothesisTest:
        """Test the form of the mean against a model that adds a constant for each group of rows.

        Parameters
        ----------
        bins : int, optional
            Group by this many quantiles. By default rows with equal predictors form a group, which
            gives the pure-error F test.
        by : str, optional
            The column to group by. Bins default to the only predictor, or else the fitted values.
        """
        self._uncertainty.require_model_based("A lack-of-fit test")
        return checks.run_lack_of_fit(self._solution, bins, by)

    @requires(Capability.ROW_DIAGNOSTICS)
    def breusch_pagan(self, on: Names = None) -> HypothesisTest:
        """Test whether the variance of the Pearson residuals depends on the columns `on`, which
        default to those of the model. This is Koenker's studentized version."""
        return checks.run_breusch_pagan(self._solution, on)

    @requires(Capability.ROW_DIAGNOSTICS | Capability.UNPENALIZED)
    def durbin_watson(
        self, alternative: str = "greater", order: str | None = None
    ) -> HypothesisTest:
        """Test for autocorrelation of the Pearson residuals, by default positive, in the order of
        the rows or of the column `order`."""
        return checks.run_durbin_watson(self._solution, alternative, order)

    @requires(Capability.ROW_DIAGNOSTICS)
    def overdispersion(self) -> HypothesisTest:
        """Test Pearson's χ² against `df_resid`, for counts, proportions or a known SD."""
        return checks.run_overdispersion(self._solution)

    @requires(Capability.ROW_DIAGNOSTICS | Capability.UNPENALIZED)
    def curvature(self, level: float = 0.95) -> Curvature:
        """Return measures of nonlinearity, which show whether Wald inference at `level` is
        reliable for a least-squares mean function."""
        return measure_curvature(self._solution, level)

    # Resampling

    def bootstrap(
        self,
        reps: int,
        scheme: str | None = None,
        seed: int | None = None,
        *,
        strata: Labels = None,
        multipliers: str | None = None,
        block_length: int | None = None,
        executor: Executor | None = None,
        progress: bool | None = None,
    ) -> Bootstrap:
        """Refit the model on `reps` resamples.

        A fit from `select` repeats the selection in each resample. The result then has the
        coefficients of all candidate terms, which are zero where a term was not selected.

        Parameters
        ----------
        reps : int
        scheme : str, optional
            ``"pairs"``, ``"cluster"``, ``"block"`` and ``"bayesian"`` reweight the rows;
            ``"residual"``, ``"wild"`` and ``"parametric"`` draw new responses. The default is
            ``"cluster"`` if the fit has clusters, ``"block"`` under a HAC covariance, and else
            ``"pairs"``. ``"wild"`` and ``"bayesian"`` draw by cluster if there are clusters.
        seed : int, optional
            Replicate i depends only on the seed and on i.
        strata : str or array, optional
            A column or labels. Rows, clusters or residuals are drawn within each stratum.
        multipliers : {"rademacher", "mammen", "webb"}, optional
            The distribution of the wild bootstrap's multipliers.
        block_length : int, optional
            By default the cube root of the number of rows.
        executor : concurrent.futures.Executor, optional
            By default the refits run on this process's threads.
        progress : bool, optional
            Whether to show a progress bar; by default only on long runs.

        Examples
        --------
        >>> fit.bootstrap(9_999, seed=1).confint(method="bca")
        """
        reps, seed, fit = check_reps(reps), choose_seed(seed), self._embed_in_full_model()
        run = ResamplingRun(fit._uncertainty, seed, strata, executor=executor, progress=progress)
        resolved = run.resolve_scheme(scheme, multipliers=multipliers, block_length=block_length)
        replicates = run.draw_replicates(resolved, reps, self._selection)
        warn_about_statuses(
            replicates.status[0], "replicates", prefix=self._solution.message_prefix
        )
        return Bootstrap(fit, replicates, seed, None)

    def jackknife(
        self, *, executor: Executor | None = None, progress: bool | None = None
    ) -> Jackknife:
        """Refit without each row in turn or, if the fit has clusters, without each cluster."""
        uncertainty = self._embed_in_full_model()._uncertainty
        run = ResamplingRun(uncertainty, 0, None, executor=executor, progress=progress)
        units = count_units(run)
        replicates = run.draw_replicates(Scheme("jackknife"), len(units), self._selection)
        warn_about_statuses(replicates.status[0], "refits", prefix=self._solution.message_prefix)
        return Jackknife(uncertainty.solution.spec, replicates, units, None)

    @requires(Capability.COEFFICIENTS)
    def bootstrap_test(
        self,
        null: Names | Mapping[str, ArrayLike],
        reps: int = 9_999,
        scheme: str | None = None,
        seed: int | None = None,
        *,
        alternative: str = "two-sided",
        strata: Labels = None,
        multipliers: str | None = None,
        block_length: int | None = None,
        executor: Executor | None = None,
        progress: bool | None = None,
    ) -> ResamplingTest:
        """Test values of coefficients against a bootstrap of the statistic under the hypothesis.

        Parameters
        ----------
        null : str, list of str or dict
            Coefficients or terms that are zero, or their values by name.
        scheme : str, optional
            The default is ``"wild"`` under least squares, which with clusters gives the wild
            cluster bootstrap-t, and ``"parametric"`` for a GLM with its model-based covariance.
        alternative : {"two-sided", "less", "greater"}
        reps, seed, strata, multipliers, block_length, executor, progress
            As for `bootstrap`.

        Examples
        --------
        >>> OLS("y ~ x", cluster="state").fit(table).bootstrap_test({"x": 1}, seed=1).pvalue
        """
        reps, seed = check_reps(reps), choose_seed(seed)
        run = ResamplingRun(self._uncertainty, seed, strata, executor=executor, progress=progress)
        values = null_tests.read_null(self._solution, null)
        options = {"multipliers": multipliers, "block_length": block_length, "under_null": True}
        resolved = run.resolve_scheme(scheme, **options)
        return null_tests.run_test(run, values, resolved, reps, alternative)

    @requires(Capability.ROW_DIAGNOSTICS | Capability.UNPENALIZED)
    def permutation_test(
        self,
        null: Names | Mapping[str, ArrayLike],
        reps: int = 9_999,
        seed: int | None = None,
        *,
        alternative: str = "two-sided",
        strata: Labels = None,
        executor: Executor | None = None,
        progress: bool | None = None,
    ) -> ResamplingTest:
        """Test coefficients by permuting rows, within any `strata`.

        Under least squares it permutes the residuals of the restricted fit. In a GLM it permutes
        the residuals of the tested columns on the other columns. Both are exact if the null model
        has only an intercept. The parameters are those of `bootstrap_test`.

        Examples
        --------
        >>> fit.permutation_test("treatment", strata="site", seed=1).pvalue
        """
        reps, seed = check_reps(reps), choose_seed(seed)
        run = ResamplingRun(self._uncertainty, seed, strata, executor=executor, progress=progress)
        values = null_tests.read_null(self._solution, null)
        scheme = null_tests.choose_permutation(run, values)
        return null_tests.run_test(run, values, scheme, reps, alternative)

    @requires(Capability.COEFFICIENTS)
    def make_generator(self, *, columns: Names = None, groups: str | None = None) -> FitGenerator:
        """Return a generator that draws from the fitted model at its design, for `Study`,
        `sample_size` and `sampling_distribution`. Random effects are drawn anew.

        A grid column named as a parameter, a variance component or ``dispersion`` sets its true
        value. ``group_count`` repeats or cuts whole groups, and ``row_count`` the rows within the
        groups, so that each arm keeps its share.

        Parameters
        ----------
        columns : str or list of str, optional
            Further columns of the pilot's data to pass on, for methods that need them.
        groups : str, optional
            The column whose groups ``group_count`` counts; by default the model's first that is
            not nested in another.

        Examples
        --------
        >>> grid = {"row_count": [50, 100], "arm[T.b]": [0, 0.5]}
        >>> Study(fit.make_generator(), fit.model, grid).run(1000, seed=1).summary()
        """
        options = self.simulator_type, self.cov_type, () if columns is None else columns, groups
        return create_generator(self.model, self._solution, *options)

    def _embed_in_full_model(self) -> Self:
        """Return a fit from `select` as one of the full model, and any other fit unchanged."""
        if (selection := self._selection) is None:
            return self
        solution, clusters = selection.embed_solution(self._solution), self._uncertainty.clusters
        return type(self)(selection.model, Uncertainty(solution, self.cov_type, clusters))

    # Display

    @property
    def plot(self) -> Plots:
        """The plots. Call it for the default one, or choose `curve`, `components`, `diagnostics`,
        `residuals`, `qq`, `scale_location`, `leverage`, `added_variables`, `profile` or
        `slopes`."""
        return Plots(self)

    def summary(self) -> Summary:
        """Return a printout, which has `to_markdown()`, `to_latex()` and `to_frame()`."""
        return text.summarize_fit(self)

    def __repr__(self) -> str:
        return f"<Fit of {self.model!r}: {self.status}, {self.nobs:,} rows>"

    @property
    def _is_large(self) -> bool:
        return len(self._summary_indices) > 200

    # Hooks for the result of a model

    @property
    def _parameter_count(self) -> float:
        """The number of estimated parameters, for `aic`, `bic` and `compare`."""
        rank = int(self._solution.solve_result.rank)
        return cast(int, measures.count_parameters(self._solution.spec.builder, rank))

    @property
    def _distribution_name(self) -> str:
        """The label with which `compare` distinguishes fits of different distributions."""
        family = self._solution.spec.builder.family
        return family.name if family else type(self.model).__name__

    @property
    def _summary_indices(self) -> list[int]:
        """The coefficients that the summary lists."""
        return list(range(len(self._names)))

    @property
    def _default_residual_kind(self) -> str:
        """The kind of residual that plots show."""
        builder = self._solution.spec.builder
        is_least_squares = builder.family and builder.family.is_least_squares(get_link(builder))
        is_unweighted = is_least_squares and np.all(self._solution.observed.weights == 1)
        return "response" if is_unweighted else "pearson"

    def _compute_standardized_residuals(self) -> np.ndarray:
        """Return residuals of unit variance for plots. Dependent rows have no leverage."""
        if self._solution.spec.builder.traits.has_dependent_rows:
            return self.residuals("pearson") / self.dispersion**0.5
        return self.residuals("standardized")

    def _format_model_facts(self) -> list[str]:
        """Return the parts of the summary's second line that follow the number of rows."""
        return text.format_model_facts(self._solution)

    def _format_footer_entries(self) -> dict[str, str]:
        """Return footer lines for `side_by_side`, by title. A "Yes" is "No" for other fits."""
        return {}

    def _format_measures(self) -> list[str]:
        """Return the summary's lines on goodness of fit."""
        return text.format_measures(self)

    def _create_extra_sections(self) -> list[Section]:
        """Return the summary's tables after that of the coefficients."""
        return []

    def _contains_submodel(self, other: "Fit") -> bool:
        """For `compare`, if the likelihood is "exact": return True if `other` is nested in this."""
        return False

    def _has_submodel_on_boundary(self, other: "Fit") -> bool:
        """For `compare`: return True if the nested `other` has one parameter on a bound."""
        return False

    def _check_comparable(self, other: "Fit") -> None:
        """For `compare`: raise InputError if the criteria of `other` are on another scale."""

    def _read_new_rows(self, data: Any, columns: dict[str, Any]) -> NewRows | None:
        """Return the rows to predict. Here and in the next two hooks, None means the fit's."""
        if data is None and not columns:
            return None
        return NewRows.read(self._solution, self.model.mean, data, columns)

    def _predict_means(self, rows: NewRows | None) -> np.ndarray:
        return predict_means(rows) if rows else self.fitted

    def _predict_limits(self, rows: NewRows | None, kind: str, level: float, weights: Any) -> Array:
        return predict_limits(self._uncertainty, rows, kind, level, weights)

    def _compute_bands(
        self, replicates: Replicates, data: Any, columns: dict[str, Any], level: float, method: str
    ) -> DataFrame:
        rows = self._read_new_rows(data, columns) or NewRows.fitted(self._solution)
        return compute_bands(rows, replicates, check_level(level), method)

    def _arrange_limits(self, table: DataFrame, data: Any, columns: dict[str, Any]) -> DataFrame:
        """Return the limits from `_compute_bands` with the rows and columns that users see."""
        return table

    def _create_mean_scale(self, scale: str | None) -> MeanScale:
        """Return the quantity that `estimate_means` averages."""
        reason = find_missing_reason(self, Capability.SCALAR_MEAN)
        return create_predictor_scale(self._solution, scale, reason)

    def _create_profiler(self) -> Profiler:
        self._uncertainty.require_model_based("A profile")
        return Profiler(self._solution, getattr(self.model, "profiles_at_chi_squared", False))


class _FittableModel(BindableModel, Protocol):
    def get_fit_type(self, layout: ResponseLayout | None) -> type[Fit]: ...


def create_fit(model: _FittableModel, solution: Solution) -> Fit:
    """Return the model's result. Raise if the solve failed, and warn unless it converged."""
    raise_if_failed(solution)
    if solution.status != Status.CONVERGED:
        solution.warn(describe_fit_status(solution))
    fit_type = model.get_fit_type(solution.rows.table.layout)
    fit = fit_type(model, fit_type.uncertainty_type(solution, model.cov))
    warn_of_undefined_stderr(fit._uncertainty, fit.df_resid)
    return fit
