"""NIST's 27 nonlinear problems, from both of their starts and from none.

Run ``python -m benchmarks.nist``, with the reference data in ../shared/reference.
"""

import runpy
import sys
from pathlib import Path

import jax.numpy as jnp
import numpy as np

import jaxreg as jr

LOADER = Path(__file__).parents[2] / "shared/reference/nist/nist.py"


def with_scalar_parameters(problem: object) -> object:
    """Return the mean with scalar parameters, since a vector's length needs start values."""
    names = ", ".join(f"b{j + 1}" for j in range(len(problem.params)))
    return eval(f"lambda x, {names}: mean(x, [{names}], jnp)", {"mean": problem.f, "jnp": jnp})


def main() -> int:
    nist, accurate_count, no_start_count = runpy.run_path(str(LOADER)), 0, 0
    print(f"{'':10}{'Digits, start 1':>18}{'Digits, start 2':>18}   No start: SS / certified")
    for name in nist["MODELS"]:
        problem, cells = nist["load"](name), ""
        mean, data = with_scalar_parameters(problem), {"x": problem.x, "y": problem.y}
        for start in problem.starts:
            fit = jr.NLS(mean, start=start).fit(data)
            digits = (
                nist["digits"](fit.params, problem.params),
                nist["digits"](fit.stderr, problem.se),
            )
            accurate_count += digits[0] >= 6 and (digits[1] >= 6 or name == "Lanczos1")
            cells += "{:.1f}, errors {:.1f}".format(*digits).rjust(18)
        fit = jr.NLS(mean).fit(data)
        rounding = 1e-27 * np.sum(problem.y**2)  # Lanczos1's residuals are rounding error
        no_start_count += fit.deviance <= problem.sse * (1 + 1e-6) + rounding
        print(f"{name:10}{cells}   {fit.deviance / problem.sse:.6f} ({fit.status})", flush=True)
    print(
        f"\n{accurate_count} of 54 starts reach six digits; {no_start_count} of 27 need no start."
    )
    return int(accurate_count < 54 or no_start_count < 24)


if __name__ == "__main__":
    sys.exit(main())
