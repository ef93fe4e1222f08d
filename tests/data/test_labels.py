"""Masks, and the labels of factors and groups."""

from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxreg as jr
from jaxreg.data.table import read_groups, read_table

pytestmark = pytest.mark.slow  # labels are read before a tier is chosen

X, Y = np.random.default_rng(0).normal(size=(2, 40))
CODES = np.repeat(np.arange(4), 10)
MEANS = Y.reshape(4, 10).mean(axis=1)
MODEL = jr.OLS("y ~ x")
MASK = [False, True, False]


def compute_constant(x, level):
    return level + 0 * x


def fit_separate(table):
    return jr.NLS(compute_constant, start=[0], separate={"level": "g"}).fit(table)


# For each role of a label column "g": the number of groups that a fit finds.
COUNT_GROUPS = {
    "factor": lambda table: len(jr.OLS("y ~ factor(g)").fit(table).params),
    "by": lambda table: len(MODEL.fit_many(table, by="g")),
    "cluster": lambda table: jr.OLS("y ~ x", cluster="g", cov="CR1").fit(table).n_clusters,
    "with_cov": lambda table: MODEL.fit(table).with_cov("CR1", cluster="g").n_clusters,
    "gee": lambda table: jr.GEE("y ~ x", groups="g").fit(table).n_clusters,
    "mixed": lambda table: len(jr.Mixed("I(y + code) ~ x + (1 | g)").fit(table).random_effects),
    "separate": lambda table: len(fit_separate(table).params),
}
parametrize_roles = pytest.mark.parametrize("count_groups", COUNT_GROUPS.values(), ids=COUNT_GROUPS)


def create_table(labels):
    return {"x": X, "y": Y, "code": 3 * CODES, "g": labels}


def create_labels(first_label):
    return [first_label, *np.array(["caf\xe9 noir", "b", "c", "d"])[CODES[1:]].tolist()]


@pytest.mark.parametrize(
    "values",
    [
        np.ma.array(np.array([1, 9, 0], "M8[D]").astype("M8[ns]"), mask=MASK),
        np.ma.array(np.array([24, 9, 0], "m8[h]").astype("m8[ns]"), mask=MASK),
        np.ma.array([b"b", b"z", b"a"], mask=MASK),
        [1, np.ma.masked, 0],
        ["b", np.ma.masked, "a"],
        [np.ma.array([1, 9, 0], mask=MASK)] * 2,
        (np.ma.array([1.0, 9, 0], mask=MASK), [1, np.nan, 0]),
        [[np.ma.array([1.0, 9, 0], mask=MASK)]],
        [1.0, " ", 0],
        ["b", "\xa0\u200b", "a"],
        pd.Categorical(["a", "", "b"], categories=["", "b", "a"]),
        pd.PeriodIndex(["1970-01-02", None, "1970-01-01"], freq="D"),
        [pd.Period("1970-01-02"), None, pd.Period("1970-01-01")],
        pl.Series([1, None, 0], dtype=pl.Int128),
        pa.DictionaryArray.from_arrays([2, 1, 0], ["b", None, "a"]),
        pa.array([7, None, 8]).dictionary_encode("encode").take([2, 1, 0]),
        pa.chunked_array(
            [
                pa.DictionaryArray.from_arrays([2, 0], [None, "b", "a"]),
                pa.DictionaryArray.from_arrays([1], ["a", "b"]),
            ]
        ),
    ],
)
def test_second_value_is_missing(values):
    actual = read_table({"x": values}, {}, ["x"]).columns["x"]
    assert_array_equal(actual, np.broadcast_to([1, np.nan, 0], actual.shape))
    if actual.ndim == 1 and not (isinstance(values, list) and " " in values):
        assert read_groups({"x": values}, {}, "x")[0].tolist() == [1, -1, 0]


@parametrize_roles
def test_normal_forms_are_one_label(count_groups):
    assert count_groups(create_table(create_labels("cafe\u0301 noir"))) == 4


@parametrize_roles
@pytest.mark.parametrize("spelling", ["CAF\xc9 noir", "caf\xe9noir", "cafe\u0301\xa0noir "])
def test_spelling_variants_are_rejected_unless_categorical(count_groups, spelling):
    with pytest.raises(jr.InputError, match="differ only in case") as error:
        count_groups(create_table(create_labels(spelling)))
    assert str(error.value).count("noir") == 2
    labels = pd.Categorical(np.array(["caf\xe9 noir", spelling, "c", "d"])[CODES])
    assert count_groups(create_table(labels)) == 4


@parametrize_roles
@pytest.mark.parametrize(
    "labels",
    [
        10**17 + CODES,
        2**52 + CODES,
        pl.Series([10**30 + code for code in CODES.tolist()], dtype=pl.Int128),
        pd.Series(10**17 + CODES, dtype="int64[pyarrow]"),
        [Decimal(10**20 + code) for code in CODES.tolist()],
        pd.period_range("2020-01", periods=4, freq="M")[CODES],
    ],
    ids=["int64", "adjacent_floats", "int128", "arrow", "decimal", "periods"],
)
def test_large_integers_and_periods_are_distinct_labels(count_groups, labels):
    assert count_groups(create_table(labels)) == 4


