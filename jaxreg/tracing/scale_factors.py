"""Finding the parameters and the sums that act as scales in a traced log-density.

JAX's normal density takes the logarithm of the squared scale, so it accepts a negative one. Its
distribution function then swaps the tails, and a censored model has a false optimum there, often
with the higher likelihood.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import jax.numpy as jnp

from jaxreg.tracing.fast_functions import bind_fast_functions
from jaxreg.tracing.functions import TracedFunction
from jaxreg.tracing.jaxprs import JIT, Equation, evaluate

# A value as a product of factors, with their exponents. A factor is the name of a parameter, or the
# jaxpr variable that holds a sum.
type _Powers = dict[Any, int]
_FACTOR_PRESERVING = "broadcast_in_dim convert_element_type copy neg reshape squeeze".split()


class _Factors(NamedTuple):
    scales: set[Any]  # even factors under a logarithm that are no odd factor of a term of a sum
    divisors: set[Any]  # odd divisors of an operand, whose sign therefore matters


def find_scale_inputs(traced: TracedFunction, shapes: Sequence[tuple[str, tuple]]) -> set[str]:
    """Return the names of the scales among the trailing arguments, which `shapes` describes."""
    params = [{name: 1} if math.prod(shape) == 1 else {} for name, shape in shapes]
    scales = _classify_factors(traced, params).scales
    return {factor for factor in scales if isinstance(factor, str)}


@dataclass(frozen=True)
class ScaleGuard:
    """A rule for `traced`, under which a scale such as `s0 + s1 * x` is NaN unless positive."""

    traced: TracedFunction

    @cached_property
    def _guarded_sums(self) -> set[Any]:
        return set.intersection(*_classify_factors(self.traced, []))

    def __call__(self, equation: Equation, inputs: list[Any]) -> Sequence[Any]:
        outputs = bind_fast_functions(equation, inputs)
        if self._guarded_sums.isdisjoint(equation.outvars):
            return outputs
        return [outputs[0] * jnp.where(outputs[0] > 0, 1, jnp.nan)]


def _classify_factors(traced: TracedFunction, params: list[_Powers]) -> _Factors:
    squared, signed, divisors = set(), set(), set()

    def propagate(equation: Equation, inputs: list[_Powers]) -> list[_Powers]:
        name = equation.primitive.name
        if name in _FACTOR_PRESERVING:
            return inputs[:1]
        exponents: dict[str, tuple] = {"mul": (1, 1), "div": (1, -1), "square": (2,), "abs": (2,)}
        exponents["integer_pow"] = (equation.params.get("y"),)
        product: Counter[Any] = Counter({equation.outvars[0]: 1} if name in ("add", "sub") else {})
        for powers, exponent in zip(inputs, exponents.get(name, ()), strict=False):
            product.update({factor: power * exponent for factor, power in powers.items()})
        for factor, power in (item for powers in inputs for item in powers.items()):
            if name == "log" and power and power % 2 == 0:
                squared.add(factor)
            elif name in ("add", "sub") and power > 0 and power % 2:  # such as an amplitude
                signed.add(factor)
            elif name not in exponents and power < 0 and power % 2:
                divisors.add(factor)
        return [dict(product)] * len(equation.outvars)

    data: list[_Powers] = [{}] * (len(traced.input_types) - len(params))
    evaluate(traced.jaxpr, data + params, propagate, lambda _: {}, JIT)
    return _Factors(squared - signed, divisors)
