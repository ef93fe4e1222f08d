import subprocess
import sys
from datetime import date, timedelta
from decimal import Decimal
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal

from jaxreg.data.column_lookup import list_column_names
from jaxreg.data.table import read_groups, read_table, require_binary, require_numeric
from jaxreg.errors import InputError

NAN = np.nan


def read_columns(**columns):
    return read_table(None, columns, list(columns))


def create_arrow_series(array):
    return pd.Series(pd.arrays.ArrowExtensionArray(array))


@pytest.mark.parametrize(
    ("values", "kind"),
    [
        (np.array([1, NAN, 0], dtype=np.float32), "real"),
        ([Decimal(1), Decimal("NaN"), 0.0], "real"),
        ([1, None, 0], "integer"),
        ([True, pd.NA, False], "boolean"),
        (np.ma.array([1, 9, 0], mask=[0, 1, 0]), "integer"),
        (np.ma.array([1, np.inf, 0], mask=[0, 1, 0]), "real"),
        (pd.Series([1, None, 0], dtype="Int64", index=[7, 7, 3]), "integer"),
        (pd.Series([1, None, 0], dtype="Float32"), "real"),
        (pd.Series([1, NAN, 0], dtype="Sparse"), "real"),
        (pd.Series([True, None, False], dtype="boolean"), "boolean"),
        (["b", NAN, "a"], "text"),
        (pd.Series(["b", None, "a"], dtype="string"), "text"),
        (pd.Categorical(["a", None, "b"], categories=["b", "c", "a"]), "categorical"),
        (pl.Series(["a", None, "b"], dtype=pl.Enum(["b", "c", "a"])), "categorical"),
        (pl.Series(["b", None, "a"], dtype=pl.Categorical), "categorical"),
        (pa.DictionaryArray.from_arrays([1, None, 0], ["b", "a"]), "categorical"),
        (
            create_arrow_series(pa.DictionaryArray.from_arrays([1, None, 0], ["b", "a"])),
            "categorical",
        ),
        (pd.to_datetime(["1970-01-02 01:00+01:00", None, "1970-01-01 01:00+01:00"]), "real"),
        (np.array(["1970-01-02", "NaT", "1970-01-01"], dtype="M8[ns]"), "real"),
    ],
)
def test_column_types_convert_to_float64(values, kind):
    table = read_columns(x=values)
    assert table.columns["x"].dtype == np.float64
    assert_array_equal(table.columns["x"], [1, NAN, 0])
    assert table.get_kind("x") == kind


@pytest.mark.parametrize(
    "create_table",
    [
        dict,
        pd.DataFrame,
        pl.DataFrame,
        pa.table,
        lambda data: pa.table(data).to_pandas(types_mapper=pd.ArrowDtype),
    ],
)
def test_every_table_library(create_table):
    data = {
        "real": [1.0, None, 0.0],
        "decimal": [Decimal(1), None, Decimal(0)],
        "text": ["b", None, "a"],
        "flag": [True, None, False],
        "date": [date(1970, 1, 2), None, date(1970, 1, 1)],
        "duration": [timedelta(1), None, timedelta(0)],
    }
    frame = create_table(data | {"count": [1, 2, 3], "unused": [[1], [], [2, 3]]})
    table = read_table(frame, {}, [*data, "count"])
    assert list_column_names(frame, {"w": 0}) == [*data, "count", "unused", "w"]
    assert_array_equal([table.columns[name] for name in data], [[1, NAN, 0]] * 6)
    assert table.levels == {"text": ("a", "b"), "flag": (False, True)}
    assert table.integers == {"count"}
    assert_array_equal(table.find_missing_rows(), [1])
    codes, labels = read_groups(frame, {}, "text")
    assert (codes.tolist(), labels.tolist(), labels.name) == ([1, -1, 0], ["a", "b"], "text")


def test_float64_is_not_copied():
    frame = pd.DataFrame(np.ones((3, 2)), columns=["a", "b"])
    table = read_table(frame, {"X": frame}, ["a", "X"])
    assert all(np.shares_memory(values, frame.to_numpy()) for values in table.columns.values())


def test_matrices_and_stacks():
    table = read_columns(
        X=pl.DataFrame({"a": [1, None], "b": [True, False]}), y=jnp.array([[1], [2]])
    )
    assert_array_equal(table.columns["X"], [[1, 1], [NAN, 0]])
    assert table.columns["y"].shape == (2, 1)
    stack = read_table({"x": [1, 2, 3], "g": [["b", "a", "b"]] * 2}, {}, ["x", "g"], stacked=True)
    assert_array_equal(stack.columns["g"], [[1, 0, 1]] * 2)


