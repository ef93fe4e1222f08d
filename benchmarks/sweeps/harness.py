"""What the sweeps share: their command line, their seeding and one R process for all designs."""

import argparse
import json
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

_R_SCRIPT = """
paths <- commandArgs(trailingOnly = TRUE)
fit_design <- {function}
results <- lapply(readLines(paths[1]), function(line) {{
  design <- jsonlite::fromJSON(line)
  tryCatch(
    suppressWarnings(suppressMessages(fit_design(as.data.frame(design$table), design$options))),
    error = function(condition) list(error = conditionMessage(condition))
  )
}})
jsonlite::write_json(results, paths[2], auto_unbox = TRUE, digits = NA, na = "null")
"""


class Design(NamedTuple):
    """One data set, and the options of its model as JSON values."""

    table: pd.DataFrame
    options: dict[str, Any]


def parse_arguments(description: str | None, count: int = 240) -> argparse.Namespace:
    """Return the `seed` and the `count` of designs from the command line."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=count, help="the number of designs")
    return parser.parse_args()


def generate_designs(
    generate: Callable[[np.random.Generator], Design], seed: int, count: int
) -> list[Design]:
    """Each design has its own random stream, so it does not depend on `count`."""
    return [generate(np.random.default_rng([seed, index])) for index in range(count)]


def fit_in_r(function: str, designs: Sequence[Design]) -> list[dict[str, Any]]:
    """Apply the R source `function(table, options)`, which returns a named list, to each design.

    An R error gives ``{"error": message}``, and a value that is not finite gives None.
    """
    with tempfile.TemporaryDirectory() as directory:
        paths = [Path(directory, name) for name in ("sweep.R", "designs.jsonl", "results.json")]
        records = ({"table": table.to_dict("list"), "options": opts} for table, opts in designs)
        paths[0].write_text(_R_SCRIPT.format(function=function))
        paths[1].write_text("".join(json.dumps(record) + "\n" for record in records))
        subprocess.run(["Rscript", *paths], check=True)
        return json.loads(paths[2].read_text())
