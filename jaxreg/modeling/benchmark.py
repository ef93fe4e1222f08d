"""Times a model on the user's own data and machine."""

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from numbers import Integral
from typing import Any

import jax
import numpy as np

from jaxreg.binding.spec import InitialValues
from jaxreg.data.column_lookup import find_columns
from jaxreg.data.observations import list_source_names
from jaxreg.errors import FitWarning, InputError
from jaxreg.modeling.model import Model, check_model
from jaxreg.report.benchmark import Benchmark
from jaxreg.runtime import hardware
from jaxreg.runtime.devices import describe_current_devices, resolve_targets

_DEFAULT_SIZES = (1, 16, 256, 4096, 65_536, 1_048_576)
# They end with the first batch that exceeds the time, or before the first that exceeds the rows.
_MAX_SECONDS, _MAX_ROWS = 0.2, 1 << 26


def benchmark(
    model: Model,
    data: Any = None,
    *,
    sizes: int | Sequence[int] | None = None,
    devices: Any = None,
    rounds: int = 5,
    cold: bool = True,
    start: Any = None,
    **columns: Any,
) -> Benchmark:
    """Measure first calls with an empty and a filled disk cache, warm calls, and peak memory.

    A batch of one is a call of `fit`. A larger one is a call of `fit_many` on copies of the
    response, with the other columns shared. Both include the standard errors.

    Parameters
    ----------
    model : model
    data, start, **columns
        One data set, as for `fit`.
    sizes : int or list of int, optional
        Data sets in a batch. By default 1, 16, 256, ..., until a batch takes a fifth of a second.
    devices : str, jax.Device or a list of those, optional
        A platform such as ``"cpu"`` or ``"gpu"`` stands for all its local devices together. By
        default the CPU, and the accelerators if there are any.
    rounds : int
        The number of warm timings. Their median is reported.
    cold : bool
        Whether each first call traces and compiles all that it needs, as in a new process. If not,
        it reuses the programs of earlier fits.

    Returns
    -------
    Benchmark
        It prints as a table, and has `to_frame` and `plot`.

    Examples
    --------
    >>> print(benchmark(GLM("sick ~ dose + age", "binomial"), trial))
    >>> benchmark(model, x=x, y=y, sizes=[1, 10_000]).plot()
    """
    import pandas as pd

    check_model(model)
    [rounds], targets = _read_counts("rounds", [rounds]), resolve_targets(devices)
    table = model.read(data, columns, InitialValues.read(start, model.mean).values)[0]
    if sizes is None:
        batch_sizes = [n for n in _DEFAULT_SIZES if n == 1 or n * table.row_count <= _MAX_ROWS]
    else:
        batch_sizes = _read_counts("sizes", sizes)
        largest = batch_sizes[-1]
        hardware.check_output_fits(largest * table.row_count, f"{largest:,} data sets")

    def prepare_fit(size: int) -> Callable[[], Any]:
        from jaxreg.data.conversion import unwrap_column  # imports pandas

        if size == 1:
            return partial(model.fit, data, start=start, progress=False, **columns)
        inputs = find_columns(data, columns, list_source_names(table.columns))
        response_names = list_source_names(model.mean.response_variables)
        shared = [name for name in inputs if name not in response_names]
        for name in response_names:
            inputs[name] = np.asarray(unwrap_column(name, inputs[name]))[None].repeat(size, axis=0)
        return partial(model.fit_many, inputs, shared=shared, start=start, progress=False)

    records = []
    for target in targets:
        for size in batch_sizes:
            with jax.default_device(target):
                records.append(_measure_batch(prepare_fit(size), size, rounds, cold))
            if sizes is None and records[-1]["warm"] > _MAX_SECONDS:
                break
    title = f"{model!r} on {table.row_count:,} rows"
    return Benchmark(pd.DataFrame(records), title, _format_notes(targets, rounds))


def _measure_batch(fit: Callable[[], Any], size: int, rounds: int, cold: bool) -> dict[str, Any]:
    from jaxreg.runtime.timing import measure_cost

    status = None

    def run_fit() -> tuple[Any, Any]:
        nonlocal status
        status = (result := fit()).status
        return result.params, result.stderr

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FitWarning)  # the table reports how many converged
        first, filled, warm, memory = measure_cost(run_fit, rounds, cold)
    return {
        "device": describe_current_devices(),
        "batch": size,
        "first": first.seconds,
        "filled": filled,
        "compile": first.compiling,
        "programs": first.programs,
        "warm": warm,
        "fits_per_second": size / warm,
        "host_memory": memory.host,
        "device_memory": memory.device,
        "converged": float(np.mean(status == "converged")),
    }


def _format_notes(targets: Sequence[Any], rounds: int) -> list[str]:
    notes = [
        "Times are for a whole batch, with standard errors. A first call finds the disk cache "
        f"empty or filled; warm calls are compiled, and the median of {rounds} is shown. Peak "
        "memory is what a warm call adds.",
        f"jax {jax.__version__}, {hardware.get_worker_count()} threads.",
    ]
    if any(getattr(target, "platform", target) != "cpu" for target in targets):
        notes.append("A small single fit runs on the CPU, whatever the device.")
    if jax.config.jax_compilation_cache_dir and jax.config.jax_enable_compilation_cache:
        notes.append("JAX's persistent compilation cache is on, which shortens first calls.")
    return notes


def _read_counts(option: str, value: Any) -> list[int]:
    values = list(value) if np.iterable(value) else [value]
    if not values or not all(isinstance(count, Integral) and int(count) > 0 for count in values):
        raise InputError(f"{option} takes positive whole numbers, not {value!r}.")
    return sorted(set(map(int, values)))
