"""A bounded cache that threads share."""

import atexit
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager


class Cache[Value]:
    """Keeps the most recently used values. Each is built once, even if threads ask at once."""

    def __init__(self, max_size: int) -> None:
        self._max_size = max_size
        self._values: OrderedDict[Hashable, Value] = OrderedDict()
        self._access_lock, self._build_lock = threading.Lock(), threading.RLock()
        # JAX keeps jaxreg's modules alive past finalization. A cached user function would keep its
        # script's globals alive with them, and the script's unclosed files would not be flushed.
        atexit.register(self.clear)

    def get(self, key: Hashable, build: Callable[[], Value]) -> Value:
        """Return the value for `key`, from `build()` if it is not cached."""
        if (value := self.find(key)) is None:
            with self._build_lock:
                if (value := self.find(key)) is None:
                    self.store(key, value := build())
        return value

    def store(self, key: Hashable, value: Value) -> None:
        with self._access_lock:
            self._values[key] = value
            if len(self._values) > self._max_size:
                self._values.popitem(last=False)

    def clear(self) -> None:
        self._values = OrderedDict()

    @contextmanager
    def clear_temporarily(self) -> Iterator[None]:
        previous, self._values = self._values, OrderedDict()
        try:
            yield
        finally:
            with self._access_lock:
                merged = previous | self._values
                self._values = OrderedDict(list(merged.items())[-self._max_size :])

    def find(self, key: Hashable) -> Value | None:
        with self._access_lock:
            if (value := self._values.get(key)) is not None:
                self._values.move_to_end(key)
            return value
