"""A context variable, for values that cannot be passed as arguments because user code lies between the calls."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Generic, TypeVar

T = TypeVar("T")


class ContextValue(Generic[T]):
    def __init__(self, default: T) -> None:
        self._variable = contextvars.ContextVar("dopamine_lm", default=default)

    def get(self) -> T:
        return self._variable.get()

    @contextlib.contextmanager
    def set_to(self, value: T) -> Iterator[None]:
        token = self._variable.set(value)
        try:
            yield
        finally:
            self._variable.reset(token)
