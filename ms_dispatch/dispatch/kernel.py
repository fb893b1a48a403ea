"""One implementation of an op, with all that was declared about it."""

from __future__ import annotations

import functools
import itertools
import os
import sys
import weakref
from collections.abc import Callable, Hashable, Mapping
from typing import TYPE_CHECKING, Any

from ms_dispatch.dispatch.declarations import Declarations
from ms_dispatch.dispatch.instances import Instances
from ms_dispatch.dispatch.places import ANY, Place
from ms_dispatch.dispatch.registry import Handle, Removable
from ms_dispatch.dispatch.routes import Shadowed
from ms_dispatch.dispatch.signatures import Parameters
from ms_dispatch.errors import RegistrationError

if TYPE_CHECKING:
    from ms_dispatch.dispatch.operation import Op

_serials = itertools.count()
#: The kernels that were pickled and still live, by a token that no other process gives out.
_pickled: weakref.WeakValueDictionary[Hashable, Kernel] = weakref.WeakValueDictionary()


class Kernel(Removable):
    """What `Op.register` gives. Calling it runs it directly, with no dispatch and no checks."""

    _handle: Handle | None = None

    def __init__(
        self, op: Op, function: Callable[..., Any], declared: Declarations, source: str
    ) -> None:
        self.op, self._declared = op, declared
        #: The function or class that was registered.
        self.function = function
        self.name: str = declared.name or getattr(function, "__name__", type(function).__name__)
        self.place: Place = declared.place
        self.priority = declared.priority
        #: The Places declared for single arguments and results, by position.
        self.inputs: Mapping[int | str, Place] = declared.inputs
        self.outputs: Mapping[int, Place] = declared.outputs
        self.opsets, self.version, self.when = declared.opsets, declared.version, declared.when
        #: Whether it is compiled code behind the C ABI.
        self.native = declared.native
        #: Whether it came with ms_dispatch.
        self.builtin = declared.builtin
        #: The "file:line" where it was registered.
        self.source = source
        #: Sorts the kernels of one position in the scope, best first.
        self.precedence = -self.priority, self.place.count(ANY), -next(_serials)
        self.__doc__ = getattr(function, "__doc__", None)
        self.__name__, self.__wrapped__ = self.name, function

    def __call__(self, /, *arguments: Any, **attributes: Any) -> Any:
        return self.callable(*arguments, **attributes)

    @functools.cached_property
    def callable(self) -> Callable[..., Any]:
        """The kernel as a function of arrays and attributes, even where it is a class."""
        if isinstance(self.function, type):
            return Instances(self.function, self.op.parameters)
        return self.function

    @functools.cached_property
    def parameters(self) -> Parameters:
        return Parameters(self.function)

    @functools.cached_property
    def when_parameters(self) -> Parameters:
        assert self.when is not None
        return Parameters(self.when)

    @functools.cached_property
    def next(self) -> Callable[..., Any]:
        """Calls the kernel that would be chosen if this one, and all that beat it, were gone."""
        return Shadowed(self)

    def remove(self) -> None:
        """Unregisters the kernel. Calls that are running, and existing sessions, keep it."""
        if self is self.op.reference:
            raise RegistrationError(f"the reference of {self.op.key} cannot be removed")
        if self._handle is not None:
            self._handle.remove()
        for pin in self.op.pins:
            if pin.kernel is self:
                pin.remove()

    def __repr__(self) -> str:
        return f"<Kernel {self.name} of {self.op.key} at {self.place}>"

    def __reduce__(self) -> tuple[Any, ...]:
        """In this process it unpickles as itself; in another, as an unregistered copy.

        One that cannot travel, a lambda say, is an error only when it arrives elsewhere.
        """
        _pickled[self._token] = self
        return _revive, (self._token, repr(self), self._for_travel())

    @functools.cached_property
    def _token(self) -> bytes:
        return os.urandom(16)

    def _for_travel(self) -> bytes | None:
        import pickle

        module = getattr(self.function, "__module__", "")
        name = getattr(self.function, "__qualname__", "")
        recipe: tuple[Any, ...]
        if self.builtin or self is self.op.reference:
            recipe = _find_kernel, self.op, self.name, self.place
        elif getattr(sys.modules.get(module), name, None) is self:
            recipe = _import_kernel, module, name
        elif self.native:
            recipe = _find_kernel, self.op, self.name, self.place
        else:
            recipe = Kernel, self.op, self.function, self._declared, self.source
        try:
            return pickle.dumps(recipe)
        except (pickle.PicklingError, AttributeError, TypeError):
            return None


def _revive(token: Hashable, description: str, recipe: bytes | None) -> Kernel:
    import pickle

    if kernel := _pickled.get(token):
        return kernel
    if recipe is None:
        raise RegistrationError(
            f"{description} cannot be sent to another process: "
            "define it, its op and its when= at the top level of a module"
        )
    make, *arguments = pickle.loads(recipe)
    made: Kernel = make(*arguments)
    return made


def _import_kernel(module: str, name: str) -> Any:
    __import__(module)
    return getattr(sys.modules[module], name)


def _find_kernel(op: Op, name: str, place: Place) -> Kernel:
    for kernel in op.kernels:
        if (kernel.name, kernel.place) == (name, place):
            return kernel
    raise RegistrationError(f"kernel {name} of {op.key} at {place} is not registered here")
