"""Learning from real calls what a trace would show: independent rows, linearity and noise."""

import itertools
from collections.abc import Sequence

import numpy as np

from jaxreg.tracing.foreign.evaluation import (
    Evaluator,
    Operands,
    are_close,
    get_batch_shape,
    select_rows,
)

_EPSILON = float(np.finfo(float).eps)
_MAX_NOISE = 1e-6
_MAX_LINEAR_SIZE = 100  # elements; the solvers project no more


def is_informative(values: np.ndarray) -> bool:
    """Return False if `values` are too uniform to show a difference, as far from a peak."""
    finite = values[np.isfinite(values)].ravel()
    sample = finite[:: max(len(finite) // 1024, 1)]
    return len(np.unique(sample)) >= min(3, values.size) and 2 * len(finite) >= values.size


def has_independent_rows(evaluator: Evaluator, operands: Operands, expected: np.ndarray) -> bool:
    """Return True if rows keep their `expected` values alone, reordered, repeated and with others.

    `evaluator` is in the mode "vector", and `operands` are one set.
    """
    row_count = get_batch_shape(operands)[1]
    shuffled = np.random.default_rng(0).permutation(row_count)
    extremes = np.nan_to_num(np.abs(expected[0, :, 0]), nan=-1).argsort()[[0, -1]]
    singles = np.unique([0, row_count - 1, *shuffled[:4], *extremes])
    selections = [*singles[:, None], shuffled[:2], np.sort(shuffled[: row_count // 2][:256])]
    selections.append(np.resize(shuffled[:200], min(2 * row_count + 1, 301)))
    for rows in selections:
        if not are_close(evaluator(select_rows(operands, rows)), expected[:, rows], 1e-13):
            return False
    # A branch on all rows, as in `if x.max() > 100`, may need values that the data lack.
    sample = select_rows(operands, rows := np.sort(shuffled[:16]))
    for factor in (0, -1, 1e3):
        extended = [
            np.hstack([x, np.abs(x).max(axis=1, keepdims=True) * x.dtype.type(factor)])
            if x.shape[1] > 1
            else x
            for x in sample
        ]
        if not are_close(evaluator(extended)[:, :-1], expected[:, rows], 1e-13):
            return False
    return True


def estimate_noise(evaluator: Evaluator, operands: Operands, is_param: Sequence[bool]) -> float:
    """Return the relative error of the values, from sixth differences along a short line."""
    base = evaluator(operands)
    if not (is_finite := np.isfinite(base)).any() or not (scale := np.abs(base[is_finite]).max()):
        return _EPSILON

    def evaluate_at(spacing: float, multiple: int) -> np.ndarray:
        # Steps that are powers of two give evenly spaced points.
        moved = [
            x + multiple * np.ldexp(0.5, np.frexp(spacing * x)[1]) * (x != 0) if flag else x
            for x, flag in zip(operands, is_param, strict=True)
        ]
        return evaluator(moved)[is_finite]

    spacing, variation = 1e-4, np.ptp(base[is_finite]) or scale
    while spacing > 1e-12 and not np.abs(evaluate_at(spacing, 1) - base[is_finite]).max() <= (
        1e-3 * variation
    ):
        spacing /= 32
    sixth = np.diff([evaluate_at(spacing, multiple) for multiple in range(-4, 5)], 6, axis=0)
    # Independent errors would give a sixth difference 30 times as large. A kink affects few rows.
    noise = np.quantile(np.abs(sixth).max(axis=0), 0.75) / 30 / scale
    return float(np.clip(noise, _EPSILON, _MAX_NOISE)) if np.isfinite(noise) else _EPSILON


def find_linear_elements(
    evaluator: Evaluator,
    examples: Sequence[Operands],
    is_param: Sequence[bool],
    bounds: Sequence[np.ndarray],
) -> tuple[np.ndarray, ...]:
    """Return masks of the parameters in which the function is jointly linear, chosen greedily."""
    masks = [np.zeros(x.shape[2:], bool) for x in examples[0]]
    candidates = [(j, k) for j, mask in enumerate(masks) if is_param[j] for k in range(mask.size)]
    for index, element in candidates if len(candidates) <= _MAX_LINEAR_SIZE else ():
        alone = [np.zeros_like(mask) for mask in masks]
        alone[index].flat[element] = masks[index].flat[element] = True
        tests = itertools.product([alone, masks][: 1 + (sum(map(np.sum, masks)) > 1)], examples)
        masks[index].flat[element] = all(_is_linear(evaluator, x, m, bounds) for m, x in tests)
    return tuple(masks)


def _is_linear(
    evaluator: Evaluator,
    operands: Operands,
    masks: Sequence[np.ndarray],
    bounds: Sequence[np.ndarray],
) -> bool:
    """Test a line in a random direction, and one through zero. Near points are within bounds."""
    rng, base = np.random.default_rng(0), evaluator(operands)
    directions = []
    for x, mask, ends in zip(operands, masks, bounds, strict=True):
        lower, upper = (end.reshape(mask.shape) for end in ends.T)
        steps = rng.uniform(0.1, 0.3, mask.shape) * np.where(x, np.abs(x), 1)
        room = np.where(upper - x > x - lower, upper - x, lower - x)
        directions.append(np.sign(room) * np.minimum(steps, np.abs(room) / 2))

    def evaluate_at(directions: Operands, multiple: float) -> np.ndarray:
        triples = zip(operands, directions, masks, strict=True)
        return evaluator([x + multiple * d * mask if mask.any() else x for x, d, mask in triples])

    for line, multiples in ((directions, (0.4, -20, 20, -1e4, 1e9)), (operands, (-1,))):
        change = evaluate_at(line, 1) - base
        if line is directions and are_close(base + change, base, 1e-6):
            return False  # it has too little effect to tell
        if not all(are_close(evaluate_at(line, t), base + t * change, 1e-9) for t in multiples):
            return False
    return True
