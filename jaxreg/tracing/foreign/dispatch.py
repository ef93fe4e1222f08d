"""Tracing a function on NumPy and `scipy.special`, whose calls a proxy redirects to JAX."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special

from jaxreg.tracing.faddeeva import compute_faddeeva, compute_voigt
from jaxreg.tracing.foreign.proxy import ArrayProxy, ProxyCall, unwrap

# Those whose JAX versions have the same meaning and accuracy, and derivatives in all arguments.
_SPECIAL_NAMES = (
    "beta betaln digamma erf erfc erfinv expit gamma gammainc gammaincc gammaln i0 i0e i1 i1e "
    "log_ndtr logit ndtr ndtri xlog1py xlogy"
)
_SPECIAL_FUNCTIONS = {getattr(special, name): name for name in _SPECIAL_NAMES.split()}
_COMPOSITE_UFUNCS: dict[Any, Callable[..., Any]] = {
    special.cbrt: jnp.cbrt,
    special.exp10: lambda x: 10.0**x,
    special.exp2: jnp.exp2,
    special.expm1: jnp.expm1,
    special.voigt_profile: compute_voigt,
    special.wofz: lambda z: jax.lax.complex(*compute_faddeeva(jnp.real(z), jnp.imag(z))),
    special.log1p: jnp.log1p,
    special.log_expit: lambda x: -jnp.logaddexp(0.0, -x),
    special.loggamma: lambda x: jnp.where(x < 0, jnp.nan, jax.lax.lgamma(x)),
}
_NAMESPACES = {"numpy": jnp, "numpy.fft": jnp.fft, "numpy.linalg": jnp.linalg}


class _TracerProxy(ArrayProxy):
    __slots__ = ()
    value_type = jax.Array

    @staticmethod
    def find_ufunc(ufunc: np.ufunc) -> Callable[..., Any] | None:
        if ufunc in _SPECIAL_FUNCTIONS:
            from jax.scipy import special as jax_special  # slow to import

            return getattr(jax_special, _SPECIAL_FUNCTIONS[ufunc])
        if vars(np).get(ufunc.__name__) is ufunc:
            return getattr(jnp, ufunc.__name__, None)
        return _COMPOSITE_UFUNCS.get(ufunc)

    @staticmethod
    def find_function(function: Callable[..., Any]) -> Callable[..., Any] | None:
        namespace = _NAMESPACES.get(function.__module__)
        replacement = getattr(namespace, function.__name__, None)
        if function.__name__ in ("dot", "interp", "polyval", "convolve"):
            return partial(_call_with_arrays, replacement)
        return replacement

    def __jax_array__(self) -> jax.Array:
        return self.value


# So that the function may also pass a proxy to `jax.numpy`, whose functions are jitted.
jax.tree_util.register_pytree_node(
    _TracerProxy, lambda proxy: ([proxy.value], None), lambda _, values: values[0]
)


def call_with_dispatch(function: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
    """The adapter of a function that passes its arguments only to NumPy's dispatched functions."""
    call = ProxyCall(_TracerProxy)

    def wrap_tracers(tree: Any) -> Any:
        return jax.tree.map(lambda x: call.wrap(x) if isinstance(x, jax.core.Tracer) else x, tree)

    keywords = {name: wrap_tracers(value) for name, value in kwargs.items()}
    result = call.run(partial(function, **keywords), *wrap_tracers(args))
    if type(result) is dict:
        return {name: unwrap(value) for name, value in result.items()}
    return jax.tree.map(lambda leaf: leaf, result)  # unflattening a proxy gives its value


def _call_with_arrays(function: Any, *args: Any, **kwargs: Any) -> Any:
    """Unlike NumPy, `jax.numpy` takes no lists in place of arrays."""
    return function(*(jnp.asarray(x) if type(x) in (list, tuple) else x for x in args), **kwargs)
