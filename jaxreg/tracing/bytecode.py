"""The names and strings that a function's bytecode uses."""

import dis
import functools
import itertools
from types import CodeType
from typing import Any, NamedTuple


class CodeSummary(NamedTuple):
    instructions: list[tuple[str, Any]]
    global_names: tuple[str, ...]
    counter_names: frozenset[str]  # globals and closure variables that it updates, as by +=
    attribute_names: frozenset[str]
    strings: frozenset[str]
    imports: tuple[str, ...]


def list_instructions(code: CodeType) -> list[tuple[str, Any]]:
    """Return each operation's name and argument, with those of nested functions in line."""
    instructions: list[tuple[str, Any]] = []
    for instruction in dis.get_instructions(code):
        name, value = instruction.opname, instruction.argval
        instructions += list_instructions(value) if isinstance(value, CodeType) else [(name, value)]
    return instructions


@functools.lru_cache(maxsize=512)
def summarize_code(code: CodeType) -> CodeSummary:
    instructions = list_instructions(code)

    def select_arguments(*operations: str) -> tuple[Any, ...]:
        return tuple(dict.fromkeys(value for name, value in instructions if name in operations))

    constants = [
        item
        for value in select_arguments("LOAD_CONST")
        for item in (value if isinstance(value, tuple | frozenset) else [value])
    ]
    return CodeSummary(
        instructions,
        select_arguments("LOAD_GLOBAL", "LOAD_NAME"),
        frozenset(
            name
            for (previous, _), (operation, name) in itertools.pairwise(instructions)
            if previous == "BINARY_OP" and operation in ("STORE_GLOBAL", "STORE_DEREF")
        ),
        frozenset(select_arguments("LOAD_ATTR", "LOAD_SUPER_ATTR", "IMPORT_FROM")),
        frozenset(item for item in constants if isinstance(item, str)),
        select_arguments("IMPORT_NAME"),
    )
