"""Whole analyses, each written for jaxreg and for a peer. `first_call` times them.

Each side takes its imported library, and returns some estimates on which both must agree. Peers
get start values, and jaxreg gets none.
"""

from collections.abc import Callable
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

RNG = np.random.default_rng(2718)
SUBSTRATE = np.repeat([0.5, 1, 2, 4, 8, 16, 32, 64], 3)
VELOCITY = 12 * SUBSTRATE / (5 + SUBSTRATE) + RNG.normal(0, 0.4, 24)
HOURS = np.linspace(0, 24, 17)
DOSES = np.repeat(0.002 * 4.0 ** np.arange(8), 2)
POWER_GRID = {"n": [40, 80, 160], "effect": [0.0, 0.25]}
TRIAL_GRID = {"sites": [10, 16, 30], "patients": [8, 25]}


def evaluate_gompertz(x: Any, top: Any, mid: Any, slope: Any) -> Any:
    return top * np.exp(-np.exp(-slope * (x - mid)))


def evaluate_hill(x: Any, bottom: Any, top: Any, ec50: Any, slope: Any) -> Any:
    return bottom + (top - bottom) / (1 + (ec50 / x) ** slope)


def simulate_screen() -> pd.DataFrame:
    tops = np.where(RNG.permutation(400) < 133, 0, RNG.uniform(40, 110, 400))
    potencies, slopes = RNG.lognormal(-1.5, 1.2, 400), RNG.uniform(0.6, 2.5, 400)
    means = evaluate_hill(DOSES[:, None], 2, 2 + tops, potencies, slopes).T
    columns = {"compound": np.repeat(np.arange(400), 16), "dose": np.tile(DOSES, 400)}
    return pd.DataFrame(columns | {"response": RNG.normal(means, 6).ravel()})


def simulate_cohort() -> pd.DataFrame:
    age, dose, site = RNG.uniform(2, 8, 600), RNG.gamma(4, 0.5, 600), RNG.integers(0, 40, 600)
    sex, lifetime = RNG.choice(["female", "male"], 600), np.exp(0.3 * dose) * RNG.weibull(1.5, 600)
    risk = np.sin(age) + 0.5 * dose - 1 + 0.4 * (sex == "male")
    score = RNG.normal(0, 1, 40)[site] + RNG.normal(1, 0.5, 40)[site] * dose + RNG.normal(size=600)
    columns = {"age": age, "dose": dose, "site": site, "sex": sex, "score": score}
    columns |= {"sick": 1 * (RNG.logistic(size=600) < risk)}
    return pd.DataFrame(columns | {"time": np.minimum(lifetime, 3), "event": 1 * (lifetime < 3)})


GROWTH = evaluate_gompertz(HOURS, *RNG.uniform([1, 6, 0.3], [2, 12, 0.6], (384, 3)).T[..., None])
GROWTH += RNG.normal(0, 0.03, GROWTH.shape)
SCREEN, COHORT = simulate_screen(), simulate_cohort()
DECAY = 0.5 + 4 * np.exp(-0.2 * np.repeat(HOURS, 4)) + 0.1 * RNG.standard_t(2, 68)


def fit_curve(jr: Any) -> Any:
    fit = jr.NLS(lambda x, vmax, km: vmax * x / (km + x)).fit(x=SUBSTRATE, y=VELOCITY)
    print(fit.summary(), fit.bootstrap(1999, "residual", seed=1).confint())
    return fit.params


def fit_curve_with_peer(optimize: Any) -> Any:
    def saturate(x: Any, vmax: Any, km: Any) -> Any:
        return vmax * x / (km + x)

    params = optimize.curve_fit(saturate, SUBSTRATE, VELOCITY, [10, 3])[0]
    fitted = saturate(SUBSTRATE, *params)
    responses = fitted + RNG.choice(VELOCITY - fitted, (1999, 24))
    print(np.std([optimize.curve_fit(saturate, SUBSTRATE, y, params)[0] for y in responses], 0))
    return params


def fit_plate(jr: Any) -> Any:
    fits = jr.NLS(jr.curves.gompertz).fit_many(x=HOURS, y=GROWTH)
    print(fits.to_frame())
    return fits.params["top"]


