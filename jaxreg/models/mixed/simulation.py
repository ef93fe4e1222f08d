"""Drawing responses from a fitted model, without refitting it."""

import numpy as np

from jaxreg.arrays import xp
from jaxreg.arrays.types import Array
from jaxreg.resampling.preparation import prepare_scheme
from jaxreg.resampling.schemes import SchemeInputs, draw_parametric
from jaxreg.results.resampling.replicates import ResamplingRun
from jaxreg.results.uncertainty import Uncertainty
from jaxreg.runtime import hardware
from jaxreg.runtime.programs import run_program
from jaxreg.runtime.streams import check_reps, choose_seed

_MAX_CHUNK_SIZE, _MAX_CHUNK_REPS = 1 << 20, 128  # responses, and replicates


def simulate_responses(
    uncertainty: Uncertainty, reps: int, seed: int | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return each observation's row in the fit, and the responses of a parametric bootstrap."""
    reps, run = check_reps(reps), ResamplingRun(uncertainty, choose_seed(seed), None)
    scheme = run.resolve_scheme("parametric")
    prepared = prepare_scheme(run.source, scheme, hardware.round_up_rows, compress=False)
    row_count = len(prepared.rows)
    hardware.check_output_fits(reps * row_count, "these replicates")
    step = min(hardware.floor_power_of_two(_MAX_CHUNK_SIZE // row_count + 1), _MAX_CHUNK_REPS)
    responses = np.empty((reps, row_count))
    for start in range(0, reps, step):
        indices = np.arange(start, start + step, dtype=np.uint32)
        chunk = np.asarray(run_program(_draw_responses, prepared.inputs, indices))
        responses[start : start + step] = chunk[: reps - start, :row_count]
    return prepared.rows, responses


def _draw_responses(inputs: SchemeInputs, reps: Array) -> Array:
    return xp.vmap(lambda rep: draw_parametric(inputs, rep).dataset.y)(reps)
