"""Each model has the digests that release 0.2.0 stored for it, so its studies resume.

`format_1_digests.json` holds the manifests' digests from running this study in that release.
"""

import json
from pathlib import Path

import pytest

import jaxreg as jr
from tests.model_catalog import MODELS, generate_table

EXPECTED = json.loads(Path(__file__).with_name("format_1_digests.json").read_text())


@pytest.mark.slow
@pytest.mark.parametrize("name", EXPECTED)
def test_digests_are_those_of_format_1(name, tmp_path):
    jr.Study(generate_table, MODELS[name]).run(1, seed=3, store=tmp_path)
    [manifest_path] = tmp_path.glob("cells/*/manifest.json")
    digests = json.loads(manifest_path.read_text())["estimator"]["digests"]
    assert "settings" in digests
    for key in digests.keys() & EXPECTED[name].keys():  # the others name a version of JAX
        assert digests[key] == EXPECTED[name][key], key
