"""Results reflect the data at the time of the fit, or raise."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxreg as jr
from jaxreg.data.snapshot import ColumnSnapshot

pytestmark = pytest.mark.slow  # data are verified before a tier is chosen

MODEL = jr.OLS("y ~ x")
LARGE_ROW_COUNT = 70_001


def create_columns(row_count):
    x, noise = np.random.default_rng(0).normal(size=(2, row_count))
    return {"x": x, "y": x + noise, "g": np.arange(row_count) % 8}


def compute_r2(columns):
    return np.corrcoef(columns["x"], columns["y"])[0, 1] ** 2


def swap_cells(values):
    values[[5, 6]] = values[[6, 5]]


def negate_pair(values):
    values[[5, 5 + 1021]] *= -1


def increment_last_bit(values):
    values[-1] = np.nextafter(values[-1], np.inf)


@pytest.mark.parametrize("edit", [swap_cells, negate_pair, increment_last_bit, np.ndarray.sort])
@pytest.mark.parametrize("layout", ["vector", "strided", "rows", "columns", "with_nan"])
def test_checksums_detect_every_kind_of_edit(edit, layout):
    matrix = np.random.default_rng(0).normal(size=(140_000, 3))
    matrix = np.asfortranarray(matrix) if layout in ("vector", "columns") else matrix
    matrix[0, 1] = np.nan if layout == "with_nan" else 0
    snapshot = ColumnSnapshot({"x": matrix[:, 1] if layout in ("vector", "strided") else matrix})
    assert snapshot.finite_names == (set() if layout == "with_nan" else {"x"})
    snapshot.verify()
    edit(matrix[:, 1])
    with pytest.raises(jr.InputError, match="'x' was changed in place"):
        snapshot.verify()


@pytest.mark.parametrize("row_count", [64, 3000])
def test_small_data_are_copied(row_count):
    columns, original = create_columns(row_count), create_columns(row_count)
    fit, fits = MODEL.fit(columns), MODEL.fit_many(columns, by="g")
    columns["y"][8] = 1e4
    assert_allclose(fit.r2, compute_r2(original))
    assert_allclose(fits[0].params, np.polyfit(original["x"][::8], original["y"][::8], 1)[::-1])
    expected = jr.OLS("y ~ x", cluster="g", cov="CR1").fit(original).stderr
    assert_allclose(fit.with_cov("CR1", cluster="g").stderr, expected)
    columns["g"][0] = 1
    with pytest.raises(jr.InputError, match="'g' has changed since the fit"):
        fit.with_cov("CR1", cluster="g")


@pytest.mark.parametrize("create_table", [dict, pl.DataFrame, pa.table])
def test_edited_large_buffer_raises(create_table):
    columns = create_columns(LARGE_ROW_COUNT)
    table = create_table(columns)
    fit, fits = MODEL.fit(table), MODEL.fit_many(table, by="g")
    intact = pickle.dumps(fit)
    columns["y"][1] = 1e4
    assert np.asarray(table["y"])[1] == 1e4
    for compute in (
        lambda: fit.r2,
        lambda: fit.bootstrap(5, seed=1),
        lambda: fits[1],
        lambda: fits.bootstrap(5, seed=1),
        lambda: pickle.loads(pickle.dumps(fit)).r2,
    ):
        with pytest.raises(jr.InputError, match="'y' was changed in place"):
            compute()
    assert_allclose(pickle.loads(intact).r2, compute_r2(create_columns(LARGE_ROW_COUNT)))


@pytest.mark.parametrize("create_table", [pd.DataFrame, pl.DataFrame])
def test_edited_large_table_leaves_the_fit_intact(create_table):
    original, table = create_columns(LARGE_ROW_COUNT), create_table(create_columns(LARGE_ROW_COUNT))
    fit, fits = MODEL.fit(table), MODEL.fit_many(table, by="g")
    cells = getattr(table, "loc", table)
    cells[1, "y"], cells[1, "g"] = 1e4, 99
    assert_allclose(fit.r2, compute_r2(original))
    assert_allclose(fits[1].params, np.polyfit(original["x"][1::8], original["y"][1::8], 1)[::-1])
    with pytest.raises(jr.InputError, match="'g' has changed since the fit"):
        fit.with_cov("CR1", cluster="g")


def test_stacked_batch_verifies_the_data_set_that_is_read():
    x, y = np.linspace(0, 1, 200), np.random.default_rng(0).normal(size=(1000, 200))
    fits, expected = MODEL.fit_many(x=x, y=y), np.polyfit(x, y[0], 1)[::-1]
    x[3], y[999, 7] = 50, 1e4
    assert_allclose(fits[0].params, expected)
    with pytest.raises(jr.InputError, match="'y' was changed in place"):
        fits[999]


def test_problem_of_a_large_fit_copies_the_data():
    columns = create_columns(LARGE_ROW_COUNT)
    problem = MODEL.fit(columns)._solution.copy_problem()
    columns["y"][:], columns["x"][:] = 0, 0
    original = create_columns(LARGE_ROW_COUNT)
    assert_array_equal(
        [problem.dataset.y, problem.predictor.blocks[1]], [original["y"], original["x"]]
    )


def test_column_added_after_the_fit_needs_unchanged_rows():
    table = pd.DataFrame(create_columns(40))
    fit = MODEL.fit(table)
    table["h"] = table["g"] // 2
    assert fit.with_cov("CR1", cluster="h").n_clusters == 4
    table.iloc[:] = table.iloc[::-1].to_numpy()
    with pytest.raises(jr.InputError, match="has changed since the fit"):
        fit.with_cov("CR1", cluster="h")


def test_wide_dict_saves_labels_before_floats():
    columns = {f"z{index}": np.arange(40.0) % 4 for index in range(200)} | create_columns(40)
    fit = MODEL.fit(columns)
    assert fit.with_cov("CR1", cluster="g").n_clusters == 8
    with pytest.raises(jr.InputError, match="did not save column 'z199'"):
        fit.with_cov("CR1", cluster="z199")


def test_checksums_of_several_threads_cover_all_rows():
    values = np.zeros(2_500_000)
    snapshot = ColumnSnapshot({"x": values})
    values[-70_000] = 1
    snapshot.verify(slice(2_000_000))
    with pytest.raises(jr.InputError, match="changed in place"):
        snapshot.verify()


def test_unused_columns_of_a_lazy_mapping_are_not_loaded(tmp_path):
    np.savez(tmp_path / "data.npz", **create_columns(40), unreadable=np.array([None]))
    with np.load(tmp_path / "data.npz") as data:
        assert MODEL.fit(data).with_cov("CR1", cluster="g").n_clusters == 8
