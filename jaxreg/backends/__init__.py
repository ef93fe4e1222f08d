"""Backends run a solver on the data: one data set, one large data set in blocks, or a batch.

A strategy calls `Backend.run_solver` (`interface`). The backend wraps the solver in a `SolveTask`
(`solve_task`) and passes that to a loop. The loop calls `SolveTask.run_step`, which calls
`Solver.run_step`, until the status is no longer RUNNING.

`SingleBackend` calls `single_loop.iterate_single`, for a small design through `width_buckets`, and
`BatchedBackend` calls `batch_loop.iterate_batch`. These two functions choose the tier.
In NumPy both run `host_loop.iterate_on_host`; compiled, they run `iterate_traced` and `tiles`.
`BlockwiseBackend` drives the solver from Python, with one pass over `row_blocks` for each step.
"""
