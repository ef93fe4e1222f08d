"""Pytrees, `**params` and ties, against SciPy's fit of the same curve with flat parameters."""

import pickle
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import curve_fit

import jaxreg as jr

X = np.linspace(0, 4, 40)
DATA = {"x": X, "y": 0.5 + 2 * np.exp(-1.3 * X) + np.random.default_rng(0).normal(0, 0.02, 40)}
TOLERANCES = {"xtol": 1e-14, "ftol": 1e-14}


def decay(x, top, rate, floor):
    return floor + top * jnp.exp(-rate * x)


def fit_with_scipy(expand, start):
    """`expand` maps the free parameters to (top, rate, floor)."""

    def compute_mean(x, *free):
        top, rate, floor = expand(*free)
        return floor + top * np.exp(-rate * x)

    return curve_fit(compute_mean, X, DATA["y"], start, **TOLERANCES)


def assert_matches(fit, expand, start):
    params, cov = fit_with_scipy(expand, start)
    assert_allclose(fit.params, params, rtol=1e-6)
    assert_allclose(fit.cov, cov, rtol=1e-4)
    return params, cov


class Pair(NamedTuple):
    top: float
    rate: float


@dataclass(frozen=True)
class Checked:
    top: float
    rate: float
    order: int = 1
    label: str = "first"

    def __post_init__(self):
        if self.rate <= 0:
            raise ValueError("rate must be positive")


@dataclass
class Derived:
    top: float
    rate: float
    lifetime: Any = field(init=False)

    def __post_init__(self):
        self.lifetime = 1 / self.rate


def decay_of_tree(x, p, floor):
    return decay(x, p.top, p.rate, floor)


@pytest.mark.parametrize(
    ("tree", "function"),
    [
        ({"top": 1, "rate": 1}, lambda x, p, floor: decay(x, **p, floor=floor)),
        (Pair(1, 1), decay_of_tree),
        (Checked(1, 1), lambda x, p, floor: decay(x, p.top, p.rate, floor) * len(range(p.order))),
        (Derived(1, 1), lambda x, p, floor: decay(x, p.top, 1 / p.lifetime, floor)),
    ],
)
def test_tree_fits_like_flat_parameters(tree, function):
    model = jr.NLS(function, start={"p": tree})
    fit = model.fit(DATA)
    assert list(fit.params.index) == ["p.top", "p.rate", "floor"]
    assert_matches(fit, lambda *free: free, [1, 1, 0])
    assert type(fit.param_tree["p"]) is type(tree)
    assert_allclose(function(X, **fit.param_tree), fit.fitted, rtol=1e-5)
    for start in (fit.param_tree, fit.params):
        assert len(model.fit(DATA, start=start).history) <= 2


def test_options_address_leaves_and_elements():
    def compute_mean(x, p):
        return decay(x, p["terms"][0].top, p["terms"][0].rate, p["base"][0] + p["base"][1] * x)

    start = {"p": {"terms": [Pair(1.0, 1.0)], "base": [0.0, 0.0]}}
    options = {"fixed": {"p.base[1]": 0}, "tied": {"p.base[0]": lambda p: p["terms"][0].top / 4}}
    model = jr.NLS(compute_mean, start=start, bounds={"p.terms": (0, 9)}, **options)
    fit = pickle.loads(pickle.dumps(model.fit(DATA)))
    assert list(fit.params.index) == ["p.terms[0].top", "p.terms[0].rate"]
    params, _ = assert_matches(fit, lambda top, rate: (top, rate, top / 4), [1, 1])
    assert_allclose(fit.param_tree["p"]["base"], [params[0] / 4, 0], rtol=1e-6)
    assert_allclose(model.fit(DATA, start=fit.param_tree).params, params, rtol=1e-6)
    bounded = jr.NLS(compute_mean, start=start, bounds={"p.terms[0].rate": (0, 1.1)}, **options)
    with pytest.warns(jr.FitWarning):
        assert bounded.fit(DATA).params["p.terms[0].rate"] == 1.1


def test_functions_of_the_estimates_receive_the_tree():
    fit = jr.NLS(decay_of_tree).fit(DATA, start={"p": Pair(1, 1)})
    params, cov = fit_with_scipy(lambda *free: free, [1, 1, 0])
    gradient = np.array([params[1], params[0], 0])
    expected = [params[0] * params[1], np.sqrt(gradient @ cov @ gradient)]
    for function in (lambda p: p.top * p.rate, lambda every: every["p"].top * every["p.rate"]):
        assert_allclose(fit.delta(function).iloc[0, :2], expected, rtol=1e-4)
    bootstrap = fit.bootstrap(10, seed=1)
    assert_allclose(bootstrap.apply(lambda p: p.rate).stderr, bootstrap.stderr["p.rate"])
    assert fit.test("p").df == 2


