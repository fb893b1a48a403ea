"""Lets a trace see what NumPy gives no hook for, such as `TABLE[ids]` and `np.zeros(x.shape)`.

While a function is traced, the arrays and the `numpy` module that it can reach by name are
swapped for stand-ins. These act just as the originals do, unless they are handed a traced
array or size, so other threads notice nothing.
"""

from __future__ import annotations

import contextlib
import functools
import operator
import sysconfig
import threading
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ms_dispatch.tracing.indexing import take
from ms_dispatch.tracing.shaping import at_least, full
from ms_dispatch.tracing.sizes import Size
from ms_dispatch.tracing.trace import PASS_STATE, active, current, is_library_file, refuse
from ms_dispatch.tracing.tracer import Tracer, lift, node, tracers_in

#: The search for arrays gives up after this many objects.
_MOST_OBJECTS = 20_000
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_swapping = threading.RLock()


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


def _filled(number: int, shape: Any, dtype: Any = None) -> Tracer:
    return full(shape, number, float if dtype is None else dtype)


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
    return lambda a, *arguments, **keywords: function(lift(a), *arguments, **keywords)


def _of_a_list(function: Callable[..., Any]) -> Callable[..., Any]:
    """NumPy does not look for traced arrays inside the list of `np.mean([a, b], 0)`."""

    def call(a: Any, /, *arguments: Any, **keywords: Any) -> Any:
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
    "full": full,
    "ones": functools.partial(_filled, 1),
    "tri": _tri,
    "zeros": functools.partial(_filled, 0),
    **{
        f"{name}_like": _like(getattr(np, f"{name}_like"))
        for name in ("empty", "full", "ones", "zeros")
    },
}
_REDUCTIONS = (
    "argmax",
    "argmin",
    "average",
    "max",
    "mean",
    "median",
    "min",
    "prod",
    "std",
    "sum",
    "var",
)


class _NumPy(types.ModuleType):
    """NumPy, with functions for making arrays that take traced arrays and sizes."""

    def __getattr__(self, name: str) -> Any:
        original = getattr(np, name)
        if name in _REDUCTIONS and active() is not None:
            return _of_a_list(original)
        if name not in _MAKERS or active() is None:
            return original

        def make(*arguments: Any, **keywords: Any) -> Any:
            result = NotImplemented
            if keywords.keys() <= {"dtype", "copy", "k", "fill_value"}:
                result = _MAKERS[name](*arguments, **keywords)
            result = original(*arguments, **keywords) if result is NotImplemented else result
            if isinstance(result, Tracer) and result.is_scalar:
                return result[...]
            return _stand_in(result)

        return make


_NUMPY = _NumPy("numpy")


def _stand_in(content: Any) -> Any:
    """Anything that needs none stands for itself."""
    kind = type(content)
    if kind is tuple or (issubclass(kind, tuple) and hasattr(kind, "_make")):
        items = list(map(_stand_in, content))
        is_same = all(map(operator.is_, items, content))
        return content if is_same else getattr(kind, "_make", tuple)(items)
    return _NUMPY if content is np else content.view(Weights) if kind is np.ndarray else content


class _Cell:
    """A closure's cell as a container with one key."""

    def __init__(self, cell: types.CellType) -> None:
        self.cell = cell

    def __getitem__(self, key: None) -> Any:
        try:
            return self.cell.cell_contents
        except ValueError:
            return None

    def __setitem__(self, key: None, content: Any) -> None:
        self.cell.cell_contents = content


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)


def _slots(holder: Any) -> list[tuple[Any, Any]]:
    """The containers and keys through which `holder` reaches other objects."""
    if isinstance(holder, types.FunctionType):
        path = holder.__code__.co_filename
        if is_library_file(path) or (
            path.startswith(_STANDARD_LIBRARY) and "-packages" not in path
        ):
            return []
        scope = holder.__globals__
        named = [(scope, name) for name in _names(holder.__code__) if name in scope]
        return named + [(_Cell(cell), None) for cell in holder.__closure__ or ()]
    if isinstance(holder, types.MethodType):
        return _slots((holder.__func__, holder.__self__))
    if isinstance(holder, functools.partial):
        return _slots((holder.func, holder.args, holder.keywords))
    if isinstance(holder, dict):
        return [(holder, key) for key in list(holder)[:_MOST_OBJECTS]]
    if isinstance(holder, tuple) or type(holder) is list:
        return [(holder, index) for index in range(min(len(holder), _MOST_OBJECTS))]
    if isinstance(holder, (types.ModuleType, type)) or not hasattr(holder, "__dict__"):
        return []
    methods = [x for kind in type(holder).__mro__ for x in vars(kind).values()]
    return _slots((vars(holder), *(x for x in methods if isinstance(x, types.FunctionType))))


class _Slot(NamedTuple):
    """A variable, attribute or item; what it held, and what it holds while tracing."""

    container: Any
    key: Any
    original: Any
    placed: Any

    def content(self) -> Any:
        try:
            return self.container[self.key]
        except LookupError:
            return None


def _swap(roots: Sequence[Any], slots: list[_Slot]) -> None:
    queue, seen = list(roots), set(map(id, roots))
    for holder in queue:
        if type(holder) is list and not any(isinstance(x, Tracer) for x in holder):
            current().outer_lists.add(id(holder))
        for container, key in _slots(holder) if len(queue) < _MOST_OBJECTS else ():
            content = container[key]
            if not isinstance(container, tuple):
                slots.append(_Slot(container, key, content, _stand_in(content)))
                if slots[-1].placed is not content:
                    container[key] = slots[-1].placed
            if id(content) not in seen and not isinstance(content, (Tracer, Size)):
                seen.add(id(content))
                queue.append(content)


def _refuse_kept_arrays(slots: Sequence[_Slot]) -> None:
    """A constant that the function has stored, a cached mask say, becomes a real array."""
    for slot in slots:
        content = slot.content()
        if content is slot.placed or not tracers_in(content):
            continue
        array = content.known() if isinstance(content, Tracer) else None
        if array is None:
            place = "a variable" if slot.key is None else repr(slot.key)
            refuse(f"the function keeps an array in {place} for the next call; {PASS_STATE}")
        slot.container[slot.key] = array.copy()


@contextlib.contextmanager
def stand_ins(*roots: Any) -> Iterator[None]:
    """Swaps what `roots` can reach, and swaps it back."""
    slots: list[_Slot] = []
    with _swapping:
        try:
            _swap(roots, slots)
            yield
            _refuse_kept_arrays(slots)
        finally:
            for slot in reversed(slots):
                content = slot.content()
                is_ours = content is slot.placed or tracers_in(content)
                if content is not slot.original and is_ours:
                    slot.container[slot.key] = slot.original
