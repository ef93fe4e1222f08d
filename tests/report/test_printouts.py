"""Printouts as text, HTML, Markdown and LaTeX."""

import re
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from markdown_it import MarkdownIt

import jaxreg as jr

MARKUP_TEXTS = [
    "<script>alert(1)</script> &amp;",
    r"\input{a} 5% $x$ #1 & b_c ~~d~~ e^2",
    "a | b `c` *d* _e_ [f](g) ![h](i)",
    "1. one\n\n# two",
    "- item",
]


class ParsedHTML(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts = set(), []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)

    def handle_data(self, data):
        self.texts += [" ".join(data.split())] * bool(data.strip())


def parse_markdown(markdown):
    return ParsedHTML(MarkdownIt().enable(["table", "strikethrough"]).render(markdown))


@pytest.fixture(scope="module")
def fit(table):
    return jr.OLS("y ~ x + arm").fit(table)


@pytest.mark.parametrize("text", MARKUP_TEXTS)
def test_markup_in_user_text_is_escaped(fit, text):
    allowed = {"div", "p", "b", "strong", "br", "table", "thead", "tbody", "tr", "th", "td"}
    frame = pd.DataFrame({text: [text]}, [text])
    for summary, count in ((jr.printout(frame, text), 4), (jr.side_by_side({text: fit}), 2)):
        for parsed in (ParsedHTML(summary.to_html()), parse_markdown(summary.to_markdown())):
            assert parsed.tags <= allowed
            assert sum(item.startswith(" ".join(text.split())) for item in parsed.texts) == count


def test_latex_special_characters_are_escaped():
    frame = pd.DataFrame({"a_b & 5%": [-1.5]}, [r"[\input{x}] $#^~ χ--"])
    header, row = (
        line for line in jr.printout(frame).to_latex().split("\n") if line.endswith("\\")
    )
    assert header.strip() == r"& a\_b \& 5\% \\"
    assert re.split(" +& +", row) == [
        r"{}[\textbackslash{}input\{x\}] \$\#\textasciicircum{}$\sim$ $\chi$-{}-",
        r"$-$1.5 \\",
    ]


def test_side_by_side_aligns_the_parameters(table, fit):
    other = jr.OLS("y ~ hits + x").fit(table)
    summary = jr.side_by_side({"A": fit, "B": other}, digits=6, stars=True)
    rows = [
        [c.strip() for c in line.split("|")[1:-1]] for line in summary.to_markdown().split("\n")
    ]
    indices = {row[0]: position for position, row in enumerate(rows) if row}
    design = np.column_stack([np.ones(48), table["hits"], table["x"]])
    slopes, [rss] = np.linalg.lstsq(design, table["y"])[:2]
    errors = np.sqrt(np.diag(np.linalg.inv(design.T @ design)) * rss / 45)
    assert rows[indices["x"]][2] == f"{slopes[2]:#.6g}" + r"\*\*\*"
    assert rows[indices["x"] + 1][2] == f"({errors[2]:#.6g})"
    assert rows[indices["hits"]][1] == rows[indices[r"arm\[T.none\]"]][2] == ""
    assert rows[indices["Observations"]][1:] == ["48", "48"]
    assert summary.to_frame().loc["hits", ("B", "estimate")] == pytest.approx(slopes[1])


def test_results_show_their_numbers_in_every_form(table, fit):
    fits, boot = fit.model.fit_many(table, by="half"), fit.bootstrap(20, seed=1)
    for result, value in (
        (fit, fit.params["x"]),
        (fits, fits.params.loc["b", "x"]),
        (boot, boot.stderr["x"]),
        (fit.test("arm"), fit.test("arm").statistic),
    ):
        assert len(repr(result)) < 150
        latex = result.to_latex().replace("$-$", "-")
        for text in (result._repr_html_(), result.to_markdown(), latex):
            numbers = np.array(re.findall(r"-?\d+\.\d+", text), float)
            assert np.isclose(numbers, value, rtol=1e-3).any()


@pytest.mark.parametrize("call", [lambda: jr.side_by_side(), lambda: jr.printout([1, 2])])
def test_invalid_arguments_raise(call):
    with pytest.raises(jr.InputError, match="takes"):
        call()


def test_a_missing_extra_names_its_install_command(tmp_path):
    program = """
import sys
sys.modules.update(dict.fromkeys(["matplotlib", "pyarrow", "sklearn", "dask", "polars"]))
import jaxreg as jr
from jaxreg.report.canvas import import_pyplot
open_store = lambda: jr.StudyResult.open(sys.argv[1])
for use in (import_pyplot, open_store, lambda: __import__("jaxreg.sklearn")):
    try:
        use()
    except ImportError as error:
        print(error)
"""
    command, root = [sys.executable, "-c", program, tmp_path], Path(jr.__file__).parents[1]
    printed = subprocess.run(command, capture_output=True, text=True, cwd=root, check=True).stdout
    assert re.findall(r'pip install "\.\[(\w+)\]"', printed) == ["plot", "store", "sklearn"]
