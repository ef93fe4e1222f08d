"""The number of digits that printouts show."""

import re

import numpy as np
import pytest

import jaxreg as jr


@pytest.mark.parametrize("offset", [1350.14, -0.00123456, 1.7e12])
def test_printouts_resolve_the_standard_error(table, offset):
    table = table.assign(y=offset * (1 + 1e-6 * table["y"]))
    model = jr.OLS("y ~ x")
    fit, fits = model.fit(table), model.fit_many(table, by="a")
    boot, boots = fit.bootstrap(99, seed=1), fits.bootstrap(99, seed=1)
    estimate, predictions = fit.params.iloc[:1], fit.predict_interval(table.head(2))
    for printout, expected in (
        (boot, [*estimate, *boot.confint().iloc[0]]),
        (boots, boots.confint().iloc[0]),
        (fits, fits.params["Intercept"]),
        (fit.jackknife(), estimate),
        (jr.side_by_side(fit), estimate),
        (jr.printout(fit.confint()), fit.confint().iloc[0]),
        (jr.printout(fit.t_test(alternative="less")), estimate),
        (jr.printout(predictions), predictions.iloc[0]),
        (jr.printout(profile := fit.profile(points=5)), profile["value"][:5]),
    ):
        for text in (printout.to_markdown(), printout.to_latex(), printout._repr_html_()):
            cells = re.findall(r"-?\d+\.?\d*(?:e[-+]\d+)?", text.replace("$-$", "-"))
            errors = np.subtract.outer(list(expected), np.array(cells, float))
            assert np.abs(errors).min(axis=1).max() < 0.1 * fit.stderr.iloc[0], text


def test_exact_fit_prints_no_rounding_error():
    fit = jr.OLS("y ~ x").fit(x=np.arange(9) / 7, y=0.3 + np.arange(9) / 3)
    assert "2.333 " in jr.side_by_side(fit).to_markdown()
