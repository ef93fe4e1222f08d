"""The data and the start values at which a function that is not JAX code is probed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from jaxreg.binding.signature import Signature
from jaxreg.core.parameters import TRANSFORM_DOMAINS, ParameterLayout, Shapes
from jaxreg.data.table import Table
from jaxreg.tracing.foreign.examples import Example, fill_column


class ShapesWithValues(dict):
    """The shapes of a fit's `start` by name, with the `start` values of its first data set."""

    def __init__(self) -> None:
        super().__init__()
        self.start: dict[str, np.ndarray] = {}


@dataclass(frozen=True)
class ExampleSource:
    table: Table
    start_shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)

    def create_example(
        self, signature: Signature, shapes: Shapes, types: Sequence[tuple[tuple[int, ...], str]]
    ) -> Example:
        """`types` has the shape of one row and the dtype, for each column of the `signature`."""
        columns = [
            fill_column(self.table.columns[name]).reshape(-1, *shape).astype(dtype)
            for name, (shape, dtype) in zip(signature.columns, types, strict=True)
        ]
        layout = ParameterLayout(shapes)
        start = layout.flatten({**signature.start, **getattr(self.start_shapes, "start", {})})
        domains = {name: TRANSFORM_DOMAINS[kind] for name, kind in signature.transforms.items()}
        lower, upper = layout.flatten_bounds(domains | dict(signature.bounds))
        return Example(columns, [shape for _, shape in shapes], start, lower, upper)
