"""Swaps what a function can reach by name for stand-ins, while it is traced."""

from __future__ import annotations

import contextlib
import functools
import sysconfig
import types
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ms_dispatch.dispatch.forks import lock_held_across_forks
from ms_dispatch.tracing.sizes import Size
from ms_dispatch.tracing.stand_ins import stand_in
from ms_dispatch.tracing.trace import PASS_STATE, current, is_library_file, refuse
from ms_dispatch.tracing.tracer import Tracer, tracers_in

#: The search for arrays gives up after this many objects.
_MAX_OBJECTS = 20_000
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_swapping = lock_held_across_forks()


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
        return [(holder, key) for key in list(holder)[:_MAX_OBJECTS]]
    if isinstance(holder, tuple) or type(holder) is list:
        return [(holder, index) for index in range(min(len(holder), _MAX_OBJECTS))]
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
        for container, key in _slots(holder) if len(queue) < _MAX_OBJECTS else ():
            content = container[key]
            if not isinstance(container, tuple):
                slots.append(_Slot(container, key, content, stand_in(content)))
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
def swapped(*roots: Any) -> Iterator[None]:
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
