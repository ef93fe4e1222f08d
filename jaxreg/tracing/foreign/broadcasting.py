"""Calling a function once for many argument sets, which hide in the batch axis of proxies.

Unlike arrays with an extra axis, proxies cannot mix the sets, whichever branch the function takes.
Where the sets disagree on a condition, the call is repeated for each side.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from jaxreg.arrays import host_functions
from jaxreg.arrays.host_array import HostArray, map_elements
from jaxreg.tracing.foreign.proxy import ArrayProxy, ProxyCall

MIN_BATCH_SIZE = 12  # below which separate calls are faster
_MAX_CALL_COUNT = 64
_ELEMENTWISE = {np.clip, np.imag, np.isclose, np.nan_to_num, np.real, np.sinc, np.where}


class _DivergentBranchError(Exception):
    def __init__(self, mask: np.ndarray) -> None:
        self.mask = mask


class _BatchProxy(ArrayProxy):
    __slots__ = ()
    value_type = HostArray

    @staticmethod
    def find_ufunc(ufunc: np.ufunc) -> Callable[..., Any] | None:
        is_elementwise = ufunc.signature is None and ufunc.nout == 1
        return partial(map_elements, ufunc) if is_elementwise else None

    @staticmethod
    def find_function(function: Callable[..., Any]) -> Callable[..., Any] | None:
        if function in _ELEMENTWISE:
            return partial(_apply_elementwise, function)
        is_numpy = function.__module__ == "numpy"
        return getattr(host_functions, function.__name__, None) if is_numpy else None

    def __bool__(self) -> bool:  # type: ignore[override]
        if self.size != 1:
            self.refuse("the truth value of an array")
        mask = np.asarray(self.value.data, bool).ravel()
        if mask.any() != mask.all():
            self.call.fail(_DivergentBranchError(mask))
        return bool(mask[0])


def _apply_elementwise(function: Callable[..., Any], *operands: Any) -> HostArray:
    arrays = (np.asarray(item) if type(item) in (list, tuple) else item for item in operands)
    if function is np.where and len(operands) == 1:
        raise TypeError("np.where(condition) is not elementwise.")
    return map_elements(function, *arrays)


def call_broadcast(
    function: Callable[..., Any], operands: Sequence[np.ndarray], count: int
) -> Iterator[tuple[np.ndarray, Any]]:
    """Yield indices of argument sets and their result, which may hold proxies of `HostArray`.

    Each operand's first axis has length `count`, or 1 if it is shared. The sets that are never
    yielded need separate calls.
    """
    pending = [np.arange(count)]
    for _ in range(_MAX_CALL_COUNT):
        if not pending:
            return
        indices, call = pending.pop(), ProxyCall(_BatchProxy)
        arguments = [
            call.wrap(HostArray(np.moveaxis(operand, 0, -1).take(indices, -1), 1))
            if len(operand) > 1
            else operand[0].copy()
            for operand in operands
        ]
        try:
            result = call.run(function, *arguments)
        except _DivergentBranchError as error:
            parts = indices[error.mask], indices[~error.mask]
            pending += [part for part in parts if len(part) >= MIN_BATCH_SIZE]
        except Exception:
            continue  # a separate call shows whether the function itself fails
        else:
            yield indices, result
