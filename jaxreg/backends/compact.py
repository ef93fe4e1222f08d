"""The backend for one large data set whose objective is no sum over single rows."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from jaxreg.backends.single import SingleBackend
from jaxreg.backends.single_loop import iterate_single
from jaxreg.backends.solve_task import InstanceInputs, SolveResult, SolveTask
from jaxreg.core.problem import Problem
from jaxreg.solvers.interfaces import SolverOptions


class CompactBackend(SingleBackend):
    """Solves a `compact` problem, which has the derivatives of all rows without their design.

    Fallbacks, restricted fits and stages need the ordinary problem. `create_backend` builds it on
    first use, after `verify` has checked that the columns are unchanged.
    """

    def __init__(
        self,
        compact: Problem,
        create_backend: Callable[[], SingleBackend],
        verify: Callable[[], None],
        row_count: int,
        param_count: int,
    ) -> None:
        self._compact, self._create_backend, self._verify = compact, create_backend, verify
        self.row_count, self._param_count = row_count, param_count
        self._work, self._runs = row_count * param_count, []

    @cached_property
    def _problem(self) -> Problem:  # type: ignore[override]
        self._verify()
        return self._create_backend()._problem

    def _run_task(
        self, task: SolveTask, options: SolverOptions, inputs: InstanceInputs
    ) -> tuple[SolveResult, np.ndarray]:
        has_fixed = options.lower is not None and np.any(options.lower == options.upper)
        if task.solver.use_qr or inputs.adjustment is not None or has_fixed:
            return super()._run_task(task, options, inputs)
        return iterate_single(task, (self._compact, options), inputs, self._work)


def allocate_zeros(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """Return zeros that XLA reads in place on the CPU. Pages that stay zero take no memory."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    buffer = np.zeros(size + 64, np.uint8)
    offset = -buffer.ctypes.data % 64
    return buffer[offset : offset + size].view(dtype).reshape(shape)