def fit_plate_with_peer(optimize: Any) -> Any:
    return [optimize.curve_fit(evaluate_gompertz, HOURS, y, [1, 10, 0.5])[0][0] for y in GROWTH]


def fit_screen(jr: Any) -> Any:
    fits = jr.NLS(jr.curves.hill, x="dose", y="response").fit_many(SCREEN, by="compound")
    print(fits.to_frame())
    return []  # from one start, the peer misses the optimum of many flat curves


def fit_screen_with_peer(optimize: Any) -> Any:
    def compute_residuals(params: Any, y: Any) -> Any:
        return evaluate_hill(DOSES, *params) - y

    for y in SCREEN["response"].to_numpy().reshape(400, -1):
        optimize.leastsq(compute_residuals, [y.min(), y.max(), 0.3, 1], (y,), full_output=True)
    return []


def fit_robust_curve(jr: Any) -> Any:
    fit = jr.NLS(jr.curves.asymptotic, loss="soft_l1").fit(x=np.repeat(HOURS, 4), y=DECAY)
    print(fit.summary(), fit.bootstrap(499, seed=1).confint())
    return fit.params


def fit_robust_curve_with_peer(optimize: Any) -> Any:
    def compute_residuals(params: Any, x: Any, y: Any) -> Any:
        return params[0] + (params[1] - params[0]) * np.exp(-params[2] * x) - y

    def fit_rows(rows: Any, start: Any) -> Any:
        data = (HOURS[rows // 4], DECAY[rows])
        options = {"loss": "soft_l1", "f_scale": 0.15}
        return optimize.least_squares(compute_residuals, start, args=data, **options).x

    params = fit_rows(np.arange(68), [1, 4, 0.3])
    print(np.std([fit_rows(rows, params) for rows in RNG.integers(0, 68, (499, 68))], 0))
    return params


def fit_glm(jr: Any) -> Any:
    fit = jr.GLM("sick ~ sex + age + dose", "binomial").fit(COHORT)
    print(fit.summary(), fit.influence())
    return fit.params


def fit_glm_with_peer(sm: Any) -> Any:
    fit = sm.formula.glm("sick ~ sex + age + dose", COHORT, family=sm.families.Binomial()).fit()
    print(fit.summary(), fit.get_influence().summary_frame())
    return fit.params


def bootstrap_glm(jr: Any) -> Any:
    fit = jr.GLM("sick ~ sex + age + dose", "binomial").fit(COHORT)
    print(fit.bootstrap(1999, seed=1).confint())
    return fit.params


def bootstrap_glm_with_peer(sm: Any) -> Any:
    model = sm.formula.logit("sick ~ sex + age + dose", COHORT)
    params, resamples = model.fit(disp=0).params, RNG.integers(0, 600, (1999, 600))
    refits = [sm.Logit(model.endog[i], model.exog[i]).fit(params, disp=0) for i in resamples]
    print(np.std([refit.params for refit in refits], 0))
    return params


def fit_mixed(jr: Any) -> Any:
    fit = jr.Mixed("score ~ sex + dose + (dose | site)").fit(COHORT)
    print(fit.summary())
    return fit.params


def fit_mixed_with_peer(sm: Any) -> Any:
    fit = sm.formula.mixedlm("score ~ sex + dose", COHORT, "~dose", groups="site").fit()
    print(fit.summary())
    return fit.fe_params


def fit_gam(jr: Any) -> Any:
    fit = jr.GAM("sick ~ sex + s(age) + s(dose)", family="binomial").fit(COHORT)
    print(fit.summary(), fit.predict(COHORT.head()))
    return []


def fit_lifetimes(jr: Any) -> Any:
    import jax.numpy as jnp

    def log_density(time: Any, event: Any, dose: Any, a: Any, b: Any, shape: Any) -> Any:
        log_hazard = shape * (jnp.log(time) - a - b * dose)
        return event * (jnp.log(shape / time) + log_hazard) - jnp.exp(log_hazard)

    fit = jr.MLE(log_density, y=["time", "event"], x="dose", start=[0, 0, 1]).fit(COHORT)
    print(fit.summary(), fit.confint(method="profile"))
    return []


def run_power_study(jr: Any) -> Any:
    import jax

    def generate(key: Any, n: int, effect: float) -> dict[str, Any]:
        x = jax.random.normal(key, (n,))
        return {
            "x": x,
            "y": jr.random.poisson(jax.random.fold_in(key, 1), jax.numpy.exp(effect * x)),
        }

    print(jr.Study(generate, jr.GLM("y ~ x", "poisson"), POWER_GRID).run(1000, seed=1).summary())
    return []


def run_power_study_with_peer(sm: Any) -> Any:
    for n, effect in product(*POWER_GRID.values()):
        designs = [sm.add_constant(x) for x in RNG.normal(size=(1000, n))]
        fits = [sm.Poisson(RNG.poisson(np.exp(effect * x[:, 1])), x).fit(disp=0) for x in designs]
        print(np.mean([fit.pvalues[1] < 0.05 for fit in fits]))
    return []


def run_trial_study(jr: Any) -> Any:
    import jax

    def generate(key: Any, sites: int, patients: int) -> dict[str, Any]:
        site = jax.numpy.repeat(jax.numpy.arange(sites), patients)
        noise = jax.random.normal(key, (sites + len(site),))
        return {"site": site, "arm": site % 2, "y": 0.4 * noise[site] + noise[sites:]}

    methods = {
        "gee": jr.GEE("y ~ arm", groups="site", correlation="exchangeable"),
        "ols": jr.OLS("y ~ arm", cluster="site"),
    }
    print(jr.Study(generate, methods, TRIAL_GRID).run(200, seed=1).summary())
    return []


def run_trial_study_with_peer(sm: Any) -> Any:
    for sites, patients in product(*TRIAL_GRID.values()):
        site = np.repeat(np.arange(sites), patients)
        design, errors = sm.add_constant(site % 2), []
        for noise in RNG.normal(size=(200, sites + len(site))):
            y, clustered = 0.4 * noise[site] + noise[sites:], {"groups": site}
            gee = sm.GEE(y, design, site, cov_struct=sm.cov_struct.Exchangeable()).fit()
            errors.append([gee.bse, sm.OLS(y, design).fit("pinv", "cluster", clustered).bse])
        print(np.mean(errors, 0))
    return []


class Analysis(NamedTuple):
    title: str
    run: Callable[[Any], Any]
    peer_module: str | None = None
    run_peer: Callable[[Any], Any] | None = None


_SCIPY, _STATSMODELS = "scipy.optimize", "statsmodels.api"
ANALYSES = {
    "curve": Analysis("A curve and 1,999 resamples", fit_curve, _SCIPY, fit_curve_with_peer),
    "plate": Analysis("384 growth curves", fit_plate, _SCIPY, fit_plate_with_peer),
    "screen": Analysis("400 compounds, a third flat", fit_screen, _SCIPY, fit_screen_with_peer),
    "robust": Analysis(
        "A robust curve and 499 resamples", fit_robust_curve, _SCIPY, fit_robust_curve_with_peer
    ),
    "glm": Analysis("A logistic GLM with influence", fit_glm, _STATSMODELS, fit_glm_with_peer),
    "bootstrap": Analysis(
        "A logistic GLM and 1,999 resamples", bootstrap_glm, _STATSMODELS, bootstrap_glm_with_peer
    ),
    "mixed": Analysis("A mixed model with slopes", fit_mixed, _STATSMODELS, fit_mixed_with_peer),
    "gam": Analysis("A logistic GAM with two smooths", fit_gam),
    "lifetimes": Analysis("A Weibull model with profile intervals", fit_lifetimes),
    "power": Analysis(
        "A Poisson power study, 6,000 fits",
        run_power_study,
        _STATSMODELS,
        run_power_study_with_peer,
    ),
    "trial": Analysis(
        "A GEE and OLS study on six shapes",
        run_trial_study,
        _STATSMODELS,
        run_trial_study_with_peer,
    ),
}
