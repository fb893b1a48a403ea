"""What NumPy would do about a floating-point error, by `np.errstate` and the warnings filters."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import re
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

REASON = "np.errstate or the warnings filters ask for floating-point errors to be reported"
_KINDS = ("divide by zero", "overflow", "underflow", "invalid value")
_OF_STATISTICS = ("Mean of empty slice.", "Degrees of freedom <= 0 for slice")
_is_raising = contextvars.ContextVar("raising", default=False)


def are_unheeded() -> bool:
    """Whether it would at most print a warning."""
    modes = set(np.geterr().values())
    return modes <= {"ignore", "warn"} and not ("warn" in modes and _may_raise(_fits_an_error))


def statistics_may_raise() -> bool:
    """Whether a warning about too few elements would be an error. No `np.errstate` ends those."""
    return _may_raise(lambda message: any(map(message.match, _OF_STATISTICS)))


def warnings_filters() -> list[Any]:
    """A copy of those in force. From Python 3.14 on, a context may have its own."""
    return list(getattr(warnings, "_get_filters", lambda: warnings.filters)())


class _InThisThread(type):
    def __subclasscheck__(cls, category: type) -> bool:
        return _is_raising.get()


class _AnyOfThisThread(Warning, metaclass=_InThisThread):
    """Filters are the whole process's, so the category is what spares the other threads."""


@contextlib.contextmanager
def raising_warnings() -> Iterator[None]:
    """Within the block, this thread's warnings are exceptions."""
    token = _is_raising.set(True)
    try:
        with warnings.catch_warnings(action="error", category=_AnyOfThisThread):
            yield
    finally:
        _is_raising.reset(token)


def _may_raise(fits: Callable[[re.Pattern[str]], bool]) -> bool:
    for action, message, category, module, line in warnings_filters():
        if issubclass(RuntimeWarning, category):
            if action == "error" and (message is None or fits(message)):
                return True
            if message is None and module is None and not line:
                break
    return False


@functools.lru_cache
def _fits_an_error(message: re.Pattern[str]) -> bool:
    """Whether a filter's pattern fits the warning about any floating-point error."""
    ufuncs = [name for name, member in vars(np).items() if isinstance(member, np.ufunc)]
    places = [*ufuncs, *(f"scalar {name}" for name in ufuncs), "reduce", "accumulate", "cast"]
    texts = [f"{kind} encountered in {place}" for kind in _KINDS for place in places]
    is_named = any(kind in message.pattern for kind in _KINDS)
    return is_named or any(map(message.match, texts))
