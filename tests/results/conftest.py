"""These tests share a few fits, because each new model compiles programs."""

import functools

import numpy as np
import pandas as pd
import pytest

import jaxreg as jr


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    age, x, noise = rng.integers(20, 91, 120), *rng.normal(size=(2, 120))
    columns = {"a": np.tile(list("pq"), 60), "b": np.repeat(list("uvw"), 40), "age": age, "x": x}
    return pd.DataFrame(columns | {"y": x + 2 * (age >= 65) + noise, "count": rng.poisson(4, 120)})


@pytest.fixture(scope="session")
def read_table(reference):
    return functools.cache(lambda name: pd.read_csv(reference / "r" / f"{name}.csv"))


@pytest.fixture(scope="session")
def firms(read_table):
    return jr.OLS("invest ~ value + capital").fit(read_table("grunfeld"))


@pytest.fixture(scope="session")
def jobs(read_table):
    return jr.OLS("prestige ~ education + income * type").fit(read_table("prestige"))


@pytest.fixture(scope="session")
def births(read_table):
    return jr.GLM("low ~ age + lwt + race + smoke + ht", "binomial").fit(read_table("birthwt"))


@pytest.fixture(scope="session")
def trees(read_table):
    return jr.OLS("log(Volume) ~ log(Girth) + log(Height)").fit(read_table("trees"))


@pytest.fixture(scope="session")
def enzyme(read_table):
    model = jr.NLS(
        lambda conc, Vm, K: Vm * conc / (K + conc), y="rate", start={"Vm": 200, "K": 0.05}
    )
    return model.fit(read_table("puromycin"))
