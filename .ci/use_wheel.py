"""What a user of the installed wheel can do, either `bare` or with `extras`."""

import sys
from importlib.resources import files
from pathlib import Path

import jax
import numpy as np
import pandas as pd
from scipy.optimize import curve_fit

import jaxreg as jr

DOSE, RATE = np.array([[1, 2, 4, 8, 16, 32, 64], [21, 32, 52, 65, 82, 88, 95.0]])


def saturation(dose, top, half):
    return top * dose / (half + dose)


def generate(key):
    x, noise = jax.random.normal(key, (2, 20))
    return {"x": x, "y": 1 + 2 * x + noise}


MODEL = jr.NLS(saturation, y="rate")
STUDY = jr.Study(generate, jr.OLS("y ~ x"), truth={"x": 2})


def bare():
    assert Path(jr.__file__).is_relative_to(sys.prefix)
    assert (files("jaxreg") / "py.typed").is_file()

    fit = MODEL.fit(dose=DOSE, rate=RATE)
    np.testing.assert_allclose(fit.params, curve_fit(saturation, DOSE, RATE, [100, 4])[0], 1e-6)
    assert "Converged" in str(fit.summary())
    np.testing.assert_allclose(fit.bootstrap(2_000, "parametric", seed=1).stderr, fit.stderr, 0.1)
    slope = STUDY.run(2_000, seed=1).summary().set_index("param").loc["x"]
    assert abs(slope["coverage"] - 0.95) < 4 * slope["coverage_mcse"]

    for extra, call in {"plot": fit.plot, "store": lambda: STUDY.run(5, 1, "refused")}.items():
        try:
            call()
        except ImportError as error:
            if f"[{extra}]" in str(error):
                continue
        raise AssertionError(f"Without the extra {extra}, no error says how to install it.")


def extras():
    from dask.distributed import Client, LocalCluster

    MODEL.fit(dose=DOSE, rate=RATE).plot().figure.savefig("curve.png")
    assert Path("curve.png").read_bytes().startswith(b"\x89PNG")

    local = {"host": "127.0.0.1", "dashboard_address": None}
    with (
        LocalCluster(n_workers=1, threads_per_worker=2, **local) as cluster,
        Client(cluster) as client,
    ):
        STUDY.run(2_000, seed=1, store="results", executor=client.get_executor(), chunk=500)
    stored = jr.StudyResult.open("results").summary()
    pd.testing.assert_frame_equal(stored, STUDY.run(2_000, seed=1).summary())


if __name__ == "__main__":
    {"bare": bare, "extras": extras}[sys.argv[1]]()
    print(f"The wheel works: {sys.argv[1]}")
