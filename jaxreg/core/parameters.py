"""The mapping between a model's named parameters and the flat vector that solvers use."""

import itertools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import ArrayLike

from jaxreg.arrays.types import Array

type Shapes = tuple[tuple[str, tuple[int, ...]], ...]  # each parameter's name and shape

TRANSFORM_DOMAINS = {"log": (0.0, math.inf), "logit": (0.0, 1.0)}  # open intervals
# By mean function, and then by parameter. An attribute would change the function's stored digest.
DEFAULT_TRANSFORMS: WeakKeyDictionary[Callable, Mapping[str, str]] = WeakKeyDictionary()


class LabelledShape(tuple):
    """The shape of an array whose first axis is named by `labels`, not by index."""

    labels: tuple[Hashable, ...]

    @classmethod
    def from_labels(
        cls, labels: Sequence[Hashable], trailing: tuple[int, ...] = ()
    ) -> "LabelledShape":
        shape = cls((len(labels), *trailing))
        shape.labels = tuple(labels)
        return shape


@dataclass(frozen=True)
class ParameterLayout:
    """Parameters in order, each flattened in row-major order.

    Values and bounds reach the vector only through these methods, so a reparameterization belongs
    here too.

    Examples
    --------
    >>> layout = ParameterLayout((("a", ()), ("b", (2,))))
    >>> layout.names, layout.flatten({"b": [1, 2]})
    (('a', 'b[0]', 'b[1]'), array([nan,  1.,  2.]))
    """

    shapes: Shapes

    @cached_property
    def names(self) -> tuple[str, ...]:
        """The name of each element of the vector."""
        names: list[str] = []
        for name, shape in self.shapes:
            axes: list[Sequence] = [*map(range, shape)]
            if isinstance(shape, LabelledShape):
                axes[0] = shape.labels
            keys = itertools.product(*axes)
            names += (f"{name}[{','.join(map(str, key))}]" for key in keys) if shape else [name]
        return tuple(names)

    @cached_property
    def size(self) -> int:
        return sum(math.prod(shape) for _, shape in self.shapes)

    @cached_property
    def slices(self) -> dict[str, slice]:
        """Each parameter's part of the vector."""
        stop = 0
        return {name: slice(stop, stop := stop + math.prod(shape)) for name, shape in self.shapes}

    def flatten(self, values: Mapping[str, ArrayLike], default: float = np.nan) -> np.ndarray:
        """Return the vector, with `default` for absent parameters. Values are broadcast."""
        vector = np.full(self.size, default, float)
        for name, shape in self.shapes:
            if name in values:
                vector[self.slices[name]].reshape(shape)[...] = values[name]
        return vector

    def unflatten(self, vector: Array) -> dict[str, Array]:
        """Return the parameters by name. `vector` may be traced; extra elements are ignored."""
        return {name: vector[self.slices[name]].reshape(shape) for name, shape in self.shapes}

    def expand(self, vector: Array) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return the parameters as a user's function receives them, and further values by name."""
        return self.unflatten(vector), {}

    def flatten_bounds(
        self, bounds: Mapping[str, tuple[ArrayLike, ArrayLike]]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the vectors of lower and upper bounds, infinite for absent parameters."""
        lower, upper = ({name: pair[side] for name, pair in bounds.items()} for side in (0, 1))
        return self.flatten(lower, -np.inf), self.flatten(upper, np.inf)
