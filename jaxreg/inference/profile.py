"""The root search for the limits of profile intervals. The caller runs the refits, in batches."""

from typing import NamedTuple

import numpy as np

from jaxreg.arrays.types import Array

_MAX_DISTANCE = 1e8  # in initial steps; beyond it the interval is considered unbounded
_MAX_PROBES = 150


class SearchInputs(NamedTuple):
    """One entry for each limit.

    A position is the parameter, negated for a lower limit so that it increases outward. A probe is
    a refit at a position, and its root is √(increase in scaled deviance), which is nearly linear.
    """

    origin: Array  # the position of the estimate
    params: Array  # at the origin
    is_inside: Array  # the origin lies inside the interval, as it does unless it is infinite
    tangent: Array  # the derivative of the parameters in the position
    step: Array  # the distance of the first probe
    bound: Array  # the largest valid position
    cutoff: Array  # the root at the limit
    tolerance: Array  # the relative width at which a bracket around a discontinuity is closed


class _Bracket(NamedTuple):
    """The last probes on either side of each limit."""

    has_inner: Array
    inner_position: Array  # like `inner_params`, that of the origin until there is such a probe
    inner_root: Array
    inner_params: Array
    inner_slope: Array  # of the parameters in the position
    outer_position: Array  # NaN until there is such a probe
    outer_root: Array
    is_outer_reliable: Array
    has_retried: Array


