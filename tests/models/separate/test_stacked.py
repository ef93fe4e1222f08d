"""Separate parameters against SciPy's least squares on all groups' parameters at once."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, optimize

import jaxreg as jr
from jaxreg.models.separate import strategy

SIZES = [12, 9, 12, 7]


def create_table(compute_mean, seed=0, sd=0.02):
    """Return ragged groups whose rows are interleaved. `compute_mean` takes times and a group."""
    rng = np.random.default_rng(seed)
    times = [np.sort(rng.uniform(0.1, 4, size)) for size in SIZES]
    y = np.concatenate([compute_mean(t, group) for group, t in enumerate(times)])
    columns = {"t": np.concatenate(times), "g": np.repeat(range(4), SIZES)}
    table = pd.DataFrame(columns | {"y": y + sd * rng.normal(size=len(y))})
    return table.sort_values("t", ignore_index=True)


def fit_stacked(compute_mean, table, start, **options):
    """`compute_mean` takes one group's times, the group and all parameters."""

    def compute_residuals(params):
        parts = table.groupby("g")
        return np.concatenate(
            [compute_mean(p["t"].to_numpy(), g, params) - p["y"] for g, p in parts]
        )

    tolerances = {"xtol": 1e-13, "ftol": 1e-14, "gtol": 1e-13}
    return optimize.least_squares(compute_residuals, start, "3-point", **tolerances, **options)


def assert_matches(fit, compute_mean, table):
    expected = fit_stacked(compute_mean, table, 1.02 * fit.params.to_numpy())
    variance = 2 * expected.cost / (len(table) - len(expected.x))
    stderr = np.sqrt(variance * np.linalg.inv(expected.jac.T @ expected.jac).diagonal())
    assert fit.status == "converged"
    assert np.abs((fit.params - expected.x) / stderr).max() < 1e-3
    assert_allclose(fit.stderr, stderr, 1e-3)


def decay(t, height, rate):
    return height * jnp.exp(-rate * t)


def compute_decay(t, group, params=(1, 2, 3, 4, 0.7)):
    return params[group] * np.exp(-params[-1] * t)


def solve_decay(t, height, rate):
    """Runge–Kutta steps from each time to the next."""

    def advance(value, step):
        z = -rate * step / 16
        value = value * (1 + z + z**2 / 2 + z**3 / 6 + z**4 / 24) ** 16
        return value, value

    return jax.lax.scan(advance, height, jnp.diff(t, prepend=0))[1]


def test_array_parameters_are_shared_or_separate():
    def compute_mean(t, group, params=(0.3, 3, 1, 2, 2, 2, 3, 1, 1, 3)):
        heights = np.reshape(params[2:], (4, 2))[group]
        return np.exp(-np.outer(t, params[:2])) @ heights

    def mixture(t, rates, heights):
        return jnp.exp(-t[:, None] * rates) @ heights

    table, start = create_table(compute_mean, sd=0.002), {"rates": [0.2, 2], "heights": [1, 1]}
    model = jr.NLS(mixture, start=start, separate={"heights": "g"})
    fit = model.fit(table, start={"heights": [2, 1]})
    assert list(fit.params.index[1:5]) == [
        "rates[1]",
        "heights[0,0]",
        "heights[0,1]",
        "heights[1,0]",
    ]
    assert_matches(fit, compute_mean, table)
    assert_allclose(fit.groups["heights[1]"], fit.params.iloc[3::2])
    assert_allclose(fit.predict(t=[0], g=[2]), fit.params.iloc[6:8].sum())
    refit = model.fit(table, start={"heights": fit.params.to_numpy()[2:].reshape(4, 2)})
    assert_allclose(refit.params, fit.params, 1e-5)
    with pytest.raises(jr.InputError, match=r"must have the shape \(2,\)"):
        model.fit(table, start={"heights": [1, 2, 3]})


def test_start_by_group_in_the_model_raises():
    model = jr.NLS(decay, start={"height": [1, 2, 3, 4]}, separate={"height": "g"})
    with pytest.raises(jr.InputError, match=r"differ by group go to fit\(start=\)"):
        model.fit(create_table(compute_decay))


def test_tree_leaves_ties_and_transforms():
    def shifted(t, p, floor):
        return decay(t, p["height"], p["rate"]) + floor

    def compute_mean(t, group, params=(1, 2, 3, 4, 0.7)):
        return compute_decay(t, group, params) + params[group] / 10

    options = {"tied": {"floor": lambda p: p["height"] / 10}, "transforms": {"p.rate": "log"}}
    model = jr.NLS(
        shifted, start={"p": {"height": 1.0, "rate": 1.0}}, separate={"p.height": "g"}, **options
    )
    fit = model.fit(table := create_table(compute_mean))
    assert_matches(fit, compute_mean, table)
    assert np.prod(fit.confint().loc["p.rate"]) == pytest.approx(fit.params["p.rate"] ** 2)


def test_solver_sees_only_its_own_group():
    table = create_table(compute_decay)
    fit = jr.NLS(solve_decay, start=[1, 1], separate={"height": "g"}).fit(table)
    assert_matches(fit, compute_decay, table)
    assert fit._solution.spec.builder.form.function.inner.is_padded  # so it is traced once


def test_solver_predicts_unsorted_times_and_is_tested_by_group():
    table = create_table(compute_decay)
    fit, expected = (
        jr.NLS(f, start=[1, 1], separate={"height": "g"}).fit(table) for f in (solve_decay, decay)
    )
    new = {"t": [3, 1, 0.5, 2, 1.5], "g": [3, 3, 0, 3, 0]}
    assert_allclose(fit.predict_interval(new), expected.predict_interval(new), 1e-4)
    assert fit.test_separate().statistic == pytest.approx(expected.test_separate().statistic, 1e-3)


