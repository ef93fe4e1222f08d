"""How often 5% tests reject a true slope when there are few clusters.

It reproduces Table 2 of Cameron, Gelbach and Miller (2008), Review of Economics and Statistics
90(3): G clusters of 30, x = z_g + z_ig and y = x + e_g + e_ig, all four standard normal.
"""

import jax
import jax.numpy as jnp
import pandas as pd

import jaxreg as jr

PUBLISHED = pd.DataFrame(
    {
        "ordinary": [0.426, 0.479, 0.489, 0.490, 0.504, 0.472],
        "CR1": [0.195, 0.132, 0.096, 0.093, 0.095, 0.069],
        "pairs cluster bootstrap-t": [0.081, 0.082, 0.075, 0.073, 0.070, 0.054],
        "wild cluster bootstrap-t": [0.054, 0.062, 0.056, 0.045, 0.060, 0.045],
    },
    pd.Index([5, 10, 15, 20, 25, 30], name="G"),
)
PUBLISHED_REPS = 1000


def generate(key, G):
    """Clusters beyond G are missing, so that one compiled program serves every G."""
    cluster = jnp.repeat(jnp.arange(30), 30)
    cluster_key, row_key = jax.random.split(key)
    cluster_effects = jax.random.normal(cluster_key, (2, 30))
    x, error = cluster_effects[:, cluster] + jax.random.normal(row_key, (2, 900))
    return {"cluster": cluster, "x": x, "y": jnp.where(cluster < G, x + error, jnp.nan)}


def simulate_rejection_rates(clusters, reps, bootstrap_reps):
    clustered = jr.OLS("y ~ x", cluster="cluster")
    study = jr.Study(generate, {"ordinary": jr.OLS("y ~ x"), "CR1": clustered}, {"G": clusters})
    slopes = study.run(reps, seed=1).replicates().query("param == 'x'")
    rejected = (slopes["estimate"] - 1).abs() > 1.96 * slopes["stderr"]  # as the paper does
    wald = rejected.groupby([slopes["method"], slopes["G"]]).mean().rename("rate").reset_index()

    methods = {
        "pairs cluster bootstrap-t": jr.Bootstrapped(clustered, 399, "cluster", "studentized"),
        "wild cluster bootstrap-t": jr.Bootstrapped(clustered, 399, "wild", "test", params="x"),
    }
    study = jr.Study(generate, methods, {"G": [G for G in clusters if G >= 10]}, null={"x": 1})
    tests = study.run(bootstrap_reps, seed=1).summary().query("param == 'x'")
    tests = tests[["method", "G", "rejection", "reps"]].rename(columns={"rejection": "rate"})

    table = pd.concat([wald.assign(reps=reps), tests], ignore_index=True)
    table["published"] = published = pd.Series(
        map(PUBLISHED.T.stack().get, zip(table["method"], table["G"], strict=True))
    )
    error = (published * (1 - published) * (1 / table["reps"] + 1 / PUBLISHED_REPS)) ** 0.5
    return table.assign(agrees=(table["rate"] - published).abs() <= 3.5 * error)


def main(clusters=(5, 10, 15, 20, 25, 30), reps=10_000, bootstrap_reps=2_000):
    rates = simulate_rejection_rates(list(clusters), reps, bootstrap_reps)
    print(rates.to_string(index=False, float_format="{:.3f}".format))


if __name__ == "__main__":
    main()
