"""Validation of the options that several models take."""

from typing import Any

import numpy as np

from jaxreg.binding.spec import SOLVERS
from jaxreg.errors import InputError
from jaxreg.inference.covariance import resolve_cov_type


def check_covariance(cov: Any, cluster: Any, lags: Any, frequencies: str | None) -> str:
    """Return the name of the covariance that these options select."""
    if isinstance(cluster, list | tuple) and [type(name) for name in cluster] == [str, str]:
        raise InputError(
            "A model and its batches take one cluster column. For two, fit first and then call "
            f"with_cov('CR1', cluster={list(cluster)})."
        )
    return resolve_cov_type(cov, cluster, lags, frequencies)


def check_solver(solver: Any) -> None:
    is_optax = all(callable(getattr(solver, name, None)) for name in ("init", "update"))
    if not (solver is None or is_optax or (isinstance(solver, str) and solver in SOLVERS)):
        raise InputError(
            f"solver must be one of {', '.join(map(repr, SOLVERS))} or an optax optimizer such as "
            f"optax.adam(0.01), not {solver!r}."
        )


def read_dtype(dtype: Any, **unsupported: Any) -> str:
    """Return the dtype's name. float32 is an error unless all `unsupported` options are None."""
    try:
        name = np.dtype(dtype).name
    except TypeError:
        name = ""
    if name not in ("float32", "float64"):
        raise InputError(f"dtype must be 'float64' or 'float32', not {dtype!r}.")
    for option, value in unsupported.items():
        if name == "float32" and value is not None:
            raise InputError(f"dtype='float32' is not offered with {option}. Leave one out.")
    return name
