"""NIST's certified problems, at default settings."""

import importlib.util
import sys

import jax.numpy as jnp
import pytest

import jaxreg as jr
from benchmarks.nist import with_scalar_parameters

pytestmark = pytest.mark.usefixtures("each_tier")

NONLINEAR = [
    "Bennett5",
    "BoxBOD",
    "Chwirut1",
    "Chwirut2",
    "DanWood",
    "ENSO",
    "Eckerle4",
    "Gauss1",
    "Gauss2",
    "Gauss3",
    "Hahn1",
    "Kirby2",
    "Lanczos1",
    "Lanczos2",
    "Lanczos3",
    "MGH09",
    "MGH10",
    "MGH17",
    "Misra1a",
    "Misra1b",
    "Misra1c",
    "Misra1d",
    "Nelson",
    "Rat42",
    "Rat43",
    "Roszman1",
    "Thurber",
]
LINEAR = dict.fromkeys(
    ["Norris", "Pontius", "NoInt1", "NoInt2", "Longley", "Wampler1", "Wampler2", "Wampler3"], 8
)
LINEAR |= {"Filip": 6.5, "Wampler4": 6.5, "Wampler5": 5}


@pytest.fixture(scope="module")
def nist(reference):
    spec = importlib.util.spec_from_file_location("nist", reference / "nist/nist.py")
    module = sys.modules["nist"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.mark.parametrize("name", NONLINEAR)
def test_both_starts_reach_six_digits(nist, name):
    problem = nist.load(name)
    for start in problem.starts:
        model = jr.NLS(lambda x, b: problem.f(x, b, jnp), start={"b": start})
        fit = model.fit(x=problem.x, y=problem.y)
        assert nist.digits(fit.params, problem.params) >= 6
        assert name == "Lanczos1" or nist.digits(fit.stderr, problem.se) >= 6


@pytest.mark.parametrize("name", ["Gauss2", "MGH10"])
def test_hard_problems_need_no_start(nist, name):
    problem = nist.load(name)
    mean = with_scalar_parameters(problem)
    assert nist.digits(jr.NLS(mean).fit(x=problem.x, y=problem.y).params, problem.params) >= 6


@pytest.mark.parametrize("name", LINEAR)
def test_linear_problems_keep_full_rank_and_their_digits(nist, name):
    problem = nist.load_linear(name)
    fit = jr.OLS("y ~ 0 + X").fit(X=problem.design, y=problem.y)
    assert fit.df_resid == len(problem.y) - len(problem.params)
    assert nist.digits(fit.params, problem.params) >= LINEAR[name]
    assert nist.digits(fit.stderr, problem.se) >= LINEAR[name]
