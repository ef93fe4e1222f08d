"""Localize 10,000 single molecules in a stack of photon-count images, by Poisson likelihood."""

import matplotlib.pyplot as plt
import numpy as np

import jaxreg as jr


def spot(row, col, photons, y0, x0, width, background):
    profile = np.exp(-((row - y0) ** 2 + (col - x0) ** 2) / (2 * width**2))
    return background + photons * profile / (2 * np.pi * width**2)


def main(count=10_000):
    rng, (row, col) = np.random.default_rng(1), np.ogrid[:11, :11]
    photons, y0, x0 = 10 ** rng.uniform(2.3, 4, (count, 1, 1)), *rng.uniform(4, 6, (2, count, 1, 1))
    stack = rng.poisson(spot(row, col, photons, y0, x0, 1.3, 5))  # (spots, rows, columns)
    start = {"photons": stack.sum(axis=(1, 2)), "y0": 5, "x0": 5, "width": 1.5, "background": 5}
    model = jr.GLM(spot, "poisson", x=["row", "col"], y="counts")
    fits = model.fit_many(row=row, col=col, counts=stack, start=start)
    print(fits.summary(max_rows=5))

    _, axes = plt.subplot_mosaic("ABC;DDD", figsize=(8, 6), height_ratios=[2, 3], layout="tight")
    fits[0].plot(ax=[axes[name] for name in "ABC"])
    errors, bins = fits.params["x0"] - x0.ravel(), np.log10(photons.ravel()) // 0.1
    brightness, rms = fits.params["photons"], (errors**2).groupby(bins).mean() ** 0.5
    style = {"s": 3, "alpha": 0.4, "color": "#56B4E9", "linewidths": 0, "rasterized": True}
    axes["D"].scatter(brightness, fits.stderr["x0"], label="Standard error of each fit", **style)
    axes["D"].loglog(brightness.groupby(bins).median(), rms, "ko", label="Actual RMS error")
    axes["D"].set(xlabel="Photons in the spot", ylabel="Localization error in x (pixels)")
    axes["D"].set_yticks([0.02, 0.05, 0.1], ["0.02", "0.05", "0.1"])
    axes["D"].tick_params(which="minor", labelleft=False)
    axes["D"].legend(frameon=False, scatterpoints=5, title=f"{count:,} spots")
    return stack, fits, errors


if __name__ == "__main__":
    main()
    plt.savefig("poisson_spots.png", dpi=200)
