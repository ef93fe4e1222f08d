"""Fit a curve and a logistic regression, bootstrap both, and run a coverage study."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

import jaxreg as jr


def print_heading(title):
    print(f"\n{title}\n{'=' * len(title)}")


print_heading("1. Enzyme kinetics: a mean function, with no derivatives and no start values")

# Reaction rates of an enzyme treated with puromycin (Treloar 1974, in Bates and Watts 1988).
puromycin = {
    "concentration": np.repeat([0.02, 0.06, 0.11, 0.22, 0.56, 1.10], 2),
    "rate": [76, 47, 97, 107, 123, 139, 159, 152, 191, 201, 207, 200],
}


def michaelis_menten(concentration, top, half):
    return top * concentration / (half + concentration)


curve = jr.NLS(michaelis_menten, y="rate").fit(puromycin)
print(curve.summary(), end="\n\n")
print(curve.bootstrap(9_999, scheme="parametric", seed=1).summary())


print_heading("2. Space shuttle O-rings: logistic regression")

failed = [53, 56, 57, 70, 70, 70, 75]
intact = [63, 66, 67, 67, 67, 68, 69, 70, 72, 73, 75, 76, 76, 78, 79, 80, 81]
flights = pd.DataFrame({"temperature": failed + intact, "failure": [1] * 7 + [0] * 17})

rings = jr.GLM("failure ~ temperature", family="binomial").fit(flights)
print(rings.summary(), end="\n\n")

odds = np.exp(rings.params["temperature"])
lower, upper = np.exp(rings.confint().loc["temperature"])
cold, warm = rings.predict(temperature=[53, 81])
print(f"Odds ratio for one degree warmer: {odds:.2f} (95% interval {lower:.2f} to {upper:.2f})")
print(f"Probability of failure: {cold:.6f} at 53 F and {warm:.6f} at 81 F", end="\n\n")

# Some resamples of so few flights are separated. The summary counts them, as the warning would.
with warnings.catch_warnings(action="ignore", category=jr.FitWarning):
    print(rings.bootstrap(9_999, seed=1).summary())


print_heading("3. Do 95% intervals for a slope cover when the noise grows with x?")


def generate(key, n):
    x, noise = jax.random.normal(key, (2, n))
    return {"x": x, "y": 1 + 2 * x + jnp.exp(x) * noise}


methods = {cov: jr.OLS("y ~ x", cov=cov) for cov in ("model", "HC3")}
study = jr.Study(generate, methods, grid={"n": [20, 100]}, truth={"x": 2.0})
slopes = study.run(100_000, seed=1).summary().query("param == 'x'")
columns = ["n", "method", "reps", "bias", "empirical_se", "model_se", "coverage", "coverage_mcse"]
print(slopes[columns].to_string(index=False, float_format="{:.4f}".format))
