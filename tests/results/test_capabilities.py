"""A result offers only the members that its model supports."""

import pickle
import warnings

import pytest

import jaxreg as jr
from jaxreg.results.capabilities import Capability, requires


class Result:
    _capabilities = Capability.COEFFICIENTS

    def __init__(self, reasons):
        self._missing_reasons = reasons

    @property
    @requires(Capability.COEFFICIENTS | Capability.LIKELIHOOD)
    def loglik(self):
        return 0.0

    @requires(Capability.COEFFICIENTS)
    def add(self, a, *, b):
        return a + b


def test_supported_member_receives_its_arguments():
    assert Result({}).add(1, b=2) == 3


@pytest.mark.parametrize(
    ("reasons", "expected"),
    [
        ({}, "this model does not support likelihood"),
        ({Capability.LINK: "no link", Capability.LIKELIHOOD: "it has none"}, "it has none"),
    ],
)
def test_unsupported_member_raises_both_error_types(reasons, expected):
    assert not hasattr(Result(reasons), "loglik")
    with pytest.raises(jr.InputError) as raised:
        _ = Result(reasons).loglik
    for error in (raised.value, pickle.loads(pickle.dumps(raised.value))):
        assert str(error) == f"loglik is not available, because {expected}."


def test_warnings_name_the_calling_file(table):
    fit = jr.OLS("y ~ I(age > 50 + 9 * x)").fit(table)
    with warnings.catch_warnings(record=True, action="always") as caught:
        fit.slopes("age")
    assert [warning.filename for warning in caught] == [__file__]
