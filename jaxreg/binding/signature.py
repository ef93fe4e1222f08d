"""Classifies the arguments of a user's function as columns, parameters and constants."""

import types
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from inspect import CO_VARKEYWORDS, Parameter
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxreg.arrays.types import Array
from jaxreg.binding.option_values import (
    MEAN,
    Bounds,
    check_names,
    describe_domain_violation,
    read_constant,
    read_dict,
    read_finite_floats,
    read_initial_value,
    read_interval,
    read_transform,
)
from jaxreg.binding.parameter_trees import (
    TreeNode,
    build_tree,
    is_tree,
    is_under,
    list_element_names,
    list_leaf_names,
    split_tree,
)
from jaxreg.binding.ties import Tie, read_ties
from jaxreg.core.parameters import DEFAULT_TRANSFORMS, TRANSFORM_DOMAINS, ParameterLayout, Shapes
from jaxreg.errors import InputError
from jaxreg.tracing.foreign.boundary import call_function
from jaxreg.tracing.lazy_evaluation import get_signature

_OPTIONS = ("start", "bounds", "fixed", "tied", "transforms", "formulas")
type Options = dict[str, dict[str, Any]]  # by option, and then by parameter name


class Argument(NamedTuple):
    """An argument after the columns, or one leaf of it if it is a tree."""

    name: str
    default: Any = Parameter.empty


