"""The inverse error function without branches, so that kernels can vectorize it."""

import jax.numpy as jnp

from jaxreg.arrays.polynomials import evaluate_polynomial
from jaxreg.arrays.types import Array

# A near-minimax rational approximation of erfinv(x) / x in w = −log(1 − x²), from the highest power
# down. Its relative error is below 6e-17 for w in [0, 36.1], which covers every float64 below 1.
# fmt: off
_NUMERATOR = (
    3.580379880954651e-17, 1.520590722947402e-14, 1.1242096857195928e-12, 2.8069704224559875e-11,
    7.968273895865725e-10, 1.6362398501333598e-08, 2.7882777320702664e-07, 3.991325083556793e-06,
    4.722730184111266e-05, 0.0004554016104193263, 0.0035495437121012535, 0.0221151177556597,
    0.10592361358647993, 0.3674482252489609, 0.886226925452758,
)
_DENOMINATOR = (
    5.984622693552877e-19, 9.622834520254395e-16, 1.5859647868476463e-13, 6.1420263296876666e-12,
    1.4983745592741314e-10, 3.975550543057984e-09, 7.065316111857485e-08, 1.1180908132768144e-06,
    1.526054641039575e-05, 0.00014828487714105615, 0.0015411320867189503, 0.008192758323644479,
    0.0664813777348768, 0.15282153455800387, 1.0,
)
# fmt: on


def compute_erf_inverse(x: Array) -> Array:
    w = -jnp.log((1 - x) * (1 + x))
    # Separate even and odd powers halve the chain of dependent operations.
    numerator, denominator = (
        evaluate_polynomial(w * w, terms[::2]) + w * evaluate_polynomial(w * w, terms[1::2])
        for terms in (_NUMERATOR, _DENOMINATOR)
    )
    return x * jnp.where(jnp.abs(x) == 1, jnp.inf, numerator / denominator)
