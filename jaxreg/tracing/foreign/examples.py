"""Example inputs at which a user's function is called, to decide how to trace it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

_GUESS_COUNT = 16


@dataclass(frozen=True)
class Example:
    """The leaves of a traced function's arguments: first its columns, and then its parameters."""

    columns: Sequence[np.ndarray]
    shapes: Sequence[tuple[int, ...]]  # of the parameters
    start: np.ndarray  # flat, with NaN where unknown
    lower: np.ndarray | float = -np.inf
    upper: np.ndarray | float = np.inf

    def create_leaves(self, params: np.ndarray) -> list[np.ndarray]:
        offsets = np.cumsum([np.prod(shape, dtype=int) for shape in self.shapes])
        pairs = zip(np.split(params, offsets[:-1]), self.shapes, strict=True)
        return [*self.columns, *(part.reshape(shape) for part, shape in pairs)]

    def generate_params(self) -> Iterator[np.ndarray]:
        """Yield points near the start, with guesses where it is unknown.

        No value is zero or equals another, since that could hide a term of the function.
        """
        rng, size = np.random.default_rng(0), len(self.start)
        is_known = np.isfinite(self.start)
        known = np.where(self.start == 0, 0.01, self.start)
        for index in range(_GUESS_COUNT):
            guesses = np.ones(size) if index < 2 else rng.choice(self._list_scales(), size)
            spread = np.where(is_known, (1e-3, 0.1, 1e-6, 1e-9)[index % 4], 0.3)
            # After several failures the start itself may be the cause.
            centre = np.where(is_known & (index < 8 or index % 2 == 1), known, guesses)
            yield self._move_inside(centre * (1 + spread * rng.uniform(-1, 1, size)), rng)
            if index == 3 and is_known.all():
                yield self.start

    def _list_scales(self) -> list[float]:
        scales = [0.1, 0.5, 1.0, 3.0]
        for column in self.columns:
            if width := float(np.ptp(column.astype(float))):
                scales += [float(np.median(column)) or width, width / 4, 2 / width] * 2
        return scales

    def _move_inside(self, params: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        lower, upper = np.broadcast_arrays(self.lower, self.upper, params)[:2]
        edges = np.clip(params, lower, upper)
        widths = np.minimum(upper - lower, np.where(edges, np.abs(edges), 1))
        offsets = rng.uniform(0.2, 0.5, len(params)) * widths
        return np.where(params <= lower, edges + offsets, edges - offsets * (params >= upper))


def fill_column(values: np.ndarray) -> np.ndarray:
    """Replace missing values, and the placeholder of a traced column, by plausible ones."""
    if (is_finite := np.isfinite(values)).all():
        return values
    if is_finite.any():
        return np.where(is_finite, values, values[is_finite].max())
    return np.linspace(0.1, 0.9, values.size).reshape(values.shape)
