"""From a screen of 400 compounds, a third of them inactive, to a ranked table of hits."""

import numpy as np
import pandas as pd
from scipy.stats import false_discovery_control

import jaxreg as jr


def simulate_screen(count, rng):
    dose = np.tile(np.geomspace(0.003, 100, 10), 2)  # µM, in duplicate
    top = np.where(np.arange(count) % 3 == 0, 0, rng.uniform(30, 100, count))[:, None]
    ec50, slope = 10 ** rng.uniform(-1.5, 1.3, (count, 1)), rng.uniform(0.8, 2, (count, 1))
    inhibition = top / (1 + (ec50 / dose) ** slope) + rng.normal(0, 5, (count, len(dose)))
    compound = np.repeat([f"CPD-{index:03}" for index in range(count)], len(dose))
    columns = {"dose": np.tile(dose, count), "inhibition": inhibition.ravel()}
    return pd.DataFrame({"compound": compound, **columns})


def main(count=400, figure_path="compound_screen.png"):
    screen = simulate_screen(count, np.random.default_rng(1))
    fits = jr.NLS(jr.curves.hill, x="dose", y="inhibition").fit_many(screen, by="compound")
    table = fits.summary().to_frame().join(fits.confint(params="ec50").droplevel("param"))
    table["qvalue"] = false_discovery_control(table["pvalue_constant"].fillna(1))
    active = table.query("qvalue < 0.01 and top - bottom > 25")
    hits = active.query("status == 'converged' and upper < 100").sort_values("ec50")
    print(f"{len(active)} of {count} compounds are active; {len(hits)} have an EC50 in range")
    print(jr.printout(hits[["ec50", "lower", "upper", "top", "slope", "r2"]].head(10)))

    inactive = table.index.difference(active.index)
    axes = fits.plot.grid([*hits.index[:: -(-len(hits) // 8)], *inactive[:4]], ncols=4)
    axes[0].figure.suptitle("Inhibition (%) by dose (µM): hits by potency, then inactive compounds")
    axes[0].figure.savefig(figure_path, dpi=200)
    return screen, table, hits


if __name__ == "__main__":
    main()
