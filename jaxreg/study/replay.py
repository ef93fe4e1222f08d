"""Drawing and fitting a recorded replicate again. A replay reproduces the record or raises."""

from typing import Any

import numpy as np

from jaxreg.core.parameters import ParameterLayout
from jaxreg.errors import InputError
from jaxreg.results.fit import Fit
from jaxreg.solvers.interfaces import Status
from jaxreg.study.cell_runner import CellRunner
from jaxreg.study.identity import CHECKSUM_FIELD, CHECKSUM_TOLERANCE, compute_checksums
from jaxreg.study.measures import Block
from jaxreg.study.methods import WaldMethod
from jaxreg.study.records import Record
from jaxreg.tracing.config import use_config

_ESTIMATE_TOLERANCE = 0.05  # standard errors; a float32 fit is within 0.01 of the optimum


def replay_data(runner: CellRunner, record: Record, rep: int) -> dict[str, Any]:
    table = runner.draw_table(rep)
    if not runner.source.calls_python:  # a trace holds its constants, and cannot change
        return table
    expected = np.ravel(record.store.read(range(rep, rep + 1)).get(CHECKSUM_FIELD, np.nan))[0]
    if np.isnan(expected):  # stored by release 0.2.0
        is_same = runner.is_generator_unchanged()
    else:
        is_same = abs(compute_checksums([table])[0] - expected) <= CHECKSUM_TOLERANCE
    if not is_same:
        raise InputError(
            f"The generator no longer draws the data that replicate {rep} had. A value or a file "
            "that it reads has changed since the run. Undo the change, or run the study again."
        )
    return table


def replay_fit(runner: CellRunner, record: Record, rep: int) -> Fit:
    method = runner.methods[record.method]
    if not isinstance(method, WaldMethod):
        raise InputError(f"Method {record.method!r} is not a model. Call it on result.data({rep}).")
    table, recorded = replay_data(runner, record, rep), record.store.read(range(rep, rep + 1))
    columns = {name: values for name, values in table.items() if np.ndim(values)}
    with use_config(runner.random_config):
        if not method.is_unchanged(runner.source):
            raise InputError(
                f"A function of the method {record.method!r} has changed since the run, or a value "
                "that it reads. Undo the change, or run the study again."
            )
    fit = method.model.fit(columns)
    if _matches_record(fit, record, recorded):
        return fit
    if (spec := method.spec).fit_options.function is not None:
        # The start search of a single fit can find another optimum than that of a batch.
        start = ParameterLayout(spec.mean.shapes).unflatten(recorded["estimate"][:, 0])
        if _matches_record(fit := method.model.fit(columns, start=start), record, recorded):
            return fit
    raise InputError(
        f"Fitting replicate {rep} again does not reproduce the recorded estimates of the method "
        f"{record.method!r}. To inspect it, fit the model to result.data({rep})."
    )


def _matches_record(fit: Fit, record: Record, recorded: Block) -> bool:
    """Only a converged fit has unique estimates, and a level may be absent from a replicate."""
    if recorded["status"][0] != Status.CONVERGED or tuple(fit.params.index) != record.names:
        return True
    expected, stderr = recorded["estimate"][:, 0], np.nan_to_num(recorded["stderr"][:, 0])
    rounding = 1e-6 * np.abs(expected) + 1e-12 * np.abs(expected).max()
    tolerance = _ESTIMATE_TOLERANCE * stderr + rounding
    return not np.any(np.abs(fit.params.to_numpy() - expected) > tolerance)
