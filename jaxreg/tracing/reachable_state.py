"""Digests, by value, of a Python function and of everything that it can read.

The walk follows globals, closures, defaults and imports. Of the user's modules, classes and
instances it takes the attributes that some reached code names, so that unrelated ones may change.
"""

import builtins
import dataclasses
import hashlib
import inspect
import os
import sys
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxreg.tracing.bytecode import summarize_code
from jaxreg.tracing.code_origins import Origin, get_module_name, get_origin, get_package_name
from jaxreg.tracing.fingerprints import compute_digest
from jaxreg.tracing.lazy_evaluation import LAZY_IMPORT
from jaxreg.tracing.library_state import get_library_state

_SCALAR_TYPES = frozenset({type(None), bool, int, float, complex, str, bytes, types.EllipsisType})
_DATA_TYPES = (*_SCALAR_TYPES, tuple, list, dict, np.ndarray, np.generic)
_DICT_TYPES = (dict, types.MappingProxyType, getattr(builtins, "frozendict", dict))
_MAX_ITEMIZED_LENGTH = 64  # a longer list of numbers is one leaf
# Code that uses one of these can read attributes that it does not name.
_REFLECTION = frozenset(
    "__dict__ asdict astuple attrgetter eval getattr globals methodcaller replace vars".split()
)
_FILE_READERS = frozenset(
    "fromfile genfromtxt load loadtxt read read_bytes read_csv read_excel read_json read_parquet "
    "read_pickle read_table read_text reader readline readlines safe_load".split()
)
_CONSTRUCTORS = frozenset({"__init__", "__new__", "__post_init__"})
_IGNORED_METHODS = frozenset(
    "__annotate__ __annotate_func__ __delattr__ __eq__ __getstate__ __hash__ __replace__ __repr__ "
    "__setattr__ __setstate__ __str__".split()
)


class Node(NamedTuple):
    """A node of a hash tree."""

    digest: str
    children: Mapping[Any, "Node"] | None = None


class State(NamedTuple):
    tree: Node
    names: frozenset[str]  # that the reached code uses
    imported_modules: list[types.ModuleType]  # inside functions
    unreadable_types: list[str]  # of objects whose state the tree lacks


def capture_state(value: Any, names: Iterable[str] = (), package: str | None = None) -> State:
    """Include the attributes `names` too, and treat the installed `package` as the user's code."""
    known_names, array_nodes = frozenset(names), dict[int, tuple[Any, Node]]()
    while True:  # code that one pass reaches can name attributes of objects that it has passed
        walker = _Walker(known_names, package, array_nodes)
        tree = walker.visit(value)
        if walker.names == known_names or not walker.has_skipped_attributes():
            return State(tree, frozenset(walker.names), walker.modules, walker.unreadable_types)
        known_names = frozenset(walker.names)


def capture_stable_state(function: Any, call: Callable[[int], Any], *extras: Any) -> State:
    """Leave out what differs after `call(0)` and after `call(1)`, such as a counter."""
    states, package = [], get_package_name(getattr(function, "func", function))
    for index in range(2):
        call(index)
        states.append(capture_state((function, *extras), package=package))
    first, second = states
    return second._replace(tree=_remove_differences(first.tree, second.tree))


def _remove_differences(first: Node, second: Node) -> Node:
    if first.digest == second.digest:
        return first
    if not (first.children and second.children) or list(first.children) != list(second.children):
        return Node("variable")
    pairs = zip(first.children.items(), second.children.values(), strict=True)
    return _join_nodes({key: _remove_differences(node, other) for (key, node), other in pairs})


def _join_nodes(children: Mapping[Any, Node]) -> Node:
    return Node(_hash_repr([(key, node.digest) for key, node in children.items()]), children)


def _hash_repr(value: Any) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:32]


