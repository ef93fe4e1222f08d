"""The base class of models: reading data, and fitting one data set or many."""

from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np

from jaxreg.binding.batches import create_grouped_batch, create_stacked_batch
from jaxreg.binding.builder import FormulaForm, FunctionForm, ProblemBuilder, Weighting
from jaxreg.binding.components import bind_mean
from jaxreg.binding.cubes import create_cube_batch, is_stacked_dataset, read_dataset
from jaxreg.binding.distributions import freeze_functions, is_user_defined
from jaxreg.binding.means import FormulaMean, FunctionMean, StartShapes
from jaxreg.binding.observations import ObservationReader
from jaxreg.binding.solution import Solution
from jaxreg.binding.spec import InitialValues, ModelSpec, create_fit_options
from jaxreg.binding.validation import CompleteRows
from jaxreg.core.parameters import ParameterLayout
from jaxreg.data.column_lookup import as_mapping, is_dataset, list_column_names
from jaxreg.data.observations import ResponseLayout
from jaxreg.data.provenance import Provenance
from jaxreg.data.table import PooledTable, Table, check_exact_labels, read_table, require_numeric
from jaxreg.errors import InputError
from jaxreg.families.family import Family
from jaxreg.families.links import Link
from jaxreg.modeling.estimate import Estimate, compute_estimate
from jaxreg.modeling.options import check_solver
from jaxreg.results.fit import Fit, create_fit
from jaxreg.results.fits import Fits
from jaxreg.results.responses.shaped_fit import create_shaped_type
from jaxreg.results.responses.shaped_fits import create_shaped_batch_type
from jaxreg.runtime.iteration_progress import track_iterations
from jaxreg.runtime.pickling import Picklable


