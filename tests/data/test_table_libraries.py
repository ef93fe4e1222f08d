"""pandas, Polars and PyArrow give the same results wherever a table or a column is taken."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from pandas.testing import assert_frame_equal

import jaxreg as jr

LINE = jr.OLS("y ~ x + arm")


def compute_decay(x, top, rate):
    return top * jnp.exp(-rate * x) + 0.01


def convert_to_polars(frame):
    ordered = frame.select_dtypes("category")
    enums = {name: pl.Enum(list(ordered[name].cat.categories)) for name in ordered}
    return pl.from_pandas(frame).cast(enums)


def convert_to_arrow(frame):
    """Return a table of two chunks."""
    table = pa.Table.from_pandas(frame, preserve_index=False)
    return pa.concat_tables([table[:1], table[1:]])


def assert_same_results(run_analysis, frame):
    expected = run_analysis(lambda frame: frame, frame)
    for convert in (convert_to_polars, convert_to_arrow):
        for actual, reference in zip(run_analysis(convert, frame), expected, strict=True):
            assert_frame_equal(pd.DataFrame(actual), pd.DataFrame(reference), check_exact=True)


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(5)
    x, site = rng.uniform(0.2, 3, 48), np.arange(48) % 8
    arm = pd.Categorical(np.where(np.arange(48) % 3, "treated", "none"), ["treated", "none"])
    y = 4 * np.exp(-0.7 * x) + (arm == "none") / 2 + rng.normal(size=8)[site] / 3
    columns = {"x": x, "y": y + rng.normal(size=48) / 5, "arm": arm, "site": site}
    columns |= {"half": np.where(site < 4, "a", "b"), "hits": rng.poisson(5 * x)}
    return pd.DataFrame(columns)


@pytest.fixture(scope="module")
def incomplete_table(table):
    frame = table.astype({"hits": "Int64"})
    frame.loc[3, "x"] = frame.loc[7, "arm"] = frame.loc[11, "hits"] = None
    return frame


def test_a_fit_and_its_analyses(incomplete_table):
    def run_analysis(convert, frame):
        fit = LINE.fit(data := convert(frame))
        assert fit.dropped_rows == [3, 7]
        assert "arm[T.none]" in fit.params
        curve = jr.NLS(compute_decay, start=[3, 1]).fit(x=data["x"], y=data["y"])
        return [
            fit.params,
            fit.predict_interval(convert(frame[5:9].reset_index(drop=True))),
            fit.with_cov("CR1", "site").stderr,
            fit.with_cov("CR1", data["half"]).stderr,
            fit.bootstrap(20, seed=1).params,
            curve.predict(data["x"]),
            LINE.fit_many(data, by="half").params,
        ]

    assert_same_results(run_analysis, incomplete_table)


def test_a_study_with_tables_for_its_grid_and_its_data(table):
    def run_analysis(convert, frame):
        def generate(rng, sd, label):
            return convert(frame.assign(y=frame["y"] + sd * rng.normal(size=len(frame))))

        grid = convert(pd.DataFrame({"sd": [0.5, 2.0], "label": ["low", "high"]}))
        replicates = jr.Study(generate, LINE, grid).run(8, seed=1).replicates()
        assert "arm[T.none]" in set(replicates["param"])
        return [replicates]

    assert_same_results(run_analysis, table)


@pytest.mark.slow
def test_every_model(incomplete_table):
    models = [
        jr.GLM("hits ~ x + half", "poisson"),
        jr.GEE("y ~ x + arm", groups="site"),
        jr.Mixed("y ~ x + (1 | site)"),
        jr.GAM("y ~ s(x, k=5) + arm"),
        jr.NLS(compute_decay, start=[3, 1], separate={"top": "arm"}),
        jr.MLE(lambda y, x, a: -((y - a * x) ** 2), start=[1], mean=lambda x, a: a * x),
    ]

    def run_analysis(convert, frame):
        data, at = convert(frame), convert(pd.DataFrame({"x": [1.0, 2.0]}))
        fits = [m.fit(data) for m in (*models, jr.Loess("y ~ x", at=at), jr.Kernel("y ~ x", at=at))]
        return [part for fit in fits for part in (fit.params, fit.predict(data))]

    assert_same_results(run_analysis, incomplete_table)


@pytest.mark.slow
def test_other_table_arguments(table):
    def run_analysis(convert, frame):
        data, new = convert(frame), convert(frame[:3])
        fit, curve = LINE.fit(data), jr.NLS(compute_decay)
        starts = convert(pd.DataFrame({"top": [3.0, 4.0], "rate": [1.0, 0.5]}))

        def generate(key):
            return {"x": data["x"], "arm": data["arm"], "y": jax.random.normal(key, (48,))}

        truth = dict.fromkeys(fit.params.index, 1)
        return [
            jr.select(jr.OLS("y ~ x + arm + half + hits"), data).params,
            curve.fit_many(data, by="half", start=starts).params,
            LINE.fit_many(data, by=["half", "site"]).nobs,
            LINE.estimate(data).params["x"][None],
            fit.bootstrap(20, seed=1, strata=data["arm"]).bands(new),
            fit.slopes("x", at={"arm": new["arm"][:2]}),
            jr.Study(generate, jr.Predictions(LINE, new)).run(8, seed=1).replicates(),
            jr.sampling_distribution(LINE, data, truth, sd=1, reps=8, seed=1).params,
            jr.curve_fit(lambda t, a: a * t["x"] + t["hits"], data, data["y"], [1])[0],
        ]

    assert_same_results(run_analysis, table)
