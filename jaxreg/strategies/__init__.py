"""Strategies decide which solves to attempt, and turn their results into estimates and a status.

A model calls `standard.fit_problems(backend, options, start)`. That runs the primary attempt on
every data set, through `Backend.run_solver`. Most fits end there. The others go to
`curves.fallback` (a mean function) or `designs.fallback` (a design matrix).

`attempts` lists the solves, for these host strategies and for `traced`, which fits under a trace.
"""
