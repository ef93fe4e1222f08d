"""The option `tied`: parameters that are functions of other parameters."""

from collections.abc import Callable, Collection, Mapping
from graphlib import CycleError, TopologicalSorter
from typing import Any, NamedTuple

import numpy as np

from jaxreg.binding.parameter_trees import TreeNode, build_tree, group_by_prefix, is_under
from jaxreg.errors import InputError, format_list
from jaxreg.tracing.foreign.boundary import call_function
from jaxreg.tracing.lazy_evaluation import get_signature


class Tie(NamedTuple):
    """The parameter `name` is `function` of its `arguments`, which are passed by name."""

    name: str
    function: Callable[..., Any] | str  # or the name of the parameter that it equals
    keywords: tuple[str, ...]  # the names of `arguments` in `function`
    arguments: tuple[str, ...]  # leaves, or trees and prefixes that contain leaves
    dependencies: tuple[str, ...]  # the leaves that its value depends on

    def evaluate(self, leaves: Mapping[str, Any], trees: Mapping[str, TreeNode]) -> Any:
        if isinstance(self.function, str):
            return leaves[self.function]
        groups = group_by_prefix(leaves) if set(self.arguments) - set(leaves) else {}
        values = {name: build_tree(trees[name], leaves) for name in self.arguments if name in trees}
        values = {**groups, **leaves, **values}
        arguments = zip(self.keywords, self.arguments, strict=True)
        return call_function(self.function, **{key: values[name] for key, name in arguments})


def read_ties(
    tied: Mapping[str, Any], examples: Mapping[str, Any], trees: Mapping[str, TreeNode]
) -> tuple[Tie, ...]:
    """Return the ties in an order of evaluation. `examples` has a value for every leaf."""
    ties = {name: _read_tie(name, function, examples, trees) for name, function in tied.items()}
    try:
        order = [
            *TopologicalSorter({n: tie.dependencies for n, tie in ties.items()}).static_order()
        ]
    except CycleError as error:
        cycle = " -> ".join(map(repr, reversed(error.args[1])))
        raise InputError(f"tied is circular: {cycle}. Leave one of these free.") from None
    return tuple(ties[name] for name in order if name in ties)


def find_dependent_ties(ties: Collection[Tie], names: Collection[str]) -> set[str]:
    """Return the names of the `ties` that depend on any of `names`, directly or by a chain."""
    reached = set(names)
    for tie in ties:
        if reached.intersection(tie.dependencies):
            reached.add(tie.name)
    return reached - set(names)


def _read_tie(
    name: str, function: Any, examples: Mapping[str, Any], trees: Mapping[str, TreeNode]
) -> Tie:
    if isinstance(function, str):
        arguments = [function]
        known: Collection[str] = examples
    elif callable(function):
        declared = get_signature(function).parameters.values()
        is_named = (a for a in declared if a.kind not in (a.VAR_KEYWORD, a.VAR_POSITIONAL))
        arguments = [argument.name for argument in is_named if argument.default is argument.empty]
        if any(argument.kind == argument.VAR_KEYWORD for argument in declared):
            arguments = list(dict.fromkeys([*arguments, *examples]))
        known = {*examples, *trees, *group_by_prefix(examples)}
    else:
        raise InputError(
            f"tied[{name!r}] must be a function of other parameters, such as lambda a: 2 * a, or "
            f"the name of one, not {function!r}. To hold a parameter at one value, use fixed."
        )
    # An argument cannot have a dot in its name, so `left_width` stands for `left.width`.
    aliases = {leaf.replace(".", mark): leaf for mark in ("_", "__") for leaf in examples}
    keywords, arguments = arguments, [a if a in known else aliases.get(a, a) for a in arguments]
    for argument in arguments:
        if argument not in known:
            raise InputError(
                f"tied[{name!r}] takes {argument!r}, which is not a parameter. The parameters "
                f"are: {format_list(examples)}."
            )
    tie = Tie(name, function, tuple(keywords), tuple(arguments), tuple(arguments))
    if all(argument in examples for argument in arguments) and len(arguments) < len(examples):
        return tie
    return tie._replace(dependencies=_find_dependencies(tie, examples, trees))


@np.errstate(all="ignore")
def _find_dependencies(
    tie: Tie, examples: Mapping[str, Any], trees: Mapping[str, TreeNode]
) -> tuple[str, ...]:
    """A tie that takes a whole tree reads only some leaves: those whose NaN changes its value."""

    def evaluate(changes: Mapping[str, Any]) -> np.ndarray:
        return np.asarray(tie.evaluate({**examples, **changes}, trees), float)

    candidates = [n for n in examples if any(is_under(n, path) for path in tie.arguments)]
    try:
        baseline = evaluate({})
        results = {n: evaluate({n: np.full(np.shape(examples[n]), np.nan)}) for n in candidates}
    except Exception as error:
        raise InputError(f"tied[{tie.name!r}] raised {type(error).__name__}: {error}") from error
    return tuple(n for n in candidates if not np.array_equal(results[n], baseline, equal_nan=True))
