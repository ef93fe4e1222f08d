import re

import jax
import numpy as np
import pytest

import jaxreg as jr

RNG = np.random.default_rng(0)
X, GROUPS = RNG.uniform(1, 3, 48), np.arange(48) % 6
DATA = {"x": X, "g": GROUPS, "y": X**2 + GROUPS + RNG.uniform(size=48)}


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [
        jr.OLS("y ~ x"),
        jr.GLM("y ~ x", "gamma"),
        jr.NLS(lambda x, a, b: a + x**b, start=[1, 1]),
        jr.NLS(lambda x, a, b: a + x**b, start=[1, 1], separate={"a": "g"}),
        jr.MLE(lambda y, x, a: jax.scipy.stats.norm.logpdf(y, a * x), start=[1]),
        jr.Mixed("y ~ x + (1 | g)"),
        jr.GEE("y ~ x", groups="g"),
        jr.GAM("y ~ s(x, k=4)"),
        jr.Loess("y ~ x"),
    ],
    ids=repr,
)
def test_progress_counts_iterations(model, capsys):
    model.fit(DATA, progress=False)
    assert not capsys.readouterr().err
    model.fit(DATA, progress=True)
    assert re.search(r"[1-9][\d.]* iterations", capsys.readouterr().err)
