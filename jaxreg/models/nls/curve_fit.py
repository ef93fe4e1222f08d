"""SciPy's `curve_fit`, implemented with `NLS`."""

import math
import warnings
from collections.abc import Callable
from functools import partial
from inspect import Parameter, Signature
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.binding.component_sum import ComponentSum
from jaxreg.binding.signature import list_positional_names
from jaxreg.binding.solution import Solution
from jaxreg.binding.spec import InitialValues
from jaxreg.binding.status_messages import describe_fit_status, raise_if_failed
from jaxreg.caching.memory import Cache
from jaxreg.errors import InputError
from jaxreg.inference.stages import compute_predictor_and_gradient
from jaxreg.models.nls.curve_data import CurveData, convert_to_floats
from jaxreg.models.nls.model import NLS
from jaxreg.regression.guesses import START_RULES
from jaxreg.solvers.interfaces import Status
from jaxreg.tracing.foreign.boundary import call_function

_IGNORED_OPTIONS = (  # they only configure SciPy's solvers
    *("ftol", "xtol", "gtol", "maxfev", "max_nfev", "epsfcn", "diff_step", "factor", "diag"),
    *("x_scale", "col_deriv", "jac_sparsity", "tr_solver", "tr_options", "verbose", "workers"),
)
# The second derivative of each loss, as a function of (residual / f_scale)².
_LOSS_CURVATURES: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "huber": lambda squares: squares <= 1,
    "soft_l1": lambda squares: (1 + squares) ** -1.5,
    "cauchy": lambda squares: (1 - squares) / (1 + squares) / (1 + squares),
}
_MODELS: Cache[tuple[NLS, list[str]]] = Cache(64)


class _CallError(InputError, TypeError):
    """It is also a TypeError, which SciPy raises in these cases."""


def curve_fit(
    f: Callable[..., Any],
    xdata: Any,
    ydata: Any,
    p0: Any = None,
    sigma: Any = None,
    absolute_sigma: bool = False,
    check_finite: bool | None = None,
    bounds: Any = (-np.inf, np.inf),
    method: str | None = None,
    jac: Any = None,
    *,
    full_output: bool = False,
    nan_policy: str | None = None,
    **kwargs: Any,
) -> tuple:
    """Nonlinear least squares, called as ``scipy.optimize.curve_fit`` is.

    Parameters
    ----------
    f : callable
        ``f(x, *params)``, written with NumPy, SciPy, ``math`` or ``jax.numpy``.
    xdata : array or object
        Of shape (n,), or (k, n) for k predictors. A table reaches `f` as a dict of arrays, unless
        `f` fails on that, and anything else as it is.
    ydata : array
        Of shape (n,).
    p0 : array, optional
        Start values. Without them every argument of `f` after the first is a parameter, and
        starts are searched for.
    sigma : float or array, optional
        The standard deviations of `ydata`, or its (n, n) covariance matrix.
    absolute_sigma : bool
        Use `sigma` unscaled. By default `pcov` is rescaled by the reduced χ².
    check_finite : bool, optional
        Reject NaN regardless of `nan_policy`. Without a policy it is always rejected.
    bounds : (lower, upper) or scipy.optimize.Bounds
        Each end is one number, or one for each parameter.
    method, jac
        Accepted. The solver is that of `NLS`, and so are the derivatives: automatic if `f` can
        be traced, and otherwise numerical.
    full_output : bool
        Also return `infodict`, `mesg` and `ier`.
    nan_policy : {None, "raise", "omit"}
    **kwargs
        ``loss`` (``"huber"``, ``"soft_l1"`` or ``"cauchy"``) and ``f_scale`` take effect. Options
        that only configure SciPy's solvers, such as ``maxfev`` and ``ftol``, have none.

    Returns
    -------
    popt : array
    pcov : array
        Infinite, with an ``OptimizeWarning``, where the covariance does not exist.
    infodict : dict
        ``nfev`` counts iterations and ``fvec`` holds the weighted residuals. For
        ``method="lm"``, ``fjac``, ``ipvt`` and ``qtf`` hold the pivoted QR decomposition.
    mesg : str
    ier : int
        Always 1.

    Raises
    ------
    InputError
        A ``ValueError``, if the data or an argument cannot be used.
    FitError
        A ``RuntimeError``, if no estimate is found.

    Examples
    --------
    >>> popt, pcov = curve_fit(lambda t, top, rate: top * np.exp(-rate * t), time, signal)
    """
    if not callable(f):
        raise _CallError(f"f must be a function such as f(x, a, b), not {f!r}.")
    start = None if p0 is None else convert_to_floats("p0", p0).ravel()
    if start is not None and not np.isfinite(start).all():
        raise InputError(f"p0 must be finite, but it is {start}.")
    size = len(_list_parameter_names(f) if start is None else start)
    if start is None and not size:
        raise InputError("f names no parameters. Write it as f(x, a, b, ...), or give p0.")
    bounds = _read_bounds(bounds, size, start)
    method, loss = _read_method(method, bounds is not None), _read_loss(kwargs)
    can_omit = _read_nan_policy(nan_policy) == "omit" and not check_finite
    curve = partial(_call_at, f, np.ones(size) if start is None else start)
    data = CurveData.read(curve, xdata, ydata, sigma, can_omit)
    if size > data.row_count:
        raise _CallError(
            f"The number of func parameters={size} is more than the {data.row_count} data points."
        )
    solve = partial(_solve_curve, f, size, start, bounds, loss)
    try:
        solution = solve(data)
    except InputError:
        if not (hasattr(xdata, "to_numpy") and len(xdata) == data.row_count):
            raise
        # SciPy passes a table or a column as it is, so `f` may use its methods.
        solution = solve(data._replace(leading_shape=(), opaque_xdata=(xdata,)))
    raise_if_failed(solution)
    result = solution.coefficients.copy(), _compute_covariance(solution, absolute_sigma)
    return (*result, *_create_full_output(solution, method)) if full_output else result


