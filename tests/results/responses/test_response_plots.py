"""The plots of several responses, complex values and images show the fit's own numbers."""

import matplotlib.pyplot as plt
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxreg as jr

X, NOISE = np.linspace(1, 2, 12), np.random.default_rng(0).normal(0, 0.1, (2, 12))


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def test_each_response_has_its_points_and_curve():
    model = jr.NLS(lambda x, a, b: (a * x, b / x), y=["u", "v"])
    fit = model.fit(x=X, u=np.where(X > 1, X + NOISE[0], np.nan), v=1 / X + NOISE[1])
    for ax, name, count in zip(fit.plot(), "uv", (11, 12), strict=True):
        grid, curve = ax.lines[0].get_data()
        assert_allclose(curve, fit.predict(x=grid)[name])
        assert (ax.get_ylabel(), len(ax.collections[0].get_offsets())) == (name, count)
    ax = fit.plot(ax=plt.subplots()[1])
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["u", "v"]


def test_nyquist_negates_the_imaginary_part():
    fit = jr.NLS(lambda x, a: a / (1 + 1j * x)).fit(x=X, y=1 / (1 + 1j * X) + [1, 1j] @ NOISE)
    real, negated = fit.plot.nyquist().lines[0].get_data()
    assert_allclose((real - 1j * negated)[[0, -1]], fit.fitted[[0, -1]])


def test_image_shows_data_fit_and_residuals():
    image = X + NOISE
    fit = jr.NLS(lambda x, a: a * x).fit(x=X[None], y=image)
    shown = [ax.images[0].get_array() for ax in fit.plot()]
    assert_allclose(shown, [image, fit.fitted, fit.residuals()])
