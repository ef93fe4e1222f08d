"""The points `at` which a smoother reports its fitted values as parameters."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxreg.binding.option_values import read_finite_floats
from jaxreg.data.column_lookup import as_mapping
from jaxreg.errors import InputError, format_values

type PointSpec = tuple[tuple[str | None, tuple[float, ...]], ...]  # None names the only predictor
MAX_POINTS = 1000
_MAX_QUANTILE_ROWS = 1 << 18


def parse_points(at: Any) -> PointSpec | None:
    """Validate the argument `at`, and return it as hashable pairs of a column and its values."""
    if at is None:
        return None
    at = as_mapping(at)
    columns = dict(at) if isinstance(at, Mapping) else {None: at}
    arrays = [np.atleast_1d(read_finite_floats("at", values)) for values in columns.values()]
    lengths = {len(values) for values in arrays}
    if any(a.ndim > 1 for a in arrays) or len(lengths - {1}) > 1 or not min(lengths, default=0):
        raise InputError("at must be a list of predictor values, or a dict of equally long lists.")
    if (count := max(lengths)) > MAX_POINTS:
        raise InputError(f"at has {count:,} points; the limit is {MAX_POINTS:,}. Use predict().")
    points = np.column_stack(np.broadcast_arrays(*arrays))
    if len(np.unique(points, axis=0)) < len(points):
        raise InputError("at lists a point twice.")
    return tuple(zip(columns, map(tuple, points.T.tolist()), strict=True))


def resolve_points(
    spec: PointSpec | None, variables: Sequence[str], columns: Mapping[str, np.ndarray]
) -> dict[str, np.ndarray]:
    """The default is the odd deciles of one predictor. With several, it is the point of medians,
    and that point with each predictor at its quartiles."""
    if spec is not None:
        values = {variables[0] if name is None else name: column for name, column in spec}
        if set(values) != set(variables):
            raise InputError(
                f"at must be a dict with values of exactly {format_values(variables)}."
            )
        return {name: np.array(values[name]) for name in variables}
    levels = np.linspace(0.1, 0.9, 5)[None]
    if (count := len(variables)) > 1:
        levels = 0.5 + np.column_stack([np.zeros(count), np.kron(np.eye(count), [-0.25, 0.25])])
    points = np.array([*map(_round_quantiles, (columns[n].ravel() for n in variables), levels)])
    distinct = np.sort(np.unique(points, axis=1, return_index=True)[1])
    return dict(zip(variables, points[:, distinct], strict=True))


def format_points(points: Mapping[str, np.ndarray]) -> tuple[str, ...]:
    """Return a unique name for each point, such as "x=1, z=2"."""
    for digits in (10, 17):
        parts = [[f"{name}={v + 0:.{digits}g}" for v in values] for name, values in points.items()]
        names = tuple(map(", ".join, zip(*parts, strict=True)))
        if len(set(names)) == len(names):
            break
    return names


def _round_quantiles(values: np.ndarray, levels: np.ndarray) -> list[float]:
    """Round to two digits of their range, or of their magnitude so that logarithms stay finite."""
    if len(values) > _MAX_QUANTILE_ROWS:
        values = values[np.random.default_rng(0).integers(len(values), size=_MAX_QUANTILE_ROWS)]
    if not len(values := values[np.isfinite(values)]):
        return [0.0] * len(levels)
    quantiles = np.quantile(values, levels, method="nearest").tolist()
    extent, spans_zero = max(quantiles) - min(quantiles), values.min() <= 0 <= values.max()
    pairs = ((q, extent if spans_zero else min(extent, abs(q))) for q in quantiles)
    return [round(q, 1 - math.floor(math.log10(size))) if size else q for q, size in pairs]
