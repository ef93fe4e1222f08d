"""`transforms=`, against fits of functions that take the transformed parameters themselves."""

import json

import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import stats as jax_stats
from numpy.testing import assert_allclose
from scipy import special

import jaxreg as jr
from jaxreg import curves

X = np.linspace(0.5, 10, 24)
TRANSFORMS = {"fraction": "logit", "rate": "log"}
TRUTH = {"fraction": 0.8, "rate": 0.5}
UNCONSTRAINED_TRUTH = {"u": special.logit(0.8), "v": np.log(0.5)}
DOSES = np.repeat(np.geomspace(1e-3, 100, 8), 2)


def decay(x, fraction, rate):
    return 10 * fraction * jnp.exp(-rate * x)


def unconstrained_decay(x, u, v):
    return decay(x, 1 / (1 + jnp.exp(-u)), jnp.exp(v))


def to_natural(table):
    return np.array([special.expit(np.asarray(table)[0]), np.exp(np.asarray(table)[1])])


def generate(rng, sd=0.4):
    return {"x": X, "y": 8 * np.exp(-0.5 * X) + rng.normal(0, sd, len(X))}


def create_models(kind=jr.NLS, *arguments, **options):
    return (
        kind(decay, *arguments, start=TRUTH, transforms=TRANSFORMS, **options),
        kind(unconstrained_decay, *arguments, start=UNCONSTRAINED_TRUTH, **options),
    )


@pytest.fixture(scope="module")
def fits():
    return [model.fit(generate(np.random.default_rng(0), 0.2)) for model in create_models()]


def check_equivalent(fit, expected):
    assert_allclose(fit.params, to_natural(expected.params), rtol=1e-5)
    assert_allclose(fit.confint(0.9), to_natural(expected.confint(0.9)), rtol=1e-5)
    fraction, rate = fit.params
    assert_allclose(fit.stderr, expected.stderr * [fraction * (1 - fraction), rate], rtol=1e-4)


def test_least_squares_matches_reparameterized_fit(each_tier):
    check_equivalent(*(model.fit(generate(np.random.default_rng(0))) for model in create_models()))


@pytest.mark.parametrize("options", [{"loss": "huber"}, {"cov": "HC3"}, {"solver": "newton"}])
def test_options_combine_with_transforms(options):
    data = generate(np.random.default_rng(0))
    check_equivalent(*(model.fit(data) for model in create_models(**options)))


def test_glm_with_auxiliary_parameter_matches_reparameterized_fit():
    x = np.tile(X / 4, 10)
    y = np.random.default_rng(0).negative_binomial(4, 4 / (4 + 8 * np.exp(-0.5 * x)))
    models = create_models(jr.GLM, "negative_binomial", link="identity")
    check_equivalent(*(model.fit(x=x, y=y) for model in models))


def test_likelihood_interval_matches_closed_form():
    y = np.random.default_rng(0).normal(3, 0.002, 30)
    model = jr.MLE(
        lambda y, mean, sd: jax_stats.norm.logpdf(y, mean, sd),
        x=[],
        start={"mean": 0, "sd": 1e3},
        transforms={"sd": "log"},
    )
    expected = y.std() * np.exp(special.ndtri([0.025, 0.975]) / np.sqrt(60))
    assert_allclose(model.fit(y=y).confint().loc["sd"], expected, rtol=1e-6)


@pytest.mark.parametrize("alternative", ["two-sided", "less", "greater"])
def test_wald_test_inverts_interval(fits, alternative):
    table = fits[0].t_test({"fraction": 0.75, "rate": 0.55}, alternative)
    expected = fits[1].t_test({"u": special.logit(0.75), "v": np.log(0.55)}, alternative)
    assert_allclose(table[["statistic", "pvalue"]], expected[["statistic", "pvalue"]], rtol=1e-4)
    limits = ["lower", "upper"]
    assert_allclose(table[limits], to_natural(expected[limits]), rtol=1e-5)


def test_joint_test_uses_transforms_and_zero_null_does_not(fits):
    fit, expected = fits
    assert_allclose(fit.test(TRUTH).pvalue, expected.test(UNCONSTRAINED_TRUTH).pvalue, rtol=1e-4)
    assert_allclose(fit.t_test()["statistic"], fit.params / fit.stderr)
    assert "log scale for rate, and on the logit scale for fraction" in str(fit.summary())


@pytest.mark.parametrize("method", ["normal", "basic", "studentized"])
def test_bootstrap_interval_matches_reparameterized_fit(fits, method):
    actual, expected = (fit.bootstrap(99, "residual", 1).confint(method=method) for fit in fits)
    assert_allclose(actual, to_natural(expected), rtol=1e-4)


