"""The search for start values and the fallback attempts for a mean function or a log-density.

`fallback` is the entry point. Functions that take `(problem, arguments)` last are stages, which a
backend runs; `linear` is always the indices of the parameters that enter the curve linearly.
"""
