"""A response of any shape fits as its raveled values do."""

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize

import jaxreg as jr

ROW, COL = np.ogrid[:7, :9]
GRIDS = dict(zip(["row", "col"], np.broadcast_arrays(ROW, COL), strict=True))
START = {"height": 80, "y0": 3.2, "x0": 4.4, "background": 3}
OPTIONS = {"x": ["row", "col"], "start": START}


def compute_spot(row, col, height, y0, x0, background):
    return background + height * np.exp(-((row - y0) ** 2 + (col - x0) ** 2) / 4)


def compute_log_density(y, row, col, height, y0, x0, background):
    mean = compute_spot(row, col, height, y0, x0, background)
    return y * np.log(mean) - mean


STACK = np.random.default_rng(0).poisson(compute_spot(ROW, COL, **START), (3, 7, 9))
MASK = (ROW == 2) & (COL % 4 == 0)
IMAGE = np.ma.masked_array(STACK[0], MASK)
MODELS = {
    "nls": jr.NLS(compute_spot, **OPTIONS),
    "glm": jr.GLM(compute_spot, "poisson", **OPTIONS),
    "mle": jr.MLE(compute_log_density, mean=compute_spot, **OPTIONS),
}


@pytest.mark.parametrize("grids", [GRIDS, {"row": ROW, "col": COL.ravel()}], ids=["full", "open"])
@pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)
def test_image_matches_its_unmasked_pixels(model, grids):
    fit = model.fit(y=IMAGE, **grids)
    expected = model.fit(y=STACK[0][~MASK], **{name: grid[~MASK] for name, grid in GRIDS.items()})
    for member in ("params", "stderr", "nobs", "loglik"):
        assert_allclose(getattr(fit, member), getattr(expected, member), rtol=1e-7)
    means = compute_spot(ROW, COL, *fit.params)
    assert_allclose(fit.fitted, means)
    assert_allclose(fit.residuals(), np.where(MASK, np.nan, STACK[0] - means))
    assert_allclose(fit.predict(row=ROW[:2], col=COL), means[:2])
    assert fit.dropped_rows == np.flatnonzero(MASK).tolist()


def test_known_sd_broadcasts_and_a_missing_predictor_leaves_nan():
    col, deviations = np.where(COL == 1, np.nan, COL), 1.0 + ROW
    fit = jr.NLS(compute_spot, known_sd="sd", **OPTIONS).fit(
        row=ROW, col=col, y=STACK[0], sd=deviations
    )

    def compute_residuals(params):
        return np.delete((STACK[0] - compute_spot(ROW, COL, *params)) / deviations, 1, 1).ravel()

    expected = optimize.least_squares(compute_residuals, [*START.values()], xtol=1e-14, ftol=1e-14)
    assert_allclose(fit.params, expected.x, rtol=1e-6)
    assert_allclose(fit.fitted, compute_spot(ROW, col, *fit.params))


def test_coupled_function_gets_the_original_grids():
    fit = jr.NLS(lambda row, col, a: a * jnp.cumsum(row + col, axis=0), x=["row", "col"]).fit(
        row=ROW, col=COL, y=IMAGE
    )
    x = np.cumsum(ROW + COL, axis=0)
    assert_allclose(fit.fitted, x * (x * IMAGE).sum() / (x[~MASK] ** 2).sum())
    with pytest.raises(jr.InputError, match="fitted shapes"):
        fit.predict(row=COL.T, col=ROW.T)


@pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)
def test_stack_matches_single_fits(model):
    stack = np.where([0 * MASK, MASK, 1 + 0 * MASK], np.nan, STACK)
    with pytest.warns(jr.FitWarning, match="1 too_few_rows"):
        fits = model.fit_many(row=ROW, col=COL, y=stack)
    fit = model.fit(row=ROW, col=COL, y=stack[1])
    assert_allclose([fits.params.loc[1], fits.stderr.loc[1]], [fit.params, fit.stderr], rtol=1e-4)
    assert_allclose(fits.residuals()[1], fit.residuals(), atol=1e-4)
    assert fits.predict(row=ROW[:2], col=COL).shape == (3, 2, 9)


def test_study_of_images_matches_a_fit_of_its_replicate():
    def generate(rng):
        return {"row": ROW, "col": COL, "y": rng.poisson(compute_spot(ROW, COL, **START))}

    result = jr.Study(generate, MODELS["glm"]).run(2, seed=1)
    expected = MODELS["glm"].fit(result.data(1)).params
    assert_allclose(result.replicates().query("rep == 1")["estimate"], expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"y": STACK}, "use fit_many"),
        ({"col": COL[:, :5]}, r"'col' has shape \(1, 5\)"),
        ({"y": np.where(MASK, -1, STACK[0])}, r"-1 in element \(2, 0\)"),
    ],
)
def test_invalid_image_raises(columns, message):
    with pytest.raises(jr.InputError, match=message):
        MODELS["glm"].fit({"row": ROW, "col": COL, "y": STACK[0]} | columns)