@pytest.mark.parametrize(
    ("data", "keywords", "message"),
    [
        ({"X": [1], "y": [1]}, {}, "no column 'x'. Did you mean 'X'"),
        ({"x": [1], "y": [1]}, {"w": [1]}, "does not use the keyword column 'w'"),
        ({"x": [1], "y": [1]}, {"x": [1]}, "'x' is both"),
        ({"x": [1, 2], "y": [1]}, {}, "'y' has 1 rows but column 'x' has 2"),
        ({"x": [], "y": []}, {}, "no rows"),
        ({"x": 1.0, "y": [1]}, {}, "one value per row"),
        ({"x": [1j], "y": [1]}, {}, "complex"),
        ({"x": [[1], [1, 2]], "y": [1, 2]}, {}, "ragged"),
        ({"x": ["a", "a "], "y": [1, 2]}, {}, "white space"),
        ({"x": pd.DataFrame({"g": ["a"]}), "y": [1]}, {}, "must be numeric"),
        (pd.DataFrame([[1, 2, 3]], columns=["x", "x", "y"]), {}, "several columns named 'x'"),
        (pd.DataFrame({"x": [1, 2]}), {"y": pd.Series([1, 2], [1, 0])}, "different orders"),
        (np.ones((2, 2)), {}, "not ndarray"),
        (pl.LazyFrame({"x": [1], "y": [1]}), {}, "collect"),
    ],
)
def test_invalid_data_are_rejected(data, keywords, message):
    with pytest.raises(InputError, match=message):
        read_table(data, keywords, ["x", "y"])


def test_missing_and_infinite_rows():
    table = read_columns(X=[[1e308, 1e308], [1, NAN], [1, 2], [1, 2]], y=[1, NAN, 1, NAN])
    assert_array_equal(table.find_missing_rows(), [1, 3])
    with pytest.raises(InputError, match=r"'X' is infinite in row 1 \(index 'b'\)"):
        read_columns(
            X=[[1, 2], [NAN, -np.inf]], y=pd.Series([1, 2], ["a", "b"])
        ).find_missing_rows()


def test_take_drops_unused_levels():
    table = read_columns(
        g=pd.Series(["c", "a", None, "b"], [5, 6, 7, 8]), b=[True, False, True, True]
    )
    taken = table.take(np.array([0, 2, 3]))
    assert taken.levels == {"g": ("b", "c"), "b": (False, True)}
    assert_array_equal(taken.columns["g"], [1, NAN, 0])
    assert (taken.row_count, taken.index.tolist()) == (3, [5, 7, 8])


def test_numeric_and_binary_columns():
    table = read_columns(b=[True, False, True], y=["yes", "no", "yes"], g=[*"abc"], x=[1, "n/a", 1])
    require_numeric(table, "b")
    for name in ("b", "y"):
        require_binary(table, name)
        assert_array_equal(table.columns[name], [1, 0, 1])
    for check in (require_numeric, require_binary):
        with pytest.raises(InputError, match=r"'x' must be numeric.*'n/a'"):
            check(table, "x")
    with pytest.raises(InputError, match="'g' has 3"):
        require_binary(table, "g")


def test_groups_keep_their_labels():
    large_id = 2**60
    data = {
        "id": pl.Series([large_id + 1, large_id, None, large_id, large_id + 1]),
        "size": pd.Categorical([*"SLSSS"], categories=[*"SML"]),
    }
    assert read_groups(data, {}, "size")[1].tolist() == ["S", "L"]
    codes, labels = read_groups(data, {}, ["id", "size"])
    assert codes.tolist() == [2, 1, -1, 0, 2]
    assert labels.tolist() == [(large_id, "S"), (large_id, "L"), (large_id + 1, "S")]


def test_numpy_and_pandas_data_need_no_optional_import():
    script = """
import sys
sys.modules["pyarrow"] = None
import numpy, jaxreg.data.formula
from jaxreg.data.table import read_table
read_table({"x": numpy.ones(2)}, {}, ["x"])
import pandas
read_table(pandas.DataFrame({"x": [1, 2], "g": ["a", "b"]}), {}, ["x", "g"])
assert not {"formulaic", "narwhals"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=Path(__file__).parents[2])
