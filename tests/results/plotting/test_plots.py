"""The plots of a fit."""

import jax
import jax.numpy as jnp
import matplotlib
import numpy as np
import pytest
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from scipy import stats

import jaxreg as jr

matplotlib.use("agg")


def test_the_curve_and_its_bands_are_the_predictions(enzyme):
    ax = enzyme.plot.curve(prediction=True, ax=Figure().subplots())
    curve, lower, upper = ax.lines
    expected = enzyme.predict_interval(conc=curve.get_xdata(), kind="prediction")
    assert_allclose([line.get_ydata() for line in (curve, lower, upper)], expected.T)
    axes = enzyme.plot.profile(ax=Figure().subplots(1, 2))
    limits = np.interp(stats.t.ppf([0.025, 0.975], 10), *axes[1].lines[0].get_data()[::-1])
    assert_allclose(limits, enzyme.confint(method="profile").loc["K"], rtol=1e-3)


def test_a_dilution_series_with_a_zero_dose_gets_a_log_axis(enzyme):
    conc = np.array([0, 0.001, 0.01, 0.1, 1, 10])
    fit = enzyme.model.fit(conc=conc, rate=[2, 1, 30, 120, 205, 208])
    ax = fit.plot.curve(ax=Figure().subplots())
    assert ax.get_xscale() == "symlog"
    grid = ax.lines[0].get_xdata()
    assert np.histogram(grid, conc)[0].min() > 10
    assert_allclose(ax.lines[0].get_ydata(), fit.predict(conc=grid))


def test_plots_escape_user_labels(read_table):
    table = read_table("prestige").rename(columns={"income": r"$\pay$"})
    table["type"] = table["type"].replace({"bc": "_<b>$x^$"})
    fit = jr.OLS(r"prestige ~ education + `$\pay$` * type").fit(table)
    figure = Figure()
    axes = figure.subplots(2, 4).ravel()
    fit.plot.diagnostics(axes[:4])
    fit.plot.curve(r"$\pay$", by="type", ax=axes[4])
    fit.plot.curve("type", ax=axes[5])
    fit.plot.residuals("women", "studentized", ax=axes[6])
    fit.plot.slopes(r"$\pay$", along="type", ax=axes[7])
    figure.draw_without_rendering()
    assert_allclose(axes[0].collections[0].get_offsets().T, [fit.fitted, fit.residuals()])
    assert len(axes[4].get_legend().get_texts()) == 3
    with pytest.raises(jr.InputError, match="needs 4 axes"):
        fit.plot.diagnostics(axes[0])


