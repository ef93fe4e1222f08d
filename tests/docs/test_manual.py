"""The manual's code runs without a warning from a fit, and prints what the manual shows."""

import ast
import re
import runpy
from pathlib import Path
from types import SimpleNamespace

import matplotlib.pyplot as plt
import pytest

import jaxreg as jr

DOCS = Path(__file__).resolve().parents[2] / "docs"
NUMBER = re.compile(r"-?\d+\.?\d*(?:e[-+]?\d+)?")
manual = SimpleNamespace(**runpy.run_path(str(DOCS / "refresh.py")))


def assert_same_output(actual, expected):
    """The last printed digit may depend on the tier."""
    assert NUMBER.sub("0", actual).split() == NUMBER.sub("0", expected).split()
    actual, expected = ([*map(float, NUMBER.findall(text))] for text in (actual, expected))
    assert actual == pytest.approx(expected, rel=2e-3)


def find_excerpts(page):
    return re.findall(r"^```py\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    plt.close("all")


@pytest.mark.parametrize(
    "page", [*filter(manual.find_examples, manual.PAGES)], ids=lambda page: page.stem
)
def test_page_runs_and_prints_its_output(page):
    namespace = manual.create_namespace(page)
    for example in manual.find_examples(page):
        output = manual.run_example(page, example, namespace)
        if example["output"] is not None:
            assert_same_output(output, example["output"])
        if example["image"]:
            assert plt.get_fignums()


def test_translation_table_runs():
    page = DOCS / "translation.md"
    namespace = manual.create_namespace(page)
    rows = [line for line in page.read_text(encoding="utf-8").splitlines() if line[:1] == "|"]
    for row in rows[2:]:
        call = re.search(r"`(.*?)`", re.split(r"(?<!\\)\|", row)[-2])[1]
        exec(call.replace(r"\|", "|"), namespace)


def test_excerpts_parse_and_match_their_script():
    for page in manual.PAGES:
        for source in find_excerpts(page):
            ast.parse(source)
    [excerpt] = find_excerpts(DOCS / "jax-code.md")
    assert excerpt.strip() in (DOCS / "examples" / "pharmacokinetics.py").read_text()


def test_reference_lists_every_public_name():
    text = (DOCS / "reference.md").read_text(encoding="utf-8")
    assert set(re.findall(r"^::: jaxreg\.(\w+)$", text, re.MULTILINE)) >= set(jr.__all__)


def test_named_files_exist():
    root = DOCS.parent
    paths = {
        path
        for page in manual.PAGES
        for path in re.findall(r"(?<=[` ])\w+/[\w/]+\.py(?=`)", page.read_text(encoding="utf-8"))
    }
    assert "solvers/newton.py" in paths
    assert [p for p in paths if not ((root / p).exists() or (root / "jaxreg" / p).exists())] == []


def test_architecture_page_names_existing_code():
    source = "".join(path.read_text("utf-8") for path in (DOCS.parent / "jaxreg").rglob("*.py"))
    text = (DOCS / "architecture.md").read_text(encoding="utf-8").split("## Checks")[0]
    spans = re.findall(r"`@?([\w.]+)[`(]", text)
    names = {name for span in spans for name in span.split(".")} - {"pyproject", "toml", "DEBUG"}
    assert names - set(re.findall(r"\w+", source)) == set()
