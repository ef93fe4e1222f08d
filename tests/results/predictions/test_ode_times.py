"""Predictions of SciPy's ODE solvers at new times, against the closed-form solution."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.integrate import odeint, solve_ivp

import jaxreg as jr

TIME = np.linspace(0, 5, 11)
DATA = pd.DataFrame({"t": TIME, "y": 10 * np.exp(-0.7 * TIME) + 0.05 * np.sin(7 * TIME)})
NEW_TIMES = ([3.0, 1.0, 2.0], [2.0], [1.0, 7.0, 1.0, 7.0], [0.0, 0.0, 4.0])


def solve_by_odeint(t, top, rate):
    return odeint(lambda y, _: -rate * y, top, t)[:, 0]


def solve_by_ivp(t, top, rate):
    options = {"t_eval": t, "method": "LSODA", "rtol": 1e-8, "atol": 1e-10}
    return solve_ivp(lambda _, y: -rate * y, (0, t[-1]), [top], **options).y[0]


@pytest.mark.parametrize("mean", [solve_by_odeint, solve_by_ivp])
def test_predictions_and_inverses_lie_on_the_fitted_curve(mean):
    fit = jr.NLS(mean, start=[10, 0.7]).fit(DATA)
    top, rate = fit.params
    for times in map(np.array, NEW_TIMES):
        assert_allclose(fit.predict(t=times), top * np.exp(-rate * times), rtol=1e-5)
    assert_allclose(fit.predict_interval(t=TIME[[6, 2]]), fit.predict_interval().iloc[[6, 2]], 1e-5)
    assert_allclose(fit.predict_inverse(5)["estimate"], np.log(top / 5) / rate, rtol=1e-5)


def test_each_group_and_response_keeps_its_initial_time():
    data = pd.concat([DATA.assign(group="a"), DATA[2:].assign(group="b")], ignore_index=True)
    fit = jr.NLS(solve_by_odeint, start=[8, 0.7], separate={"top": "group"}).fit(data)
    rows = [15, 4, 3, 19]
    assert_allclose(fit.predict(data.loc[rows]), np.asarray(fit.fitted)[rows], rtol=1e-5)
    with pytest.raises(jr.InputError, match="differs between the groups"):
        fit.predict_inverse(3, group="b")

    def solve_both(t, top, rate):
        return (remaining := solve_by_odeint(t, top, rate)), top - remaining

    data = DATA.assign(z=10 - DATA["y"] + 0.05 * np.cos(5 * TIME))
    fit = jr.NLS(solve_both, y=["y", "z"], start=[10, 0.7]).fit(data)
    assert_allclose(fit.predict(t=TIME[[6, 2]]), fit.fitted.iloc[[6, 2]], rtol=1e-5)


def test_another_initial_time_is_reported():
    model = jr.NLS(solve_by_odeint, start=[10, 0.7])
    data = pd.concat([DATA.assign(run="a"), DATA.assign(run="b")], ignore_index=True)
    fits = model.fit_many(data, by="run")
    assert_allclose(np.asarray(fits.predict(t=TIME[[4]]))[1], fits["b"].predict(t=TIME)[4], 1e-5)
    fits = model.fit_many(data[1:], by="run")
    with pytest.raises(jr.InputError, match=r"from 0 to 0\.5 over the data sets"):
        fits.predict(t=[2.0])
    with pytest.warns(jr.FitWarning, match=r"0\.5 in the fit and 0 in the new rows"):
        fits["a"].predict(t=TIME)
