"""Fits of an xarray Dataset, against xarray's own `curvefit`."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose

import jaxreg as jr


def compute_decay(time, top, rate):
    return top * np.exp(-rate * time)


def create_dataset():
    rng = np.random.default_rng(0)
    coords = {"time": np.linspace(0, 3, 12), "site": ["b", "a"], "depth": ("z", [5.0, 2.0, 9.0])}
    dataset = xr.Dataset({"truth": (("site", "z"), rng.uniform(0.5, 2, (2, 3)))}, coords)
    dataset.depth.attrs["units"] = "m"
    signal = compute_decay(dataset.time, 3, dataset.truth).transpose("z", "time", "site")
    signal += rng.normal(0, 0.05, signal.shape)
    signal[1, 4, 0] = np.nan
    return dataset.assign(y=signal)


DATASET, MODEL = create_dataset(), jr.NLS(compute_decay)


def test_pixels_match_curvefit_and_keep_their_coordinates():
    expected = DATASET.y.curvefit("time", compute_decay, kwargs={"xtol": 1e-13, "ftol": 1e-13})
    fits = MODEL.fit_many(DATASET, dims="time")
    result = fits.to_xarray()
    for name in ("top", "rate"):
        estimates = expected.curvefit_coefficients.sel(param=name, drop=True)
        variances = expected.curvefit_covariance.sel(cov_i=name, cov_j=name, drop=True)
        xr.testing.assert_allclose(result[name], estimates, rtol=1e-6)
        xr.testing.assert_allclose(result[f"{name}_stderr"], variances**0.5, rtol=1e-4)
    assert (result.status == "converged").all()
    assert result.depth.attrs == {"units": "m"}
    assert_allclose(fits.predict(DATASET)[0], fits.fitted[0])
    assert fits[2, "a"].params["rate"] == pytest.approx(result.rate.sel(z=2, site="a").item())


def test_start_values_align_by_label():
    """The sign of the start chooses between two equal optima."""
    model = jr.NLS(lambda time, root: 3 * np.exp(-(root**2) * time))
    start = xr.DataArray([1.0, -1.0], {"site": ["a", "b"]})
    roots = model.fit_many(DATASET, dims="time", start={"root": start}).to_xarray().root
    assert (np.sign(roots) == start).all()


@pytest.mark.parametrize(
    "model",
    [
        jr.NLS(lambda time, depth, a, b: a * time + b * depth, x=["time", "depth"]),
        jr.OLS("y ~ 0 + time + depth"),
    ],
)
def test_several_dimensions_match_a_long_table(model):
    table = DATASET.to_dataframe().reset_index()
    expected = model.fit_many(table, by="site").to_xarray()
    actual = model.fit_many(DATASET, dims=["time", "z"]).to_xarray()
    xr.testing.assert_allclose(actual.sortby("site"), expected)
    assert_allclose(model.fit(DATASET).params, model.fit(table).params)


def test_absent_combination_of_labels_is_nan():
    table = pd.DataFrame({"a": [0, 0, 1], "b": ["u", "v", "u"], "y": [1.0, 2.0, 3.0]})
    table = pd.concat([table, table.assign(y=table.y + 1)])
    result = jr.OLS("y ~ 1").fit_many(table, by=["a", "b"]).to_xarray()
    assert_allclose(result["Intercept"], [[1.5, 2.5], [3.5, np.nan]])


def test_a_dataset_of_stacked_arrays_needs_no_dims():
    dataset = DATASET.isel(site=1, drop=True)
    expected = MODEL.fit_many(time=dataset.time.values, y=dataset.y.values).params
    assert_allclose(MODEL.fit_many(dataset).params, expected)


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (DATASET.isel(z=0), {}, "needs dims="),
        (DATASET, {}, "needs dims="),
        (DATASET, {"dims": "hour"}, "'z', 'time', 'site'; got"),
        (DATASET, {"dims": ["time", "z", "site"]}, r"Use fit\(\)"),
        (DATASET.y, {"dims": "time"}, "to_dataset"),
        (DATASET, {"dims": "time", "by": "site"}, "neither by="),
        (DATASET, {"dims": "time", "start": {"rate": DATASET.truth[:1]}}, "every coordinate"),
    ],
)
def test_invalid_dimensions_raise(data, options, message):
    with pytest.raises(jr.InputError, match=message):
        MODEL.fit_many(data, **options)
