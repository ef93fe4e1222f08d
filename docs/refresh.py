"""Run the manual's code, and rewrite the printouts and plots shown under it.

A `text` block right after a `python` block holds its output, and an image after that its figure.
"""

import contextlib
import io
import re
import tempfile
from pathlib import Path

import matplotlib
import matplotlib.pyplot as plt

matplotlib.use("Agg")
DOCS = Path(__file__).resolve().parent
PAGES = [DOCS.parent / "README.md", *sorted(DOCS.glob("*.md"))]
EXAMPLE = re.compile(
    r"^```python\n(?P<code>.*?)^```\n"
    r"(?:\n```text\n(?P<output>.*?)^```\n)?"
    r"(?:\n!\[[^\n]*\]\((?P<image>images/[\w.]+)\))?",
    re.MULTILINE | re.DOTALL,
)


def find_examples(page: Path) -> list[re.Match[str]]:
    return list(EXAMPLE.finditer(page.read_text(encoding="utf-8")))


def run_example(page: Path, example: re.Match[str], namespace: dict) -> str:
    """Return what the code prints. A traceback gives the page's line numbers."""
    padding = "\n" * example.string.count("\n", 0, example.start("code"))
    plt.close("all")
    with contextlib.redirect_stdout(io.StringIO()) as output:
        exec(compile(padding + example["code"], str(page), "exec"), namespace)
    return re.sub(r" +\n", "\n", output.getvalue())


def create_namespace(page: Path) -> dict:
    """Return the names that a page assumes: those that the manual's first block defines."""
    namespace = {"__name__": "manual"}
    if page.parent == DOCS:
        run_example(DOCS / "index.md", find_examples(DOCS / "index.md")[0], namespace)
    return namespace


def refresh_page(page: Path) -> None:
    examples = find_examples(page)
    if all(example["output"] is None and not example["image"] for example in examples):
        return
    text, namespace, parts, position = examples[0].string, create_namespace(page), [], 0
    for example in examples:
        output = run_example(page, example, namespace)
        if example["output"] is not None:
            parts += [text[position : example.start("output")], output]
            position = example.end("output")
        if example["image"]:
            plt.savefig(DOCS / example["image"], dpi=80, bbox_inches="tight")
    page.write_text("".join([*parts, text[position:]]), encoding="utf-8")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        for path in PAGES:
            refresh_page(path)
