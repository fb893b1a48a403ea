"""The order of places that calls choose among."""

from __future__ import annotations

from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

from ms_dispatch.dispatch import _core
from ms_dispatch.dispatch.places import Place, as_place
from ms_dispatch.errors import RegistrationError

Places = Place | str | Sequence[Place | str]

STANDARD_PLACES = (Place("cpu"), Place("reference"))
#: The same object for as long as the order of places is the same.
current_scope = _core.current_scope

_scopes: dict[tuple[Place, ...], _core.Scope] = {}
#: What undoes the innermost `use`, paired with the same for those around it.
_entered: ContextVar[Any] = ContextVar("ms_dispatch.entered", default=None)


def _scope_of(places: Sequence[Places]) -> _core.Scope:
    flat: list[Place] = []
    for entry in places:
        if isinstance(entry, list | tuple) and not isinstance(entry, Place):
            flat += map(as_place, entry)
        else:
            flat.append(as_place(entry))  # type: ignore[arg-type]
    if not flat:
        raise RegistrationError("a scope needs at least one place")
    key = tuple(flat)
    return _scopes.get(key) or _scopes.setdefault(key, _core.Scope(key))


class Use:
    """What `use` gives. It may be entered many times, and from many threads at once."""

    def __init__(self, scope: _core.Scope) -> None:
        self._scope = scope

    def __enter__(self) -> None:
        _entered.set((_core.enter_scope(self._scope), _entered.get()))

    def __exit__(self, *exception: object) -> None:
        # A generator may be finished by another thread than entered the block.
        if entered := _entered.get():
            token, outer = entered
            _entered.set(outer)
            _core.leave_scope(token)


def use(*places: Places) -> Use:
    """Within the block, this thread or asyncio task runs kernels of these places only, in order."""
    return Use(_scope_of(places))


def set_default_places(*places: Places) -> None:
    """Sets the order outside any `use`, for all threads. With none it is "cpu", "reference"."""
    _core.set_default_scope(_scope_of(places or STANDARD_PLACES))


def current_places() -> tuple[Place, ...]:
    """The order of places that a call made here would follow."""
    return _core.current_scope().places


set_default_places()