def test_predictions_match_labels_exactly():
    labels = [np.nan, *(10**17 + CODES[1:]).tolist()]
    fit = jr.OLS("y ~ factor(g)").fit(g=labels, y=Y)
    assert_allclose(fit.predict(g=[10**17 + 2, None]), [MEANS[2], np.nan])
    with pytest.raises(jr.InputError, match="100000000000000004"):
        fit.predict(g=[10**17 + 4])
    fit = jr.OLS("y ~ g").fit(g=create_labels("caf\xe9 noir"), y=Y)
    assert_allclose(fit.predict(g=["cafe\u0301 noir", " "]), [MEANS[0], np.nan])


def test_large_integers_in_conditions_and_in_two_roles():
    fit = jr.OLS("y ~ I(g == 100000000000000001)").fit(g=10**17 + CODES, y=Y)
    assert_allclose(fit.params.sum(), MEANS[1])
    with pytest.raises(jr.InputError, match="as numbers and as labels"):
        jr.OLS("y ~ g:x + factor(g)").fit(create_table(10**17 + CODES))


def test_periods_are_days_and_name_their_levels():
    table = create_table(pd.period_range("2020-01", periods=4, freq="M")[CODES])
    slope = np.polyfit(np.array([0, 31, 60, 91])[CODES], Y, 1)[0]
    assert_allclose(jr.OLS("y ~ g", cluster="g", cov="CR1").fit(table).params["g"], slope)
    assert jr.OLS("y ~ factor(g)").fit(table).params.index[1] == "factor(g)[T.2020-02]"


def test_group_keys_keep_their_form_and_accept_the_other():
    fits = MODEL.fit_many(create_table(np.array(["e\u0301", "b", "c", "d"])[CODES]), by="g")
    assert "e\u0301" in fits.params.index
    assert_allclose(fits["\xe9"].params, np.polyfit(X[:10], Y[:10], 1)[::-1])


def test_rows_without_a_label_are_reported():
    table = create_table([None, " ", *create_labels("")[2:]]) | {"y": np.r_[Y[:39], np.nan]}
    with pytest.warns(jr.FitWarning, match="2 rows without a label in 'g'"):
        fits = MODEL.fit_many(table, by="g")
    assert fits.dropped_rows == [0, 1, 39]
    assert "Dropped 2 rows without a label in 'g'" in repr(fits)
    y = np.where(np.arange(40) == 25, np.nan, Y).reshape(2, 20)
    assert MODEL.fit_many(x=np.r_[np.nan, X[1:20]], y=y).dropped_rows == [(0, 0), (1, 0), (1, 5)]


@pytest.mark.parametrize("is_stacked", [False, True])
def test_strata_of_a_batch_are_labels(is_stacked):
    def draw_replicates(strata):
        table = {"x": X, "y": Y[None] if is_stacked else Y, "s": strata, "g": np.zeros(40)}
        fits = MODEL.fit_many(table, by=None if is_stacked else "g")
        return fits.bootstrap(5, "pairs", seed=1, strata="s").params

    assert_array_equal(draw_replicates(10**17 + CODES), draw_replicates(CODES))
    with pytest.raises(jr.InputError, match="differ only in case"):
        draw_replicates(create_labels("B"))


@pytest.mark.parametrize(
    "date_format",
    [
        *(
            "%d-%b-%y",
            "%b %d, %Y",
            "%m/%d/%Y %I:%M %p",
            "%d.%m.%Y %H:%M",
            "%Y-%m",
            "%m/%Y",
            "%b-%y",
        ),
        *("%B %Y", "%d%b%Y", "%A, %d %B %Y", "%a %b %d %H:%M:%S %Y", "%Y-%m-%dT%H:%M:%S+01:00"),
        *("%d %b", "%Y-W%W", "%YQ1", "%dth of %B %Y", "%d. März %Y", "%Y年%m月%d日", "%Y%m%dT%H%M"),
    ],
)
def test_dates_as_text_are_rejected(date_format):
    dates = pd.date_range("2020-01-01", periods=4, freq="400D").strftime(date_format)[CODES]
    with pytest.raises(jr.InputError, match="holds dates as text"):
        jr.OLS("y ~ g").fit(g=dates, y=Y)


@pytest.mark.parametrize(
    "labels",
    [
        ["Jan", "Feb", "Mar", "Apr"],
        ["SEPT2", "MARCH1", "DEC1", "OCT4"],
        ["0-9", "10-19", "20-29", "30-39"],
        ["Q1", "Q2", "Q3", "Q4"],
        ["1:10", "1:20", "1:40", "1:80"],
        ["lot 2019", "lot 2020", "1_2_10", "1_2_11"],
    ],
)
def test_labels_that_resemble_dates_are_levels(labels):
    assert len(jr.OLS("y ~ g").fit(g=np.array(labels)[CODES], y=Y).params) == 4


def test_number_and_its_text_are_one_group():
    codes, labels = read_groups({"g": [1, "1", 2, "a"]}, {}, "g")
    assert [labels[code] for code in codes] == ["1", "1", 2, "a"]


def test_separate_predictions_match_large_integer_labels():
    fit = fit_separate(create_table(10**17 + CODES))
    assert_allclose(fit.predict(g=10**17 + np.arange(4), x=np.zeros(4)), MEANS)
