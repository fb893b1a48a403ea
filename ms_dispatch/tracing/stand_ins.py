"""Stand-ins that let a trace see what NumPy has no hook for: `TABLE[ids]`, `np.zeros(x.shape)`.

They act just as the originals do, unless a trace is running, so other threads notice nothing.
"""

from __future__ import annotations

import functools
import operator
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from ms_dispatch.tracing.indexing import take
from ms_dispatch.tracing.shaping import at_least, full
from ms_dispatch.tracing.sizes import Size
from ms_dispatch.tracing.trace import active, refuse
from ms_dispatch.tracing.tracer import Tracer, lift, node, tracers_in

_GENERATORS = ("Generator", "RandomState")


def _is_traced(key: Any) -> bool:
    if isinstance(key, tuple):
        return any(map(_is_traced, key))
    if isinstance(key, slice):
        return _is_traced((key.start, key.stop, key.step))
    return isinstance(key, (Tracer, Size))


class Weights(np.ndarray[Any, Any]):
    """A view of an array that can be indexed by traced arrays and sizes."""

    def __getitem__(self, key: Any) -> Any:
        return lift(self)[key] if _is_traced(key) else super().__getitem__(key)

    def take(self, indices: Any, axis: Any = None, out: Any = None, mode: Any = "raise") -> Any:
        if _is_traced(indices) and out is None and mode == "raise":
            return take(self, indices, axis)
        return super().take(indices, axis, out, mode)

    def dot(self, b: Any, out: Any = None) -> Any:
        return np.dot(self, b, out=out)

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return array[()] if return_scalar else array.view(Weights if active() else np.ndarray)


def _full(shape: Any, fill_value: Any, dtype: Any = None) -> Any:
    """Arrays of types that cannot be traced are left to NumPy."""
    if dtype is None and not _is_traced(fill_value) and not tracers_in(fill_value):
        dtype = np.asarray(fill_value).dtype
    return full(shape, fill_value, dtype) if np.dtype(dtype).kind in "biuf" else NotImplemented


def _filled(number: int, shape: Any, dtype: Any = None) -> Any:
    return _full(shape, number, float if dtype is None else dtype)


def _as_array(a: Any, dtype: Any = None) -> Any:
    return lift(a, dtype) if tracers_in(a) else NotImplemented


def _array(object: Any, dtype: Any = None, *, copy: bool | None = True) -> Any:
    result = _as_array(object, dtype)
    return result.copy() if copy and isinstance(result, Tracer) else result


def _contiguous(a: Any, dtype: Any = None) -> Any:
    """Only the strides would tell whether this is `a` itself or a copy."""
    return at_least(1, lift(a, dtype)).viewed(Tracer.copy) if tracers_in(a) else NotImplemented


def _like(function: Callable[..., Any]) -> Callable[..., Any]:
    """The result can be written to, even where it is modelled on a real array."""

    def make(a: Any, *arguments: Any, **keywords: Any) -> Any:
        is_numeric = isinstance(a, np.ndarray) and a.dtype.kind in "biuf"
        return function(lift(a) if is_numeric else a, *arguments, **keywords)

    return make


def _of_a_list(function: Callable[..., Any]) -> Callable[..., Any]:
    """NumPy does not look for traced arrays inside the list of `np.mean([a, b], 0)`."""

    def call(a: Any, *arguments: Any, **keywords: Any) -> Any:
        return function(lift(a) if tracers_in(a) else a, *arguments, **keywords)

    return call


def _arange(*terms: Any, dtype: Any = None) -> Any:
    if not _is_traced(terms) or not all(isinstance(term, int) for term in terms):
        return np.arange(*(int(x) if isinstance(x, Size) else x for x in terms), dtype=dtype)
    start, limit, step = (0, *terms, 1) if len(terms) == 1 else (*terms, 1)[:3]
    result = lift(node("Range", lift(start), lift(limit), lift(step)), dtype)
    result.materialize = lambda: np.arange(*map(int, terms), dtype=dtype)
    return result


def _eye(N: Any, M: Any = None, k: Any = 0, dtype: Any = float) -> Any:
    return lift(lift(_arange(N))[:, None] + k == _arange(N if M is None else M), dtype)


def _tri(N: Any, M: Any = None, k: Any = 0, dtype: Any = float) -> Any:
    return lift(lift(_arange(N))[:, None] + k >= _arange(N if M is None else M), dtype)


_MAKERS: dict[str, Callable[..., Any]] = {
    "arange": _arange,
    "array": _array,
    "asanyarray": _as_array,
    "asarray": _as_array,
    "ascontiguousarray": _contiguous,
    "empty": functools.partial(_filled, 0),
    "eye": _eye,
    "full": _full,
    "ones": functools.partial(_filled, 1),
    "tri": _tri,
    "zeros": functools.partial(_filled, 0),
    **{
        f"{name}_like": _like(getattr(np, f"{name}_like"))
        for name in ("empty", "full", "ones", "zeros")
    },
}
_REDUCTIONS = (
    *("argmax", "argmin", "average", "max", "mean", "median"),
    *("min", "prod", "std", "sum", "var"),
)


def _making(maker: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
    def make(*arguments: Any, **keywords: Any) -> Any:
        is_known = keywords.keys() <= {"dtype", "copy", "k", "fill_value"}
        result = maker(*arguments, **keywords) if is_known else NotImplemented
        if result is NotImplemented:
            result = original(*arguments, **keywords)
        return result[...] if isinstance(result, Tracer) and result.is_scalar else stand_in(result)

    return make


def _is_generator(content: Any) -> bool:
    """Asks by name, as numpy.random is slow to import."""
    kind = type(content)
    return kind.__name__ in _GENERATORS and kind.__module__.startswith("numpy.random")


class _Random:
    """numpy.random, or a generator. Numbers drawn while tracing would be those of every call."""

    def __init__(self, original: Any) -> None:
        self._original = original

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._original, name)
        if active() is not None and _is_generator(getattr(member, "__self__", None)):
            refuse("random numbers would be the same in every call; pass them as an argument")
        return member


class _NumPy(types.ModuleType):
    """NumPy, with functions for making arrays that take traced arrays and sizes."""

    def __getattr__(self, name: str) -> Any:
        original = getattr(np, name)
        if active() is None:
            return original
        if name in _MAKERS:
            return _making(_MAKERS[name], original)
        if name in _REDUCTIONS:
            return _of_a_list(original)
        return _Random(original) if name == "random" else original


_NUMPY = _NumPy("numpy")


def stand_in(content: Any) -> Any:
    """Anything that needs none stands for itself."""
    kind = type(content)
    if content is np:
        return _NUMPY
    if kind is np.ndarray:
        return content.view(Weights)
    if kind is tuple or (issubclass(kind, tuple) and hasattr(kind, "_make")):
        items = list(map(stand_in, content))
        is_same = all(map(operator.is_, items, content))
        return content if is_same else getattr(kind, "_make", tuple)(items)
    return _Random(content) if _is_generator(content) else content
