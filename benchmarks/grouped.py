"""Mixed models, estimating equations and additive models against lme4, geepack and mgcv."""

import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

import jaxreg as jr
from benchmarks.harness import MIN_LOOP_SPEEDUP, Case, Estimates, Peer, Workload, get_estimates
from benchmarks.inference import RSession

DATA = Path(__file__).parents[2] / "shared" / "reference" / "r"
_TIGHT_REML = ", method = 'REML', control = list(epsilon = 1e-10, newton = list(conv.tol = 1e-9))"
_CHECKED_REPLICATES = 5  # replicates that are refitted in R


def _create_bootstrap_case(fit: jr.Fit, scheme: str, reps: int, peer: Peer) -> Case:
    def run() -> Estimates:
        result = fit.bootstrap(reps, scheme, seed=1, progress=False)
        return Estimates(result.params, np.tile(fit.stderr, (reps, 1)))

    return Case(run, [peer], reps)


def create_mixed_bootstrap_case(reps: int = 10_000) -> Case:
    table, formula = pd.read_csv(DATA / "sleepstudy.csv"), "Reaction ~ Days + (Days | Subject)"
    fit, r = jr.Mixed(formula).fit(table), RSession(table)
    r(f"m <- lme4::lmer({formula}, d); drawn <- simulate(m, 30, 1); 0")

    def refit_replicates() -> Estimates:
        bootstrap = fit.bootstrap(reps, "parametric", seed=1, progress=False)
        responses = (
            ",".join(map(repr, bootstrap.resample(rep)[1].tolist()))
            for rep in range(_CHECKED_REPLICATES)
        )
        return Estimates([r(f"lme4::fixef(lme4::refit(m, c({y})))") for y in responses])

    loop = "suppressWarnings(sapply(drawn, function(y) lme4::fixef(lme4::refit(m, y))))"
    return _create_bootstrap_case(
        fit, "parametric", reps, Peer("lme4::refit", lambda: r(loop), 30, check=refit_replicates)
    )


def create_gee_bootstrap_case(correlation: str, reps: int = 4_000) -> Case:
    table = pd.read_csv(DATA / "ohio.csv")
    model = jr.GEE(
        "resp ~ age + smoke", "binomial", groups="id", time="age", correlation=correlation
    )
    fit, r, count = model.fit(table), RSession(table), table["id"].nunique()
    r(
        "refit <- function(children) { e <- d[rep(4 * children, each = 4) + 1:4, ]; "
        "e$id <- rep(seq_along(children), each = 4); "
        "coef(geepack::geeglm(resp ~ age + smoke, binomial, e, id = id, "
        f"corstr = '{correlation}'))}}; 0"
    )

    def refit_replicates() -> Estimates:
        bootstrap = fit.bootstrap(reps, seed=1)
        resamples = (
            np.repeat(np.arange(count), bootstrap.weights(rep)[::4].astype(int))
            for rep in range(_CHECKED_REPLICATES)
        )
        return Estimates([r(f"refit(c({','.join(map(str, children))}))") for children in resamples])

    loop = f"replicate(10, refit(sample({count}, replace = TRUE) - 1))"
    return _create_bootstrap_case(
        fit, "cluster", reps, Peer("geeglm", lambda: r(loop), 10, check=refit_replicates)
    )


def create_large_mixed_case(groups: int, formula: str) -> Case:
    rng = np.random.default_rng(0)
    g = rng.permutation(np.repeat(np.arange(groups), rng.integers(2, 9, groups)))
    x, effects = rng.standard_normal(len(g)), rng.standard_normal((2, groups))[:, g]
    table = pd.DataFrame(
        {"g": g, "x": x, "y": effects[0] + x * (1 + effects[1] / 2) + rng.standard_normal(len(g))}
    )
    model, r = jr.Mixed(formula), RSession(table)

    def run() -> Estimates:
        fit = model.fit(table)
        return Estimates(fit.params, fit.stderr)

    call = (
        f"lme4::fixef(lme4::lmer({formula}, d, control = lme4::lmerControl(calc.derivs = FALSE)))"
    )
    return Case(run, [Peer("lmer", lambda: Estimates(r(call)))])


