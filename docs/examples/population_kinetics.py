"""A population pharmacokinetic analysis of a simulated oral dose in 24 subjects.

Clearance and the absorption rate are lognormal across subjects, clearance depends on body weight,
and the assay's error is proportional. The figure is written to population_kinetics.png.
"""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import jaxreg as jr

DOSE = 320.0  # mg
HOURS = np.array([0.25, 0.5, 1, 2, 4, 6, 9, 12, 24])


def concentration(hours, clearance, volume, absorption):
    elimination = clearance / volume
    decays = np.exp(-elimination * hours) - np.exp(-absorption * hours)
    return DOSE / volume * absorption / (absorption - elimination) * decays


def simulate_trial(subject_count):
    rng = np.random.default_rng(2)
    weight = rng.uniform(45, 110, subject_count).round()
    clearance = 2.8 * (weight / 70) ** 0.75 * rng.lognormal(0, 0.2, subject_count)
    absorption = 1.5 * rng.lognormal(0, 0.5, subject_count)
    subject, hours = np.arange(subject_count).repeat(len(HOURS)), np.tile(HOURS, subject_count)
    mean = concentration(hours, clearance[subject], 32, absorption[subject])
    columns = {"subject": subject + 1, "weight": weight[subject], "hours": hours}
    return pd.DataFrame(columns | {"conc": mean * (1 + 0.1 * rng.normal(size=len(mean)))})


def draw_figure(fit, trial, path):
    figure, axes = plt.subplots(1, 3, figsize=(11, 3.5), layout="constrained")
    hours, weights = np.linspace(0, 24, 121), trial.groupby("subject")["weight"].first()
    for _, params in fit.group_params.iterrows():
        axes[0].plot(hours, concentration(hours, *params), color="C0", alpha=0.3, linewidth=0.8)
    axes[0].plot(trial["hours"], trial["conc"], ".", color="C0", markersize=3)
    typical = fit.predict(hours=hours, weight=np.full(len(hours), 70))
    axes[0].plot(hours, typical, color="black", linewidth=2, label="typical subject, 70 kg")
    axes[0].legend(frameon=False)
    fit.plot.predictive_check("hours", ax=axes[1])

    grid, (intercept, exponent) = np.linspace(42, 113), fit.params.iloc[:2]
    clearance, sd = np.exp(intercept) * (grid / 70) ** exponent, fit.re_cov.iloc[0, 0] ** 0.5
    limits = clearance * np.exp(1.645 * sd * np.array([[-1], [1]]))
    axes[2].fill_between(grid, *limits, color="0.9", label="90% of subjects")
    axes[2].plot(grid, clearance, color="black", label=f"∝ weight$^{{{exponent:.2f}}}$")
    axes[2].plot(weights, fit.group_params["clearance"], "o", color="C0", markersize=4)
    axes[2].set(xlabel="Body weight (kg)", ylabel="Clearance (L/h)")
    axes[2].legend(frameon=False, loc="upper left")
    for ax, title in zip(
        axes, ["A  Individual fits", "B  Predictive check", "C  Clearance"], strict=True
    ):
        ax.set_title("")
        ax.set_title(title, loc="left")
        ax.spines[["top", "right"]].set_visible(False)
    for ax in axes[:2]:
        ax.set(xlabel="Time after dose (h)", ylabel="Concentration (mg/L)", xticks=range(0, 25, 6))
        ax.set_ylim(0, 1.3 * trial["conc"].max())
    figure.savefig(path, dpi=150)
    plt.close(figure)


def main(subject_count=24, path="population_kinetics.png"):
    trial = simulate_trial(subject_count)
    model = jr.NLS(
        concentration,
        y="conc",
        start={"clearance": 3, "volume": 30, "absorption": 1},  # selects absorption > elimination
        transforms=dict.fromkeys(["clearance", "volume", "absorption"], "log"),
        formulas={"clearance": "log(weight / 70)"},
        random={"clearance": "subject", "absorption": "subject"},
        random_cov="diagonal",
        variance="proportional",
    )
    fit = model.fit(trial)
    print(fit.summary(), end="\n\n")
    print(fit.estimate_variance_components(scale="sd").round(3))
    draw_figure(fit, trial, path)
    return fit


if __name__ == "__main__":
    main()
