"""The role of each parameter in a sum of components, by which a search places the components."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np

from jaxreg.regression.guesses import Guess, StartRule, find_start_rule


class Role(NamedTuple):
    """What a parameter does in its component.

    An "amplitude" scales a peak, and any other "linear" parameter belongs to the background. A
    "location" shifts the component along x. A peak whose extent is that of a Gaussian with
    standard deviation s has each "width" at `factor`·s^`power`. A "shape" starts at `factor`.
    """

    kind: Literal["amplitude", "linear", "location", "width", "shape", "unknown"]
    factor: float = 1.0
    power: int = 1


UNKNOWN_ROLE = Role("unknown")
DECLARED_ROLES: dict[Callable[..., Any], Mapping[str, Role]] = {}  # by built-in curve
EXCHANGEABLE_RATES: dict[Callable[..., Any], tuple[str, str]] = {}


class Component(NamedTuple):
    """A component's estimated parameters: their own names, indices in the vector, and roles."""

    function_id: int  # equal for components with the same function
    is_peak: bool
    rule: StartRule | None
    names: tuple[str, ...]
    indices: tuple[int, ...]
    roles: tuple[Role, ...]
    is_complete: bool  # no location, width or shape is fixed or tied

    def list_indices(self, *kinds: str) -> list[int]:
        return [j for j, role in zip(self.indices, self.roles, strict=True) if role.kind in kinds]

    def map_names(self) -> dict[str, int]:
        return dict(zip(self.names, self.indices, strict=True))


@dataclass(frozen=True)
class ComponentLayout:
    """The components of a sum with `size` estimated parameters."""

    components: tuple[Component, ...]
    size: int

    @cached_property
    def peaks(self) -> tuple[Component, ...]:
        return tuple(component for component in self.components if component.is_peak)

    @cached_property
    def backgrounds(self) -> tuple[Component, ...]:
        """The components other than peaks that have a nonlinear parameter."""
        others = (component for component in self.components if not component.is_peak)
        return tuple(other for other in others if other.list_indices("location", "unknown"))

    @cached_property
    def roles(self) -> list[Role]:
        """The role of each element of the parameter vector."""
        roles = [UNKNOWN_ROLE] * self.size
        for component in self.components:
            for index, role in zip(component.indices, component.roles, strict=True):
                roles[index] = role
        return roles

    def create_mask(self, *kinds: str) -> np.ndarray:
        return np.array([role.kind in kinds for role in self.roles])

    def create_masks(self, components: Sequence[Component], *kinds: str) -> np.ndarray:
        """Return a row for each of `components`: the mask of its parameters of these `kinds`."""
        masks = np.zeros((len(components), self.size), bool)
        for mask, component in zip(masks, components, strict=True):
            mask[component.list_indices(*kinds) if kinds else list(component.indices)] = True
        return masks


def describe_component(
    curve: Callable[..., Any], function_id: int, roles: Mapping[str, Role], indices: dict[str, int]
) -> Component:
    """`indices` locates the component's estimated parameters by name."""
    is_peak = any(role.kind == "amplitude" for role in roles.values())
    nonlinear = {name for name, role in roles.items() if role.kind not in ("amplitude", "linear")}
    return Component(
        function_id,
        is_peak,
        None if is_peak else find_start_rule(curve),
        tuple(indices),
        tuple(indices.values()),
        tuple(roles.get(name, UNKNOWN_ROLE) for name in indices),
        nonlinear <= indices.keys(),
    )


def create_guess(function: Any, names: tuple[str, ...]) -> Guess | ComponentLayout | None:
    """Return what a search knows of `function`, whose estimated parameters are `names`."""
    if hasattr(type(function), "create_layout"):
        return function.create_layout(names)
    if (rule := find_start_rule(function)) is None:
        return None
    roles = DECLARED_ROLES.get(function, {})
    # A peak with a second shape parameter often ends on a bound, where the general search is long.
    if sum(role.kind in ("width", "shape") for role in roles.values()) > 1:
        indices = {name: index for index, name in enumerate(names)}
        return ComponentLayout((describe_component(function, 0, roles, indices),), len(names))
    pair = tuple(
        names.index(name) for name in EXCHANGEABLE_RATES.get(function, ()) if name in names
    )
    return Guess(rule, names, pair if len(pair) == 2 else ())