def test_keyword_parameters_take_their_names_from_start():
    def compute_mean(x, **params):
        return decay(x, **params)

    start = {"top": 1, "rate": 1}
    assert_matches(
        jr.NLS(compute_mean, start=start, fixed={"floor": 0.5}).fit(DATA),
        lambda top, rate: (top, rate, 0.5),
        [1, 1],
    )
    fit = jr.NLS(compute_mean).fit(DATA, start={"floor": 0, **start})
    assert_matches(fit, lambda floor, top, rate: (top, rate, floor), [0, 1, 1])


def test_array_parameter_restarts_from_params():
    model = jr.NLS(lambda x, b: decay(x, b[0], b[1], b[2]), start={"b": [1, 1, 0]})
    fit = model.fit(DATA)
    assert fit.param_tree["b"].shape == (3,)
    assert len(model.fit(DATA, start=fit.params).history) <= 2


@pytest.mark.filterwarnings("ignore::jaxreg.FitWarning")
def test_equinox_network_recovers_a_smooth_curve():
    eqx = pytest.importorskip("equinox")
    shapes = eqx.filter_eval_shape(
        eqx.nn.MLP, "scalar", "scalar", 2, 1, jnp.tanh, key=jax.random.key(0)
    )
    rng = np.random.default_rng(1)
    net = jax.tree.map(lambda x: rng.normal(size=x.shape) if hasattr(x, "shape") else x, shapes)
    fit = jr.NLS(lambda x, net: jax.vmap(net)(x), start={"net": net}).fit(DATA)
    assert "net.layers[0].bias[1]" in fit.params
    assert np.abs(fit.fitted - 0.5 - 2 * np.exp(-1.3 * X)).max() < 0.04
    assert fit.param_tree["net"].activation is jnp.tanh


def test_chain_of_ties_has_delta_method_errors():
    def compute_mean(x, top, rate, floor, ratio):
        return decay(x, top, rate, floor)

    tied = {"floor": lambda rate, ratio: rate * ratio, "rate": lambda top: top**2 / 3}
    fit = jr.NLS(compute_mean, tied=tied, fixed={"ratio": 0.4}, start={"top": 1}).fit(DATA)
    (top,), cov = assert_matches(fit, lambda top: (top, top**2 / 3, 0.4 * top**2 / 3), [1])
    expected = np.array([top**2 / 3, 2 * top / 3 * np.sqrt(cov.item())])
    table = fit.summary().to_frame()[["estimate", "stderr"]]
    assert_allclose(table.loc[["rate", "floor"]], [expected, 0.4 * expected], rtol=1e-4)
    assert_allclose(fit.delta(lambda rate: rate).iloc[0, :2], expected, rtol=1e-4)
    assert list(fit.params.index) == ["top"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tied": {"top": lambda rate: rate, "rate": "top"}}, "circular: '(top|rate)' -> "),
        ({"tied": {"top": lambda top: top}}, "circular: 'top' -> 'top'"),
        ({"tied": {"top": lambda size: size}}, "takes 'size'"),
        ({"tied": {"size": lambda top: top}}, "tied names 'size'"),
        ({"tied": {"top": 3}}, "use fixed"),
        ({"tied": {"top": "rate"}, "fixed": {"top": 1}}, "both tied and fixed"),
        ({"tied": {"top": "rate"}, "bounds": {"top": (0, 1)}}, "both tied and bounds"),
        ({"transforms": {"top": "sqrt"}}, r"transforms\['top'\] must be"),
        ({"transforms": {"size": "log"}}, "transforms names 'size'"),
        ({"transforms": {"top": "log"}, "start": {"top": 0}}, r"start\['top'\] is 0"),
        ({"transforms": {"top": "logit"}, "bounds": {"top": (0, 2)}}, r"bounds\['top'\]"),
        ({"transforms": {"top": "log"}, "fixed": {"top": -1}}, r"fixed\['top'\]"),
        ({"start": {"top": {"a": np.nan}}}, r"start\['top.a'\] must be finite"),
        ({"start": {"top": Pair(1, 1)}, "tied": {"top.rate": lambda top: top.rate}}, "circular"),
    ],
)
def test_invalid_option_is_named(options, message):
    with pytest.raises(jr.InputError, match=message):
        jr.NLS(decay, **options)


def test_start_of_a_fit_must_lie_in_the_domain():
    with pytest.raises(jr.InputError, match=r"start\['rate'\] is -1"):
        jr.NLS(decay, transforms={"rate": "log"}).fit(DATA, start={"rate": -1})