@dataclass(frozen=True, eq=False)
class Signature:
    """A user's function, and the role of each of its arguments. Options are keyed by leaf."""

    function: Callable[..., Any]
    arguments: tuple[Argument, ...]
    columns: tuple[str, ...]
    start: Mapping[str, np.ndarray]
    bounds: Mapping[str, Bounds]
    fixed: Mapping[str, Any]
    noun: str  # what error messages call the function
    positional_names: tuple[str, ...]  # of the function's own arguments after the columns
    keyword_names: tuple[str, ...]
    trees: Mapping[str, TreeNode]  # by argument name
    ties: tuple[Tie, ...]  # in the order of evaluation
    transforms: Mapping[str, str]
    default_transform_names: frozenset[str]  # the `transforms` that the user did not request
    formulas: Mapping[str, str]
    coefficient_options: Options  # for the coefficients of `formulas`, which the data name
    declared_options: Options = field(repr=False)  # as the user wrote them

    @classmethod
    def read(
        cls,
        function: Any,
        x: Any,
        start: Any,
        bounds: Any,
        fixed: Any,
        noun: str = MEAN,
        *,
        tied: Any = None,
        transforms: Any = None,
        formulas: Any = None,
    ) -> "Signature":
        """Validate the options of `NLS` that have these names, and copy their values."""
        if not callable(function):
            raise InputError(f"The mean must be a function such as f(x, a, b), not {function!r}.")
        if isinstance(function, jax.stages.Wrapped):  # jit would keep old values of its globals
            function = getattr(function, "__wrapped__", function)
        columns = _read_column_names(x, list_positional_names(function))
        values = (bounds, fixed, tied, transforms, formulas)
        declared = {
            key: read_dict(key, value) for key, value in zip(_OPTIONS[1:], values, strict=True)
        }
        # The `params` of a fit, which are a Series, may be infinite or NaN.
        read_value = read_initial_value if hasattr(start, "iloc") else read_finite_floats
        parameters = _list_parameters(function, len(columns), start, declared)
        if isinstance(start, Sequence | np.ndarray) and not isinstance(start, str):
            determined = {*declared["fixed"], *declared["tied"]}
            start = _name_in_order(start, [name for name in parameters if name not in determined])
        declared["start"] = read_dict("start", start)

        options, coefficient_options = _split_coefficient_options(declared, parameters)
        trees = _split_trees(options, parameters)
        arguments: list[Argument] = []
        for name, parameter in parameters.items():
            leaves = list_leaf_names(trees[name]) if name in trees else None
            arguments += (
                [Argument(name, parameter.default)] if leaves is None else map(Argument, leaves)
            )
        names = [argument.name for argument in arguments]
        _expand_prefixes(options, names)
        for option, values_by_name in options.items():
            check_names(option, values_by_name, names, noun)
        _check_conflicts(options)

        fixed = {name: read_constant(name, value) for name, value in options["fixed"].items()}
        start = {
            name: read_value(f"start[{name!r}]", value)
            for name, value in options["start"].items()
            if name not in fixed and name not in options["tied"]
        }
        bounds = {name: read_interval(name, pair) for name, pair in options["bounds"].items()}
        examples = _list_example_values(arguments, options["start"] | fixed) if tied else {}
        limits = {"start": start, "bounds": bounds, "fixed": fixed}
        transforms = _read_transforms(function, options, limits)
        is_keyword = {name: p.kind == p.KEYWORD_ONLY for name, p in parameters.items()}
        signature = cls(
            *(function, tuple(arguments), columns, start, bounds, fixed, noun),
            positional_names=tuple(name for name in parameters if not is_keyword[name]),
            keyword_names=tuple(name for name in parameters if is_keyword[name]),
            trees=trees,
            ties=read_ties(options["tied"], examples, trees),
            transforms=transforms,
            default_transform_names=frozenset(transforms) - set(options["transforms"]),
            formulas=options["formulas"],
            coefficient_options=coefficient_options,
            declared_options=declared,
        )
        if arguments or not _takes_any_keyword(function):  # else a fit's `start` names them
            signature.flatten_bounds(signature.list_shapes({}))  # raises if they are inconsistent
        return signature

    @property
    def argument_names(self) -> tuple[str, ...]:
        """The function's own arguments after the columns, with a tree as one argument."""
        return (*self.positional_names, *self.keyword_names)

    @property
    def tied_names(self) -> tuple[str, ...]:
        return tuple(tie.name for tie in self.ties)

    @property
    def free_names(self) -> list[str]:
        """The leaves that a `start` may name."""
        determined = {*self.fixed, *self.tied_names}
        return [argument.name for argument in self.arguments if argument.name not in determined]

    @property
    def roots(self) -> tuple:
        """All that `evaluate` depends on, apart from its inputs and the names of `arguments`."""
        structure = dict(self.trees), [tuple(tie) for tie in self.ties], self.keyword_names
        return self.function, dict(self.fixed), *(structure if any(structure) else ())

    def serialize(self) -> dict[str, Any]:
        """Return the options that identify a model in a store, each only if it is used."""
        options: Options = {"tied": {tie.name: tie.dependencies for tie in self.ties}}
        options |= {"transforms": self.declared_options["transforms"]}
        options |= {
            "formulas": {name: "".join(text.split()) for name, text in self.formulas.items()}
        }
        options |= {"fixed_coefficients": self.coefficient_options["fixed"]}
        return {option: sorted(values.items()) for option, values in options.items() if values}

    def list_shapes(self, start_shapes: Mapping[str, tuple[int, ...]]) -> Shapes:
        """Return the parameters' names and shapes, given the shapes of a fit's own `start`."""
        known = dict.fromkeys(self.formulas, ()) | {n: v.shape for n, v in self.start.items()}
        known, free_names = known | dict(start_shapes), set(self.free_names)
        shapes = tuple(
            (name, known.get(name, ()))
            for name, default in self.arguments
            if name in free_names and (default is Parameter.empty or name in known)
        )
        if not ParameterLayout(shapes).size:
            raise InputError(
                f"The {self.noun} has no parameter to estimate. Write it as "
                f"f({'' if self.noun == MEAN else 'y, '}x, a, b, ...); an argument with a default "
                "value is a constant unless start names it, and start names those in **params."
            )
        return shapes

    def get_constants(self, param_names: Collection[str]) -> dict[str, Any]:
        """Return the values of all leaves but the tied ones and those in `param_names`."""
        variable = {*param_names, *self.tied_names}
        return {n: self.fixed.get(n, default) for n, default in self.arguments if n not in variable}

    def flatten_bounds(self, shapes: Shapes) -> Bounds | None:
        """Validate the bounds and return them as vectors, or None if there are none."""
        shape_by_name = dict(shapes)
        for name, (low, high) in self.bounds.items():
            if name not in shape_by_name and name not in self.fixed:
                raise InputError(
                    f"{name!r} has bounds, but is a constant. Name it in start to estimate it."
                )
            value = self.start.get(name, self.fixed.get(name))
            try:
                is_outside = value is not None and np.any((value < low) | (value > high))
                np.empty(shape_by_name.get(name, np.asarray(value).shape), bool)[...] = low < high
            except ValueError:
                raise InputError(f"The bounds of {name!r} do not match its shape.") from None
            if is_outside:
                raise InputError(
                    f"The value {value} given for {name!r} lies outside its bounds ({low}, {high})."
                )
        return ParameterLayout(shapes).flatten_bounds(self.bounds) if self.bounds else None

    def complete_params(self, params: Mapping[str, Any]) -> dict[str, Any]:
        """Return `params` with the constants, the tied parameters and the trees added."""
        values = self.get_constants(params) | dict(params)
        # A tie may take a tree that has tied leaves, although it reads none that is still missing.
        values |= dict.fromkeys(self.tied_names, np.nan)
        for tie in self.ties:
            values[tie.name] = tie.evaluate(values, self.trees)
        return values | {name: build_tree(node, values) for name, node in self.trees.items()}

    def evaluate(self, columns: Sequence[Array], params: Mapping[str, Array]) -> Any:
        values = self.complete_params(params)
        args = [values[name] for name in self.positional_names]
        kwargs = {name: values[name] for name in self.keyword_names}
        return call_function(self.function, *columns, *args, **kwargs)

    def flatten_start(self, start: Any) -> dict[str, Any]:
        """Return a fit's `start` by leaf. It may hold trees, or elements as `Fit.params` does."""
        values, names = read_dict("start", start), [argument.name for argument in self.arguments]
        if not (self.trees or self.formulas) and values.keys() <= set(names):
            return values
        split_paths = {name.rpartition("[")[0] for name in names}
        determined = {*self.fixed, *self.tied_names}
        for name in [name for name in values if name in self.trees or name in self.formulas]:
            leaves = split_tree(name, values.pop(name), split_paths)[1]
            values = {leaf: v for leaf, v in leaves.items() if leaf not in determined} | values
        return _join_elements(values, names, self.start)

    def adapt_to_start(self, start: Any) -> "Signature":
        """Return the signature for a fit's `start`, which may declare trees or `**params`."""
        signature, values, known = self, read_dict("start", start), self.argument_names
        if _takes_any_keyword(self.function):
            additions = {n: v for n, v in values.items() if not any(is_under(n, k) for k in known)}
        else:
            additions = {}
        declared = {*self.trees, *self.formulas}
        additions |= {n: v for n, v in values.items() if n not in declared and is_tree(v)}
        if additions:
            options = self.declared_options | {"start": self.declared_options["start"] | additions}
            signature = Signature.read(self.function, self.columns, noun=self.noun, **options)
        return signature._check_start_domains(start) if signature.transforms else signature

    def _check_start_domains(self, start: Any) -> "Signature":
        """Raise for a value outside an explicit transform's domain, and drop a default one."""
        transforms, leaves = dict(self.transforms), self.flatten_start(start)
        for name in leaves.keys() & transforms.keys():
            value = read_initial_value(f"start[{name!r}]", leaves[name])
            if hasattr(start, "iloc") or hasattr(leaves[name], "iloc"):  # estimates may be limits
                value = value[~np.isin(value, TRANSFORM_DOMAINS[transforms[name]])]
            if message := describe_domain_violation(
                name, transforms[name], {"start": {name: value}}
            ):
                if name not in self.default_transform_names or name in self.formulas:
                    raise InputError(message)
                del transforms[name]
        return self if transforms == self.transforms else replace(self, transforms=transforms)