@pytest.mark.parametrize("rate", [1e-6, 1e-3, 30])
def test_distant_start_converges(fits, rate):
    model = jr.NLS(decay, start={"fraction": 1e-4, "rate": rate}, transforms=TRANSFORMS)
    fit = model.fit(generate(np.random.default_rng(0), 0.2))
    assert_allclose(fit.params, fits[0].params, rtol=1e-5)
    assert (fit.history[["fraction", "rate"]] >= 0).all(axis=None)


def test_optimum_outside_domain_is_boundary():
    y = 13 * np.exp(-0.5 * X) + np.random.default_rng(0).normal(0, 0.1, len(X))
    with pytest.warns(jr.FitWarning, match="fraction is at its upper bound, 1"):
        fit = create_models()[0].fit(x=X, y=y)
    expected = jr.NLS(decay, fixed={"fraction": 1}).fit(x=X, y=y).params["rate"]
    assert fit.status == "boundary"
    assert_allclose(fit.params, [1, expected], rtol=1e-6)
    assert fit.confint().loc["fraction"].tolist() == [0, 1]


@pytest.mark.filterwarnings("ignore::jaxreg.FitWarning")
def test_default_interval_of_ec50_is_never_negative():
    amplitudes = np.repeat([0, 8, 15, 100], 6)[:, None]
    y = amplitudes * DOSES / (DOSES + 1) + np.random.default_rng(0).normal(0, 4, (24, 16))
    logarithmic, natural = (
        jr.NLS(curves.hill, transforms=transforms).fit_many(x=DOSES, y=y)
        for transforms in (None, {"ec50": None})
    )
    limits = logarithmic.confint().xs("ec50", level="param")
    assert (natural.confint().xs("ec50", level="param")["lower"] < 0).sum() > 3
    assert not (limits < 0).any(axis=None)
    assert_allclose(limits.iloc[-1], logarithmic[23].confint().loc["ec50"], rtol=1e-5)
    assert_allclose(logarithmic.params[18:], natural.params[18:], rtol=1e-4)


def test_study_coverage_matches_reparameterized_model():
    model, unconstrained = create_models()
    methods = {"natural": model, "unconstrained": unconstrained}
    methods |= {
        f"basic {k}": jr.Bootstrapped(m, 39, "residual", "basic") for k, m in methods.items()
    }
    study = jr.Study(generate, methods, {"sd": [0.3]}, truth=TRUTH | UNCONSTRAINED_TRUTH, level=0.5)
    coverage = study.run(30, seed=1).summary()["coverage"].to_numpy().reshape(2, 2, 2)
    assert_allclose(coverage[:, 0], coverage[:, 1])


def test_sampling_distribution_studentizes_on_transformed_scale():
    actual, expected = (
        jr.sampling_distribution(model, {"x": X}, truth, sd=0.3, reps=50, seed=1)
        for model, truth in zip(create_models(), (TRUTH, UNCONSTRAINED_TRUTH), strict=True)
    )
    assert_allclose(actual.statistics, expected.statistics, atol=1e-3)
    assert_allclose(actual.summary(0.5)["coverage"], expected.summary(0.5)["coverage"])


def test_store_without_transforms_keeps_natural_intervals(tmp_path):
    def generate_saturation(rng, sd):
        return {"x": X, "y": 5 * X / (2 + X) + rng.normal(0, sd, len(X))}

    def run_study(reps, transforms=None, store=None):
        model = jr.NLS(curves.michaelis_menten, start=(5, 2), transforms=transforms)
        study = jr.Study(generate_saturation, model, {"sd": [0.7]}, truth={"km": 2}, level=0.7)
        return study.run(reps, seed=1, store=store).summary()["coverage"].iloc[1]

    natural, logarithmic = run_study(200, {"km": None}), run_study(200)
    assert natural != logarithmic
    assert run_study(200, store=tmp_path / "new") == logarithmic
    assert jr.StudyResult.open(tmp_path / "new").summary()["coverage"].iloc[1] == logarithmic
    with pytest.raises(jr.InputError, match="another method"):
        run_study(200, {"km": None}, tmp_path / "new")
    run_study(50, store=tmp_path / "old")
    (path,) = tmp_path.glob("old/cells/*/manifest.json")
    manifest = json.loads(path.read_text())
    del manifest["transforms"]  # as release 0.2.0 wrote it
    path.write_text(json.dumps(manifest))
    assert run_study(200, store=tmp_path / "old") == natural
