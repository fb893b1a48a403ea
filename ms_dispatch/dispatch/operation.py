"""An op: a function whose calls are dispatched among its kernels."""

from __future__ import annotations

import functools
import inspect
import sys
import types
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, overload

import numpy as np

from ms_dispatch.dispatch import declarations, providers, ranking, reports
from ms_dispatch.dispatch._core import enable_vectorcall
from ms_dispatch.dispatch.declarations import Declarations, PlacesOf
from ms_dispatch.dispatch.kernel import Kernel
from ms_dispatch.dispatch.pins import ConditionalPin, Pin, PinEntry
from ms_dispatch.dispatch.places import ANY, Place
from ms_dispatch.dispatch.ranking import Verdict
from ms_dispatch.dispatch.registry import caller_source
from ms_dispatch.dispatch.routes import Router
from ms_dispatch.dispatch.scope import current_places
from ms_dispatch.dispatch.signatures import Arguments, Function, Keywords, Slot
from ms_dispatch.dispatch.traits import Traits
from ms_dispatch.errors import RegistrationError

if TYPE_CHECKING:
    from ms_dispatch.dispatch.entries import KernelEntry, OpEntry


@enable_vectorcall
class Op(Router):
    """Made by `msd.op`. It behaves like the function that it wraps, which is its reference."""

    def __init__(self, entry: OpEntry, /) -> None:
        functools.update_wrapper(self, entry.function, updated=())
        super().__init__(entry, entry.registry)
        # Mocks read a callable object's signature from its `__call__`.
        vars(self)["__call__"] = self

    @property
    def name(self) -> str:
        return self._entry.name

    @property
    def domain(self) -> str:
        return self._entry.domain

    @property
    def kernels(self) -> tuple[Kernel, ...]:
        """Every kernel, the reference included, newest first."""
        return tuple(kernel.public for kernel in self._entry.kernels)

    @property
    def reference(self) -> Kernel:
        """The Kernel of the function that the op was made from."""
        return self._entry.reference.public

    @overload
    def register(self, target: Function, /) -> Kernel: ...

    @overload
    def register(
        self, target: str | Place = ..., precision: Any = ..., layout: str = ..., **declared: Any
    ) -> Callable[[Function], Kernel]: ...

    def register(  # type: ignore[misc]
        self,
        target: str | Place | Function = "cpu",
        precision: Any = ANY,
        layout: str = ANY,
        *,
        name: str | None = None,
        priority: int = 0,
        inputs: PlacesOf = None,
        outputs: PlacesOf = None,
        opsets: tuple[int, int | None] | None = None,
        version: Any = None,
        when: Function | None = None,
    ) -> Callable[[Function], Kernel] | Kernel:
        """A decorator that makes a function or a class a Kernel of this op, at that place.

        The place must hold for every array argument but those that `inputs` declares, by name
        or position; `outputs` declares the results. `opsets=(first, last)` limits the versions
        of the op that it serves, and `when(*arguments, **attributes)` the calls. Of the kernels
        that fit, the first in the scope wins, then the highest `priority`, then the one with
        the fewest "any", then the newest.
        """
        declarations.check_scalars(name, priority, version)
        declarations.check_predicate(when)
        if isinstance(target, Place) and (precision, layout) != (ANY, ANY):
            raise RegistrationError("give register() a Place, or a precision and layout; not both")
        if isinstance(target, type) and issubclass(target, np.generic | float | int):
            raise RegistrationError(f"give register() a dtype as precision={target.__name__}")
        place = (
            target
            if isinstance(target, Place)
            else Place("cpu" if callable(target) else target, precision, layout)
        )
        declared = Declarations(
            place,
            name,
            int(priority),
            declarations.checked_inputs(self._entry, inputs),
            declarations.checked_outputs(self._entry, outputs),
            declarations.checked_opsets(opsets),
            version,
            when,
        )
        source = caller_source()

        def add(function: Function) -> Kernel:
            return self._entry.add(function, declared, source).public

        return add(target) if callable(target) else add

    def pin(self, kernel: Kernel, when: Function | None = None) -> Pin:
        """Makes one of the op's kernels win wherever it fits and is in scope.

        `when(*arguments, **attributes)` narrows that to some calls. The newest pin comes first.
        """
        if not isinstance(kernel, Kernel) or kernel._entry not in self._entry.kernels:
            raise RegistrationError(f"{kernel!r} is not a registered kernel of {self}")
        declarations.check_predicate(when)
        source = caller_source()
        entry, reason = kernel._entry, f"pinned at {source}"
        pin = PinEntry(entry, reason) if when is None else ConditionalPin(entry, reason, when)
        return pin.add(source)

    @property
    def pins(self) -> tuple[Pin, ...]:
        """Those of `pin` and `tune`, newest first, and then those of open tuning files."""
        return tuple(pin.public for pin in self._entry.pins)

    def resolve(self, /, *arguments: Any, **keywords: Any) -> Kernel:
        """The Kernel that this call would run."""
        call, verdicts = self._judge(arguments, keywords)
        if not verdicts[0].accepted:
            raise reports.miss(call, current_places(), verdicts)
        return verdicts[0].kernel.public

    def explain(self, /, *arguments: Any, **keywords: Any) -> str:
        """Every kernel, where it was registered, and why it would win or lose this call."""
        call, verdicts = self._judge(arguments, keywords)
        return reports.explanation(call, current_places(), verdicts)

    def remove(self) -> None:
        """Frees the op's name. The object goes on working, but no model finds it."""
        if self._entry.builtin:
            raise RegistrationError(f"the built-in op {self} cannot be removed")
        self._entry.handle.remove()

    @property
    def __signature__(self) -> inspect.Signature:
        signature = inspect.signature(self._entry.function)
        if not self._entry.builtin or "out" in signature.parameters:
            return signature
        out = inspect.Parameter("out", inspect.Parameter.KEYWORD_ONLY, default=None)
        in_order = sorted([*signature.parameters.values(), out], key=lambda p: p.kind)
        return signature.replace(parameters=in_order)

    def __set_name__(self, owner: type, name: str) -> None:
        """A mock would not know to leave out a method's `self`, so it is shown no signature."""
        vars(self).pop("__call__", None)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __str__(self) -> str:
        return self._entry.key

    def __repr__(self) -> str:
        return repr(self._entry)

    def __reduce__(self) -> str | tuple[Any, ...]:
        return providers.installed.reduce_op(self._entry, sys._getframe().f_back)

    def __copy__(self) -> Op:
        return self

    def __deepcopy__(self, memo: object) -> Op:
        return self

    def _kernels(
        self, places: Sequence[Place], arrays: Mapping[Slot, Traits]
    ) -> Sequence[KernelEntry]:
        return self._entry.kernels

    def _pins(self) -> Sequence[PinEntry]:
        return self._entry.pins

    def _judge(self, arguments: Arguments, keywords: Keywords) -> tuple[str, list[Verdict]]:
        op = self._entry
        arguments, attributes = op.normalized(arguments, keywords)
        verdicts = ranking.rank_kernels(op, op.kernels, current_places(), arguments, attributes)
        return reports.spell_call(op, arguments, attributes), verdicts
