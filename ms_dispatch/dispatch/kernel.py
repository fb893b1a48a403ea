"""One implementation of an op, as users hold it."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from ms_dispatch.dispatch import providers
from ms_dispatch.dispatch._core import Forwarder, enable_vectorcall
from ms_dispatch.dispatch.locks import cached_property
from ms_dispatch.dispatch.places import Place
from ms_dispatch.dispatch.registry import Removable
from ms_dispatch.dispatch.routes import Direct, Shadowed
from ms_dispatch.errors import RegistrationError

if TYPE_CHECKING:
    from ms_dispatch.dispatch.entries import KernelEntry


@enable_vectorcall
class Kernel(Forwarder, Removable):
    """What `Op.register` gives. Calling it runs it directly, with no dispatch and no checks."""

    def __init__(self, entry: KernelEntry, /) -> None:
        self._entry = entry
        self.__name__, self.__wrapped__ = entry.name, entry.given
        self.__doc__ = getattr(entry.given, "__doc__", None)
        if not entry.builtin:
            self.__qualname__ = getattr(entry.function, "__qualname__", entry.name)

    def _callee(self) -> Callable[..., Any]:
        return Direct(self._entry) if self._entry.native else self._entry.callable

    @property
    def name(self) -> str:
        return self._entry.name

    @property
    def place(self) -> Place:
        return self._entry.place

    @property
    def priority(self) -> int:
        return self._entry.priority

    @property
    def native(self) -> bool:
        """Whether it is compiled code behind the C ABI."""
        return self._entry.native

    @property
    def source(self) -> str:
        """The "file:line" where it was registered."""
        return self._entry.source

    @property
    def inputs(self) -> Mapping[int | str, Place]:
        """The Places that were declared for single arguments, by position."""
        return dict(self._entry.inputs)

    @property
    def outputs(self) -> Mapping[int, Place]:
        """The Places that were declared for results, by position."""
        return dict(self._entry.outputs)

    @property
    def opsets(self) -> tuple[int, int | None] | None:
        return self._entry.opsets

    @property
    def version(self) -> Any:
        return self._entry.version

    @cached_property
    def next(self) -> Callable[..., Any]:
        """Calls the kernel that would be chosen if this one, and all that beat it, were gone."""
        return Shadowed(self._entry)

    def remove(self) -> None:
        """Unregisters the kernel. Calls that are running, and existing sessions, keep it."""
        entry = self._entry
        if entry is entry.op.reference:
            raise RegistrationError(f"the reference of {entry.op.key} cannot be removed")
        if entry.handle is not None:
            entry.handle.remove()
        for pin in entry.op.pins:
            if pin.kernel is entry and pin.handle is not None:
                pin.remove()

    def __repr__(self) -> str:
        return repr(self._entry)

    def __reduce__(self) -> tuple[Any, ...]:
        return providers.installed.reduce_kernel(self._entry, sys._getframe().f_back)
