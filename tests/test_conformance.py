"""Every model works through every entry point, and the entry points agree with each other."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxreg as jr
from tests.model_catalog import MODELS, generate_table

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)]
TABLES = [pd.DataFrame(generate_table(np.random.default_rng(seed))) for seed in (1, 2)]


def test_batch_matches_single_fits(model):
    long_table = pd.concat(TABLES, keys=[0, 1], names=["key"]).reset_index("key")
    fits = model.fit_many(long_table, by="key")
    for key, table in enumerate(TABLES):
        fit = model.fit(table)
        assert fit.status == fits.status[key] == "converged"
        assert_allclose(fits.stderr.loc[key], fit.stderr, rtol=1e-4)
        assert np.abs((fits.params.loc[key] - fit.params) / fit.stderr).max() < 1e-4


@pytest.mark.filterwarnings("ignore:Of 40 replicates")
def test_bootstrap_estimates_the_standard_errors(model):
    fit = model.fit(TABLES[0])
    ratios = fit.bootstrap(40, seed=1).stderr / fit.stderr
    is_misspecified = model is MODELS["known_sd"]  # its stated errors are far too large
    assert ratios.between(0.03 if is_misspecified else 0.4, 2.5).all()


def test_study_matches_a_fit_of_its_replicate(model):
    result = jr.Study(generate_table, model).run(2, seed=3)
    recorded = result.replicates().query("rep == 1")
    fit = model.fit(result.data(1))
    assert np.abs((recorded["estimate"].to_numpy() - fit.params) / fit.stderr).max() < 1e-4
    assert_allclose(recorded["stderr"], fit.stderr, rtol=1e-4)


def test_prediction_and_printout_survive_pickling(model):
    fit = model.fit(TABLES[0])
    loaded = pickle.loads(pickle.dumps(fit))
    assert_allclose(loaded.predict(TABLES[0]), fit.fitted, rtol=1e-8)
    assert loaded.summary() == fit.summary()
    assert_allclose(pickle.loads(pickle.dumps(model)).fit(TABLES[0]).params, fit.params)