def _list_parameter_names(f: Callable[..., Any]) -> list[str]:
    """As in SciPy, arguments with defaults count; but in a sum of components they are constants."""
    names = list_positional_names(f)[1:]
    if not isinstance(f, ComponentSum):
        return names
    return [name for name in names if f.__signature__.parameters[name].default is Parameter.empty]


def _call_at(f: Callable[..., Any], params: np.ndarray, x: Any) -> Any:
    return f(x, *params)


def _solve_curve(
    f: Callable[..., Any],
    size: int,
    start: np.ndarray | None,
    bounds: tuple | None,
    loss: dict[str, Any],
    data: CurveData,
) -> Solution:
    create_model = partial(_create_model, f, size, data, bounds, loss)
    if data.opaque_xdata or data.cholesky is not None:
        model, names = create_model()
    else:  # a cached model refers to f, so no other function can get its id
        key = (id(f), size, data.leading_shape, *data.columns, bounds, repr(loss))
        model, names = _MODELS.get(key, create_model)
    named_start = None if start is None else dict(zip(names, start, strict=True))
    initial_values = InitialValues.read(named_start, model.mean)
    table, available = model.read(None, data.columns, initial_values.values)
    return model.solve(table, available, initial_values)


def _read_bounds(bounds: Any, size: int, start: np.ndarray | None) -> tuple | None:
    """Return (low, high) for each parameter, or None if all are infinite."""
    try:
        lower, upper = (bounds.lb, bounds.ub) if hasattr(bounds, "lb") else bounds
        ends = np.empty((2, size))
        ends[0], ends[1] = lower, upper
    except (TypeError, ValueError):
        message = f"bounds must be (lower, upper), each one number or {size}, not {bounds!r}."
        raise InputError(message) from None
    pairs = tuple(zip(*ends.tolist(), strict=True))
    if pairs == ((-math.inf, math.inf),) * size:
        return None
    if not all(low < high for low, high in pairs):
        raise InputError(f"Each lower bound must be below its upper one, unlike in {bounds!r}.")
    if start is not None and np.any((start < ends[0]) | (start > ends[1])):
        raise InputError(f"Initial guess is outside of provided bounds: p0 is {start}.")
    return pairs


def _read_method(method: str | None, has_bounds: bool) -> str:
    if method not in (None, "lm", "trf", "dogbox"):
        raise InputError(f"method must be 'lm', 'trf', 'dogbox' or None, not {method!r}.")
    if method == "lm" and has_bounds:
        raise InputError("method='lm' takes no bounds. Leave method out.")
    return method or ("trf" if has_bounds else "lm")


def _read_nan_policy(nan_policy: str | None) -> str | None:
    if nan_policy == "propagate":  # programs written for SciPy may match these messages
        raise InputError("`nan_policy='propagate'` is not supported by this function.")
    if nan_policy not in (None, "raise", "omit"):
        raise InputError(f"nan_policy must be one of {{None, 'raise', 'omit'}}: {nan_policy!r}.")
    return nan_policy


def _read_loss(options: dict[str, Any]) -> dict[str, Any]:
    """Validate the keyword options, and return those for the loss under the names of `NLS`."""
    for name, value in options.items():
        is_default_callback = name == "callback" and value is None
        if name not in (*_IGNORED_OPTIONS, "loss", "f_scale") and not is_default_callback:
            advice = " Bind further arguments with functools.partial." * (name == "args")
            raise _CallError(f"curve_fit does not take the option {name!r}.{advice}")
    loss = options.get("loss", "linear")
    return {} if loss == "linear" else {"loss": loss, "loss_scale": options.get("f_scale", 1.0)}


