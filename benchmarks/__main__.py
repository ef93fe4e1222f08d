"""Time jaxreg against its peers, after checking that their results agree."""

import sys
from functools import partial

from benchmarks import (
    curves,
    estimators,
    fixed_effects,
    generalized_mixed,
    grouped,
    inference,
    interfaces,
    likelihood,
    linear,
    local,
    numpy_functions,
    ordinal,
    resampling,
    survival,
)
from benchmarks.harness import Workload
from benchmarks.report import run_benchmarks

_UNTUNED_CURVES = ("Weibull", "Lorentzian")
_FAMILIES = {"logistic": "binomial", "Poisson": "poisson", "gamma": "gamma"}  # tuned on the first

_create_curves = partial(curves.create_batch_case, count=32_768, n=48)
_create_flat_curves = partial(curves.create_flat_case, curves.LOGISTIC, n=48)
_create_bootstrap = partial(resampling.create_bootstrap_case, scheme="pairs")
_create_own_designs = partial(
    interfaces.create_batch_case, count=2000, n=500, width=19, layout="stacked"
)

WORKLOADS = [
    *(
        Workload(
            f"Curves: {name}, 32,768 x 48", 150, partial(_create_curves, curves.CURVES[name]), 200
        )
        for name in ("logistic", "two decays", *_UNTUNED_CURVES)
    ),
    Workload(
        "Curves: ragged groups",
        50,
        partial(curves.create_ragged_case, curves.LOGISTIC, 32_768, 48),
        100,
    ),
    Workload(
        "Curves: a tenth missing",
        50,
        partial(curves.create_missing_case, curves.LOGISTIC, 32_768, 48),
        100,
    ),
    *(
        Workload(
            f"Curves: no start values, {name}",
            50,
            partial(_create_curves, curves.CURVES[name], has_start=False),
            100,
        )
        for name in ("logistic", *_UNTUNED_CURVES)
    ),
    Workload("Curves: 1% flat", 50, partial(_create_flat_curves, count=32_768, period=100), 100),
    Workload("Curves: a third flat", 2, partial(_create_flat_curves, count=1536, period=3), 10),
    *(
        Workload(
            f"Bootstrap: {name}, 1,000 x 10", 80, partial(_create_bootstrap, family, 1000, 10), 100
        )
        for name, family in _FAMILIES.items()
    ),
    Workload(
        "Study: OLS with HC3, n = 100", 100, partial(linear.create_study_case, 100, 100_000), 150
    ),
    *(
        Workload(f"Own designs: {name}, 500 x 20", 15, partial(_create_own_designs, family), 30)
        for name, family in _FAMILIES.items()
    ),
    *(
        Workload(
            f"Tall GLM: {name}, 1,000,000 x 30",
            1.5,
            partial(linear.create_single_case, family, 10**6, 30),
            3,
        )
        for name, family in _FAMILIES.items()
    ),
    Workload(
        "Tall GLM: logistic, 20,000 x 200",
        1.5,
        partial(linear.create_single_case, "binomial", 20_000, 199),
        3,
    ),
    *(
        Workload(
            f"Tall curve: {name}, 1,300,000",
            7,
            partial(curves.create_single_case, curves.CURVES[name], 1_300_000),
            10,
        )
        for name in ("Gompertz", *_UNTUNED_CURVES)
    ),
    Workload(
        "One small fit: curve", 0.8, partial(curves.create_single_case, curves.LOGISTIC, 48), 1.2
    ),
    Workload(
        "One small fit: OLS on arrays",
        0.8,
        partial(linear.create_single_case, "gaussian", 20, 1),
        1.2,
    ),
    Workload("One small fit: OLS formula", 0.5, partial(linear.create_formula_case, "gaussian"), 2),
    Workload("One small fit: GLM formula", 0.5, partial(linear.create_formula_case, "binomial"), 2),
    Workload("Cold script", 0.5, linear.create_cold_start_case, 1),
    *grouped.WORKLOADS,
    *generalized_mixed.WORKLOADS,
    *survival.WORKLOADS,
    *ordinal.WORKLOADS,
    *fixed_effects.WORKLOADS,
    *interfaces.WORKLOADS,
    *resampling.WORKLOADS,
    *estimators.WORKLOADS,
    *inference.WORKLOADS,
    *likelihood.WORKLOADS,
    *local.WORKLOADS,
    *numpy_functions.WORKLOADS,
]

if __name__ == "__main__":
    sys.exit(run_benchmarks(WORKLOADS, __doc__, has_analyses=True))
