"""Running a task on one data set: the choice of tier, and the compiled loop."""

from contextlib import suppress
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.arrays import xp
from jaxreg.arrays.types import Array, PyTree, Scalar
from jaxreg.backends.host_loop import iterate_on_host, raise_malloc_thresholds
from jaxreg.backends.solve_task import Job, SolveTask
from jaxreg.runtime.compiler import Executable, compile_function
from jaxreg.runtime.hardware import choose_steps_per_call, is_on_accelerator
from jaxreg.runtime.iteration_progress import report_iterations
from jaxreg.runtime.packing import LeafJoiner, TreePacker
from jaxreg.runtime.programs import get_program
from jaxreg.runtime.tiers import UseCompiledError
from jaxreg.tracing.lanes.kernels import as_single_kernel

_MAX_STEPS_PER_CALL = 256  # the size of the buffer of records
_FEW_STEPS = 8  # per call; with so few, finishing after every call would be much of the work
_MAX_SINGLE_KERNEL_WORK = 1 << 13  # numbers per step; up to here, launching kernels dominates


def iterate_single(
    task: SolveTask, shared: PyTree, inputs: PyTree, work_per_step: int
) -> tuple[PyTree, np.ndarray]:
    """Return the task's result, with a leading axis of one, and the record of each iteration."""
    max_steps = min(choose_steps_per_call(work_per_step), _MAX_STEPS_PER_CALL)
    state, records = None, []
    raise_malloc_thresholds()
    static_arguments = (task, max_steps, work_per_step <= _MAX_SINGLE_KERNEL_WORK)
    program = get_program(_compile_loop, static_arguments, (shared, inputs, state))
    if program.uses_host(lambda: work_per_step):
        with suppress(UseCompiledError):
            return program.run_on_host(partial(_run_on_host, task), (shared, inputs))
    while True:
        executable, joiner, packing = program.get_compiled()
        state, packed = executable(joiner.join((shared, inputs)), state)
        packed = np.array(packed)
        is_running, step_count = packed[packing.size : packing.size + 2].tolist()
        records.append(packed[packing.size + 2 :].reshape(max_steps, -1)[: int(step_count)])
        report_iterations(int(step_count))
        if not is_running:
            return packing.unpack(packed[None, : packing.size]), np.concatenate(records)
        program = get_program(_compile_loop, static_arguments, (shared, inputs, state))


def iterate_traced(
    task: SolveTask, job: Job, state: PyTree, records: Array | None = None, is_active: Scalar = True
) -> tuple[PyTree, Array | None, Scalar]:
    """Step under a JAX trace until the task stops, or until the buffer `records` is full.

    Return the state, the records and the number of steps, which is zero unless `is_active`.
    """

    def should_continue(carry: tuple) -> Array:
        state, buffer, count = carry
        return task.is_running(state) & (is_active if buffer is None else count < len(buffer))

    def run_step(carry: tuple) -> tuple:
        state, buffer, count = carry
        state = task.run_step(job, state)
        buffer = None if buffer is None else buffer.at[count].set(task.get_record(state))
        return state, buffer, count + 1

    return jax.lax.while_loop(should_continue, run_step, (state, records, 0))


def run_traced_task(task: SolveTask, job: Job, is_active: Scalar = True) -> PyTree:
    """Return the task's result under a JAX trace. It takes no step unless `is_active`."""
    state = iterate_traced(task, job, task.init_state(job), is_active=is_active)[0]
    return task.create_result(job, state)


def _run_on_host(task: SolveTask, shared: PyTree, inputs: PyTree) -> tuple[PyTree, Array]:
    job = task.create_job(shared, None, inputs)
    state = task.init_state(job)
    records = [task.get_record(state)]  # it gives the stack its shape if no step is taken

    def record_step(state: PyTree) -> None:
        records.append(task.get_record(state))
        report_iterations()

    result = task.create_result(job, iterate_on_host(task, job, state, record_step))
    return jax.tree.map(lambda leaf: xp.asarray(leaf)[None], result), xp.stack(records)[1:]


def _compile_loop(
    task: SolveTask, max_steps: int, is_small: bool, shared: PyTree, inputs: PyTree, state: PyTree
) -> tuple[Executable, LeafJoiner, TreePacker]:
    """Compile `max_steps` steps. They return two flat vectors, as each output costs a transfer."""
    packings, joiner = [], LeafJoiner((shared, inputs))
    structure = jax.tree.structure((shared, inputs))

    def run_steps(joined: list[Array], saved_state: Array | None) -> tuple[Array, Array]:
        shared, inputs = jax.tree.unflatten(structure, joiner.split(joined))
        job = task.create_job(shared, None, inputs)
        state = task.init_state(job)
        if saved_state is not None:
            state = TreePacker(state).unpack(saved_state)
        buffer = jnp.zeros((max_steps, len(task.get_record(state))))
        state, records, count = iterate_traced(task, job, state, buffer)
        finish = task.create_result if max_steps > _FEW_STEPS else partial(_finish_if_done, task)
        result = finish(job, state)
        packings.append(TreePacker(result))
        outputs = (result, task.is_running(state), count, records)
        return TreePacker.pack(state), TreePacker.pack(outputs)

    function = as_single_kernel(run_steps) if is_small and not is_on_accelerator() else run_steps
    return compile_function(function, joiner.types, state), joiner, packings[0]


def _finish_if_done(task: SolveTask, job: Job, state: PyTree) -> PyTree:
    finish = jax.jit(partial(task.create_result, job))  # so that it is traced once
    zeros = jax.tree.map(jnp.zeros_like, finish.eval_shape(state))
    return jax.lax.cond(task.is_running(state), lambda _: zeros, finish, state)
