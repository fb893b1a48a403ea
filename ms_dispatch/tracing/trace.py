"""The state of one run of a function on tracers."""

from __future__ import annotations

import contextlib
import contextvars
import linecache
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any, NoReturn

import numpy as np

from ms_dispatch.dispatch.traits import INTERCEPT
from ms_dispatch.errors import CaptureError
from ms_dispatch.graph import Value, constant_spec
from ms_dispatch.graph.dtypes import is_numeric
from ms_dispatch.plan.specialize import Specializer

PASS_STATE = "pass state as an argument, and return it"
_LIBRARY_PATHS = (
    *(os.path.dirname(path) + os.sep for path in (np.__file__, os.path.dirname(__file__))),
    contextlib.__file__,
)
_ARITHMETIC = ("__mul__", "__array_ufunc__")
_active: contextvars.ContextVar[Trace | None] = contextvars.ContextVar("trace", default=None)


class Interruption(BaseException):
    """Ends a trace at a call whose result's shape only running it can tell."""

    def __init__(self, function: Callable[..., Any], arguments: Any) -> None:
        self.function, self.arguments = function, arguments


class Trace:
    """Collects typed nodes. `answers` are the results of the calls that ended earlier traces."""

    def __init__(self, builder: Specializer) -> None:
        self.builder = builder
        self.answers: list[Any] = []
        #: The first refusal, which counts even if NumPy or the function swallows it.
        self.refusal: CaptureError | None = None
        #: The identities of the lists that outlive a call.
        self.outer_lists: set[int] = set()
        self._weights: dict[int, tuple[Any, Value]] = {}

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        token = _active.set(self)
        try:
            yield
        except Exception as error:
            if self.refusal is None or self.refusal is error:
                raise
            raise self.refusal from None
        finally:
            _active.reset(token)
        if self.refusal is not None:
            raise self.refusal

    def add(self, op: str, *inputs: Any, **attributes: Any) -> Any:
        """Adds a node that is named after the line which asked for it."""
        frame = user_frame()
        name = f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"
        with self.builder.naming(name):
            return self.builder.add(op, *inputs, **attributes)

    def refuse_kept_lists(self, operands: Iterable[Any]) -> None:
        """Later calls would not add to such a list, as the function's body does not run again."""
        for operand in operands:
            if id(operand) in self.outer_lists and any(hasattr(x, INTERCEPT) for x in operand):
                refuse(f"this list keeps arrays from one call to the next; {PASS_STATE}")

    def weight(self, array: np.ndarray[Any, Any]) -> Value:
        """A copy of an array that the function brought along. Each is copied once."""
        require_plain(array)
        if not is_numeric(array.dtype):
            refuse(f"arrays of {array.dtype} cannot be captured")
        _, value = self._weights.get(id(array), (None, None))
        if value is None or not _is_unchanged(array, value.spec):
            value = Value(spec=constant_spec(np.array(array, order="C")))
            self._weights[id(array)] = (array, value)
        return value


def require_plain(array: np.ndarray[Any, Any]) -> None:
    """Refuses a subclass with arithmetic of its own, such as a masked array or a matrix."""
    kind = type(array)
    if any(getattr(kind, name) is not getattr(np.ndarray, name) for name in _ARITHMETIC):
        refuse(f"a {kind.__name__} cannot be captured, as it does not compute like an ndarray")


def _is_unchanged(array: np.ndarray[Any, Any], spec: Any) -> bool:
    return bool(array.shape == spec.shape and array.tobytes() == spec.value.tobytes())


def active() -> Trace | None:
    return _active.get()


def current() -> Trace:
    trace = _active.get()
    if trace is None:
        refuse("an array from inside a captured function is used after its tracing ended")
    return trace


def is_library_file(path: str) -> bool:
    """Whether it is our own source, NumPy's, or that of our context managers."""
    return path.startswith(_LIBRARY_PATHS)


def user_frame() -> FrameType:
    """The innermost frame that is neither ours nor NumPy's."""
    frame = sys._getframe(1)
    while frame.f_back and is_library_file(frame.f_code.co_filename):
        frame = frame.f_back
    return frame


def refuse(reason: str) -> NoReturn:
    """Raises a CaptureError that names the line being traced."""
    frame = user_frame()
    path, number = frame.f_code.co_filename, frame.f_lineno
    line = linecache.getline(path, number, frame.f_globals).strip()
    error = CaptureError(f"{path}:{number}: {reason}" + (f"\n    {line}" if line else ""))
    trace = _active.get()
    if trace is not None and trace.refusal is None:
        trace.refusal = error
    raise error
