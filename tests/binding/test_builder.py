"""A builder needs no family or link to build a data set and to validate it."""

import numpy as np
import pytest

import jaxreg as jr
from jaxreg.binding.builder import Weighting
from jaxreg.binding.means import FormulaMean
from jaxreg.binding.spec import NO_INITIAL_VALUES, InitialValues
from jaxreg.binding.validation import CompleteRows, check_rows
from jaxreg.data.formula import Formula
from jaxreg.data.table import Table
from jaxreg.modeling.model import Model

COLUMNS = {"x": [1.0, 2, 3, 4], "y": [2.0, 0, 1, 5], "w": [2.0, 0, 1, 1], "f": [1.0, 1, 3, 2]}


def bind_without_family(mean, initial_values=NO_INITIAL_VALUES):
    model = Model("No family", mean, weighting=Weighting("w", "f"))
    table, available = model.read(COLUMNS, {}, ())
    spec = model.bind(table, available, initial_values)
    return spec, table.columns, spec.builder.learn_state(spec.mean.constants, table.columns, np)


def test_masked_rows_and_rows_without_weight_have_zero_frequency():
    spec, columns, state = bind_without_family(FormulaMean(Formula("y ~ x")))
    dataset = spec.builder.build_dataset(columns, state, np, np.array([True, True, True, False]))
    assert dataset.frequencies.tolist() == [1, 0, 3, 0]
    assert dataset.weights.tolist() == COLUMNS["w"]


def test_a_response_without_a_family_must_be_finite():
    spec, columns, _ = bind_without_family(FormulaMean(Formula("log(y) ~ x")))
    with pytest.raises(jr.InputError, match=r"'log\(y\)' is -inf in row 1\. Drop"):
        check_rows(spec, CompleteRows(Table(columns)))


def test_a_mean_can_have_other_parameters_than_its_columns():
    class TwoPredictorMean(FormulaMean):
        def name_parameters(self, design):
            return tuple(f"{level}.{name}" for level in "ab" for name in design.names)

    mean = TwoPredictorMean(Formula("y ~ x"))
    initial_values = InitialValues.read({"b.x": 3}, mean)
    spec = bind_without_family(mean, initial_values)[0]
    assert spec.names == ("a.Intercept", "a.x", "b.Intercept", "b.x")
    assert spec.fit_options.size == 4
    assert initial_values.flatten(spec.mean, range(1)).tolist() == [[0, 0, 0, 3]]