def _create_model(
    f: Callable[..., Any], size: int, data: CurveData, bounds: tuple | None, loss: dict[str, Any]
) -> tuple[NLS, list[str]]:
    """Return the model, and the names of its parameters."""
    declared_names = _list_parameter_names(f)
    names = declared_names[:size]
    is_named = len(names) == size and not set(names) & set(data.columns)
    # One of jr.curves that needs no adapter keeps its rule for start values.
    needs_adapter = data.leading_shape or data.opaque_xdata or data.cholesky is not None
    is_built_in = any(f is curve for curve in START_RULES) and f.__defaults__ is None
    mean: Any = f
    has_start_rule = is_built_in or isinstance(f, ComponentSum)
    if needs_adapter or not (has_start_rule and is_named and names == declared_names):
        if not (is_named and all(map(str.isidentifier, names))):
            names = [f"p{index}" for index in range(size)]
        mean = partial(_evaluate_mean, f, data.leading_shape, data.opaque_xdata, data.cholesky)
        mean.__name__ = getattr(f, "__name__", "f")
        arguments = [Parameter(name, Parameter.POSITIONAL_ONLY) for name in ("xdata", *names)]
        mean.__signature__ = Signature(arguments)
    limits = dict(zip(names, bounds, strict=True)) if bounds else None
    weights = "weights" if "weights" in data.columns else None
    return NLS(mean, x="xdata", y="ydata", bounds=limits, weights=weights, **loss), names


def _evaluate_mean(
    f: Callable[..., Any], leading: tuple, opaque: tuple, cholesky: Any, rows: Any, *params: Any
) -> Any:
    """Adapt `f` to `NLS`, whose predictor has its rows first. See the fields of `CurveData`."""
    x = jnp.moveaxis(rows.reshape(rows.shape[0], *leading), 0, -1) if leading else rows
    # A partial hides other xdata from JAX, which would rebuild its dicts in another order.
    means = call_function(partial(f, *opaque), *params) if opaque else call_function(f, x, *params)
    if not jnp.ndim(means):
        means = jnp.broadcast_to(means, rows.shape[:1])
    if cholesky is None:
        return means
    return jax.scipy.linalg.solve_triangular(cholesky, means, lower=True)


def _compute_covariance(solution: Solution, absolute_sigma: bool) -> np.ndarray:
    size, family = solution.spec.fit_options.size, solution.spec.builder.family
    df = solution.row_count - size  # as in SciPy, rows with an infinite sigma count
    if solution.status > Status.BOUNDARY or solution.estimates.flagged_mask.any():
        cause = describe_fit_status(solution)
    elif not (df or absolute_sigma):
        cause = "There are as many parameters as data points."
    else:
        assert family is not None
        root = _compute_robust_root(solution, family.name) if family.is_robust else solution.root
        return root @ root.T * (1 if absolute_sigma else solution.solve_result.deviance / df)
    from scipy.optimize import OptimizeWarning

    message = f"Covariance of the parameters could not be estimated. {cause}"
    warnings.warn(message, OptimizeWarning, stacklevel=3)
    return np.full((size, size), np.inf)


def _linearize_residuals(solution: Solution) -> tuple[np.ndarray, np.ndarray]:
    """Return the weighted residuals, mean − y, and their Jacobian."""
    inputs = solution.coefficients, None
    means, jacobian = solution.run_stage(compute_predictor_and_gradient, inputs)[1]
    scales = np.sqrt(solution.observed.weights)
    return scales * (means - solution.observed.y), scales[:, None] * jacobian


def _compute_robust_root(solution: Solution, loss: str) -> np.ndarray:
    """Return a root of SciPy's covariance, which gives rows of negative curvature no weight."""
    from scipy.linalg import solve_triangular

    residuals, jacobian = _linearize_residuals(solution)
    curvatures = _LOSS_CURVATURES[loss]((residuals / solution.family_params[0]) ** 2)
    row_scales = np.sqrt(np.maximum(curvatures, np.finfo(float).eps))
    factor = np.linalg.qr(row_scales[:, None] * jacobian, mode="r")
    return solve_triangular(factor, np.eye(len(factor)))


def _create_full_output(solution: Solution, method: str) -> tuple[dict[str, Any], str, int]:
    from scipy.linalg import qr

    residuals, jacobian = _linearize_residuals(solution)
    info = {"nfev": len(solution.get_history()), "fvec": residuals}
    if method == "lm":
        q, r, pivots = qr(jacobian, mode="economic", pivoting=True, check_finite=False)
        fjac = np.zeros(jacobian.T.shape)
        fjac[:, : len(r)] = r.T
        info |= {"fjac": fjac, "ipvt": pivots, "qtf": q.T @ residuals}
    is_converged = solution.status == Status.CONVERGED
    return info, "The fit converged." if is_converged else describe_fit_status(solution), 1
