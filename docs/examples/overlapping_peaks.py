"""Resolve three overlapping bands by one fit to all spectra of a simulated reaction A → B → C."""

import matplotlib.pyplot as plt
import numpy as np

import jaxreg as jr

nm, minutes = np.linspace(380, 650, 136), np.arange(0, 48, 4)
a, b = np.exp(-0.12 * minutes), 12 / 7 * (np.exp(-0.05 * minutes) - np.exp(-0.12 * minutes))
bands = [np.exp(-(((nm - mid) / sd) ** 2) / 2) for mid, sd in ((460, 20), (495, 17), (540, 25))]
spectra = np.column_stack([a, b, 1 - a - b]) @ np.array(bands)
spectra += np.random.default_rng(1).normal(0.02, 0.01, spectra.shape)

# Centres, widths and the background are shared. No start values are needed.
peak = jr.curves.gaussian_peak
curve = jr.curves.sum_components(A=peak, B=peak, C=peak, background=jr.curves.line)
model = jr.NLS(curve, x="nm", separate={f"{name}.height": "minute" for name in "ABC"})
fit = model.fit(nm=nm[None], minute=minutes[:, None], y=spectra)
print(fit.t_test().filter(regex="centre|width", axis=0)[["estimate", "stderr"]].round(2))

figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.6), layout="constrained")
for index in range(0, len(minutes), 2):
    color = plt.cm.viridis(index / len(minutes))
    left.plot(nm, spectra[index], ".", color=color, markersize=2, alpha=0.6)
    left.plot(nm, fit.fitted[index], color=color, label=f"{minutes[index]} min")
for name in "ABC":
    heights, stderr = fit.groups[f"{name}.height"], fit.groups[f"{name}.height_stderr"]
    label = f"{name}, {fit.params[f'{name}.centre']:.1f} nm"
    right.errorbar(minutes, heights, 1.96 * stderr, fmt="o-", markersize=3, capsize=3, label=label)
left.set(xlabel="Wavelength (nm)", ylabel="Absorbance")
right.set(xlabel="Time (min)", ylabel="Band height, with 95% interval")
for ax in (left, right):
    ax.legend(frameon=False)
    ax.spines[["top", "right"]].set_visible(False)

if __name__ == "__main__":
    figure.savefig("overlapping_peaks.png", dpi=150)
