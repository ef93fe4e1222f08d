"""From a model and its data to problems, and to their solutions.

A mean is declared in `means`, bound to column types as a `ModelSpec` (`spec`), and turned into a
`Problem` by a `ProblemBuilder` (`builder`). `solution` fits one data set, and `batches` many.
"""
