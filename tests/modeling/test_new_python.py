"""Users' code with deferred annotations, lazy imports and frozen dicts."""

import builtins
import os
import pickle
import sys

import numpy as np
import pytest

import jaxreg as jr
from jaxreg.runtime.pickling import dumps
from jaxreg.tracing.fingerprints import compute_code_digest

X = np.linspace(0, 3, 30)
Y = 2 * X + np.sin(9 * X)
ANNOTATED = """
def line(x: Unknown, slope: Unknown = 1.0) -> Unknown:
    return slope * x

def generate(rng: Unknown, n: Unknown):
    return {"x": rng.normal(size=n), "y": rng.normal(size=n)}

def count(y: Unknown) -> Unknown:
    return {"n": 1.0 * len(y)}
"""
needs_3_15 = pytest.mark.skipif(sys.version_info < (3, 15), reason="new in Python 3.15")


def run_script(source):
    names = {"__name__": "__main__"}
    exec(source, names)
    return names


def test_annotations_are_never_evaluated():
    names = run_script(ANNOTATED)
    model = pickle.loads(pickle.dumps(jr.NLS(names["line"], start=[1])))
    assert model.fit(x=X, y=Y).params["slope"] == pytest.approx(X @ Y / (X @ X))
    assert jr.curve_fit(names["line"], X, Y)[0] == pytest.approx([X @ Y / (X @ X)])
    study = jr.Study(names["generate"], names["count"], grid={"n": [7]})
    assert study.run(2, seed=1).replicates()["estimate"].tolist() == [7, 7]


@needs_3_15
def test_a_lazy_import_is_pickled_and_digested_as_what_it_names():
    source = "from statistics import {} as middle\ndef centre(y):\n    return middle(y)"
    lazy, eager = (
        run_script(prefix + source.format("median"))["centre"] for prefix in ("lazy ", "")
    )
    other = run_script("lazy " + source.format("mean"))["centre"]
    assert pickle.loads(dumps(other))([1, 2, 6]) == 3
    assert compute_code_digest(lazy) == compute_code_digest(eager) != compute_code_digest(other)


@needs_3_15
def test_a_digest_covers_the_values_of_a_frozen_dict():
    def compute_digest(scale):
        options = builtins.frozendict(scale=scale)
        return compute_code_digest(lambda y: y * options["scale"])

    assert compute_digest(1) == compute_digest(1) != compute_digest(2)


def test_a_digest_ignores_unrelated_environment_variables(monkeypatch):
    def read_scale(environ=os.environ):
        return environ.get("SCALE")

    before = compute_code_digest(read_scale)
    monkeypatch.setenv("UNRELATED", "1")
    assert compute_code_digest(read_scale) == before
