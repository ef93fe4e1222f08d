"""Every line shape of the installed lmfit, unmodified, against lmfit's own fit."""

import inspect

import lmfit
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxreg as jr

pytestmark = pytest.mark.slow  # each shape would compile its own program

X = np.linspace(0.2, 8, 80)
TRUE_VALUES = {
    **{"amplitude": 3.0, "center": 3.9, "sigma": 0.8, "sigma_r": 1.3, "gamma": 0.6},
    **{"centerx": 3.9, "centery": 4.2, "sigmax": 1.6, "sigmay": 2.1, "fraction": 0.4},
    **{"beta": 1.7, "expon": 1.8, "skew": 0.5, "q": 1.4, "kt": 1.2, "decay": 0.7, "shift": 0.4},
    **{"center1": 2.05, "sigma1": 0.73, "center2": 5.95, "sigma2": 0.91, "frequency": 1.5},
    **{"exponent": 0.6, "slope": 0.5, "intercept": 1.0, "a": 0.2, "b": -1.0, "c": 2.0},
}
CHANGED_VALUES = {
    "lognormal": {"center": 1.0},
    "doniach": {"gamma": 0.2},
    "bose": {"center": -0.6},
    "thermal_distribution": {"center": -0.6},
}


@pytest.mark.parametrize("name", lmfit.lineshapes.functions)
def test_estimates_and_errors_match_lmfit(name):
    function, rng = getattr(lmfit.lineshapes, name), np.random.default_rng(1)
    arguments = inspect.signature(function).parameters
    columns = {"x": X} | ({"y": rng.permutation(X)} if "y" in arguments else {})
    values = TRUE_VALUES | CHANGED_VALUES.get(name, {})
    truth = {key: values[key] for key in arguments if key in values}
    means = function(**columns, **truth)
    signal = means + rng.normal(0, 0.01 * np.ptp(means), len(X))
    # The amplitude and the centre of this distribution are not separately identified.
    fixed = {"amplitude": truth.pop("amplitude")} if name == "thermal_distribution" else {}
    start = {key: 1.04 * value for key, value in truth.items()}

    peer = lmfit.Model(function, list(columns), [*start, *fixed])
    params = peer.make_params(**start, **{k: {"value": v, "vary": False} for k, v in fixed.items()})
    tolerances = {"ftol": 1e-14, "xtol": 1e-14, "epsfcn": 1e-16}
    expected = peer.fit(signal, params, fit_kws=tolerances, **columns).params
    model = jr.NLS(function, x=list(columns), y="signal", start=start, fixed=fixed)
    fit = model.fit(columns, signal=signal)

    assert fit.status == "converged"
    stderr = np.array([expected[key].stderr for key in start])
    assert_allclose((fit.params - [expected[key].value for key in start]) / stderr, 0, atol=1e-3)
    assert_allclose(fit.stderr, stderr, rtol=1e-4)
