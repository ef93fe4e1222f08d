"""The result of fitting many data sets at once."""

import copy
from collections.abc import Callable, Hashable, Iterator, Mapping
from concurrent.futures import Executor
from functools import cached_property, partial
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike

from jaxreg.arrays.types import Array, Scalar
from jaxreg.binding.batch_estimates import BatchEstimates, BatchSourceFits
from jaxreg.binding.batch_solution import BatchSolution, FittedChunk
from jaxreg.binding.batches import Batch
from jaxreg.binding.builder import require_likelihood
from jaxreg.binding.pandas_labels import create_frame, create_series, decode_statuses
from jaxreg.binding.spec import get_derivative_method
from jaxreg.binding.status_messages import format_status_counts, warn_about_statuses
from jaxreg.errors import InputError, check_choice, warn_fit
from jaxreg.inference import wald
from jaxreg.inference.contrasts import compute_test
from jaxreg.inference.covariance import CLUSTERED_COV_TYPES
from jaxreg.report.summary import Printable, Summary
from jaxreg.report.types import DataFrame, Series
from jaxreg.resampling.resampler import Resampler
from jaxreg.resampling.scheme_selection import choose_scheme
from jaxreg.results import measures
from jaxreg.results.analysis import checks
from jaxreg.results.analysis.hypotheses import read_null
from jaxreg.results.analysis.influence import RESIDUAL_MEASURES, compute_press
from jaxreg.results.analysis.terms import find_param_indices
from jaxreg.results.batch import hypotheses, predictions
from jaxreg.results.batch import measures as chunk_measures
from jaxreg.results.batch.calibration import check_common_origin, tabulate_inversions
from jaxreg.results.batch.labels import BatchLabels
from jaxreg.results.batch.measures import Description
from jaxreg.results.batch.mirroring import check_mirrored, create_single_fit_error, mirrors
from jaxreg.results.batch.plots import BatchPlots
from jaxreg.results.batch.predictions import ChunkRows
from jaxreg.results.batch.profiles import compute_profile_limits
from jaxreg.results.batch.summary import (
    describe_common_branch,
    describe_unlabelled_rows,
    summarize_estimates,
    summarize_fits,
)
from jaxreg.results.batch.uncertainty import ChunkUncertainty
from jaxreg.results.capabilities import Capability, check_capabilities, requires
from jaxreg.results.fit import Fit, create_fit
from jaxreg.results.interfaces import Names
from jaxreg.results.labelled_output import convert_to_xarray
from jaxreg.results.parameter_tree import build_param_tree
from jaxreg.results.predictions import response_scale
from jaxreg.results.predictions.intervals import check_interval_options, resolve_new_weights
from jaxreg.results.predictions.new_rows import NewRows
from jaxreg.results.resampling.bootstraps import Bootstraps
from jaxreg.results.resampling.replicates import Replicates
from jaxreg.results.uncertainty import require_model_based
from jaxreg.runtime.pickling import Picklable
from jaxreg.runtime.streams import check_reps, choose_seed, create_stream
from jaxreg.solvers.interfaces import Status

_MAX_NAMED_DATASETS = 5  # in a batch's warning
_LIMIT_COLUMNS = ("fit", "lower", "upper")


