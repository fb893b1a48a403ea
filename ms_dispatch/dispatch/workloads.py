"""The calls that one timing stands for, and the pin that follows from it."""

from __future__ import annotations

import dataclasses
import enum
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ms_dispatch.dispatch import matching
from ms_dispatch.dispatch.entries import KernelEntry, OpEntry
from ms_dispatch.dispatch.pins import PinEntry, Predicate
from ms_dispatch.dispatch.places import precision_of
from ms_dispatch.dispatch.signatures import Arguments, Keywords, Slot
from ms_dispatch.dispatch.traits import ArrayKind, Traits
from ms_dispatch.errors import Error


class Operand(NamedTuple):
    """One array argument."""

    position: int
    dtype: str
    #: None for a container or an array-like.
    shape: tuple[int, ...] | None
    #: None for an input of a model's node, whose layout is up to the planner.
    layouts: tuple[str, ...] | None


class Workload(NamedTuple):
    """The dtypes, shapes, layouts and attributes of a call, as plain data."""

    inputs: tuple[Operand, ...]
    attributes: str

    @property
    def is_of_node(self) -> bool:
        """Whether it was timed inside a model, after fusion."""
        return any(operand.layouts is None for operand in self.inputs)


def workload_of(
    op: OpEntry, arguments: Arguments, attributes: Keywords, planning: bool = False
) -> Workload:
    """With `planning` the arguments are Specs."""
    inputs = []
    for slot, traits in matching.arrays_of(op, arguments, attributes, planning).items():
        if isinstance(slot, int):
            has_shape = traits.kind not in (ArrayKind.CONTAINER, ArrayKind.ARRAY_LIKE)
            shape = tuple(map(int, arguments[slot].shape)) if has_shape else None
            layouts = None if planning else traits.layouts
            inputs.append(Operand(slot, traits.precision, shape, layouts))
    return Workload(tuple(inputs), _settings_of(op, arguments, attributes))


class TunedPin(PinEntry):
    """For the calls of one workload. `origin` says where the timings come from."""

    is_by_hand = False

    def __init__(
        self,
        kernel: KernelEntry,
        workload: Workload,
        timings: Mapping[KernelEntry, float],
        origin: str,
    ) -> None:
        self.workload, self.timings = workload, timings
        self.holds_back_rewrites = not workload.is_of_node
        self._inputs = {operand.position: operand for operand in workload.inputs}
        self._shapes = [(x.position, x.shape) for x in workload.inputs if x.shape is not None]
        #: Calls that spell their attributes as the last one that fitted are known at a glance.
        self._spelling: str | None = None
        version = "" if kernel.version is None else f", version {kernel.version}"
        took = f" ({timings[kernel] * 1e6:.3g} us{version})" if kernel in timings else ""
        super().__init__(kernel, f"pinned by {origin} as the fastest for these shapes{took}")

    @property
    def description(self) -> str:
        return f"{super().description} for {json.dumps(self.workload)}"

    def is_for(self, arrays: Mapping[Slot, Traits]) -> bool:
        given = {slot: traits for slot, traits in arrays.items() if isinstance(slot, int)}
        return given.keys() == self._inputs.keys() and all(
            traits.precision == self._inputs[slot].dtype
            and (traits.kind is ArrayKind.SPEC or traits.layouts == self._inputs[slot].layouts)
            for slot, traits in given.items()
        )

    def fits(self, /, *arguments: Any, **attributes: Any) -> bool:
        for position, shape in self._shapes:
            if getattr(arguments[position], "shape", None) != shape:
                return False
        if self._spelling and self._spelling == (repr(attributes) if attributes else "{}"):
            return True
        if not self._has_settings(arguments, attributes):
            return False
        if not any(hasattr(value, "shape") for value in attributes.values()):
            self._spelling = repr(attributes)
        return True

    def fits_fused(self, specs: Arguments, attributes: Keywords) -> bool:
        return all(
            precision_of(spec.dtype) == operand.dtype and spec.shape == operand.shape
            for spec, operand in zip(specs[:2], self.workload.inputs, strict=False)
        ) and self._has_settings(specs[:2], attributes)

    def test_for(self, arguments: Arguments, keywords: Keywords) -> Predicate:
        return self.fits

    def _has_settings(self, arguments: Arguments, attributes: Keywords) -> bool:
        try:
            return _settings_of(self.kernel.op, arguments, attributes) == self.workload.attributes
        except (Error, TypeError):
            return False  # An ill-formed call is refused by the kernel that it reaches.


def _settings_of(op: OpEntry, arguments: Arguments, attributes: Keywords) -> str:
    """What is equal for calls whose attributes mean the same. A default need not be spelt out."""
    parameters = op.parameters
    if op.builtin:
        attributes = {name: value for name, value in attributes.items() if name != "out"}
    if op.settings is not None:
        return _spell(op.settings(*arguments, **attributes))
    if op.builtin and not parameters.takes_any_keyword:
        attributes = {
            name: attributes[name] for name in parameters.keyword_only if name in attributes
        }
    defaults = parameters.defaults
    return ", ".join(
        f"{name}={_spell(value)}"
        for name, value in sorted(attributes.items())
        if name not in defaults or _spell(value) != _spell(defaults[name])
    )


def _spell(value: Any) -> str:
    """A model keeps floats in 32 bits. Of arrays and other objects only the kind counts."""
    if isinstance(value, float | np.floating):
        with np.errstate(over="ignore"):
            rounded = float(np.float32(value))
        return str(int(rounded)) if rounded.is_integer() else f"{rounded:.9g}"
    if isinstance(value, enum.Enum):
        return _spell(value.value)
    if isinstance(value, str):
        return repr(str(value))
    if value is None or isinstance(value, bytes):
        return repr(value)
    if isinstance(value, list | tuple):
        return f"({', '.join(map(_spell, value))})"
    if dataclasses.is_dataclass(type(value)):
        return _spell([getattr(value, field.name) for field in dataclasses.fields(value)])
    if isinstance(value, np.integer | np.bool_):
        return str(int(value))
    if hasattr(value, "shape"):
        return "array"
    # A symbolic dim has an index too.
    return str(int(value)) if hasattr(type(value), "__index__") else type(value).__qualname__