def list_positional_names(function: Callable[..., Any]) -> list[str]:
    arguments = get_signature(function).parameters.values()
    return [arg.name for arg in arguments if arg.kind <= Parameter.POSITIONAL_OR_KEYWORD]


def _takes_any_keyword(function: Callable[..., Any]) -> bool:
    if type(function) is types.FunctionType and not function.__dict__:  # every fit asks this
        return bool(function.__code__.co_flags & CO_VARKEYWORDS)
    return any(arg.kind == arg.VAR_KEYWORD for arg in get_signature(function).parameters.values())


def _read_column_names(x: Any, positional_names: list[str]) -> tuple[str, ...]:
    columns = positional_names[:1] if x is None else [x] if isinstance(x, str) else x
    if not (isinstance(columns, list | tuple) and all(isinstance(name, str) for name in columns)):
        raise InputError("x must be a column name or a list of names. The data go to fit().")
    if not 0 < len(columns) <= len(positional_names):
        raise InputError(
            f"The mean function must take its {max(len(columns), 1)} predictor(s) first and then "
            "the parameters, as in f(x, a, b)."
        )
    return tuple(columns)


def _list_parameters(
    function: Callable[..., Any], column_count: int, start: Any, options: Options
) -> dict[str, Parameter]:
    """Return the arguments after the columns. The options name those in `*args` and `**params`."""
    declared = [*get_signature(function).parameters.values()][column_count:]
    named = {p.name: p for p in declared if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
    start_names = list(dict(start)) if hasattr(start, "keys") else []
    parameters: dict[str, Parameter] = {}
    kind: Any
    for parameter in declared:
        if parameter.kind == parameter.VAR_POSITIONAL:
            if not hasattr(start, "keys"):
                raise InputError(
                    f"Name the parameters in *{parameter.name}, in order, with "
                    "start={'a': 1.0, ...}."
                )
            names, kind = start_names, Parameter.POSITIONAL_ONLY
        elif parameter.kind == parameter.VAR_KEYWORD:
            others = (name for key in ("formulas", "fixed", "tied") for name in options[key])
            names, kind = [*start_names, *others], Parameter.KEYWORD_ONLY
        else:
            parameters[parameter.name] = parameter
            continue
        for name in names:
            if not isinstance(name, str):
                raise InputError(f"A parameter's name must be a string, not {name!r}.")
            parents = () if name.isidentifier() else (*named, *names)
            if name not in named and not any(is_under(name, p) and name != p for p in parents):
                parameters.setdefault(name, Parameter("variadic", kind))
    return parameters


def _name_in_order(values: Sequence[Any] | np.ndarray, names: list[str]) -> dict[str, Any]:
    if len(values) > len(names):
        raise InputError(
            f"start has {len(values)} values, for the parameters {', '.join(names)}. Give it "
            "as a dict."
        )
    return dict(zip(names, values, strict=False))


def _split_coefficient_options(
    declared: Options, names: Collection[str]
) -> tuple[Options, Options]:
    """Separate the entries, such as ``top.age``, that name a coefficient of a formula."""
    for name, text in declared["formulas"].items():
        if not (isinstance(name, str) and isinstance(text, str)):
            raise InputError(f"formulas[{name!r}] must be text such as 'sex + age', not {text!r}.")
    prefixes = tuple(f"{name}." for name in declared["formulas"])
    options = {option: dict(values) for option, values in declared.items()}
    coefficient_options: Options = {}
    for name in options["start"].keys() & declared["formulas"].keys():
        if isinstance(options["start"][name], Mapping):  # as in `Fit.param_tree`
            options["start"] |= split_tree(name, options["start"].pop(name))[1]
    for option in ("start", "bounds", "fixed"):
        keys = [
            key for key in options[option] if key not in names and str(key).startswith(prefixes)
        ]
        coefficient_options[option] = {key: options[option].pop(key) for key in keys}
    return options, coefficient_options


def _split_trees(options: Options, names: Collection[str]) -> dict[str, TreeNode]:
    """Replace each tree in `start` and `fixed` by its leaves, and return the structures.

    An array becomes a tree of scalars if an option names one of its elements.
    """
    keys = (str(key) for option in _OPTIONS[1:] for key in options[option])
    split_paths = {key.rpartition("[")[0] for key in keys}
    trees: dict[str, TreeNode] = {}
    for option in ("start", "fixed"):
        for name, value in list(options[option].items()):
            if is_tree(value) or (name in split_paths and np.ndim(value)):
                node, leaves = split_tree(name, options[option].pop(name), split_paths)
                options[option] = leaves | options[option]
                if name in names:
                    trees.setdefault(name, node)
    return trees


def _expand_prefixes(options: Options, names: Sequence[str]) -> None:
    """Apply an entry for a subtree to each of its leaves that has no entry of its own."""
    for option in ("fixed", "bounds", "transforms"):
        values, paths = options[option], [key for key in options[option] if key not in names]
        for path in sorted(
            (path for path in paths if isinstance(path, str)), key=len, reverse=True
        ):
            if leaves := [name for name in names if is_under(name, path)]:
                value = values.pop(path)
                if option == "fixed":  # an array whose elements are leaves
                    split = split_tree(path, value, [path])[1]
                    options[option] = values = split | values
                    continue
                for name in leaves:
                    if name not in options["tied"] and name not in options["fixed"]:
                        values.setdefault(name, value)


def _check_conflicts(options: Options) -> None:
    for first, second, advice in (
        ("tied", "fixed", ""),
        ("tied", "formulas", ""),
        ("tied", "bounds", " Bound the parameters that it depends on."),
        ("tied", "transforms", " Transform the parameters that it depends on."),
        ("formulas", "fixed", " Fix a coefficient by its name, such as 'top.Intercept'."),
        ("formulas", "bounds", " Use transforms, or bound a coefficient by its name."),
    ):
        for name in options[first].keys() & options[second].keys():
            raise InputError(f"{name!r} cannot be in both {first} and {second}.{advice}")


def _list_example_values(arguments: Sequence[Argument], known: Mapping[str, Any]) -> dict[str, Any]:
    """Return a value for each leaf, at which ties are evaluated to find what they depend on."""
    examples = {}
    for index, (name, default) in enumerate(arguments):
        is_constant = name not in known and default is not Parameter.empty
        shape = np.shape(known.get(name, 0))
        examples[name] = default if is_constant else np.full(shape, 0.5 + 0.4 / (index + 1))
    return examples


def _read_transforms(function: Any, options: Options, limits: Options) -> dict[str, str]:
    """Merge the user's transforms with those defaults that the other options permit."""
    explicit = {name: read_transform(name, value) for name, value in options["transforms"].items()}
    defaults = next((value for key, value in DEFAULT_TRANSFORMS.items() if key is function), {})
    defaults = getattr(function, "default_transforms", defaults)  # of a sum of components
    transforms = {}
    for name, transform in {**defaults, **explicit}.items():
        if transform is None or name in options["tied"]:
            continue
        if (message := describe_domain_violation(name, transform, limits)) is None:
            transforms[name] = transform
        elif name in explicit or name in options["formulas"]:  # it defines the coefficients
            raise InputError(message)
    return transforms


def _join_elements(
    values: Mapping[str, Any], names: Collection[str], declared: Mapping[str, np.ndarray]
) -> dict[str, Any]:
    """Combine entries such as ``b[0]`` and ``b[1]`` into an array for the leaf ``b``."""
    joined, names = {}, set(names)
    elements: dict[str, dict[str, Any]] = {}
    for key, value in values.items():
        if key not in names and (path := str(key).rpartition("[")[0]) in names:
            elements.setdefault(path, {})[key] = value
        else:
            joined[key] = value
    for path, entries in elements.items():
        shape: tuple[int, ...] = (len(entries),)  # one for each group, or an undeclared vector
        if path in declared and declared[path].ndim:
            shape = declared[path].shape
            defaults = dict(zip(list_element_names(path, shape), declared[path].flat, strict=True))
            check_names("start", entries, list(defaults))
            entries = defaults | entries
        stacked = np.stack(np.broadcast_arrays(*entries.values()), axis=-1)
        joined[path] = stacked.reshape(*stacked.shape[:-1], *shape)
    return joined
