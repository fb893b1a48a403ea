"""The order of places that calls choose among."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

from ms_dispatch.dispatch import _core
from ms_dispatch.dispatch.places import Place, as_place
from ms_dispatch.errors import RegistrationError

Places = Place | str | Sequence[Place | str]

_STANDARD_ORDER = ("cpu", "reference")
_scopes: dict[tuple[Place, ...], _core.Scope] = {}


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


def use(*places: Places) -> contextlib._GeneratorContextManager[None]:
    """Within the block, this thread or asyncio task runs kernels of these places only, in order."""
    return _within(_scope_of(places))


@contextlib.contextmanager
def _within(scope: _core.Scope) -> Iterator[None]:
    token = _core.enter_scope(scope)
    try:
        yield
    finally:
        _core.leave_scope(token)


def set_default_places(*places: Places) -> None:
    """Sets the order outside any `use`, for all threads. With none it is "cpu", "reference"."""
    _core.set_default_scope(_scope_of(places or _STANDARD_ORDER))


def current_places() -> tuple[Place, ...]:
    """The order of places that a call made here would follow."""
    return _core.current_scope().places


set_default_places()