def create_gam_case(n: int, family: str, basis: str) -> Case:
    """The fitted means of the first rows must agree, in their standard errors."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.uniform(size=(n, 3)), columns=list("abc"))
    eta = np.sin(6 * table["a"]) + 2 * table["b"] ** 2 + np.exp(-30 * (table["c"] - 0.4) ** 2)
    table["y"] = (
        eta + rng.standard_normal(n) if family == "gaussian" else rng.poisson(np.exp(eta - 1))
    )
    formula = "y ~ " + " + ".join(f"s({name}, bs = '{basis}')" for name in "abc")
    model, r = jr.GAM(formula, family), RSession(table)

    def run() -> Estimates:
        fit = model.fit(table)
        return Estimates(fit.params, fit.stderr)

    def check() -> Estimates:
        band = model.fit(table).predict_interval(table[:20])
        return Estimates(band["fit"], (band["upper"] - band["lower"]) / 4)

    def fit_mgcv(function: str, options: str = "") -> Estimates:
        return Estimates(r(f"fitted(mgcv::{function}({formula}, {family}, d{options}))[1:20]"))

    exact = Peer("mgcv::gam", partial(fit_mgcv, "gam", _TIGHT_REML), is_single_threaded=False)
    approximate = Peer(
        "mgcv::bam", partial(fit_mgcv, "bam"), is_single_threaded=False, tolerance=0.1
    )
    return Case(run, [exact, approximate], check=check)


def _simulate_panel(
    count: int, groups: int, size: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    rng, g = np.random.default_rng(0), np.repeat(np.arange(groups), size)
    x = rng.uniform(size=len(g))
    noise = rng.standard_normal((count, groups))[:, g] + rng.standard_normal((count, len(g)))
    return g, x, np.sin(4 * x) + noise / 2


def create_panel_case(kind: str, count: int, groups: int, size: int) -> Case:
    """One data set through `fit`, or many through `fit_many`. The intercepts must agree."""
    model, call = {
        "Mixed": (jr.Mixed("y ~ x + (1 | g)"), "lme4::fixef(lme4::lmer(y ~ x + (1 | g), d))"),
        "GEE": (
            jr.GEE("y ~ x", groups="g", correlation="exchangeable"),
            "coef(geepack::geeglm(y ~ x, data = d, id = g, corstr = 'exchangeable'))",
        ),
        "GAM": (
            jr.GAM("y ~ s(x)"),
            "coef(mgcv::gam(y ~ s(x, bs = 'cr'), data = d, method = 'REML'))",
        ),
    }[kind]
    g, x, ys = _simulate_panel(count, groups, size)
    peer_count, shared = min(count, 10), {"x": x} if kind == "GAM" else {"x": x, "g": g}
    r = RSession(pd.DataFrame(ys[:peer_count].T).add_prefix("y").assign(x=x, g=g))
    loop = f"sapply(1:{peer_count}, function(j) {{d$y <- d[[j]]; {call}[1]}})"

    def run() -> Estimates:
        fits = model.fit_many(y=ys, **shared) if count > 1 else model.fit(y=ys[0], **shared)
        return Estimates(*(np.atleast_2d(item)[:, :1] for item in get_estimates(fits)))

    peer = Peer(
        f"R {call.split('::')[-1].partition('(')[0]}",
        lambda: Estimates(r(loop)[:, None]),
        peer_count,
    )
    return Case(run, [peer], count, repeat=5 if ys.size < 10_000 else 1)


WORKLOADS = [
    *(
        Workload(f"{kind}: {name}", floor, partial(create_panel_case, kind, *sizes))
        for kind in ("Mixed", "GEE", "GAM")
        for name, floor, sizes in (
            ("one fit, 200 rows", 1, (1, 40, 5)),
            ("many, 2,000 x 200", MIN_LOOP_SPEEDUP, (2000, 40, 5)),
        )
    ),
    Workload("GEE: 20,000 groups", 1, partial(create_panel_case, "GEE", 1, 20_000, 5)),
    Workload("Mixed: bootstrap of sleepstudy", 20, create_mixed_bootstrap_case, 100),
    Workload(
        "Mixed: 100,000 groups, intercepts",
        2,
        partial(create_large_mixed_case, 100_000, "y ~ x + (1 | g)"),
    ),
    Workload(
        "Mixed: 100,000 groups, slopes",
        2,
        partial(create_large_mixed_case, 100_000, "y ~ x + (x | g)"),
    ),
    Workload(
        "GEE: bootstrap of ohio, exchangeable",
        20,
        partial(create_gee_bootstrap_case, "exchangeable"),
        100,
    ),
    Workload("GEE: bootstrap of ohio, AR(1)", 20, partial(create_gee_bootstrap_case, "ar1")),
    Workload(
        "GAM: three smooths, 100,000 rows",
        1,
        partial(create_gam_case, 100_000, "gaussian", "cr"),
        2,
    ),
    Workload("GAM: Poisson, 100,000 rows", 1, partial(create_gam_case, 100_000, "poisson", "ps")),
] * bool(shutil.which("Rscript") and DATA.is_dir())
