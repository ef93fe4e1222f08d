"""Letting the cells of a grid share compiled solvers, although their data sets differ in size."""

from collections import Counter
from collections.abc import Sequence
from functools import reduce
from typing import Any

from jaxreg.study.cell_runner import CellRunner
from jaxreg.study.methods import SharedShape, WaldMethod

# All three count rows times replicates. Less work than the first runs in NumPy, where padding
# would gain nothing. More padding than the second would take longer than a compilation.
_MIN_COMPILED_ROWS, _MAX_PADDING_ROWS = 1 << 21, 1 << 24
_MAX_PADDING_RATIO = 8  # about the speed of a compiled solver over NumPy's
_MAX_CANDIDATES = 16  # groups that a cell tries, so that a grid's set-up takes linear time


def share_programs(runners: Sequence[CellRunner], reps: int) -> None:
    """Set each runner's `size` and `shared_reps`, and the `shared_shape` of its models."""
    size_counts = Counter(runner.size for runner in runners)
    for runner in runners:
        runner.shared_reps = reps * size_counts[runner.size]
    groups: list[list[CellRunner]] = []
    for runner in sorted(runners, key=_count_rows, reverse=True):
        for group in groups[-_MAX_CANDIDATES:]:
            if _can_join(runner, group[0], reps):
                group.append(runner)
                break
        else:
            groups.append([runner])
    for group in groups:
        if reps * sum(map(_count_rows, group)) >= _MIN_COMPILED_ROWS:
            _share_shape(group, reps)


def _get_models(runner: CellRunner) -> dict[str, WaldMethod]:
    return {label: m for label, m in runner.methods.items() if isinstance(m, WaldMethod)}


def _count_rows(runner: CellRunner) -> int:
    return max((model.bound.row_count for model in _get_models(runner).values()), default=0)


def _can_join(runner: CellRunner, largest: CellRunner, reps: int) -> bool:
    row_count, padded_count = _count_rows(runner), _count_rows(largest)
    return (
        0 < padded_count <= _MAX_PADDING_RATIO * row_count
        and reps * (padded_count - row_count) <= _MAX_PADDING_ROWS
        and all(
            model.spec.builder.form.rowwise
            and _merge_builders([model, _get_models(largest)[label]]) is not None
            for label, model in _get_models(runner).items()
        )
    )


def _merge_builders(models: Sequence[WaldMethod]) -> Any:
    builders: list[Any] = [model.spec.builder for model in models]
    return reduce(lambda merged, other: merged and merged.merge_capacity(other), builders)


def _share_shape(group: Sequence[CellRunner], reps: int) -> None:
    size = max(runner.size for runner in group)
    for label in _get_models(group[0]):
        models = [_get_models(runner)[label] for runner in group]
        if len({(model.bound.row_count, model.spec.builder) for model in models}) > 1:
            row_count = max(model.bound.row_count for model in models)
            shape = SharedShape(_merge_builders(models), row_count, reps * len(group))
            for runner, model in zip(group, models, strict=True):
                runner.size, model.shared_shape = size, shape