class _Walker:
    def __init__(
        self, names: frozenset[str], package: str | None, array_nodes: dict[int, tuple[Any, Node]]
    ) -> None:
        self.names, self._known_names, self._package = set(names), names, package
        self.modules: list[types.ModuleType] = []
        self.unreadable_types: list[str] = []
        # Entries keep their objects alive, so that no id is reused.
        self._nodes: dict[Any, tuple[Any, Node]] = {}
        self._array_nodes, self._skipped_names = array_nodes, set[str]()

    def has_skipped_attributes(self) -> bool:
        """Return whether a pass that knows all of `names` would include more."""
        triggers = _REFLECTION | _FILE_READERS | {"environ", "getenv"}
        return not (self.names - self._known_names).isdisjoint(self._skipped_names | triggers)

    def visit(self, value: Any) -> Node:
        kind = type(value)
        if kind is str or isinstance(value, os.PathLike):
            return Node(_hash_repr((os.fspath(value), self._hash_file(value))))
        if kind in _SCALAR_TYPES or isinstance(value, np.generic | np.dtype):
            return Node(_hash_repr(value))
        if id(value) not in self._nodes:
            self._nodes[id(value)] = value, Node(f"cycle {kind.__name__}")
            try:
                node = self._visit_object(value)
            except Exception:  # pickling raises many types, and a deep graph `RecursionError`
                self.unreadable_types.append(f"{kind.__module__}.{kind.__qualname__}")
                node = Node(kind.__name__)
            self._nodes[id(value)] = value, node
        return self._nodes[id(value)][1]

    def _visit_all(self, items: Iterable[tuple[Any, Any]], **nodes: Node) -> Node:
        return _join_nodes({key: self.visit(item) for key, item in items} | nodes)

    def _visit_object(self, value: Any) -> Node:
        kind = type(value)
        if isinstance(value, LAZY_IMPORT):
            return self.visit(value.resolve())
        if value is os.environ:  # `_visit_function` adds the variables that the code names
            return Node("environ")
        if kind in (np.ndarray, np.memmap, np.matrix) or isinstance(value, jax.Array):
            return self._visit_array(value)
        if kind in (tuple, list):
            if len(value) > _MAX_ITEMIZED_LENGTH and _SCALAR_TYPES.issuperset(map(type, value)):
                return Node(_hash_repr(value))
            return self._visit_all(enumerate(value), type=Node(kind.__name__))
        if kind in _DICT_TYPES:
            return self._visit_all((self.visit(key).digest, item) for key, item in value.items())
        if kind in (set, frozenset):
            return Node(_hash_repr(sorted(self.visit(item).digest for item in value)))
        if isinstance(value, types.FunctionType):
            return self._visit_function(value)
        if isinstance(value, types.MethodType):
            return self._visit_all(enumerate((value.__func__, value.__self__)))
        if isinstance(value, types.ModuleType):
            return self._visit_module(value)
        if isinstance(value, type):
            return self._visit_class(value, with_constructors=True)
        return self._visit_instance(value)

    def _visit_array(self, array: Any) -> Node:
        if isinstance(array, np.ndarray) and array.dtype.hasobject:
            return self.visit((array.shape, array.ravel().tolist()))
        if id(array) not in self._array_nodes:
            self._array_nodes[id(array)] = array, Node(compute_digest(array))
        return self._array_nodes[id(array)][1]

    def _visit_function(self, function: types.FunctionType) -> Node:
        code, origin = function.__code__, self._get_origin(function)
        closure = {}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # an empty cell
                closure[name] = cell.cell_contents
        name_node = Node(f"{get_package_name(function)} {function.__qualname__}")
        if origin != "user" and hasattr(function, "__wrapped__"):
            return self._visit_all([("wrapped", function.__wrapped__)], name=name_node)
        if origin == "library":  # a closure holds options, such as an optimizer's learning rate
            return self._visit_all(closure.items(), __name__=name_node)
        summary, scope = summarize_code(code), function.__globals__
        values = {name: scope[name] for name in summary.global_names if name in scope}
        if origin == "installed":
            data = {name: item for name, item in values.items() if _is_public_data(name, item)}
            return self._visit_all((data | closure).items(), __name__=name_node)
        self.names |= summary.attribute_names | summary.strings | set(summary.global_names)
        if not {"globals", "eval"}.isdisjoint(summary.global_names):
            values |= {name: item for name, item in scope.items() if _is_public_data(name, item)}
        values |= closure
        values = {name: item for name, item in values.items() if name not in summary.counter_names}
        strings = sorted(summary.strings)
        if not {"environ", "getenv"}.isdisjoint(self._known_names):
            values["<environ>"] = [os.environ.get(name) for name in strings if name.isidentifier()]
        values["<files>"] = list(filter(None, map(self._hash_file, strings)))
        values["<imports>"] = self._find_imports(function, summary.imports)
        values["<defaults>"] = function.__defaults__, function.__kwdefaults__
        attributes = self._select_attributes(vars(function))
        values |= {f".{name}": item for name, item in attributes.items()}
        return self._visit_all(values.items(), __code__=Node(compute_digest(summary.instructions)))

    def _find_imports(self, function: Any, names: Sequence[str]) -> list[types.ModuleType]:
        package = function.__globals__.get("__package__")
        candidates = (
            candidate
            for name in names
            for candidate in (name, name.partition(".")[0], f"{package}.{name}".rstrip("."))
        )
        modules = [sys.modules[name] for name in candidates if name in sys.modules]
        modules = [module for module in modules if self._get_origin(module) != "library"]
        self.modules += modules
        return modules

    def _visit_module(self, module: types.ModuleType) -> Node:
        origin = self._get_origin(module)
        if origin == "library":
            return Node(module.__name__)
        attributes = {name: item for name, item in vars(module).items() if name[:2] != "__"}
        data_names = [name for name, item in attributes.items() if _is_public_data(name, item)]
        selected = self._select_attributes(attributes, data_names if origin == "user" else ())
        return self._visit_all(sorted(selected.items()))

    def _visit_class(self, kind: type, with_constructors: bool, with_all: bool = False) -> Node:
        key = (id(kind), with_constructors, with_all)
        if key not in self._nodes:
            self._nodes[key] = kind, Node("cycle type")
            attributes = self._list_class_attributes(kind, with_constructors, with_all)
            # The user's module is `__main__` in one process and imported in another.
            package = "" if self._get_origin(kind) == "user" else get_package_name(kind)
            name = Node(f"{package} {kind.__name__}")
            self._nodes[key] = kind, self._visit_all(attributes, __name__=name)
        return self._nodes[key][1]

    def _list_class_attributes(
        self, kind: type, with_constructors: bool, with_all: bool
    ) -> list[tuple[str, Any]]:
        attributes = []
        for base in kind.__mro__:
            if self._get_origin(base) != "user":
                continue
            namespace = {
                name: item
                for name, item in vars(base).items()
                if not (inspect.ismemberdescriptor(item) or inspect.isgetsetdescriptor(item))
                and name not in _IGNORED_METHODS
                and (name[:2] != "__" or inspect.isfunction(item))
                and name != "_abc_impl"
            }
            selected = self._select_attributes(namespace, namespace)
            for name, item in sorted(namespace.items()):
                is_implicit = name[:2] == "__" and (with_constructors or name not in _CONSTRUCTORS)
                is_hook = with_all and (name[0] != "_" or inspect.isfunction(item))
                if name in selected or is_implicit or is_hook:
                    attributes.append((f"{base.__name__}.{name}", item))
        return attributes

    def _visit_instance(self, value: Any) -> Node:
        kind = type(value)
        bases = (base for base in kind.__mro__ if get_module_name(base) not in ("abc", "typing"))
        if any(self._get_origin(base) != "user" for base in bases if base is not object):
            # A library's code reads attributes that no code of the user's names.
            class_node = self._visit_class(kind, with_constructors=False, with_all=True)
            return self._visit_all([("state", get_library_state(value))], __class__=class_node)
        state: Any = object.__getstate__(value) or {}
        attributes = (state[0] or {}) | state[1] if isinstance(state, tuple) else state
        selected = self._select_attributes(attributes, attributes)
        if dataclasses.is_dataclass(kind):  # JAX may flatten it
            selected |= {name: item for name, item in attributes.items() if name[0] != "_"}
        class_node = self._visit_class(kind, with_constructors=False)
        return self._visit_all(sorted(selected.items()), __class__=class_node)

    def _select_attributes(self, attributes: Mapping, reflected: Iterable[str] = ()) -> dict:
        """Return the attributes that code names, and `reflected` if any code uses reflection."""
        names = attributes.keys() & self._known_names
        if not _REFLECTION.isdisjoint(self._known_names):
            names.update(reflected)
        self._skipped_names.update(attributes.keys() - names)
        return {name: item for name, item in attributes.items() if name in names}

    def _hash_file(self, path: Any) -> str | None:
        if _FILE_READERS.isdisjoint(self._known_names) or not os.path.isfile(path):
            return None
        with open(path, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def _get_origin(self, value: Any) -> Origin:
        origin = get_origin(value)
        is_target_package = origin == "installed" and get_package_name(value) == self._package
        return "user" if is_target_package else origin


def _is_public_data(name: str, value: Any) -> bool:
    return name[0] != "_" and isinstance(value, _DATA_TYPES)
