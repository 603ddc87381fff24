"""Thread-safe in-memory LRU caches."""

import threading
from collections.abc import Callable, Hashable
from typing import Any, cast

from cachetools import LRUCache, cached


def memoize[**P, R](max_size: int, key: Callable[..., Hashable]) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Cache a function's last `max_size` results under `key(*arguments)`.

    A thread waits only if another thread is computing the same key.
    """
    return cast(Any, cached(LRUCache(max_size), key=key, condition=threading.Condition()))


class ResourceCache:
    """One LRU cache per kind of resource, such as scenes or models, owned by one object.

    An evicted value is dropped and not closed, because another thread may still be using it.
    """

    def __init__(self) -> None:
        self._getters: dict[str, Callable[[Hashable, Callable[[], Any]], Any]] = {}

    def get_or_create[R](self, kind: str, key: Hashable, create: Callable[[], R], *, max_size: int) -> R:
        """Return the value of `kind` under `key`, calling `create` if there is none.

        Args:
            kind: The name of the cache.
            key: Must change whenever any input of `create` does.
            create: Builds the value. Concurrent calls with the same key run it once.
            max_size: The number of values of this kind to keep. The first call for a kind sets it.
        """
        getter = self._getters.get(kind)
        if getter is None:
            new_getter = memoize(max_size, lambda key, _: key)(lambda _, create: create())
            getter = self._getters.setdefault(kind, new_getter)
        return cast(R, getter(key, create))

    def clear_values(self, kind: str) -> None:
        """Drop all values of `kind`."""
        self._getters.pop(kind, None)
