"""First calls and scaling of pytrees, ties and formulas: `python -m benchmarks.parameters`."""

import os
import subprocess
import sys
import time
from typing import Any

import jax.numpy as jnp
import numpy as np

import jaxreg as jr


def decay(x: Any, top: Any, rate: Any, floor: Any) -> Any:
    return floor + top * jnp.exp(-rate * x)


START = {"top": 1.0, "rate": 1.0, "floor": 0.0}
FORMULAS = {"formulas": {"top": "age", "rate": "site"}, "transforms": {"rate": "log"}}
MODELS = {
    "plain": lambda: jr.NLS(decay, start=START),
    "pytree": lambda: jr.NLS(lambda x, p: decay(x, **p), start={"p": START}),
    "tied": lambda: jr.NLS(decay, start=START, tied={"floor": lambda top: top / 6}),
    "formulas": lambda: jr.NLS(decay, start=START, **FORMULAS),
    "plain, no start": lambda: jr.NLS(decay),
    "formulas, no start": lambda: jr.NLS(decay, **FORMULAS),
}


def generate_table(row_count: int, level_count: int) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(0)
    (x, age), site = rng.uniform(0, 3, (2, row_count)), np.arange(row_count) % level_count
    y = 0.5 + (3 + age / 50) * np.exp(-np.exp(np.sin(site) / 20) * x)
    return {
        "x": x,
        "age": age,
        "site": np.strings.add("site ", site.astype(str)),
        "y": y + rng.normal(0, 0.1, row_count),
    }


def measure_fit(name: str, table: dict[str, np.ndarray]) -> float:
    """Return the CPU seconds from constructing the model to its standard errors."""
    begin = time.process_time()
    MODELS[name]().fit(table, progress=False).stderr.to_numpy()
    return time.process_time() - begin


def main() -> None:
    environment = os.environ | {"JAXREG_CACHE_DIR": ""}
    for name in MODELS:
        command = [sys.executable, "-m", "benchmarks.parameters", name]
        seconds = float(subprocess.check_output(command, env=environment))
        print(f"First call, {name}: {seconds:.3f} CPU s")
    for row_count, level_count in ((10_000, 3), (100_000, 3), (1_000_000, 3), (10_000, 200)):
        table = generate_table(row_count, level_count)
        seconds = min(measure_fit("formulas, no start", table) for _ in range(2))
        print(f"Formulas, {row_count:,} rows and {level_count} levels: {seconds:.3f} CPU s")


if __name__ == "__main__":
    if sys.argv[1:]:
        import pandas  # noqa: F401  (a user's script has imported it)

        print(measure_fit(sys.argv[1], generate_table(120, 3)))
    else:
        main()
