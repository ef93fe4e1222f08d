"""The test for infinite estimates, against a linear program."""

import numpy as np
import pytest
from scipy.optimize import linprog, minimize
from scipy.special import expit

import jaxreg as jr
from jaxreg.strategies.designs.separation import find_separation


def maximize_over_cone(design, sides, objective):
    """Return the largest objective·d over separating directions in the unit box."""
    signed, two_sided = design * sides[:, None], design[sides == 0]
    return -linprog(
        -objective, -signed, np.zeros(len(design)), two_sided, np.zeros(len(two_sided)), (-1, 1)
    ).fun


@pytest.mark.parametrize(
    "choices", [(-1, 1), (-1, -1, -1, 0), (-1, 1, 1, -1, 0)], ids=["binary", "counts", "trials"]
)
def test_separation_and_signs_agree_with_a_linear_program(choices):
    rng, is_separated = np.random.default_rng(0), []
    for _ in range(120):
        n, width = rng.integers(5, 12), rng.integers(1, 4)
        design = np.column_stack(
            [np.ones(n), rng.normal(size=(n, width)).round(rng.integers(0, 2))]
        )
        if np.linalg.matrix_rank(design) <= width:
            continue
        sides = rng.choice(choices, n)
        separation = find_separation(design * 10.0 ** rng.integers(-9, 9, width + 1), sides)
        is_separated.append(maximize_over_cone(design, sides, sides @ design) > 1e-7)
        assert (separation is not None) == is_separated[-1]
        for limit, unit in zip(
            separation.limits if separation else (), np.eye(width + 1), strict=False
        ):
            up, down = (maximize_over_cone(design, sides, sign * unit) > 1e-7 for sign in (1, -1))
            np.testing.assert_equal(limit, [[0, -np.inf], [np.inf, np.nan]][int(up)][int(down)])
    assert 10 < sum(is_separated) < len(is_separated) - 10


def test_ties_beside_an_outlier_are_still_separated():
    a, b = [1, 1, 0, 1, 1, 1, 1, 1, 0, 1, 0, 1], [1, 1, 0, 1, 1, 2, 1, 0, 2, 1, 0, 0]
    c = [0, 1.6, -2.9, 5647, -1.3, -0.5, -0.1, 0.5, -1.7, -0.3, -1.5, -0.8]
    design, sides = (
        np.column_stack([np.ones(12), a, b, c]),
        np.array([1, 1, -1, 1, 1, 1, 1, -1, -1, -1, -1, -1]),
    )
    assert find_separation(design, sides).limits.tolist() == [-np.inf, np.inf, np.inf, 0]


def test_an_outlier_is_not_separation():
    model, y = jr.GLM("y ~ x", "binomial"), [0, 0, 1, 0, 1, 1]
    fit = model.fit(x=[1, 2, 3, 4, 5, 6, 1e9], y=[*y, 1])
    np.testing.assert_allclose(fit.params, model.fit(x=[1, 2, 3, 4, 5, 6], y=y).params, rtol=1e-7)


@pytest.mark.slow
def test_firth_finds_the_higher_of_two_maxima():
    a, b = [0, 0, 0, 1, 1, 1, 0, 1, 0, 1, 1, 0], [1, 0, 1, 0, 0, 0, 1, 1, 0, 0, 1, 0]
    c = [-0.9, 0.2, 1.5, 0.9, 14.4, -1, -21.1, 2.1, -0.5, 1.1, 42.8, -1.7]
    design, y = (
        np.column_stack([np.ones(12), a, b, c]),
        np.array([0, 1, 1, 0, 1, 0, 0, 1, 1, 1, 1, 0]),
    )

    def compute_penalized_loss(params):
        eta = design @ params
        information = design.T * expit(eta) * expit(-eta) @ design
        return np.sum(np.logaddexp(0, eta) - y * eta) - np.linalg.slogdet(information)[1] / 2

    fit = jr.GLM("y ~ a + b + c", "binomial", firth=True).fit(a=a, b=b, c=c, y=y)
    np.testing.assert_allclose(
        fit.params, minimize(compute_penalized_loss, [1.6, -2.9, -1.3, 1.7]).x, atol=1e-3
    )


def test_a_level_with_only_zero_counts():
    with pytest.warns(jr.FitWarning, match=r"g\[T.b\] is -inf"):
        fit = jr.GLM("y ~ g", "poisson").fit(g=list("aaabbb"), y=[2, 3, 7, 0, 0, 0])
    np.testing.assert_allclose([fit.params, fit.stderr], [[np.log(4), -np.inf], [12**-0.5, np.nan]])
    np.testing.assert_allclose(fit.predict(g=["b", "a"]), [0, 4])


@pytest.mark.slow
def test_firth_adds_a_half_to_each_cell_of_a_table():
    model = jr.GLM("cbind(s, f) ~ x", "binomial", firth=True)
    fit = model.fit(x=[0, 1], s=[3, 9], f=[5, 0])
    first, second = np.log([3.5 / 5.5, 9.5 / 0.5])
    np.testing.assert_allclose(fit.params, [first, second - first])
    probability = 3.5 / 9
    assert fit.stderr["Intercept"] == pytest.approx((8 * probability * (1 - probability)) ** -0.5)
    fits = model.fit_many(x=[0, 1], s=[[3, 9], [0, 4]], f=[[5, 0], [4, 0]])
    np.testing.assert_allclose(fits.params, [fit.params, [-np.log(9), 2 * np.log(9)]], rtol=1e-6)
