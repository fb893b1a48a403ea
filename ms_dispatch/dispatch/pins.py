"""Pins, which make one kernel win some of an op's calls."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from ms_dispatch.dispatch import matching
from ms_dispatch.dispatch.registry import Handle, Removable, WatchedRegistry
from ms_dispatch.dispatch.signatures import Arguments, Keywords, Parameters, Slot
from ms_dispatch.dispatch.traits import Traits

if TYPE_CHECKING:
    from ms_dispatch.dispatch.entries import KernelEntry
    from ms_dispatch.dispatch.kernel import Kernel

Predicate = Callable[..., Any]


#: Each open tuning file. The pins that its `pins_for(op)` gives come after the op's own.
tuning_files = WatchedRegistry("tuning files", ("path",))


class Pin(Removable):
    """Makes `kernel` win, until this is removed."""

    def __init__(self, entry: PinEntry, /) -> None:
        self._entry = entry
        self.kernel: Kernel = entry.kernel.public
        #: Where it was tuned: seconds a call, for each kernel that gave the right answer.
        self.timings = {kernel.public: seconds for kernel, seconds in entry.timings.items()}

    def remove(self) -> None:
        self._entry.remove()

    def __repr__(self) -> str:
        return f"<Pin of {self.kernel.name} of {self._entry.kernel.op.key}: {self._entry.reason}>"


class PinEntry:
    """Makes a kernel win every call that it fits, if it is in scope. Subclasses narrow that."""

    #: Its registration, unless it lasts only as long as a tuning file is open.
    handle: Handle | None = None
    timings: Mapping[KernelEntry, float] = {}
    #: Whether rewrites must leave a node in a form that runs the same algorithm.
    holds_back_rewrites = True
    is_by_hand = True

    def __init__(self, kernel: KernelEntry, reason: str) -> None:
        self.kernel, self.reason = kernel, reason
        self.public = Pin(self)

    @property
    def description(self) -> str | None:
        """What it decides, in the same words in every process; None if a function has a say."""
        kernel = self.kernel
        return repr((kernel.op.key, kernel.name, str(kernel.place), kernel.version))

    def is_for(self, arrays: Mapping[Slot, Traits]) -> bool:
        """Whether calls with such precisions and layouts may be its own."""
        return True

    def fits(self, /, *arguments: Any, **attributes: Any) -> bool:
        """Whether a call that it `is_for` is its own."""
        return True

    def fits_fused(self, specs: Arguments, attributes: Keywords) -> bool:
        """The same for a fused form of its op, whose first two inputs are the op's."""
        own = self.kernel.op.parameters.keyword_only
        return self.fits(*specs[:2], **{k: v for k, v in attributes.items() if k in own})

    def test_for(self, arguments: Arguments, keywords: Keywords) -> Predicate | None:
        """The quickest stand-in for `fits` on calls that look like this one; None if all fit."""
        return None

    def names(self, kernel: KernelEntry) -> bool:
        """Whether this is the pinned kernel, be it for another layout or a fused form of the op."""
        own = self.kernel
        if not (own.builtin and own.native and kernel.builtin):
            return kernel is own
        return (kernel.name, kernel.place.precision) == (own.name, own.place.precision)

    def add(self, source: str) -> Pin:
        """Puts it in force, ahead of the op's other pins."""
        (self.handle,) = self.kernel.op.own_pins.add_all([((self.kernel.name,), self)], source)
        return self.public

    def remove(self) -> None:
        if self.handle is not None:
            self.handle.remove()


class ConditionalPin(PinEntry):
    """For the calls that a user's predicate allows."""

    def __init__(self, kernel: KernelEntry, reason: str, when: Predicate) -> None:
        super().__init__(kernel, reason)
        self._when, self._parameters = when, Parameters(when)

    @property
    def description(self) -> None:
        return None

    def fits(self, /, *arguments: Any, **attributes: Any) -> bool:
        op = self.kernel.op
        if op.builtin:
            attributes.pop("out", None)
        padding, named = op.parameters.defaults_needed_by(
            self._parameters, len(arguments), attributes
        )
        seen = matching.as_seen_by(self.kernel, arguments)
        return bool(self._when(*seen, *padding, **named, **attributes))

    def test_for(self, arguments: Arguments, keywords: Keywords) -> Predicate:
        parameters = self.kernel.op.parameters
        defaults = parameters.defaults_needed_by(self._parameters, len(arguments), keywords)
        is_plain = all(type(x) is np.ndarray for x in arguments) and "out" not in keywords
        return self._when if is_plain and not any(defaults) else self.fits
