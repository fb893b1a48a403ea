"""Keeps the Programs of eager calls, for as long as the registrations that they came from."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Hashable, Sequence

import numpy as np

from ms_dispatch import runtime, storage
from ms_dispatch.dispatch import OpEntry
from ms_dispatch.dispatch.registry import write_lock
from ms_dispatch.eager.planning import CallPlanner, Slot
from ms_dispatch.graph import Constant
from ms_dispatch.opdef.kernels import EagerKernel
from ms_dispatch.opdef.rules import frozen
from ms_dispatch.storage import changes
from ms_dispatch.storage.packed import as_constant

#: How many sets of attributes a kernel keeps Programs for.
_MAX_FUNCTIONS = 256

Functions = dict[Hashable, runtime.Function]


class _Cache:
    """The Functions that a runner has made since the registries last changed."""

    def __init__(self) -> None:
        self.is_used, self.change_count = False, changes.count
        self.functions: Functions = {}

    def kept_with(self, weights: Constant) -> Functions:
        """Those that have `weights` built in. They go when the weights do, or this cache."""
        by_cache: weakref.WeakKeyDictionary[_Cache, Functions]
        by_cache = weights.derive(_Cache, weakref.WeakKeyDictionary)
        return by_cache.setdefault(self, {})


def _slots_of(inputs: Sequence[object]) -> tuple[Slot, ...]:
    return tuple(
        [as_constant(x) if isinstance(x, storage.Packed) else x is not None for x in inputs]
    )


class KernelRunner:
    """Serves the eager calls of one kernel of `op`."""

    def __init__(self, op: OpEntry, kernel: EagerKernel) -> None:
        self._op, self._kernel, self._cache = op, kernel, _Cache()

    def normalized(
        self, arguments: Sequence[object], keywords: dict[str, object]
    ) -> tuple[Sequence[object], dict[str, object]]:
        return self._kernel.signature.normalized(arguments, keywords)

    def compiled(
        self, inputs: Sequence[object], attributes: dict[str, object]
    ) -> tuple[runtime.Function, list[int]]:
        """The function for such calls, and the positions of the inputs that it takes.

        It has the attributes and any packed inputs built in.
        """
        slots = _slots_of(inputs)
        if self._cache.change_count != changes.count:
            self._cache = _Cache()
        cache, key = self._cache, (slots, frozen(attributes))
        weights = next((slot for slot in slots if isinstance(slot, Constant)), None)
        functions = cache.functions if weights is None else cache.kept_with(weights)
        function = functions.get(key)
        if function is None:
            self._kernel.signature.check([slot or None for slot in slots], attributes)
            if len(functions) >= _MAX_FUNCTIONS:
                functions.clear()
            cache.is_used = True
            planner = CallPlanner(self._kernel, slots, attributes)
            function = functions[key] = runtime.Function(functools.partial(self._watch, planner))
        return function, [position for position, slot in enumerate(slots) if slot is True]

    def plan(
        self, slots: Sequence[Slot], attributes: dict[str, object], arguments: Sequence[object]
    ) -> runtime.Plan:
        """A Program that is not kept, for a call whose `arguments` fill the slots that are True."""
        return CallPlanner(self._kernel, slots, attributes).plan(arguments)

    def run_guarded(self, /, *arguments: object, **keywords: object) -> object:
        """One call, on poisoned memory between guard bytes. A stray write raises KernelError."""
        inputs, attributes = self.normalized(arguments, keywords)
        slots = _slots_of(inputs)
        arrays = [np.asarray(x) for x, slot in zip(inputs, slots, strict=True) if slot is True]
        plan = functools.partial(self.plan, slots, attributes)
        results = runtime.Function(plan, guard_bytes=True)(*arrays)
        return results[0] if len(results) == 1 else tuple(results)

    def _watch(self, planner: CallPlanner, arguments: Sequence[object]) -> runtime.Plan:
        """Plans, and follows the ops whose kernels run the parts of a composite."""
        plan = planner.plan(arguments)
        with write_lock:
            for part in planner.snapshot.builtin_ops:
                part.watchers.add(self)
        return plan

    def _forget(self) -> None:
        if self._cache.is_used:
            self._cache = _Cache()
            # The op's routes lead straight to the Functions.
            self._op.changed()