class LimitSearch:
    """Finds many limits at once, each within a bracket.

    While any search is `active`, refit each of those at its `position` from its `initial_params`,
    and call `record_probes`. `limits` then holds the positions, or NaN where refits failed.
    """

    def __init__(self, inputs: SearchInputs) -> None:
        origin, is_inside, count = inputs.origin, inputs.is_inside, len(inputs.origin)
        self.active, self.limits, self._inputs = np.arange(count), inputs.bound.copy(), inputs
        self.position = np.minimum(origin + inputs.step * is_inside, inputs.bound)
        zeros, unset = np.zeros(count), np.zeros(count, bool)
        inner = is_inside, origin, zeros, inputs.params, inputs.tangent
        self._bracket = _Bracket(*inner, zeros + np.nan, zeros, unset, unset)
        self._recent = np.full((count, 2, 3), np.nan)  # the last positions and roots, newest last
        self._recent[is_inside, :, -1] = np.column_stack([origin, zeros])[is_inside]
        self._round_count = 0
        self._keep_searches(~(is_inside & (origin >= inputs.bound)))

    @property
    def initial_params(self) -> np.ndarray:
        """The linear extrapolation of the last inner probes to `position`."""
        bracket = self._bracket
        distance = self.position - bracket.inner_position
        return bracket.inner_params + bracket.inner_slope * distance[:, None]

    @np.errstate(all="ignore")
    def record_probes(self, roots: Array, params: Array, is_reliable: Array) -> None:
        """A root is infinite outside the model's domain. A refit that stopped early is not
        reliable, since the profile may be lower."""
        inputs, newest = self._inputs, np.column_stack([self.position, roots])[..., None]
        self._round_count += 1
        self._recent = np.concatenate([self._recent[..., 1:], newest], axis=2)
        self._update_bracket(roots, params, is_reliable)
        bracket, probe_count = self._bracket, self._round_count + inputs.is_inside
        estimate, error = self._interpolate_limit()
        previous, residual = np.abs(self._recent[:, 1, -2:].T - inputs.cutoff)
        extended, is_unbounded = self._extend_bracket(estimate)
        narrowed, is_retry, is_closed = self._narrow_bracket(estimate, residual > previous / 2)
        inward = self.position - inputs.step * 2.0 ** np.minimum(probe_count - 1, 60)
        is_open = np.isnan(bracket.outer_position)
        is_bracketed = ~is_open & bracket.has_inner
        self.position = np.where(is_open, extended, np.where(is_bracketed, narrowed, inward))
        self._bracket = bracket._replace(has_retried=bracket.has_retried | is_bracketed & is_retry)
        conditions = [(residual < 1e-4) & (error < 1e-9), probe_count > _MAX_PROBES]
        conditions += [is_open & is_unbounded, is_bracketed & is_closed]
        converged = np.where(is_reliable, np.minimum(estimate, inputs.bound), np.nan)
        closed = np.where(bracket.is_outer_reliable, bracket.inner_position, np.nan)
        self.limits[self.active] = np.select(conditions, [converged, np.nan, inputs.bound, closed])
        self._keep_searches(~np.any(conditions, axis=0))

    def _keep_searches(self, mask: np.ndarray) -> None:
        if not mask.all():
            self.active, self.position = self.active[mask], self.position[mask]
            self._inputs = SearchInputs(*(values[mask] for values in self._inputs))
            self._bracket = _Bracket(*(values[mask] for values in self._bracket))
            self._recent = self._recent[mask]

    def _update_bracket(self, roots: Array, params: Array, is_reliable: Array) -> None:
        old, position, is_inner = self._bracket, self.position, roots < self._inputs.cutoff
        distance = (position - old.inner_position)[:, None]
        secant = (params - old.inner_params) / distance
        slope = np.where(old.has_inner[:, None] & (distance > 0), secant, self._inputs.tangent)
        is_passed = is_inner & (old.outer_position <= position)
        outer_position = np.where(is_passed, np.nan, old.outer_position)
        self._bracket = _Bracket(
            has_inner=old.has_inner | is_inner,
            inner_position=np.where(is_inner, position, old.inner_position),
            inner_root=np.where(is_inner, roots, old.inner_root),
            inner_params=np.where(is_inner[:, None], params, old.inner_params),
            inner_slope=np.where(is_inner[:, None], slope, old.inner_slope),
            outer_position=np.where(is_inner, outer_position, position),
            outer_root=np.where(is_inner, old.outer_root, roots),
            is_outer_reliable=np.where(is_inner, old.is_outer_reliable, is_reliable),
            has_retried=old.has_retried & ~is_passed,
        )

    def _interpolate_limit(self) -> tuple[Array, Array]:
        """Return the limits by inverse interpolation of three or two probes, and their errors."""
        inputs, count = self._inputs, len(self.active)
        estimate, error = np.full(count, np.nan), np.full(count, np.inf)
        for count in (2, 3):
            positions, roots = self._recent[:, :, -count:].transpose(1, 2, 0)
            ordered = np.take_along_axis(roots, np.argsort(positions, 0, kind="stable"), axis=0)
            is_monotonic = (ordered[:-1] < ordered[1:]).all(axis=0) & (ordered[-1] < np.inf)
            value = positions[-1]
            for node in range(count - 1):  # Lagrange's form
                others = roots[np.arange(count) != node]
                weight = np.prod((inputs.cutoff - others) / (roots[node] - others), axis=0)
                value = value + (positions[node] - positions[-1]) * weight
            scale = np.minimum(abs(value - inputs.origin), abs(value) + inputs.step) + 1e-300
            product = np.minimum(abs(value - positions) / scale, 1).prod(axis=0)
            estimate = np.where(is_monotonic, value, estimate)
            error = np.where(is_monotonic, product, error)
        return estimate, error

    def _extend_bracket(self, estimate: Array) -> tuple[Array, Array]:
        """Return the next positions, and whether the limit is the bound."""
        position, step, bound = self.position, self._inputs.step, self._inputs.bound
        distance = np.maximum(position - self._inputs.origin, step)
        cap = position + distance * np.where(distance < 20 * step, 1.5, 15)
        target = np.where((position < estimate) & (estimate < cap), estimate, cap)
        return np.minimum(target, bound), (position >= bound) | (distance > _MAX_DISTANCE * step)

    def _narrow_bracket(self, estimate: Array, is_slow: Array) -> tuple[Array, Array, Array]:
        """Return the next positions, whether each is a retry, and whether the bracket is closed."""
        inputs, bracket = self._inputs, self._bracket
        low, high = bracket.inner_position, bracket.outer_position
        scale = np.minimum(abs(high - inputs.origin), np.maximum(abs(high), 1e-3 * inputs.step))
        # A discontinuity suggests a local optimum. Repeat that refit from a closer start.
        is_retry = (high - low < 0.02 * scale) & (bracket.outer_root - bracket.inner_root > 0.25)
        is_retry &= ~bracket.has_retried
        is_usable = (low < estimate) & (estimate < high) & ~is_slow
        position = np.where(is_retry, high, np.where(is_usable, estimate, low + (high - low) / 2))
        return position, is_retry, ~is_retry & (high - low <= inputs.tolerance * scale)
