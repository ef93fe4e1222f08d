"""The power of 5% tests in a small logistic regression, where many data sets are separated.

Two equal arms have the logits -1.5 and 1. The exact figures come from enumerating every outcome.
"""

import warnings

import jax
import jax.numpy as jnp
import pandas as pd

import jaxreg as jr

EXACT = pd.DataFrame(
    {
        "separated": [0.4060, 0.1712, 0.0197],
        "Wald": [0.1347, 0.5465, 0.9325],
        "Wald, unseparated": [0.2268, 0.6593, 0.9513],
        "likelihood ratio": [0.5241, 0.7426, 0.9558],
    },
    pd.Index([12, 20, 40], name="n"),
)


def generate(key, n):
    arm = jnp.repeat(jnp.array([0.0, 1.0]), n // 2)
    return {"arm": arm, "y": jax.random.bernoulli(key, jax.nn.sigmoid(-1.5 + 2.5 * arm))}


def simulate_power(sizes, reps):
    model = jr.GLM("y ~ arm", "binomial")
    methods = {"Wald": model, "LR": jr.LikelihoodRatio(model, "arm")}
    with warnings.catch_warnings(action="ignore", category=jr.FitWarning):  # counted below
        result = jr.Study(generate, methods, {"n": sizes}).run(reps, seed=1)
    arms = result.summary().query("param == 'arm'").set_index(["method", "n"])
    failures = result.failures().query("param == 'arm' and method == 'Wald'")
    separated = failures.query("status == 'separated'").set_index("n")
    sources = {
        "separated": (separated, "rate"),
        "Wald": (arms.loc["Wald"], "rejection_all"),
        "Wald, unseparated": (arms.loc["Wald"], "rejection"),
        "likelihood ratio": (arms.loc["LR"], "rejection_all"),
    }
    table = pd.DataFrame(
        (n, name, rows.loc[n, column], rows.loc[n, f"{column}_mcse"], EXACT.loc[n, name])
        for n in sizes
        for name, (rows, column) in sources.items()
    ).set_axis(["n", "rate of", "simulated", "mcse", "exact"], axis=1)
    return table.assign(agrees=(table["simulated"] - table["exact"]).abs() <= 3.5 * table["mcse"])


def main(sizes=(12, 20, 40), reps=10_000):
    print(simulate_power(list(sizes), reps).to_string(index=False, float_format="{:.4f}".format))


if __name__ == "__main__":
    main()