def get_legend_labels(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def list_point_sets(ax):
    """Return the color and the coordinates of each scatter plot."""
    scatters = (c for c in ax.collections if isinstance(c, matplotlib.collections.PathCollection))
    return [(to_hex(points.get_facecolor()[0]), points.get_offsets()) for points in scatters]


@pytest.mark.parametrize(
    "name", ["curve", "slopes", "residuals", "qq", "scale_location", "leverage"]
)
def test_keywords_pass_through_and_overlays_take_the_next_color(enzyme, name):
    ax, draw = Figure().subplots(), getattr(enzyme.plot, name)
    ax.plot([0], [0])
    draw(ax=ax, label="second")
    draw(ax=ax, label="own", color="red", alpha=0.4)
    draw(ax=ax, label="third")
    handles = ax.get_legend_handles_labels()[0]
    colors = [h.get_color() if h in ax.lines else h.get_facecolor()[0] for h in handles]
    assert list(map(to_hex, colors)) == list(map(to_hex, ["C1", "red", "C2"]))
    assert get_legend_labels(ax) == ["second", "own", "third"]
    assert handles[1].get_alpha() == 0.4
    with pytest.raises(jr.InputError, match="'colour' is neither"):
        draw(ax=ax, colour="red")


def test_the_users_title_replaces_the_default_before_or_after_the_plot(enzyme):
    before, after = Figure().subplots(2)
    before.set_title("Mine")
    enzyme.plot(ax=before)
    enzyme.plot(ax=after).set_title("Mine")
    for ax in (before, after):
        assert [ax.get_title(side) for side in ("left", "center", "right")] == ["", "Mine", ""]


@pytest.mark.parametrize("option", ["separate", "formulas"])
def test_groups_have_a_legend_and_their_measured_points(option):
    x, group = np.tile([1.0, 2, 3, 5], 12), np.repeat([f"g{i:02}" for i in range(12)], 4)
    dose, noise = np.repeat(np.arange(2.0, 14), 4), np.random.default_rng(0).normal(0, 0.1, 48)
    data = {"x": x, "dose": dose, "g": group, "y": dose * x + noise}
    model = jr.NLS(lambda x, dose, a: dose * a * x, x=["x", "dose"], **{option: {"a": "g"}})
    ax = (fit := model.fit(data)).plot(ax=Figure().subplots())
    colors, points = zip(*list_point_sets(ax), strict=True)
    assert get_legend_labels(ax) == sorted(set(group))
    assert len(set(colors)) == 12
    assert list(colors) == [to_hex(line.get_color()) for line in ax.lines]
    assert_allclose(np.concatenate(points), np.column_stack([x, data["y"]]))
    assert_allclose([line.get_ydata()[-1] for line in ax.lines], fit.fitted[3::4])


def test_a_mixed_fit_shows_each_group_with_its_effects():
    rng, x, group = np.random.default_rng(0), np.tile(np.arange(5.0), 6), np.repeat(range(6), 5)
    y = x + 3 * rng.normal(size=6)[group] + rng.normal(size=30)
    fit = jr.Mixed("y ~ x + (1 | g)").fit(x=x, g=group, y=y)
    ax = fit.plot(ax=Figure().subplots())
    assert get_legend_labels(ax) == ["population", *"012345"]
    assert_allclose([line.get_ydata()[0] for line in ax.lines[1:]], fit.fitted[::5])
    assert_allclose(np.concatenate([points[:, 1] for _, points in list_point_sets(ax)]), y)


@pytest.mark.parametrize("is_exact", [True, False])
def test_a_coupled_mean_is_smooth_unless_it_depends_on_the_steps(is_exact):
    def integrate(time, initial, rate):
        def advance(state, step):
            return (state * (jnp.exp(-rate * step) if is_exact else 1 / (1 + rate * step)),) * 2

        return jax.lax.scan(advance, initial, jnp.diff(time, prepend=0.0))[1]

    time = np.array([0.5, 1, 2, 4, 8])
    fit = jr.NLS(integrate, start=[5, 0.4]).fit(time=time, y=[4.1, 3.3, 2.3, 1.0, 0.2])
    x, y = fit.plot(ax=Figure().subplots()).lines[0].get_data()
    assert np.diff(x).max() < 0.05 if is_exact else len(x) == 5
    initial, rate = fit.params
    assert_allclose(y, initial * np.exp(-rate * x) if is_exact else fit.fitted)


def test_components_follow_ties_and_groups(enzyme):
    x, group = np.tile(np.linspace(0, 10, 40), 2), np.repeat(["a", "b"], 40)
    noise = np.random.default_rng(0).normal(0, 0.01, 80)
    y = np.repeat([1, 2], 40) / (1 + (x - 3) ** 2) + 1 / (1 + (x - 7) ** 2) + noise
    curve = jr.curves.sum_components(**dict.fromkeys("pq", jr.curves.lorentzian_peak))
    model = jr.NLS(curve, tied={"q.width": "p.width"}, separate={"p.height": "g"})
    ax = (fit := model.fit(x=x, g=group, y=y)).plot.components("b", ax=Figure().subplots())
    assert get_legend_labels(ax) == ["total", "p", "q"]
    (grid, total), (_, first), (_, second) = (line.get_data() for line in ax.lines)
    z = (grid - fit.params["p.centre"]) / fit.params["p.width"]
    assert_allclose([first, total], [fit.params["p.height[b]"] / (1 + z**2), first + second])
    with pytest.raises(jr.InputError, match="no group 'c'"):
        fit.plot.components("c")
    with pytest.raises(jr.InputError, match="sum_components"):
        enzyme.plot.components()
