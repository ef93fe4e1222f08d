"""Each script in docs/examples runs, and prints the expected results."""

import io
import re
import runpy
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pytest
from scipy.optimize import curve_fit

EXAMPLES = Path(__file__).parents[2] / "docs" / "examples"
MARKS = {"cluster_tests": pytest.mark.optimized, "pharmacokinetics": pytest.mark.slow}


def read_numbers(output, label):
    """Return the numbers that follow `label` on the first line that starts with it."""
    line = re.search(rf"^ *{label}\b(.*)", output, re.MULTILINE)[1]
    return [float(number) for number in re.findall(r"-?\d+\.?\d*(?:e[-+]?\d+)?", line)]


def check_quickstart(namespace, read_output):
    output = read_output()
    # The estimates of Bates and Watts (1988).
    estimates = [read_numbers(output, name)[0] for name in ("top", "half")]
    np.testing.assert_allclose(estimates, [212.7, 0.0641], rtol=1e-3)
    np.testing.assert_allclose(namespace["curve"].params, estimates, rtol=1e-3)
    odds_ratio = np.exp(read_numbers(output, "temperature")[0])
    assert f"Odds ratio for one degree warmer: {odds_ratio:.2f}" in output
    model, robust = (read_numbers(output, f"100 +{cov}")[-2] for cov in ("model", "HC3"))
    assert model < 0.8 < 0.93 < robust  # coverage


def check_compound_screen(namespace, read_output):
    figure = io.BytesIO()
    with pytest.warns(UserWarning, match="Of 12 fits: . unbounded"):
        screen, table, hits = namespace["main"](12, figure)
    assert "8 of 12 compounds are active" in read_output()
    assert (table["qvalue"] > 0.01).tolist() == [True, False, False] * 4  # as simulated
    assert hits["ec50"].is_monotonic_increasing
    assert figure.getvalue().startswith(b"\x89PNG")

    def compute_inhibition(dose, bottom, top, ec50, slope):
        return bottom + (top - bottom) / (1 + (ec50 / dose) ** slope)

    rows = screen[screen["compound"] == hits.index[0]]
    expected = curve_fit(compute_inhibition, rows["dose"], rows["inhibition"], [0, 60, 0.1, 1])[0]
    np.testing.assert_allclose(hits["ec50"].iloc[0], expected[2], rtol=1e-3)


def check_pharmacokinetics(namespace, read_output):
    measured, fit, bootstrap = namespace["main"](reps=40)

    def fit_with_scipy(y):
        options = {"xtol": 1e-13, "ftol": 1e-13, "epsfcn": 1e-12}
        mean, hours = namespace["solve_with_scipy"], namespace["HOURS"]
        return curve_fit(mean, hours, y, [1.2, 2.5, 4], **options)

    params, cov = fit_with_scipy(measured)
    np.testing.assert_allclose([fit.params, fit.stderr], [params, cov.diagonal() ** 0.5], rtol=1e-4)
    expected = fit_with_scipy(bootstrap.resample(7)[1])[0]
    np.testing.assert_allclose(bootstrap.params.loc[7], expected, rtol=1e-4)
    half_life = read_numbers(read_output(), "half-life at low levels")[0]
    assert half_life == pytest.approx(np.log(2) * params[2] / params[1], rel=1e-3)


def check_population_kinetics(namespace, read_output):
    figure = io.BytesIO()
    fit = namespace["main"](12, figure)
    truth = [np.log(2.8), 0.75, 32, 1.5]
    assert np.abs((fit.params - truth) / fit.stderr).max() < 3
    assert read_numbers(read_output(), "sd.residual")[0] == pytest.approx(0.1, abs=0.02)
    assert figure.getvalue().startswith(b"\x89PNG")


def check_overlapping_peaks(namespace, read_output):
    fit, output = namespace["fit"], read_output()
    truth = {"A.centre": 460, "B.centre": 495, "C.centre": 540, "B.width": 17}
    for name, expected in truth.items():
        estimate, stderr = read_numbers(output, name)
        assert abs(estimate - expected) < 3 * stderr < 0.5
    np.testing.assert_allclose(fit.groups["B.height"], namespace["b"], atol=0.015)
    namespace["plt"].close(namespace["figure"])


def check_poisson_spots(namespace, read_output):
    stack, fits, errors = namespace["main"](count=200)
    plt.close("all")
    assert "200 converged" in read_output()
    assert (errors / fits.stderr["x0"]).std() == pytest.approx(1, abs=0.15)
    means = namespace["spot"](*np.ogrid[:11, :11], *fits.params.loc[7])
    # The likelihood equations of the background and the photon count.
    np.testing.assert_allclose([np.mean(stack[7] / means), means.sum() / stack[7].sum()], 1, 1e-5)


def check_cluster_tests(namespace, read_output):
    namespace["main"](clusters=[10], reps=1000, bootstrap_reps=200)
    check_all_rows_agree(read_output())


def check_logistic_power(namespace, read_output):
    namespace["main"](sizes=[12], reps=2000)
    check_all_rows_agree(read_output())


def check_cluster_trial(namespace, read_output):
    grid = {"clinic_count": [10], "sd": [0.8], "log_odds_ratio": [0.0]}
    with pytest.warns(UserWarning, match="boundary"):
        _, rates = namespace["main"](grid, reps=300)
    assert "Replicates without an answer: 0" in read_output()  # a variance of zero is an answer
    assert 0.02 < rates["mixed"].item() < 0.08 < rates["GEE"].item()


def check_all_rows_agree(table):
    """The last column tells whether a simulated rate agrees with the published or exact one."""
    assert [line.split()[-1] for line in table.splitlines()] == ["agrees", *["True"] * 4], table


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(path.stem, marks=MARKS.get(path.stem, ()))
        for path in sorted(EXAMPLES.glob("*.py"))
    ],
)
def test_example_prints_expected_results(name, capsys):
    """A new script fails here until it has a function `check_<name>`."""
    check_example = globals()[f"check_{name}"]
    check_example(runpy.run_path(str(EXAMPLES / f"{name}.py")), lambda: capsys.readouterr().out)
