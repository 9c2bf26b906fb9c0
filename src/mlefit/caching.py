"""A bounded cache for values that are expensive to create, such as compiled functions."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable


class LruCache[Value]:
    """Keeps the `max_size` most recently used values. Concurrent callers create a value once."""

    def __init__(self, max_size: int) -> None:
        self.max_size = max_size
        self.entries: OrderedDict[Hashable, Value] = OrderedDict()
        self._lock = threading.RLock()

    def get_or_create(self, key: Hashable, create: Callable[[], Value]) -> Value:
        with self._lock:
            value = self.entries[key] = self.entries.pop(key) if key in self.entries else create()
            if len(self.entries) > self.max_size:
                self.entries.popitem(last=False)
            return value
