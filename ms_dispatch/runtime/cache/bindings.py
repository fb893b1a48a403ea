"""A kernel on objects, bound to its node's settings, as plain values.

Binding it anew would import its op, and with that most of the planner.
"""

from __future__ import annotations

import functools
import marshal
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from ms_dispatch import text
from ms_dispatch.native import objects

#: All that a stored binding can call, by name.
_CALLABLES: dict[str, Callable[..., object]] = {
    **{name: each for name, each in vars(objects).items() if callable(each)},
    **{each.__name__: each for each in (str, range, text.lowered, text.raised)},
}


def stored(bound: objects.Attempt) -> bytes:
    """Raises ValueError for settings that have no plain form."""
    return marshal.dumps([_plain(each) for each in (bound.kernel, *bound.settings)])


def restored(content: bytes, bind: Callable[[], Any]) -> objects.Attempt:
    """`bind` gives what was stored the slow way, for what the kernel declines or does not know."""
    bind = functools.cache(bind)

    def characters(position: int, ascii: str) -> objects.CharacterClass:
        return objects.CharacterClass(
            lambda c: c in ascii if c.isascii() else bind().settings[position].holds(c)
        )

    kernel: Any
    kernel, *settings = (
        characters(position, *parts) if kind == "characters" else _made(kind, *parts)
        for position, (kind, *parts) in enumerate(marshal.loads(content), -1)
    )
    return objects.Attempt(kernel, tuple(settings), lambda *inputs: bind().otherwise(*inputs))


def _plain(value: Any) -> tuple[object, ...]:
    if isinstance(value, objects.CharacterClass):
        return "characters", "".join(filter(value.holds, map(chr, range(128))))
    if isinstance(value, objects.Attempt):
        return "call", "Attempt", *map(_plain, (value.kernel, value.settings, value.otherwise))
    if isinstance(value, objects.Grams):
        return "call", "Grams", *map(_plain, value.arguments)
    if isinstance(value, range):
        return "call", "range", *map(_plain, (value.start, value.stop, value.step))
    if isinstance(value, functools.partial) and not value.keywords:
        return "partial", *map(_plain, (value.func, *value.args))
    if isinstance(value, np.ndarray):
        is_text = value.dtype.hasobject
        return "array", value.dtype.str, _plain(value.tolist() if is_text else value.tobytes())
    if _CALLABLES.get(getattr(value, "__name__", "")) is value is not None:
        return "callable", value.__name__
    with suppress(ValueError):
        # It takes NumPy's scalars for bytes.
        if marshal.loads(marshal.dumps(value)) == value:
            return "value", value
    if type(value) is tuple:
        return "tuple", *map(_plain, value)
    raise ValueError(f"a {type(value).__name__} has no plain form")


def _made(kind: str, first: Any, *others: Any) -> Any:
    parts = [_made(*each) for each in others]
    match kind:
        case "call":
            return _CALLABLES[first](*parts)
        case "partial":
            return functools.partial(_made(*first), *parts)
        case "array":
            return np.array(parts[0], object) if first == "|O" else np.frombuffer(parts[0], first)
        case "callable":
            return _CALLABLES[first]
        case "tuple":
            return _made(*first), *parts
    return first
