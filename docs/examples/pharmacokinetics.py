"""Fit and bootstrap a drug's kinetics, an ODE that diffrax solves (`pip install diffrax`).

An oral dose has first-order absorption, and is eliminated by an enzyme that saturates.
The concentrations are simulated with SciPy's solver.
"""

import diffrax
import jax.numpy as jnp
import numpy as np
from scipy.integrate import solve_ivp

import jaxreg as jr

DOSE = 20.0  # mg per litre of the volume of distribution
HOURS = np.array([0.25, 0.5, 1, 1.5, 2, 3, 4, 6, 8, 10, 12, 16])
TRUTH = {"absorption": 1.2, "vmax": 2.5, "km": 4.0}


def flow(time, amounts, params):
    (gut, blood), (absorption, vmax, km) = amounts, params
    return jnp.array([-absorption * gut, absorption * gut - vmax * blood / (km + blood)])


def concentration(hours, absorption, vmax, km):
    solution = diffrax.diffeqsolve(
        diffrax.ODETerm(flow),
        diffrax.Tsit5(),
        t0=0,
        t1=hours[-1],
        dt0=0.1,
        y0=jnp.array([DOSE, 0.0]),
        args=(absorption, vmax, km),
        saveat=diffrax.SaveAt(ts=hours),
        stepsize_controller=diffrax.PIDController(rtol=1e-9, atol=1e-9),
    )
    return solution.ys[:, 1]


def solve_with_scipy(hours, absorption, vmax, km):
    def compute_rates(time, amounts):
        absorbed = absorption * amounts[0]
        return [-absorbed, absorbed - vmax * amounts[1] / (km + amounts[1])]

    tolerances = {"rtol": 1e-12, "atol": 1e-12}
    return solve_ivp(compute_rates, (0, hours[-1]), [DOSE, 0], "DOP853", hours, **tolerances).y[1]


def main(reps=999):
    measured = solve_with_scipy(HOURS, **TRUTH) + np.random.default_rng(1).normal(
        0, 0.2, len(HOURS)
    )
    model = jr.NLS(concentration, y="measured", start={"absorption": 1, "vmax": 2, "km": 2})
    fit = model.fit(hours=HOURS, measured=measured)
    print(fit.summary(), end="\n\n")

    boot = fit.bootstrap(reps, "residual", seed=1)
    half_life = boot.apply(lambda vmax, km: {"half-life at low levels": jnp.log(2) * km / vmax})
    print(half_life.summary())
    return measured, fit, boot


if __name__ == "__main__":
    main()