class Fits(Printable, Picklable):
    """The fits of many data sets, as returned by a model's `fit_many`.

    The members are those of `Fit` with a leading index of data sets, and are NaN where a fit
    failed. Each is computed when it is used, for all data sets at once. `fits[key]` fits one data
    set again and returns its `Fit`. Iteration yields the keys.

    Attributes
    ----------
    model : Model
    cov_type : str
    """

    # A model's subclass may set these, and override the hooks at the end of the class.
    uncertainty_type: ClassVar[type[ChunkUncertainty]] = ChunkUncertainty
    _has_conditional_means: ClassVar[bool] = False  # they depend on more than the predictors

    def __init__(self, batch: Batch[Any], executor: Executor | None, progress: bool | None) -> None:
        self._batch = batch
        self._estimates = estimates = batch.run(executor, progress)
        self._solution, self._labels = BatchSolution(batch, estimates), BatchLabels(batch)
        self.cov_type: str = batch.model.cov
        note = describe_unlabelled_rows(batch)
        notes = [self._name_datasets(estimates.status > 0), note and f"{note}. See dropped_rows."]
        warn_about_statuses(estimates.status, "fits", " ".join(filter(None, notes)))

    @property
    def model(self) -> Any:
        return self._batch.model

    @cached_property
    def status(self) -> Series:
        """How each fit ended."""
        return create_series(decode_statuses(self._estimates.status), self._batch.labels, "status")

    @cached_property
    def deviance(self) -> Series:
        return self._labels.label_scalars(self._estimates.deviance, "deviance")

    @cached_property
    def nobs(self) -> Series:
        return self._labels.label_scalars(self._estimates.nobs, "nobs")

    # Estimates and their covariance

    @cached_property
    def params(self) -> DataFrame:
        """The estimates, with a row for each data set."""
        return self._labels.label_vectors(self._estimates.params)

    @cached_property
    def stderr(self) -> DataFrame:
        """The standard errors, with a row for each data set."""
        return self._labels.label_vectors(self._estimates.stderr)

    @cached_property
    def auxiliary(self) -> DataFrame:
        """As `Fit.auxiliary`."""
        names = self._batch.spec.builder.auxiliary_names
        return self._labels.label_vectors(self._estimates.auxiliary, names)

    @property
    def param_tree(self) -> dict[str, Any]:
        """The estimates in the structure of `start`, each with a leading axis of data sets."""
        return build_param_tree(self._batch.spec.parameters, self._estimates.params)

    @property
    def derivative_method(self) -> str:
        """``"numerical"`` if a function could not be traced, and otherwise ``"automatic"``."""
        return get_derivative_method(self._batch.spec)

    @property
    @mirrors("uncertainty_type")
    def cov(self) -> DataFrame:
        """The covariances, with a row for each data set and parameter."""
        names = self._batch.spec.names
        matrices = self._collect(lambda uncertainty: uncertainty.matrix, (len(names),) * 2)
        return self._labels.tabulate(
            dict(zip(names, matrices.transpose(2, 0, 1), strict=True)), names
        )

    @property
    def statistics(self) -> DataFrame:
        """The estimates over their standard errors: t if the dispersion is estimated, else z."""
        return self.params / self.stderr

    @property
    def pvalues(self) -> DataFrame:
        """The p-values of two-sided Wald tests against zero, with one row for each data set."""
        with np.errstate(all="ignore"):
            statistics = self._estimates.params / self._estimates.stderr
        return self._labels.label_vectors(wald.compute_two_sided_pvalue(statistics, self._test_df))

    @property
    def df_test(self) -> Series | DataFrame:
        """The degrees of freedom of tests and intervals; a table if they vary by parameter."""
        if self._solution.solved_mask.any() and np.ndim(self._create_representative().df_test):
            return self._labels.label_vectors(self._test_df)
        return self._label_scalars(self._test_df[:, 0], "df_test")

    @property
    @mirrors("uncertainty_type")
    def n_clusters(self) -> Series:
        """The number of clusters of a clustered covariance."""
        if self.cov_type not in CLUSTERED_COV_TYPES:
            raise AttributeError("Only a fit with a clustered covariance has n_clusters.")
        return self._label_scalars(self._collect(lambda each: each.cluster_counts), "n_clusters")

    @mirrors("uncertainty_type")
    def with_cov(self, cov: str, cluster: None = None, *, lags: int | None = None) -> Self:
        """Return the same fits under another covariance, as `Fit.with_cov` does.

        The clusters are those of the model. For others, give it ``cluster=`` and fit again.
        """
        if not (cluster is None or np.array_equal(cluster, self.model.weighting.cluster)):
            raise InputError("A batch keeps its model's clusters. Give the model cluster= instead.")
        fits, size = copy.copy(self), len(self._batch.spec.names)
        fits.cov_type = self._create_representative().with_cov(cov, lags=lags).cov_type

        def compute_stderr(uncertainty: ChunkUncertainty) -> np.ndarray:
            gradients = np.broadcast_to(np.eye(size), uncertainty.root.shape)
            return np.stack(uncertainty.propagate(gradients, of_mean=None), axis=1)

        stderr, df = fits._collect(compute_stderr, (2, size)).swapaxes(0, 1)
        fits._estimates = self._estimates._replace(stderr=stderr, df=df)
        fits.stderr = self._labels.label_vectors(stderr)
        return fits

    @property
    def theta(self) -> Series:
        """The negative binomial's theta."""
        theta = measures.compute_theta(self._batch.spec, self._estimates.point)
        return self._label_scalars(theta, "theta")

    @property
    def theta_stderr(self) -> Series:
        """The standard error of `theta` with the coefficients held fixed."""
        theta, count = self.theta.to_numpy(), self.model.family.auxiliary_count
        information = self._collect(lambda each: each.detail.shape_information[:, :count], (count,))
        return self._label_scalars(
            measures.compute_theta_stderr(theta, information), "theta_stderr"
        )

    # Goodness of fit

    @property
    @mirrors()
    def df_resid(self) -> Series:
        """`nobs` minus the number of coefficients that the data determine."""
        return self._label_scalars(self._estimates.df_resid, "df_resid")

    @property
    def dropped_rows(self) -> list:
        """The positions of the rows that had a missing value or no `by` label.

        For stacked arrays each is a pair of a data set and a row.
        """
        return self._batch.datasets.list_dropped_rows()

    @property
    @requires(Capability.NULL_MODEL | Capability.DEVIANCE)
    @mirrors()
    def null_deviance(self) -> Series:
        """The deviance of the intercept and offset alone; for a mean function, of a constant."""
        return self._label_scalars(self._null_deviance, "null_deviance")

    @property
    @requires(Capability.VARIANCE)
    @mirrors()
    def dispersion(self) -> Series:
        """The family's known dispersion, or else Pearson's χ² over `df_resid`."""
        arguments = self._estimates.dispersion, self._estimates.auxiliary
        return self._label_scalars(
            self._batch.spec.builder.report_dispersion(*arguments), "dispersion"
        )

    @property
    @requires(Capability.VARIANCE)
    @mirrors()
    def residual_sd(self) -> Series:
        """The square root of `dispersion`."""
        return self._label_scalars(np.sqrt(self.dispersion), "residual_sd")

    @property
    @requires(Capability.LIKELIHOOD)
    @mirrors()
    def loglik(self) -> Series:
        """The maximized log-likelihood; NaN for a quasi family."""
        return self._label_scalars(self._loglik, "loglik")

    @property
    @requires(Capability.LIKELIHOOD)
    @mirrors("_parameter_count")
    def aic(self) -> Series:
        """Akaike's information criterion. An estimated dispersion counts as a parameter."""
        return self._label_scalars(measures.compute_aic(self.loglik, self._parameter_count), "aic")

    @property
    @requires(Capability.LIKELIHOOD)
    @mirrors("_parameter_count")
    def bic(self) -> Series:
        """The Bayesian information criterion, with parameters counted as in `aic`."""
        bic = measures.compute_bic(self.loglik, self._parameter_count, self._estimates.nobs)
        return self._label_scalars(bic, "bic")

    @property
    @requires(Capability.NULL_MODEL)
    @mirrors("fitted")
    def r2(self) -> Series:
        """The fraction of the null deviance that the model explains. For a least-squares mean
        function, it is the squared correlation of the response with the fitted values."""
        if measures.uses_correlation(self._batch.spec):
            return self._label_scalars(self._squared_correlation, "r2")
        r2 = measures.compute_deviance_r2(self._estimates.deviance, self._null_deviance)
        return self._label_scalars(r2, "r2")

    @property
    @requires(Capability.NULL_MODEL | Capability.DEVIANCE)
    @mirrors()
    def adj_r2(self) -> Series:
        """`r2`, adjusted for the residual degrees of freedom."""
        arguments = self.r2.to_numpy(), self._estimates.nobs, self.df_resid.to_numpy()
        return self._label_scalars(measures.adjust_r2(self._batch.spec, *arguments), "adj_r2")

    @property
    @requires(Capability.SCALAR_MEAN)
    @mirrors("fitted")
    def original_r2(self) -> Series:
        """The squared correlation of y with its prediction, after inverting any ``log(y)``."""
        compute = partial(response_scale.compute_original_r2, self._solution)
        return self._label_scalars(self._compare_fitted(compute), "original_r2")

    # Tests and intervals

    def confint(self, level: float = 0.95, method: str = "wald", params: Names = None) -> DataFrame:
        """Return intervals as ``lower`` and ``upper``, for each data set and parameter.

        The arguments are those of `Fit.confint`.

        Examples
        --------
        >>> fits.confint().xs("ec50", level="param")
        >>> fits.confint(method="profile", params="ec50")
        """
        indices = find_param_indices(self._solution, params)
        lower, upper = self._compute_limits(indices, level, method).transpose(2, 0, 1)
        names = [self._batch.spec.names[j] for j in indices]
        return self._labels.tabulate({"lower": lower, "upper": upper}, names)

    def t_test(
        self, null: Any = 0, alternative: str = "two-sided", level: float = 0.95
    ) -> DataFrame:
        """Return the columns of `Fit.t_test`, for each data set and tested parameter."""
        null = read_null(self._solution, null)
        columns, mask = self._compute_wald_columns(level, null, alternative), ~np.isnan(null)
        names = np.array(self._batch.spec.names)[mask].tolist()
        return self._labels.tabulate({key: columns[key][:, mask] for key in columns}, names)

    def to_frame(self, level: float = 0.95) -> DataFrame:
        """Return the columns of `Fit.t_test` and the status, for each data set and parameter.

        Examples
        --------
        >>> fits.to_frame().xs("ec50", level="param").to_csv("ec50.csv")
        """
        status = self._estimates.status.repeat(len(self._batch.spec.names))
        return self.t_test(level=level).assign(status=decode_statuses(status))

    @mirrors("uncertainty_type")
    def test(self, hypothesis: Any = None, method: str = "wald") -> DataFrame:
        """Run `Fit.test` on each data set.

        Returns
        -------
        DataFrame
            ``statistic``, ``pvalue``, ``df`` and ``df_resid``, as in a `HypothesisTest`. The first
            two are NaN for a data set that leaves the test undefined.

        Examples
        --------
        >>> fits.test({"slope": 1}, method="lr")["pvalue"]
        """
        return self._tabulate_test(
            hypotheses.create_test(self._solution, self.cov_type, hypothesis, method)
        )

    @mirrors("uncertainty_type")
    def delta(
        self,
        function: Callable,
        level: float = 0.95,
        null: ArrayLike = 0,
        alternative: str = "two-sided",
    ) -> DataFrame:
        """Return the columns of `Fit.delta`, for each data set and result of `function`.

        Examples
        --------
        >>> fits.delta(lambda ec50: {"pEC50": -jnp.log10(ec50)})
        """
        quantity, names = hypotheses.trace_function(self._solution, function)
        null = wald.check_finite_numbers("null", null, len(names))
        compute = partial(hypotheses.apply_delta_method, quantity)
        values = self._collect(compute, (3, len(names)), row_count=len(names)).swapaxes(0, 1)
        columns = wald.compute_wald_columns(*values, level, null, alternative)  # type: ignore[call-arg]
        return self._labels.tabulate(columns, names)

    @requires(Capability.COEFFICIENTS | Capability.LINK)
    @mirrors()
    def ratios(self, level: float = 0.95, method: str = "wald") -> DataFrame:
        """Return the columns of `Fit.ratios`, for each data set and parameter."""
        (factor, name), names = (
            response_scale.get_ratio_scale(self._solution),
            self._batch.spec.names,
        )
        limits = self._compute_limits(list(range(len(names))), level, method)
        columns = measures.compute_ratios(factor, self._estimates.params, limits)
        return self._labels.tabulate(columns, names).rename_axis(columns=name)

    # Prediction

    @property
    @mirrors()
    def fitted(self) -> Any:
        """The fitted means. For stacked data they are an array with the response's shape, and NaN
        in dropped rows. With ``by=`` they are a Series by key and by the table's row label."""
        return self._label_rows(self._collect_rows(lambda described: described.fitted))

    @mirrors("_predict_means", "fitted")
    def predict(self, data: Any = None, *, retransform: str | None = None, **columns: Any) -> Any:
        """Return each data set's means at the same new rows, or by default `fitted`.

        The arguments are those of `Fit.predict`.

        Returns
        -------
        array or DataFrame
            A row for each data set and a column for each new row; a DataFrame with ``by=``.

        Examples
        --------
        >>> fits.predict(dose=[1, 10])
        """
        rows = self._read_new_rows(data, columns)
        if rows is None and retransform is None:
            return self.fitted

        def predict_chunk(uncertainty: ChunkUncertainty, chunk_rows: ChunkRows) -> Array:
            means = self._predict_means(uncertainty, chunk_rows)
            return self._retransform(uncertainty.chunk, means, retransform)

        return self._label_rows(self._collect_predictions(predict_chunk, rows), rows)

    @mirrors("_predict_limits", "uncertainty_type")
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
        """Return the columns of `Fit.predict_interval`, for each data set and row.

        Without new rows, `weights` can only be one number.

        Examples
        --------
        >>> fits.predict_interval(dose=[1, 10], kind="prediction").loc["A"]
        """
        check_interval_options(kind, weights)
        self._check_interval(kind)
        level, rows = wald.check_level(level), self._read_new_rows(data, columns)
        if rows is None and weights is not None:
            weights = wald.check_finite_numbers("weights", weights, 1)
        if kind == "prediction" and (rows or weights is not None):
            weights = resolve_new_weights(self._solution.representative, rows, weights)
        scale = (
            None if retransform is None else response_scale.require_response_scale(self._solution)
        )

        def predict_chunk(uncertainty: ChunkUncertainty, chunk_rows: ChunkRows) -> Array:
            chunk, needs_weights = uncertainty.chunk, weights is None and kind == "prediction"
            row_weights = self._describe(chunk).weights if needs_weights else weights
            limits = self._predict_limits(uncertainty, chunk_rows, kind, level, row_weights)
            values = self._retransform(chunk, limits, retransform)
            if scale and kind == "prediction":  # quantiles need no correction for bias
                values[1:] = scale.invert(limits[1:])
            return values.transpose(1, 2, 0)

        values = self._collect_predictions(predict_chunk, rows, (3,)).reshape(-1, 3)
        table = create_frame(values, self._labels.create_row_index(rows), _LIMIT_COLUMNS)
        response = scale.column if scale else self._batch.spec.builder.form.response_name
        return table.rename_axis(columns=response)

    @requires(Capability.SCALAR_MEAN)
    @mirrors("_predict_means", "_predict_limits", "uncertainty_type")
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
        """Return the columns of `Fit.predict_inverse`, for each data set and value of `y`."""
        check_choice("kind", kind, ("confidence", "prediction"))
        return tabulate_inversions(self, y, kind, level, bounds, weights, columns)

    @requires(Capability.COEFFICIENTS | Capability.SCALAR_MEAN)
    @mirrors("_predict_means", "uncertainty_type")
    def estimate_effective_dose(
        self,
        fractions: ArrayLike = 0.5,
        level: float = 0.95,
        *,
        bounds: tuple[float | None, float | None] | None = None,
        **columns: Any,
    ) -> DataFrame:
        """Return the columns of `Fit.estimate_effective_dose`, for each data set and fraction.

        Examples
        --------
        >>> fits.estimate_effective_dose([0.5, 0.9]).xs(0.9, level="fraction")
        """
        return tabulate_inversions(self, fractions, None, level, bounds, None, columns)

    # Diagnostics

    @mirrors()
    def residuals(self, kind: str = "response") -> Any:
        """Return the residuals of a `kind` of `Fit.residuals`, laid out as `fitted` is."""
        check_choice("kind", kind, ("response", "pearson", "deviance", *RESIDUAL_MEASURES))
        if kind == "response":
            return self._label_rows(self._collect_rows(lambda each: each.y - each.fitted))
        if kind in RESIDUAL_MEASURES:
            self._check_leverage()

        def compute(chunk: FittedChunk) -> tuple[Array, Array]:
            uncertainty = self._create_uncertainty(chunk)
            uncertainty = uncertainty if kind == "pearson" else self._decorrelate(uncertainty)
            return chunk_measures.compute_residuals(uncertainty, kind)

        return self._label_rows(self._solution.collect_rows(compute))

    @property
    @mirrors()
    @requires(Capability.ROW_DIAGNOSTICS)
    def press(self) -> Series:
        """The weighted sum of squared leave-one-out errors, computed from the leverages."""

        def compute(uncertainty: ChunkUncertainty) -> Array:
            leverage = chunk_measures.measure_residuals(self._decorrelate(uncertainty))[0].leverage
            return compute_press(*self._compute_errors(uncertainty), leverage)

        return self._label_scalars(self._collect(compute), "press")

    @requires(Capability.COEFFICIENTS | Capability.VARIANCE | Capability.UNPENALIZED)
    @mirrors()
    def vif(self, adjusted: bool = False) -> DataFrame:
        """Return `Fit.vif`, with a row for each data set."""
        terms = checks.list_vif_terms(self._batch.spec)
        factors = self._collect(
            lambda each: chunk_measures.compute_vif(self._decorrelate(each), adjusted),
            (len(terms),),
        )
        return self._labels.label_vectors(factors, tuple(terms))

    @requires(Capability.COEFFICIENTS | Capability.VARIANCE)
    @mirrors()
    def condition_number(self, scaled: bool = True) -> Series:
        """Return `Fit.condition_number` for each data set."""
        compute = chunk_measures.compute_condition_number
        values = self._collect(lambda each: compute(self._decorrelate(each).chunk, scaled))
        return self._label_scalars(values, "condition_number")

    # Resampling

    def bootstrap(
        self,
        reps: int,
        scheme: str | None = None,
        seed: int | None = None,
        *,
        strata: str | None = None,
        multipliers: str | None = None,
        block_length: int | None = None,
        executor: Executor | None = None,
        progress: bool | None = None,
    ) -> Bootstraps:
        """Bootstrap every data set at once. The parameters are those of `Fit.bootstrap`.

        The draws of a data set depend only on the seed, its key and the replicate's index.

        Examples
        --------
        >>> model.fit_many(screen, by="compound").bootstrap(1_999, seed=1).confint(method="bca")
        """
        reps, seed = check_reps(reps), choose_seed(seed)
        batch, estimates = self._batch, self._estimates
        batch.datasets.snapshot.verify()
        builder, cov, keys = batch.spec.builder, self.cov_type, batch.labels.tolist()
        options: dict[str, Any] = {"multipliers": multipliers, "block_length": block_length}
        arguments = builder.traits, builder.family, cov, builder.is_clustered
        resolved = choose_scheme(scheme, *arguments, stratified=strata is not None, **options)
        sources = BatchSourceFits(
            estimates,
            lambda row_count: batch.specs_by_row_count.get(row_count, batch.spec),
            lambda index: batch.datasets.copy_table(index).columns,
            lambda index: create_stream(seed, repr(keys[index])),
            strata=None if strata is None else batch.datasets.read_strata(strata),
        )
        resampler = Resampler(batch.spec.fit_options, resolved, sources, cov, progress, executor)
        replicates = Replicates.draw(resampler, reps, estimates.params, lambda: estimates.stderr)
        failed_mask = estimates.status >= Status.ITERATION_LIMIT
        replicates.status[failed_mask] = estimates.status[failed_mask, None]
        if errors := resampler.errors:
            warn_fit(f"{len(errors):,} data sets have no replicates. {errors[0]}")
        note = self._name_datasets(replicates.status.any(axis=1))
        warn_about_statuses(replicates.status, "replicates", note)
        return Bootstraps(self, batch.spec, replicates, seed, None)

    # Display

    @property
    def plot(self) -> BatchPlots:
        """The plots: `grid`, which is the default, and `params`."""
        return BatchPlots(self)

    def to_xarray(self) -> Any:
        """Return an xarray Dataset with each parameter, its ``_stderr``, and ``status``.

        A batch from a Dataset keeps its dimensions and coordinates. Any other has a dimension for
        each `by` column, or else ``dataset``. It needs the extra ``xarray``.

        Examples
        --------
        >>> model.fit_many(cube, dims="time").to_xarray()["rate"].plot()
        """
        return convert_to_xarray(self.params, self.stderr, self.status, self._batch.template)

    def summary(self, max_rows: int | None = 30) -> Summary:
        """Return a printout of the first `max_rows` data sets, or with None of all.

        Its `to_frame()` has a row for every data set: the estimates, ``status``, ``r2``,
        ``residual_sd``, and ``pvalue_constant``, the test against a constant mean. That test
        also holds for a flat data set whose fit is unbounded or unidentified. It is too liberal for
        a peak with a free position. A measure that the model lacks is NaN.

        Examples
        --------
        >>> fits.summary().to_frame().query("pvalue_constant < 0.001").sort_values("ec50")
        """
        return summarize_fits(self, max_rows)

    def __getitem__(self, key: Hashable) -> Fit:
        from jaxreg.data.groups import find_group  # imports pandas

        index = find_group(self._batch.labels, key)
        solution = self._solution.solve_dataset(index)
        solution.message_prefix = f"In {self._solution.describe_datasets([index])}: "
        fit = create_fit(self.model, solution)
        return fit if self.cov_type == fit.cov_type else fit.with_cov(self.cov_type)

    def __getattr__(self, name: str) -> Any:
        """Explain a member that only a single fit has."""
        is_public = not (name.startswith("_") or hasattr(type(self), name))
        if is_public and hasattr(self.model.fit_type, name):
            raise create_single_fit_error(name)
        return object.__getattribute__(self, name)  # raises the original error

    def __len__(self) -> int:
        return len(self._batch.labels)

    def __iter__(self) -> Iterator[Hashable]:
        return iter(self._batch.labels)

    def __repr__(self) -> str:
        notes = [format_status_counts(self._estimates.status), *self._list_notes()]
        return f"<Fits of {self._batch.model!r}: {'. '.join(notes)}>"

    @property
    def _capabilities(self) -> Capability:
        capabilities = self._fit_type._capabilities  # a property if it depends on the options
        is_constant = isinstance(capabilities, Capability)
        return capabilities if is_constant else self._create_representative()._capabilities

    @property
    def _fit_type(self) -> Any:
        return self.model.fit_type

    @property
    def _missing_reasons(self) -> Mapping[Capability, str]:
        return self.model.fit_type._missing_reasons

    def _name_datasets(self, mask: np.ndarray) -> str:
        """Return the sentence of a warning that names its data sets, if they are few."""
        if not 0 < np.count_nonzero(mask) <= _MAX_NAMED_DATASETS:
            return ""
        return f"This concerns {self._solution.describe_datasets(np.flatnonzero(mask))}."

    def _list_notes(self) -> list[str]:
        return list(filter(None, [describe_unlabelled_rows(self._batch), self._equal_optimum_note]))

    @cached_property
    def _equal_optimum_note(self) -> str:
        return describe_common_branch(self._solution)

    def _create_summary(self, max_rows: int | None) -> Summary:
        return summarize_estimates(self, max_rows)

    @property
    def _is_large(self) -> bool:
        return self.params.shape[1] > 50

    # Computing over the chunks

    def _create_uncertainty(self, chunk: FittedChunk) -> ChunkUncertainty:
        return self.uncertainty_type(chunk, self.cov_type)

    def _create_representative(self) -> Fit:
        """Return the fit of one data set, which validates arguments as a single fit would."""
        fit_type, solution = self.model.fit_type, self._solution.representative
        return fit_type(self.model, fit_type.uncertainty_type(solution, self.cov_type))

    def _collect(
        self, function: Callable[[Any], Array], shape: tuple[int, ...] = (), **options: Any
    ) -> np.ndarray:
        """Return `BatchSolution.collect` for a function of a chunk's uncertainty."""
        return self._solution.collect(
            lambda chunk: function(self._create_uncertainty(chunk)), shape, **options
        )

    def _collect_rows(self, function: Callable[[Description], Array], *shape: int) -> np.ndarray:
        def compute(chunk: FittedChunk) -> tuple[Array, Array]:
            return function(described := self._describe(chunk)), described.row_mask

        return self._solution.collect_rows(compute, shape)

    def _collect_predictions(
        self, function: Callable[..., Array], rows: NewRows | None, shape: tuple[int, ...] = ()
    ) -> np.ndarray:
        """Return the values at the new `rows` by data set and row, or else `collect_rows`."""
        if rows is None:

            def predict_fitted(chunk: FittedChunk) -> tuple[Array, Array]:
                return function(self._create_uncertainty(chunk), ChunkRows()), chunk.find_row_mask()

            return self._solution.collect_rows(predict_fitted, shape)
        if not len(rows.complete):
            return np.full((len(self), rows.row_count, *shape), np.nan)
        chunk_rows = self._convert_rows(rows)

        def predict_new(uncertainty: ChunkUncertainty) -> Array:
            values = np.moveaxis(function(uncertainty, chunk_rows), 1, -1)
            return np.moveaxis(rows.expand(values), -1, 1)

        return self._collect(predict_new, (rows.row_count, *shape), row_count=rows.row_count)

    def _label_scalars(self, values: Any, name: str) -> Series:
        return self._labels.label_scalars(
            np.where(self._solution.solved_mask, values, np.nan), name
        )

    def _label_rows(self, values: Array, rows: NewRows | None = None, columns: Any = None) -> Any:
        """Label the values of the new `rows`, or of the fitted ones."""
        if rows is None:
            return self._labels.label_fitted_rows(values, columns)
        return self._labels.label_new_rows(values, rows, columns)

    def _compare_fitted(self, compare: Callable[[Array, Array, Array], Array]) -> np.ndarray:
        """Return `compare(y, fitted, weights)` for each data set."""

        def compute(chunk: FittedChunk) -> Array:
            described = self._describe(chunk)
            return compare(described.y, described.fitted, described.total_weights)

        return self._solution.collect(compute)

    @cached_property
    def _squared_correlation(self) -> np.ndarray:
        return self._compare_fitted(measures.compute_squared_correlation)

    @cached_property
    def _loglik(self) -> np.ndarray:
        return self._solution.collect(lambda chunk: self._describe(chunk).log_likelihood)

    @property
    def _test_df(self) -> np.ndarray:
        estimates: BatchEstimates = self._estimates
        # A diagnosis can lower the rank of a mean function after its solver has set the df.
        is_stale = (estimates.status > Status.BOUNDARY) & self._solution.solved_mask
        if self._batch.spec.design or self.cov_type in CLUSTERED_COV_TYPES or not is_stale.any():
            return estimates.df
        is_stale = is_stale[:, None] & np.isfinite(estimates.df)
        return np.where(is_stale, estimates.df_resid[:, None], estimates.df)

    def _compute_wald_columns(
        self, level: float, null: Any = 0.0, alternative: str = "two-sided"
    ) -> dict[str, Array]:
        arguments = self._estimates.params, self._estimates.stderr, self._test_df, level, null
        codes = self._batch.spec.fit_options.transforms
        return wald.compute_wald_columns(*arguments, alternative, codes)

    def _compute_limits(
        self, indices: list[int], level: float, method: str, mask: Any = True
    ) -> np.ndarray:
        """Return the limits of the data sets that `mask` selects, by parameter and side."""
        check_choice("method", method, ("wald", "profile"))
        if method == "wald":
            columns = self._compute_wald_columns(level)
            limits = np.stack([columns["lower"], columns["upper"]], axis=2)[:, indices]
            return limits[np.broadcast_to(mask, len(self))]
        check_mirrored(self._fit_type, "confint", "_create_profiler")
        require_model_based(self.cov_type, "A profile")
        require_likelihood(self._batch.spec.builder, "A profile")
        arguments = self._create_uncertainty, indices, wald.check_level(level), mask
        return compute_profile_limits(self._solution, *arguments)

    def _tabulate_test(self, run_test: hypotheses.ChunkTest) -> DataFrame:
        values = self._collect(lambda each: np.array(np.broadcast_arrays(*run_test(each))).T, (3,))
        columns = np.column_stack([*compute_test(*values.T), values[:, 1:]])
        return self._labels.label_vectors(columns, ("statistic", "pvalue", "df", "df_resid"))

    def _retransform(self, chunk: FittedChunk, means: Array, method: str | None) -> Array:
        def get_errors() -> tuple[Array, Array]:
            described = self._describe(chunk)
            errors = np.where(described.counts > 0, described.y - described.fitted, 0)
            return errors, described.counts

        if method is None:
            return means
        dispersion = chunk.estimates.dispersion[:, None]
        return response_scale.apply_retransform(
            self._solution, means, method, dispersion, get_errors
        )

    def _read_new_rows(self, data: Any, columns: dict[str, Any]) -> NewRows | None:
        if data is None and not columns:
            return None
        rows = self._create_representative()._read_new_rows(data, columns)
        if rows and rows.origin_name:
            check_common_origin(self._solution, rows.origin_name)
        return rows

    # Hooks for the batch of a model, which match those of its `Fit`

    @property
    def _parameter_count(self) -> Scalar:
        return measures.count_parameters(self._batch.spec.builder, self._estimates.rank)

    @cached_property
    def _null_deviance(self) -> np.ndarray:
        return self._solution.collect(chunk_measures.compute_null_deviance)

    def _check_interval(self, kind: str | None) -> None:
        """Raise an error if the model has no mean, or no interval of this `kind` for it."""

    def _check_leverage(self) -> None:
        """Raise an error if the model has no standardized residuals."""
        check_capabilities(self, "influence", Capability.ROW_DIAGNOSTICS)

    def _describe(self, chunk: FittedChunk) -> Description:
        return chunk_measures.describe_chunk(chunk)

    def _decorrelate(self, uncertainty: ChunkUncertainty) -> ChunkUncertainty:
        """Return the uncertainty of the rows from which leverages and collinearity are computed."""
        return uncertainty

    def _compute_errors(self, uncertainty: ChunkUncertainty) -> tuple[Array, Array]:
        """Return the errors that `press` sums, and their weights."""
        described = self._describe(uncertainty.chunk)
        return described.y - described.fitted, described.total_weights

    def _convert_rows(self, rows: NewRows) -> ChunkRows:
        return ChunkRows.from_new_rows(rows)

    def _predict_means(self, uncertainty: ChunkUncertainty, rows: ChunkRows) -> Array:
        return predictions.predict_means(uncertainty, rows)

    def _predict_limits(
        self,
        uncertainty: ChunkUncertainty,
        rows: ChunkRows,
        kind: str,
        level: float,
        weights: Any = 1.0,
    ) -> Array:
        return predictions.predict_limits(uncertainty, rows, kind, level, weights)

    def _test_constant(self) -> Series:
        """Return the p-values against a constant mean, or raise `InputError` with the reason."""
        if self._batch.spec.design is not None:
            return self.test()["pvalue"]
        check_capabilities(self, "pvalue_constant", Capability.NULL_MODEL | Capability.DEVIANCE)
        check_mirrored(self._fit_type, "test", "null_deviance")
        if self.cov_type in CLUSTERED_COV_TYPES or self.cov_type.startswith("HAC"):
            raise InputError(f"It assumes independent rows, which cov={self.cov_type!r} does not.")
        return self._tabulate_test(lambda each: hypotheses.run_constant_test(each.chunk))["pvalue"]
