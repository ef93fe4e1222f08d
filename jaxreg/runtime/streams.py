"""Random streams in which replicate i depends only on a seed, a label and i."""

import hashlib
import numbers
import secrets
from typing import Any

import jax
import numpy as np

from jaxreg.arrays.types import Array, Scalar
from jaxreg.errors import InputError
from jaxreg.tracing.staging import traced

STREAM_VERSION = 1  # increment it if the draws for a seed change; stores check it


def choose_seed(seed: Any) -> int:
    if seed is None:
        return secrets.randbits(63)
    if not isinstance(seed, numbers.Integral) or isinstance(seed, bool):
        raise InputError(f"seed must be a whole number or None, not {seed!r}.")
    return int(seed)


def check_reps(reps: Any) -> int:
    is_integer = isinstance(reps, numbers.Real) and not isinstance(reps, bool) and reps % 1 == 0
    if not (is_integer and 1 <= reps < 2**32):
        raise InputError(f"reps must be a whole number from 1 to {2**32 - 1:,}, not {reps!r}.")
    return int(reps)


def create_stream(seed: int, label: str = "") -> np.ndarray:
    """Return the two words of the Threefry key for `seed` and `label`, computed in NumPy."""
    digest = hashlib.sha256(f"{seed}:{label}".encode()).digest()
    return np.frombuffer(digest[:8], "<u4").astype(np.uint32)


@traced
def derive_replicate_key(words: Array, replicate: Scalar) -> Array:
    return jax.random.fold_in(jax.random.wrap_key_data(words, impl="threefry2x32"), replicate)