def test_scipy_solver_is_called_for_each_group():
    def integrate_decay(t, height, rate):
        return integrate.solve_ivp(
            lambda _, y: -rate * y, (0, t[-1]), [height], "DOP853", t, rtol=1e-8
        ).y[0]

    table = create_table(compute_decay)
    fit = jr.NLS(integrate_decay, start=[2, 0.7], separate={"height": "g"}).fit(table)
    assert_matches(fit, compute_decay, table)
    times = np.array([3, 1, 2])
    assert_allclose(
        fit.predict(t=times, g=[1] * 3), compute_decay(times, 1, fit.params.to_numpy()), 1e-4
    )


def test_peaks_that_the_average_spectrum_does_not_resolve():
    rng = np.random.default_rng(12)
    count, x = rng.choice([3, 6, 12, 30]), np.linspace(0, 100, rng.choice([80, 200]))
    centres, widths = 30 + np.cumsum(rng.uniform(7, 14, 3)), rng.uniform(3, 6, 3)
    heights = rng.uniform(0, 1, (count, 3)) * rng.choice([1, 1, 0.3], 3)
    mean = 0.1 + heights @ np.exp(-(((x - centres[:, None]) / widths[:, None]) ** 2) / 2)
    y, peaks = (
        mean + 0.01 * rng.normal(size=mean.shape),
        dict.fromkeys("abc", jr.curves.gaussian_peak),
    )
    curve = jr.curves.sum_components(**peaks, background=jr.curves.line)
    model = jr.NLS(curve, separate={f"{name}.height": "g" for name in peaks})
    fit = model.fit(x=x[None], g=np.arange(count)[:, None], y=y, progress=False)
    assert fit.deviance < np.sum((y - mean) ** 2)
    assert_allclose(fit.params.filter(like="centre"), centres, atol=0.5)


def test_function_of_all_rows_is_not_padded():
    def centred(t, level, slope):
        return level + slope * (t - t.mean())

    def compute_mean(t, group, params=(1, 2, 3, 4, 0.7)):
        return centred(t, params[group], params[-1])

    model = jr.NLS(centred, start=[0, 0], separate={"level": "g"})
    tables = [create_table(compute_mean), create_table(compute_mean, 1).iloc[3:]]
    fit = model.fit(tables[0])
    assert_matches(fit, compute_mean, tables[0])
    assert_allclose(
        fit.predict(t=[1, 5, 3], g=[1, 2, 1]),
        fit.params.to_numpy()[[1, 2, 1]] + [-1, 0, 1] * fit.params.to_numpy()[[4]],
    )
    fits = model.fit_many(
        pd.concat(tables, keys=[0, 1], names=["key"]).reset_index("key"), by="key"
    )
    for key, table in enumerate(tables):
        assert_allclose(fits.params.loc[key], fit_stacked(compute_mean, table, np.ones(5)).x, 1e-6)


@pytest.mark.parametrize(
    ("loss", "loss_scale"), [("huber", None), ("soft_l1", 0.05), ("cauchy", None)]
)
def test_robust_loss_has_one_scale(loss, loss_scale):
    table, options = create_table(compute_decay), {"loss": loss, "loss_scale": loss_scale}
    table.loc[[5, 20, 31], "y"] += [2, -1, 30]
    fit = jr.NLS(decay, separate={"height": "g"}, **options).fit(table)
    tuning = {"huber": 1.345, "soft_l1": 1.287, "cauchy": 2.385}[loss]
    threshold = loss_scale or tuning * np.median(np.abs(fit.residuals())) / 0.67448975
    expected = fit_stacked(compute_decay, table, [1, 2, 3, 4, 0.7], loss=loss, f_scale=threshold)
    assert np.abs((fit.params - expected.x) / fit.stderr).max() < 1e-3
    start = {"heights": [1, 2, 3, 4], "rate": 0.7}
    dense = jr.NLS(
        lambda t, g, heights, rate: decay(t, heights[g], rate), x=["t", "g"], start=start, **options
    )
    assert_allclose(fit.cov, dense.fit(table).cov, 1e-3)
    assert_allclose(fit.stderr**2, fit.cov.to_numpy().diagonal())


def test_fit_at_the_iteration_limit_is_not_converged(monkeypatch):
    model, table = jr.NLS(decay, separate={"height": "g"}), create_table(compute_decay)
    fit = model.fit(table)
    close = fit.params.to_numpy() + 0.001 * fit.stderr.to_numpy()
    monkeypatch.setattr(strategy, "_MAX_ITERATIONS", 1)
    monkeypatch.setattr(strategy, "_MAX_RESUMED_ITERATIONS", 1)
    with pytest.raises(jr.FitError) as error:
        model.fit(table, start={"height": close[:4], "rate": close[4]})
    assert error.value.status == "iteration_limit"


def test_shared_parameter_has_a_formula_in_the_group_column():
    def compute_mean(t, group, params=(1, 2, 3, 4, 0.5, 0.2)):
        return params[group] * np.exp(-(params[4] + params[5] * group) * t)

    table = create_table(compute_mean)
    fit = jr.NLS(decay, separate={"height": "g"}, formulas={"rate": "g"}).fit(table)
    assert_matches(fit, compute_mean, table)
    assert_allclose(fit.predict(t=[2], g=[3]), compute_mean(2, 3, fit.params.to_numpy()))
