"""A stand-in for a NumPy array, which receives NumPy's calls through its dispatch protocols."""

import operator
from collections.abc import Callable, Iterator
from functools import partial
from numbers import Number
from typing import Any, ClassVar, NoReturn, Self

import numpy as np

_MAX_ITERATED_LENGTH = 32  # a loop over more elements is a loop over rows
_MAX_OPERATION_COUNT = 3000  # beyond which a loop has been unrolled
_METHODS = frozenset(
    "all any argmax argmin clip conj conjugate cumprod cumsum dot max mean min prod ravel repeat "
    "round squeeze std sum take var".split()
)
_REDUCTIONS = {np.add: np.sum, np.multiply: np.prod, np.maximum: np.max, np.minimum: np.min}
_SHAPE_FUNCTIONS = {np.ndim: "ndim", np.shape: "shape", np.size: "size"}


class UnsupportedOperationError(TypeError):
    """A proxy cannot perform an operation as an array would."""


class ProxyCall:
    """One call of a function on proxies. It records errors, which the function may catch."""

    def __init__(self, proxy_type: type["ArrayProxy"]) -> None:
        self._proxy_type, self._operation_count = proxy_type, 0
        self._errors: list[Exception] = []

    def run(self, function: Callable[..., Any], *args: Any) -> Any:
        """Return `function(*args)`, or raise the first error of an operation on a proxy."""
        try:
            return function(*args)
        finally:
            if self._errors:
                raise self._errors[0]

    def fail(self, error: Exception) -> NoReturn:
        self._errors.append(error)
        raise error

    def apply(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call `function` on the values of proxies, and wrap the arrays that it returns."""
        self._operation_count += 1
        try:
            if self._operation_count > _MAX_OPERATION_COUNT:
                raise UnsupportedOperationError("The function has too many operations.")
            options = {name: unwrap(value) for name, value in kwargs.items()}
            return self.wrap(function(*unwrap(args), **options))
        except Exception as error:
            self.fail(error)

    def wrap(self, value: Any) -> Any:
        if type(value) in (tuple, list):
            return type(value)(map(self.wrap, value))
        is_wrapped = isinstance(value, self._proxy_type.value_type)
        return self._proxy_type(value, self) if is_wrapped else value


def unwrap(value: Any) -> Any:
    """Replace proxies by their values, also within tuples and lists."""
    if type(value) in (tuple, list):
        return type(value)(map(unwrap, value))
    return value.value if isinstance(value, ArrayProxy) else value


def _convert_operand(value: Any) -> Any:
    """NumPy's elementwise operations also take lists and pandas columns."""
    return value if isinstance(value, ArrayProxy | Number) else np.asarray(value)


def _create_operator(function: Callable[..., Any], is_reflected: bool = False) -> Any:
    def apply_operator(self: "ArrayProxy", *others: Any) -> Any:
        operands = [self, *(self.convert_operand(other) for other in others)]
        return self.call.apply(function, *operands[:: -1 if is_reflected else 1])

    return apply_operator


def _create_operators(function: Callable[..., Any]) -> tuple[Any, Any, Any]:
    """Return the plain, the reflected and the in-place operator."""
    plain = _create_operator(function)

    def apply_in_place(self: "ArrayProxy", other: Any) -> Any:
        # NumPy's scalars are immutable, but an array changes under all of its names.
        return self.assign(plain(self, other)) if self.ndim else plain(self, other)

    return plain, _create_operator(function, True), apply_in_place


class ArrayProxy:
    """Wraps an immutable `value`. A subclass supplies the implementations of NumPy's functions."""

    __slots__ = ("call", "value")
    value_type: ClassVar[Any]

    def __init__(self, value: Any, call: ProxyCall) -> None:
        self.value, self.call = value, call

    @staticmethod
    def find_ufunc(ufunc: np.ufunc) -> Callable[..., Any] | None:
        raise NotImplementedError

    @staticmethod
    def find_function(function: Callable[..., Any]) -> Callable[..., Any] | None:
        raise NotImplementedError

    def convert_operand(self, value: Any) -> Any:
        return value if isinstance(value, self.value_type) else _convert_operand(value)

    def assign(self, result: Self) -> Self:
        if result.shape != self.shape:
            self.refuse("an in-place operation that changes the shape")
        self.value = result.value
        return self

    def refuse(self, operation: str = "a conversion") -> NoReturn:
        self.call.fail(UnsupportedOperationError(f"A proxy does not support {operation}."))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if method == "reduce" and ufunc in _REDUCTIONS:
            return _REDUCTIONS[ufunc](*inputs, **{"axis": 0} | options)  # type: ignore[operator]
        target, *others = options.pop("out", (None,))
        function = self.find_ufunc(ufunc) if method == "__call__" else None
        if function is None or options or others or not isinstance(target, ArrayProxy | None):
            self.refuse(f"{ufunc.__name__}.{method} with these arguments")
        result = self.call.apply(function, *map(self.convert_operand, inputs))
        return result if target is None else target.assign(result)

    def __array_function__(self, function: Any, types: Any, args: tuple, kwargs: dict) -> Any:
        if function in _SHAPE_FUNCTIONS and len(args) + len(kwargs) == 1:
            return getattr(self, _SHAPE_FUNCTIONS[function])
        if (replacement := self.find_function(function)) is None:
            self.refuse(function.__name__)
        return self.call.apply(replacement, *args, **kwargs)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """With this, `isinstance` and `np.isscalar` answer as they do for the real argument."""
        return np.ndarray if self.ndim else self.dtype.type

    # A getter in C leaves the user's frame as the caller, which `length_dependence` inspects.
    shape: Any = property(operator.attrgetter("value.shape"))
    ndim: Any = property(operator.attrgetter("value.ndim"))
    size: Any = property(operator.attrgetter("value.size"))
    dtype: Any = property(operator.attrgetter("value.dtype"))
    real, imag, T = property(np.real), property(np.imag), property(np.transpose)

    def __getattr__(self, name: str) -> Any:
        if name in _METHODS:
            return partial(getattr(np, name), self)
        if name in ("astype", "reshape", "transpose"):
            return partial(self.call.apply, getattr(self.value, name))
        if name in ("copy", "flatten"):
            return lambda: self.call.wrap(self.value if name == "copy" else self.value.ravel())
        if not name.startswith("_") and hasattr(np.ndarray, name):
            self.refuse(f"the attribute {name}")
        raise AttributeError(name)

    def __len__(self) -> int:
        return self.call.apply(len, self) if self.ndim else len(self.value)

    def __iter__(self) -> Iterator[Self]:
        if len(self) > _MAX_ITERATED_LENGTH:
            self.refuse("iteration over rows")
        return (self[index] for index in range(len(self)))

    def __getitem__(self, key: Any) -> Self:
        return self.call.apply(operator.getitem, self, np.array(key) if type(key) is list else key)

    def _refuse_conversion(self, *args: Any, **kwargs: Any) -> NoReturn:
        self.refuse()

    __array__ = __bool__ = __complex__ = __float__ = __index__ = __int__ = _refuse_conversion
    __hash__ = __round__ = __setitem__ = _refuse_conversion

    __add__, __radd__, __iadd__ = _create_operators(operator.add)
    __sub__, __rsub__, __isub__ = _create_operators(operator.sub)
    __mul__, __rmul__, __imul__ = _create_operators(operator.mul)
    __truediv__, __rtruediv__, __itruediv__ = _create_operators(operator.truediv)
    __floordiv__, __rfloordiv__, __ifloordiv__ = _create_operators(operator.floordiv)
    __mod__, __rmod__, __imod__ = _create_operators(operator.mod)
    __pow__, __rpow__, __ipow__ = _create_operators(operator.pow)
    __matmul__, __rmatmul__, __imatmul__ = _create_operators(operator.matmul)
    __and__, __rand__, __iand__ = _create_operators(operator.and_)
    __or__, __ror__, __ior__ = _create_operators(operator.or_)
    __xor__, __rxor__, __ixor__ = _create_operators(operator.xor)
    __lt__, __le__ = _create_operator(operator.lt), _create_operator(operator.le)
    __gt__, __ge__ = _create_operator(operator.gt), _create_operator(operator.ge)
    __eq__, __ne__ = _create_operator(operator.eq), _create_operator(operator.ne)
    __neg__, __pos__ = _create_operator(operator.neg), _create_operator(lambda value: value)
    __abs__, __invert__ = _create_operator(abs), _create_operator(operator.invert)
