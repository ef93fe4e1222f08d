"""The static types of the arrays that numerical code takes and returns."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Protocol

import jax
import numpy as np

if TYPE_CHECKING:

    class _ArrayMethods(np.ndarray, jax.Array): ...  # type: ignore[misc]
else:

    class _ArrayMethods(Protocol): ...


class Array(_ArrayMethods, Protocol):  # type: ignore[misc]
    """A NumPy array, a `jax.Array` or a `HostArray`.

    The same record holds arrays of `xp` inside a task or a stage, and NumPy arrays once it is
    returned. So the type checker accepts any of them as an `Array`, and accepts an `Array` wherever
    NumPy or JAX expects its own type. It rejects None, scalars, sequences and unknown
    attributes. Annotate with `np.ndarray` what is never traced.
    """

    @property
    def ndim(self) -> int: ...
    def __len__(self) -> int: ...
    def __iter__(self) -> Iterator[Any]: ...
    def __array__(self) -> Any: ...  # type: ignore[override]
    def __abs__(self) -> Any: ...
    def __float__(self) -> float: ...
    def __int__(self) -> int: ...


type Scalar = Array | float | np.number | np.bool_  # a number, traced or not
type PyTree = Any  # nested containers of arrays, as defined by `jax.tree`
