"""Lets threads use one object in turn."""

import threading
from collections.abc import Callable
from typing import Any, TypeVar

_T = TypeVar("_T")


class Turns:
    """It takes a function, not a `with` block: an interrupt on the way into a Python `__exit__` would skip its work."""

    def __init__(self) -> None:
        self._lock: Any = threading.RLock()

    @property
    def is_mine(self) -> bool:
        """Whether this thread is within `take`."""
        return bool(self._lock._is_owned())

    def take(self, call: Callable[[], _T]) -> _T:
        """Wait for other threads' calls to end, and make this one."""
        if self.is_mine:
            return call()
        try:
            with self._lock:
                result = call()
        except BaseException:
            if self.is_mine:  # The interrupt came between the call and the release.
                self._lock.release()
            raise
        return result
