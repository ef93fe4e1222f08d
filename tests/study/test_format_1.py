"""Stores that release 0.2.0 wrote by running `SOURCE` resume, and then detect what it missed."""

import shutil
from pathlib import Path

import pandas as pd
import pytest

import jaxreg as jr

SOURCE = """
import jax, jax.numpy as jnp, jaxreg as jr

class Settings:
    slope, outlier = 2.0, 10.0

def generate(rng):
    x, noise = rng.normal(size=(2, 8))
    return {"x": x, "y": Settings.slope * x + (Settings.outlier if noise[0] > 6 else noise)}

def generate_with_jax(key):
    x, noise = jax.random.normal(key, (2, 8))
    return {"x": x, "y": x + noise}

def winsorized(x, y):
    return {"x": jr.OLS("y ~ x").estimate(x=x, y=jnp.clip(y, -2, 2)).params["x"]}

STUDIES = {
    "plain": jr.Study(generate, {"mean": lambda y: y.mean()}),
    "estimate": jr.Study(generate_with_jax, winsorized),
}
"""


def resume_study(name, directory):
    exec(SOURCE, namespace := {"__name__": "__main__"})
    study = namespace["STUDIES"][name]
    shutil.copytree(Path(__file__).with_name(f"format_1_{name}"), directory, dirs_exist_ok=True)
    assert len(jr.StudyResult.open(directory).replicates()) == 3
    result = study.run(5, store=directory)
    pd.testing.assert_frame_equal(result.replicates(), study.run(5, 1).replicates(), rtol=1e-9)
    return study, result, namespace["Settings"]


def test_a_plain_generator_resumes(tmp_path):
    study, result, settings = resume_study("plain", tmp_path)
    assert result.data(1)["y"].mean() == pytest.approx(result.replicates()["estimate"][1])
    settings.outlier = 20.0
    with pytest.raises(jr.InputError, match="another generator"):
        study.run(7, store=tmp_path)
    settings.slope = 3.0
    with pytest.raises(jr.InputError, match="no longer draws"):
        result.data(1)


@pytest.mark.slow
def test_a_method_that_embeds_jaxregs_solver_resumes(tmp_path):
    resume_study("estimate", tmp_path)
