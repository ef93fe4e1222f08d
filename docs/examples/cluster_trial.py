"""The size and power of three analyses of a cluster-randomized trial with a binary outcome.

Half of the clinics are treated. GEE and the cluster-robust GLM estimate the population's odds
ratio, and the mixed model that between clinics with equal effects, so only tests are compared.
"""

import jax
import jax.numpy as jnp

import jaxreg as jr

PATIENTS_PER_CLINIC = 20
GRID = {"clinic_count": [10, 30], "sd": [0.3, 0.8], "log_odds_ratio": [0.0, 0.4, 0.8, 1.2]}
METHODS = {
    "GEE": jr.GEE("cured ~ arm", groups="clinic", family="binomial", correlation="exchangeable"),
    "robust GLM": jr.GLM("cured ~ arm", "binomial", cluster="clinic"),
    "mixed": jr.Mixed("cured ~ arm + (1 | clinic)", "binomial"),
}


def generate_trial(key, clinic_count, sd, log_odds_ratio):
    clinic = jnp.repeat(jnp.arange(clinic_count), PATIENTS_PER_CLINIC)
    clinic_key, patient_key = jax.random.split(key)
    effects = sd * jax.random.normal(clinic_key, (clinic_count,))
    arm = clinic % 2
    probability = jax.nn.sigmoid(-0.8 + log_odds_ratio * arm + effects[clinic])
    return {"clinic": clinic, "arm": arm, "cured": jax.random.bernoulli(patient_key, probability)}


def main(grid=GRID, reps=1_000):
    result = jr.Study(generate_trial, METHODS, grid).run(reps, seed=1)
    table = result.summary().query("param == 'arm'")
    rates = table.pivot(index=list(grid), columns="method", values="rejection")[list(METHODS)]
    print("Rejection rates of 5% tests of the treatment")
    print(rates.to_string(float_format="{:.3f}".format))
    print(f"Replicates without an answer: {table['failed'].sum()}")
    return result, rates


if __name__ == "__main__":
    main()
