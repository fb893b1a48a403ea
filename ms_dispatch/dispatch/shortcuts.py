"""Lets a repeated call of a native kernel reach its compiled function with no Python between.

The compiled dispatcher tells calls apart as csrc/registry/fingerprint.h says. Whatever it takes
by value or by address is built into the shortcut; arrays and numbers are passed through.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from ms_dispatch.dispatch._core import Shortcut
from ms_dispatch.dispatch.out import copy_out
from ms_dispatch.dispatch.signatures import Arguments, Keywords
from ms_dispatch.dispatch.traits import is_packed

if TYPE_CHECKING:
    from ms_dispatch.dispatch.entries import KernelEntry, OpEntry
    from ms_dispatch.dispatch.providers import Runner

_NUMBERS = (int, float)
_LITERALS = (bool, int, float, str, list, tuple)
_VALUES = (np.ndarray, type(None), *_LITERALS)


def is_known(argument: Any) -> bool:
    """Whether a fingerprint says all there is to say of it, however long it lives."""
    if type(argument) in _VALUES or isinstance(argument, np.number):
        return True
    return is_packed(argument) and hasattr(argument, "__weakref__")


class Call:
    """A call as its kernel would get it, with where each input comes from."""

    def __init__(
        self,
        op: OpEntry,
        arguments: Arguments,
        keywords: Keywords,
        forget: Callable[[], None],
    ) -> None:
        self._op, self._forget = op, forget
        self._given, self._count = (*arguments, *keywords.values()), len(arguments)
        self._positions = {name: len(arguments) + at for at, name in enumerate(keywords)}
        # Any number may follow, so the dtype that it takes must not depend on this one's value.
        typical = [type(x)(1) if type(x) in _NUMBERS else x for x in arguments]
        self.inputs, self.attributes = op.normalized(typical, keywords)
        #: Whether a predicate may ask about a number whose value the fingerprint leaves out.
        self.has_plain_numbers = not op.builtin and any(
            isinstance(x, (*_NUMBERS, np.number)) for x in arguments
        )

    def shortcut_to(self, kernel: KernelEntry | None, depends_on_shapes: bool) -> Shortcut:
        """With no kernel, or one that cannot be reached so, it says to take the route."""
        kept = [tuple(self._positions), *map(self._keep, self._given)]
        runner: Runner | None = getattr(kernel and kernel.function, "runner", None)
        out = self._positions.get("out", -1) if self._op.builtin else -1
        if out >= 0 and self._given[out] is None:
            out = -1
        if runner is not None and not self._op.builtin:
            inputs, self.attributes = runner.normalized(self.inputs, self.attributes)
            self.inputs = tuple(inputs)
        is_reachable = (
            (out < 0 or type(self._given[out]) is np.ndarray)
            and not any(type(value) is np.ndarray for value in self.attributes.values())
            and not any(type(value) in _LITERALS for value in self.inputs)
        )
        if runner is None or not is_reachable:
            return Shortcut(depends_on_shapes=depends_on_shapes, kept=kept)
        function, passed = runner.compiled(self.inputs, self.attributes)
        sources = [self._source(position) for position in passed]
        finish = functools.partial(copy_out, self._op.key)
        return Shortcut(function, sources, out, finish, depends_on_shapes, kept)

    def _source(self, position: int) -> Any:
        """What a Shortcut needs to make the input at `position`."""
        if position < self._count:
            given = self._given[position]
            if type(given) in _NUMBERS:
                return position, np.asarray(self.inputs[position]).dtype
            if type(given) is np.ndarray or isinstance(given, np.number):
                return position
        else:
            at = self._positions.get(self._op.parameters.positional[position])
            if at is not None and type(self._given[at]) is np.ndarray:
                return at
        return np.asarray(self.inputs[position])

    def _keep(self, argument: Any) -> Any:
        """Packed weights are large, so rather than hold them the dispatcher forgets them."""
        if is_packed(argument):
            forget = self._forget
            return weakref.ref(argument, lambda _: forget())
        return None if type(argument) is np.ndarray else argument
