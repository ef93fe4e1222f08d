"""Check on awkward designs that `Mixed` never has a higher deviance than `lme4::lmer`."""

import sys
import warnings
from typing import Any

import numpy as np
import pandas as pd

import jaxreg as jr
from benchmarks.sweeps.criteria import Comparison, draw_predictor, report_comparisons
from benchmarks.sweeps.harness import Design, fit_in_r, generate_designs, parse_arguments

RANDOM_TERMS = (
    "(1 | g)",
    "(x | g)",
    "(x || g)",
    "(x + z | g)",
    "(arm | g)",
    "(1 | g/inner)",
    "(x | g) + (1 | g:inner)",
    "(1 | g) + (1 | item)",
    "(x | g) + (1 | item)",
)
# lme4 refuses designs with as many effects as rows, even identified ones, unless told not to.
_FIT_IN_R = """function(table, options) {
  control <- lme4::lmerControl(check.nobs.vs.nRE = "ignore", calc.derivs = FALSE)
  fit <- lme4::lmer(as.formula(options$formula), table, options$reml, control, weights = w)
  list(criterion = -2 * as.numeric(logLik(fit)))
}"""


def draw_group_sizes(rng: np.random.Generator) -> np.ndarray:
    count = rng.choice([4, 5, 6, 8, 12, 20, 40])
    sizes = [
        np.full(count, rng.integers(4, 10)),
        rng.integers(1, 12, count),
        np.ceil(rng.lognormal(1.2, 1.2, count)).clip(1, 100),
        np.where(rng.random(count) < 0.5, rng.integers(1, 3, count), rng.integers(20, 50, count)),
        rng.choice([1, 1, 2, 4], 3 * count),
    ][rng.integers(5)].astype(int)
    return sizes if sizes.sum() >= len(sizes) + 12 else draw_group_sizes(rng)


def generate_design(rng: np.random.Generator) -> Design:
    sizes, random_terms = draw_group_sizes(rng), rng.choice(RANDOM_TERMS)
    group = np.repeat(np.arange(len(sizes)), sizes)
    row_count = len(group)
    inner, item = rng.integers(3, size=row_count), rng.integers(rng.integers(3, 9), size=row_count)
    arm = rng.permutation(np.arange(row_count) % 2)
    x = draw_predictor(rng, row_count) + rng.choice([0, 0, 2]) * rng.normal(size=len(sizes))[group]
    z = rng.normal(size=row_count)

    def draw_effects(codes: np.ndarray) -> np.ndarray:
        values = rng.standard_t(rng.choice([3, 30]), codes.max() + 1)
        return rng.choice([0, 0.2, 0.5, 1, 3]) * values[codes]

    intercepts = draw_effects(group)
    if rng.random() < 0.3:  # only small groups vary, which often gives two optima
        intercepts *= sizes[group] <= np.median(sizes)
    y = 1 + (0.5 + draw_effects(group) * ("x" in random_terms)) * x / x.std() + intercepts
    y += draw_effects(3 * group + inner) * ("inner" in random_terms)
    y += draw_effects(item) * ("item" in random_terms)
    y += draw_effects(group) * (z * ("z" in random_terms) + arm * ("arm" in random_terms))
    weights = rng.lognormal(size=row_count) if rng.random() < 0.2 else np.ones(row_count)
    y += rng.choice([1, 1, 1, 1, 0.1, 1e-3]) * rng.normal(size=row_count) / np.sqrt(weights)
    x_unit, y_unit = 10.0 ** rng.choice([0, 0, -4, -2, 2, 5], 2)
    table = pd.DataFrame({"g": group, "inner": inner, "item": item, "z": z, "w": weights})
    table = table.assign(arm=np.array(["a", "b"])[arm], x=x * x_unit, y=y * y_unit)
    fixed_terms = rng.choice(["x", "x + z", "x + arm"])
    options = {"formula": f"y ~ {fixed_terms} + {random_terms}", "reml": bool(rng.integers(2))}
    return Design(table, options)


def compare_design(design: Design, reference: dict[str, Any]) -> Comparison:
    model = jr.Mixed(design.options["formula"], design.options["reml"], weights="w")
    try:
        with warnings.catch_warnings(action="ignore", category=jr.FitWarning):
            fit = model.fit(design.table)
    except (jr.FitError, jr.InputError) as error:
        return Comparison(design.options, type(error).__name__, None, reference.get("criterion"))
    return Comparison(design.options, fit.status, fit.deviance, reference.get("criterion"))


def main() -> int:
    arguments = parse_arguments(__doc__)
    designs = generate_designs(generate_design, arguments.seed, arguments.count)
    comparisons = map(compare_design, designs, fit_in_r(_FIT_IN_R, designs))
    return report_comparisons(comparisons, "lme4")


if __name__ == "__main__":
    sys.exit(main())
