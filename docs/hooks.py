"""Two corrections to how MkDocs renders the manual."""

from itertools import groupby

import griffe


def on_page_markdown(markdown, **context):
    """In a table's code, GitHub needs a bar escaped, while MkDocs would show the backslash."""
    lines = markdown.split("\n")
    return "\n".join(line.replace(r"\|", "|") if line[:1] == "|" else line for line in lines)


class JoinParameters(griffe.Extension):
    """Griffe splits ``a, b, c`` in a docstring, and gives all the type and default of the first."""

    def on_object(self, *, obj, **context):
        for section in obj.docstring.parsed if obj.docstring else ():
            if isinstance(section, griffe.DocstringSectionParameters):
                groups = groupby(section.value, lambda entry: entry.description or entry.name)
                section.value = [_join_parameters(*group) for _, group in groups]


def _join_parameters(first, *others):
    if not others:
        return first
    names = ", ".join(entry.name for entry in (first, *others))
    return griffe.DocstringParameter(names, description=first.description)