@dataclass(frozen=True, eq=False, repr=False)
class Model(Picklable):
    """An analysis with named columns. It is immutable, and takes its data in `fit`.

    A subclass validates its arguments and passes the fields below to this constructor. It then
    overrides `customize_spec` to install its `ProblemBuilder`, `fit_type` if it has its own result
    class, and `serialize` if it has its own options. The other hooks are for special cases.
    """

    title: str
    mean: FormulaMean | FunctionMean
    family: Family | None = None  # None, like `link`, unless the problem contains a regression
    link: Link | None = None
    weighting: Weighting = field(default=Weighting())
    cov: str = "model"
    solver: Any = None
    dtype: str = "float64"
    _spec_cache: list[Any] = field(default_factory=lambda: [None], init=False)  # [(key, spec)]

    fit_type: ClassVar[type[Fit]] = Fit
    supports_smooths: ClassVar[bool] = False
    supports_dtype: ClassVar[bool] = False
    supports_separate: ClassVar[bool] = False
    rejected_options: ClassVar[Mapping[str, str]] = {}  # error messages, by other models' options
    profiles_at_chi_squared: ClassVar[bool] = False  # even if the dispersion is estimated

    def __new__(cls, *args: Any, **options: Any) -> Self:
        if "dtype" in options and not cls.supports_dtype:
            raise InputError(
                f"{cls.__name__} always computes in float64. Only NLS, OLS and GLM take a dtype."
            )
        for option in cls.rejected_options.keys() & options.keys():
            raise InputError(cls.rejected_options[option])
        if "separate" in options and not cls.supports_separate:
            raise InputError(
                f"{cls.__name__} does not take separate, whose solver needs the rows of NLS or "
                "GLM. Give each group its own parameter by a factor in a formula or in formulas=."
            )
        return super().__new__(cls)

    def __post_init__(self) -> None:
        check_solver(self.solver)
        for option, name in self.weighting.roles.items():
            if not (name is None or isinstance(name, str)):
                raise InputError(f"{option} must be the name of a column. The data go to fit().")

    def fit(
        self, data: Any = None, *, start: Any = None, progress: bool | None = None, **columns: Any
    ) -> Fit:
        """Fit one data set.

        Parameters
        ----------
        data : table, dict of arrays or xarray Dataset, optional
            A pandas, Polars or PyArrow table. Rows with missing values are dropped. For a
            function, the response may have any shape to which the predictors broadcast.
        start : dict, optional
            Start values in place of the model's.
        progress : bool, optional
            Whether to show a count of iterations; by default on long runs.
        **columns : array
            Columns by name, beside `data` or instead of it.

        Returns
        -------
        Fit
            With a `FitWarning` if its status is not ``"converged"``.

        Raises
        ------
        InputError
            If the data cannot be used.
        FitError
            If no estimate is found.

        Examples
        --------
        >>> OLS("y ~ x").fit(x=[1, 2, 3, 4], y=[2.1, 3.9, 6.2, 7.8]).params["x"].round(2)
        np.float64(1.94)
        """
        model = self.adapt_to_start(start)
        initial_values = InitialValues.read(start, model.mean)
        if is_dataset(data):
            data, columns = read_dataset(model, data, columns, initial_values.values), {}
        table, available = model.read(data, columns, initial_values.values)
        with track_iterations(progress):
            return create_fit(model, model.solve(table, available, initial_values))

    def fit_many(
        self,
        data: Any = None,
        *,
        by: str | Sequence[str] | None = None,
        dims: str | Sequence[str] | None = None,
        shared: str | Sequence[str] = (),
        start: Any = None,
        executor: Executor | None = None,
        progress: bool | None = None,
        **columns: Any,
    ) -> Fits:
        """Fit many data sets. One that fails gets a status and never raises.

        Parameters
        ----------
        data, **columns
            As for `fit`. Without `by`, the response has shape (data sets, rows) or is a stack of
            images, and each other column is stacked likewise or shared by all.
        by : str or list of str, optional
            Fit each group of rows, of any size.
        dims : str or list of str, optional
            For an xarray Dataset, the dimensions that one fit covers. Each point of the
            response's other dimensions is a data set, and `start` may hold DataArrays over them.
        shared : str or list of str
            Columns that are not stacked, where their shapes are ambiguous.
        start : dict or DataFrame, optional
            Start values, each either common or one for each data set.
        executor : concurrent.futures.Executor, optional
            Where to run; by default on this process's threads.
        progress : bool, optional
            Whether to show a bar; by default on long runs.

        Returns
        -------
        Fits

        Examples
        --------
        >>> model.fit_many(screen, by="compound").params
        >>> model.fit_many(x=x, y=Y).stderr
        """
        start, shared = as_mapping(start), [shared] if isinstance(shared, str) else shared
        model = self.adapt_to_start(start)
        needs_dims = is_dataset(data) and by is None and not shared
        if dims is not None or (needs_dims and not is_stacked_dataset(model, data, start)):
            if by is not None or shared:
                raise InputError(
                    "dims= names the data sets of a Dataset, so give neither by= nor shared=."
                )
            batch = create_cube_batch(model, data, columns, dims, start)
        elif by is None:
            batch = create_stacked_batch(model, data, columns, shared, start)
        elif shared:
            raise InputError("shared is for stacked arrays, and cannot be combined with by=.")
        else:
            batch = create_grouped_batch(model, data, columns, by, start)
        batch_type = self.fit_type.batch_type or Fits
        if layout := batch.datasets.layout:
            batch_type = create_shaped_batch_type(batch_type, layout.has_components)
        return batch_type(batch, executor, progress)

    def estimate(self, data: Any = None, *, start: Any = None, **columns: Any) -> Estimate:
        """Fit as a pure JAX function of the columns, which works under jit, vmap and grad.

        Derivatives come from the equations that the estimates solve, not from the solver's steps.

        Parameters
        ----------
        data, start, **columns
            As for `fit`. Columns and start values may be traced.

        Returns
        -------
        Estimate
            A failed fit gives NaN and a status, with no error or warning.

        Examples
        --------
        >>> jax.grad(lambda y: model.estimate(x=x, y=y).params["rate"])(y)
        """
        if self.no_estimate_reason:
            raise InputError(self.no_estimate_reason)
        return compute_estimate(self, data, columns, start)

    # Hooks

    def customize_spec(
        self, spec: ModelSpec, table: Table, dataset_indices: np.ndarray | None
    ) -> ModelSpec:
        """Override to replace the problem builder and the fit options of the standard `spec`."""
        return spec

    def serialize(self) -> dict[str, Any]:
        """Return what identifies the model in a study store. Released values cannot change."""
        df_rule = self.weighting.df_rule
        return {
            "name": type(self).__name__,
            "family": {} if self.family is None else self.family.serialize(),
            "link": None if self.link is None else self.link.name,
            "options": self.mean.serialize() | ({"df": df_rule} if df_rule else {}),
        }

    @property
    def needs_all_datasets(self) -> bool:
        """Whether `bind` needs the values of all data sets of a batch, and not only their types."""
        return self.mean.learns_levels

    @property
    def layout_columns(self) -> tuple[str, ...]:
        """The columns, such as groups, whose values set the array sizes of a program."""
        return ()

    @property
    def no_estimate_reason(self) -> str | None:
        """The message with which `estimate` rejects this model, or None if it is supported."""
        return None

    # The steps of a fit

    def get_fit_type(self, layout: ResponseLayout | None) -> type[Fit]:
        """Return `fit_type`, extended to the shapes of a response with this `layout`."""
        fit_type: Any = self.fit_type  # mypy takes a class with `__hash__` to be unhashable
        return create_shaped_type(fit_type, layout.has_components) if layout else fit_type

    def adapt_to_start(self, start: Any) -> Self:
        """Return this model, or a copy if a fit's `start` changes how its mean is declared."""
        if start is None or (mean := self.mean.adapt_to_start(start)) is self.mean:
            return self
        model = object.__new__(type(self))
        vars(model).update(vars(self), mean=mean, _spec_cache=[None])
        return model

    def read(
        self,
        data: Any,
        columns: Mapping[str, Any],
        start_names: Collection[str],
        stacked: bool = False,
        skip: Sequence[str] = (),
        shared: Collection[str] = (),
    ) -> tuple[Table, list[str]]:
        """Return the columns that the model uses, and the names that a formula's dot stands for."""
        weighting_names, all_names = self.weighting.columns, list_column_names(data, columns)
        available = [name for name in all_names if name not in weighting_names and name not in skip]
        if isinstance(self.mean, FormulaMean):
            self.mean.formula.check_removed_variables(all_names)
        used = dict.fromkeys((*self.mean.list_variables(available, start_names), *weighting_names))
        keywords = {name: columns[name] for name in columns if name in used or name not in skip}
        if isinstance(self.mean, FunctionMean):
            arguments = (data, columns), used, shared if stacked else None
            if reader := ObservationReader.detect(
                self.mean, self.family, self.weighting, *arguments
            ):
                find_labels = partial(self._find_label_columns, available)
                return reader.read(data, columns, skip, find_labels, stacked), available
        table = read_table(data, keywords, used, stacked)
        if table.exact_values:
            table = table.convert_to_labels(self._find_label_columns(available))
        if not stacked:
            table = table.replace(provenance=Provenance.save(data, columns, used, table.row_count))
        return table, available

    def solve(
        self, table: Table, available: Sequence[str], initial_values: InitialValues
    ) -> Solution:
        """Drop the incomplete rows, bind the model to the others, and run its fit strategy."""
        rows = CompleteRows(table)
        return Solution(self.bind(rows.table, available, initial_values), rows, initial_values)

    def bind(
        self,
        table: Table,
        available: Sequence[str],
        initial_values: InitialValues,
        dataset_indices: np.ndarray | None = None,
    ) -> ModelSpec:
        """Return the spec for `table`. In a pooled table, `dataset_indices` labels the rows."""
        if self.mean.needs_dataset_indices or dataset_indices is not None:
            table = PooledTable(**vars(table), dataset_indices=dataset_indices)
        # A repeated small fit would spend a fifth of its time on the spec, so the last is cached.
        key, cached = (
            self._get_spec_key(table, available, initial_values.shapes),
            self._spec_cache[0],
        )
        if key is not None and cached is not None and cached[0] == key:
            spec = cached[1]
        else:
            spec = self._create_spec(table, available, initial_values.shapes)
            self._spec_cache[0] = cached if key is None else (key, spec)
        return self.customize_spec(spec, table, dataset_indices)

    def _get_spec_key(
        self, table: Table, available: Sequence[str], start: StartShapes
    ) -> tuple | None:
        """Return all that `_create_spec` depends on, or None if that includes values."""
        mean_key = self.mean.get_cache_key()
        has_user_functions = is_user_defined(self.family) or is_user_defined(self.link)
        if (
            mean_key is None
            or has_user_functions
            or table.levels
            or table.exact_values
            or self.weighting.cluster
        ):
            return None
        shapes = [(name, values.shape) for name, values in table.columns.items()]
        return mean_key, shapes, tuple(available), table.integers, start, table.layout

    def _create_spec(self, table: Table, available: Sequence[str], start: StartShapes) -> ModelSpec:
        for name in self.weighting.columns:
            if name == self.weighting.cluster:
                check_exact_labels(table, [name])
            else:
                require_numeric(table, name)
            if table.columns[name].shape[1:] not in ((), (1,)):
                raise InputError(f"Column {name!r} must hold one number a row.")
        family, link = freeze_functions(self.family), freeze_functions(self.link)
        is_binary = family is not None and family.support == (0, 1)
        mean = bind_mean(self.mean, table, available, start, is_binary)
        form, size = mean.form, ParameterLayout(mean.shapes).size
        if isinstance(form, FormulaForm) and form.design.smooths and not self.supports_smooths:
            raise InputError(f"A smooth needs jr.GAM. In {type(self).__name__}, use bs(x, df=5).")
        function = form.function if isinstance(form, FunctionForm) else None
        fit_options = create_fit_options(
            size, family, link, function, mean.limits, self.solver, mean.transforms
        )
        if self.dtype == "float32":
            if fit_options.optimizer is not None:
                raise InputError(
                    f"dtype='float32' needs Newton steps, but these {size:,} parameters would be "
                    "fitted by optax. Give solver='gauss_newton' or 'newton', or leave dtype out."
                )
            fit_options = replace(fit_options, float32=True)
        return ModelSpec(mean, ProblemBuilder(form, family, link, self.weighting), fit_options)

    def _find_label_columns(self, available: Sequence[str]) -> set[str]:
        """Return the columns whose values serve only to tell levels or groups apart."""
        mean, weighting = self.mean, self.weighting
        if isinstance(mean, FormulaMean):
            fixed_names = [name for name in available if name not in self.layout_columns]
            label_names, numeric_names = mean.formula.split_variables(fixed_names)
        else:
            numeric_names = mean.list_numeric_variables(available)
            label_names = set(mean.list_variables(available, available)) - numeric_names
        label_names.update(self.layout_columns, weighting.columns)
        numeric_names.update(replace(weighting, cluster=None).columns)
        return label_names - numeric_names

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()  # a dict subclass, which `|` would convert to a dict
        state["_spec_cache"] = [None]
        return state

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.mean.text})"


def check_model(model: object) -> None:
    if not isinstance(model, Model):
        raise InputError(f"model must be a model such as jr.OLS('y ~ x'), not {model!r}.")
