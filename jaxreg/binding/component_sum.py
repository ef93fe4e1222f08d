"""The mean function that `curves.sum_components` returns."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from inspect import Parameter
from operator import add
from typing import Any

import jax

from jaxreg.binding.component_roles import find_roles
from jaxreg.core.parameters import DEFAULT_TRANSFORMS
from jaxreg.errors import InputError
from jaxreg.regression.components import ComponentLayout, Role, describe_component
from jaxreg.tracing.foreign.boundary import call_function
from jaxreg.tracing.lazy_evaluation import get_signature

type Curve = Callable[..., Any]


class _DottedParameter(Parameter):
    """A parameter such as `left.centre`, whose name `Parameter` itself rejects."""

    def __init__(self, name: str, kind: Any, *, default: Any = Parameter.empty, **_: Any) -> None:
        super().__init__("placeholder", kind, default=default)
        self._name = name


class ComponentSum:
    """A sum of curves, each of whose parameters is named `component.parameter`.

    Attributes
    ----------
    components : dict
        The curves by name, in the order of declaration.
    """

    __name__ = "sum_components"

    def __init__(self, components: Mapping[str, Curve], selected: str | None = None) -> None:
        """With `selected`, it takes all parameters but evaluates only that component."""
        self.components, self._selected = dict(components), selected

    @classmethod
    def read(cls, components: Mapping[str, Any]) -> "ComponentSum":
        """Validate the arguments of `sum_components`, and flatten nested sums."""
        if not components:
            raise InputError(
                "sum_components needs at least one component, as in "
                "sum_components(peak=jr.curves.gaussian_peak, baseline=jr.curves.line)."
            )
        flattened: dict[str, Curve] = {}
        for name, curve in components.items():
            if not name or "." in name:
                raise InputError(f"A component's name must be non-empty without '.'; got {name!r}.")
            if isinstance(curve, ComponentSum):
                flattened |= {f"{name}.{key}": inner for key, inner in curve.components.items()}
            else:
                flattened[name] = _read_curve(name, curve)
        return cls(flattened)

    @property
    def __signature__(self) -> inspect.Signature:
        predictor_names, parameters = set(), []
        for name, curve in self.components.items():
            predictor, *arguments = get_signature(curve).parameters.values()
            predictor_names.add(predictor.name)
            parameters += [
                _DottedParameter(
                    f"{name}.{arg.name}", arg.POSITIONAL_OR_KEYWORD, default=arg.default
                )
                for arg in arguments
            ]
        parameters.sort(key=lambda parameter: parameter.default is not parameter.empty)
        predictor_name = predictor_names.pop() if len(predictor_names) == 1 else "x"
        first = Parameter(predictor_name, Parameter.POSITIONAL_OR_KEYWORD)
        return inspect.Signature([first, *parameters])

    @property
    def default_transforms(self) -> dict[str, str]:
        """The transforms that the components declare, by dotted name."""
        return {
            f"{prefix}.{name}": transform
            for prefix, curve in self.components.items()
            if inspect.isfunction(curve)
            for name, transform in DEFAULT_TRANSFORMS.get(curve, {}).items()
        }

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        """Return the sum at x, with parameters in order or as in ``curve(x, **fit.params)``."""
        bound = self.__signature__.bind(*arguments, **keywords)
        bound.apply_defaults()
        x, terms = bound.args[0], []
        for name, curve in self.components.items():
            if self._selected in (None, name):
                positional, named = [], {}
                for argument in list(get_signature(curve).parameters.values())[1:]:
                    value = bound.arguments[f"{name}.{argument.name}"]
                    if argument.kind == argument.KEYWORD_ONLY:
                        named[argument.name] = value
                    else:
                        positional.append(value)
                terms.append(call_function(curve, x, *positional, **named))
        total = reduce(add, terms)
        return total if getattr(total, "ndim", 0) else total + 0 * x  # a constant component

    def __repr__(self) -> str:
        names = {
            key: getattr(f, "__name__", type(f).__name__) for key, f in self.components.items()
        }
        return f"sum_components({', '.join(f'{key}={name}' for key, name in names.items())})"

    def select_component(self, name: str) -> "ComponentSum":
        """Return a curve with the same parameters, whose value is that of one component."""
        return ComponentSum(self.components, name)

    def create_layout(self, names: Sequence[str]) -> ComponentLayout | None:
        """Return the roles of the estimated parameters `names`."""
        if self._selected is not None:
            return None
        curves, components = list(self.components.values()), []
        roles: dict[int, Mapping[str, Role]] = {}
        for prefix, curve in self.components.items():
            function_id = next(index for index, other in enumerate(curves) if other is curve)
            if function_id not in roles:
                roles[function_id] = find_roles(curve, ComponentSum({"alone": curve}, "alone"))
            indices = {
                name.removeprefix(f"{prefix}."): index
                for index, name in enumerate(names)
                if name.startswith(f"{prefix}.")
            }
            components.append(describe_component(curve, function_id, roles[function_id], indices))
        return ComponentLayout(tuple(components), len(names))


def _read_curve(name: str, curve: Any) -> Curve:
    if not callable(curve):
        raise InputError(
            f"The component {name!r} must be a function such as f(x, a, b), not {curve!r}."
        )
    if isinstance(curve, jax.stages.Wrapped):  # jit would keep old values of its globals
        curve = getattr(curve, "__wrapped__", curve)
    try:
        kinds = [argument.kind for argument in get_signature(curve).parameters.values()]
    except (TypeError, ValueError):
        kinds = []
    is_variadic = Parameter.VAR_POSITIONAL in kinds or Parameter.VAR_KEYWORD in kinds
    if is_variadic or not kinds or kinds[0] == Parameter.KEYWORD_ONLY:
        raise InputError(
            f"The component {name!r} must take the predictor first and then named parameters, as "
            "in f(x, a, b), without *args or **kwargs."
        )
    return curve
