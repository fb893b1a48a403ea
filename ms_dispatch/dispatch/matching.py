"""Whether a kernel fits a call in a scope, and what speaks against it where it does not."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ms_dispatch.dispatch import providers
from ms_dispatch.dispatch.places import (
    ANY,
    ARRAY_LAYOUTS,
    Place,
    is_floating,
    overlap,
    rank_of_layout,
)
from ms_dispatch.dispatch.registry import Registry
from ms_dispatch.dispatch.signatures import Arguments, Keywords, Slot
from ms_dispatch.dispatch.traits import (
    ArrayKind,
    Traits,
    as_ndarray,
    describe,
    describe_attribute,
    describe_spec,
    targets,
)

if TYPE_CHECKING:
    from ms_dispatch.dispatch.entries import KernelEntry, OpEntry

#: The targets whose kernels take ndarrays and nothing else.
HOST_TARGETS = ("cpu", "reference")


class Match(NamedTuple):
    """How a kernel fits a kind of call, before `when` and pins have their say."""

    kernel: KernelEntry
    #: Its place's position in the scope, or the scope's length if it has none.
    position: int
    objections: tuple[str, ...]
    #: What it costs on one call, where that was weighed against others.
    cost: float | None = None
    #: In a plan: how many inputs must be converted for it, and minus how many it reads as kept.
    layout_rank: tuple[int, int] = (0, 0)

    @property
    def order(self) -> tuple[int, ...]:
        priority, *others = self.kernel.precedence
        return self.position, priority, *self.layout_rank, *others


def arrays_of(
    op: OpEntry, arguments: Arguments, attributes: Keywords, planning: bool = False
) -> dict[Slot, Traits]:
    """The arguments that a kernel's place must hold for, by position or keyword."""
    found: list[tuple[Slot, Traits | None]]
    found = list(enumerate(map(describe_spec if planning else describe, arguments)))
    if not planning and not op.builtin:
        found += [(name, describe_attribute(value)) for name, value in attributes.items()]
    return {slot: traits for slot, traits in found if traits is not None}


def match_kernels(
    op: OpEntry,
    kernels: Iterable[KernelEntry],
    places: Sequence[Place],
    arrays: Mapping[Slot, Traits],
    opset: int | None = None,
) -> list[Match]:
    """Every kernel in the order of choice, with what speaks against it."""
    matches = []
    # The builds of one kernel for several ISA levels share a verdict.
    judged: dict[Hashable, tuple[int, list[str]]] = {}
    for kernel in kernels:
        alike = kernel if kernel.inputs else (kernel.place, kernel.native, kernel.builtin)
        if alike not in judged:
            judged[alike] = _best_position(op, kernel, places, arrays)
        position, objections = judged[alike]
        if kernel.opsets and (objection := _opset_objection(op, kernel.opsets, opset)):
            objections = [*objections, objection]
        if kernel.declared.eager_only and any(x.kind is ArrayKind.SPEC for x in arrays.values()):
            objections = [*objections, "it serves eager calls only"]
        for slot in kernel.declared.weights:
            if slot in arrays and arrays[slot].kind not in (ArrayKind.PACKED, ArrayKind.SPEC):
                objections = [*objections, f"{op.spell_argument(slot)} is not packed"]
        matches.append(Match(kernel, position, tuple(objections)))
    return sorted(matches, key=lambda match: match.order)


def near_in_precision(
    op: OpEntry,
    kernels: list[KernelEntry],
    places: Sequence[Place],
    specs: Mapping[Slot, Traits],
) -> list[KernelEntry]:
    """Leaves out our native kernels for other precisions, where one is for that of the Specs.

    They are most of an op's kernels, and can neither serve a node nor be the nearest that do not.
    """
    data = {traits.precision for slot, traits in specs.items() if slot not in op.operands}
    if len(data) != 1 or not any(k.level and k.place.precision in data for k in kernels):
        return kernels
    reachable = {ANY, *data, *(place.precision for place in places)}
    return [k for k in kernels if not k.level or k.place.precision in reachable]


def distance(match: Match, arrays: Mapping[Slot, Traits]) -> tuple[int, int]:
    """How far a kernel is from fitting. A wrong precision is further than anything else."""
    wanted = ((wanted_place(match.kernel, slot), traits) for slot, traits in arrays.items())
    wrong = sum(place.precision not in (ANY, traits.precision) for place, traits in wanted)
    return wrong, len(match.objections)


def allows(kernel: KernelEntry, arguments: Arguments, attributes: Keywords) -> bool:
    """What the kernel's `when` says, if it has one."""
    if kernel.when is None:
        return True
    if kernel.builtin:
        return bool(kernel.when(*arguments, **attributes))
    padding, named = kernel.op.parameters.defaults_needed_by(
        kernel.when_parameters, len(arguments), attributes
    )
    return bool(kernel.when(*arguments, *padding, **named, **attributes))


def wanted_place(kernel: KernelEntry, slot: Slot) -> Place:
    """The Place that a kernel asks of one of its arguments."""
    return kernel.declared.place_of(slot, kernel.op.operands)


def takes_ndarrays(target: str, registered: Registry) -> bool:
    """Whether the target's kernels are known to work on ndarrays."""
    if target in HOST_TARGETS or target == ANY:
        return True
    return any(each.array_type is np.ndarray for each in registered.lookup(target)[:1])


def needs_view(kernel: KernelEntry, slot: Slot, traits: Traits) -> bool:
    """Whether the kernel gets this argument as an ndarray, though it came as something else."""
    wanted = wanted_place(kernel, slot)
    if traits.kind is ArrayKind.PACKED:
        return not (kernel.builtin and kernel.native) and wanted.layout in (ANY, *ARRAY_LAYOUTS)
    return traits.kind is ArrayKind.DLPACK and takes_ndarrays(wanted.target, targets)


def as_seen_by(kernel: KernelEntry, arguments: Arguments) -> list[Any]:
    described = enumerate(map(describe, arguments))
    return [
        as_ndarray(arguments[at]) if traits and needs_view(kernel, at, traits) else arguments[at]
        for at, traits in described
    ]


def _best_position(
    op: OpEntry, kernel: KernelEntry, places: Sequence[Place], arrays: Mapping[Slot, Traits]
) -> tuple[int, list[str]]:
    """The first entry of the scope under which the kernel fits, or else why none does."""
    nearest: tuple[int, list[str]] | None = None
    for position, entry in enumerate(places):
        if overlap(entry, kernel.place):
            objections = list(_objections(op, kernel, entry, places, arrays))
            if not objections:
                return position, objections
            nearest = nearest or (position, objections)
    if nearest:
        return nearest
    objections = list(_objections(op, kernel, Place(ANY), places, arrays))
    return len(places), [f"its place {kernel.place} is not in the scope", *objections]


def _objections(
    op: OpEntry,
    kernel: KernelEntry,
    entry: Place,
    places: Sequence[Place],
    arrays: Mapping[Slot, Traits],
) -> Iterator[str]:
    """What keeps the kernel from these arrays, where the scope's `entry` narrows its place."""
    own = kernel.place
    precision = entry.precision if own.precision == ANY else own.precision
    layout = entry.layout if own.layout == ANY else own.layout
    for slot, traits in arrays.items():
        if declared := kernel.inputs.get(slot):
            is_named = any(place.precision == declared.precision for place in places)
            objection = _objection(kernel, declared, traits, is_named)
        else:
            wanted = own.target, ANY if slot in op.operands else precision, layout
            objection = _objection(kernel, wanted, traits, own.precision == entry.precision)
        if objection:
            yield f"{op.spell_argument(slot)} is {objection}"
    if layout != ANY and layout not in ARRAY_LAYOUTS and arrays:
        kinds = {each.kind for traits in arrays.values() for each in traits.items or (traits,)}
        if not kinds & {ArrayKind.PACKED, ArrayKind.SPEC, ArrayKind.DEVICE}:
            yield f"no argument is packed as {layout}"


def _objection(
    kernel: KernelEntry, wanted: tuple[str, str, str], traits: Traits, can_convert: bool
) -> str | None:
    if traits.kind is ArrayKind.CONTAINER:
        return _container_objection(kernel, wanted, traits)
    if traits.kind is ArrayKind.ARRAY_LIKE:
        return _array_like_objection(kernel, wanted, traits)
    target, precision, layout = wanted
    if precision not in (ANY, traits.precision):
        is_convertible = (
            traits.kind is ArrayKind.SPEC and can_convert and is_floating(traits.precision)
        )
        if not is_convertible:
            return f"{traits.precision}, not {precision}"
    if traits.kind is ArrayKind.SPEC:
        return None
    if takes_ndarrays(target, targets):
        if traits.kind is ArrayKind.DEVICE and target != ANY:
            return "an array that NumPy cannot view"
    elif target not in traits.targets and (own := targets.lookup(target)):
        return f"not a {own[0].array_type.__name__}, the array of target {target!r}"
    if kernel.native and traits.kind is ArrayKind.IRREGULAR:
        return "byte-swapped, misaligned or of a subclass, which native code cannot take"
    if not _has_layout(kernel, layout, traits):
        return f"{'/'.join(traits.layouts)}, not {layout}"
    return None


def _container_objection(
    kernel: KernelEntry, wanted: tuple[str, str, str], container: Traits
) -> str | None:
    """A container reaches the kernel as it is, so nothing in it is viewed or unpacked."""
    if kernel.native:
        return "a container, which native code cannot take"
    target, _, layout = wanted
    wants_ndarrays = takes_ndarrays(target, targets) and layout in (ANY, *ARRAY_LAYOUTS)
    for item in container.items:
        if wants_ndarrays and item.kind in (ArrayKind.DLPACK, ArrayKind.DEVICE, ArrayKind.PACKED):
            objection = _array_like_objection(kernel, wanted, item)
        else:
            objection = _objection(kernel, wanted, item, can_convert=False)
        if objection:
            return f"a container with an item that is {objection}"
    return None


def _array_like_objection(
    kernel: KernelEntry, wanted: tuple[str, str, str], traits: Traits
) -> str | None:
    """A host kernel that states a precision or a layout is written for ndarrays."""
    target, precision, layout = wanted
    if takes_ndarrays(target, targets):
        takes_anything = precision == layout == ANY and not kernel.native
        return None if takes_anything else "like an array, but no ndarray"
    if own := targets.lookup(target):
        return f"not a {own[0].array_type.__name__}, the array of target {target!r}"
    return None if precision in (ANY, traits.precision) else f"{traits.precision}, not {precision}"


def _has_layout(kernel: KernelEntry, layout: str, traits: Traits) -> bool:
    if layout == ANY or layout in traits.layouts:
        return True
    if traits.kind is ArrayKind.PACKED:
        # Our own kernels repack whatever they are given.
        return kernel.builtin and kernel.native
    return rank_of_layout(layout) not in (None, traits.ndim) and "contiguous" in traits.layouts


def _opset_objection(op: OpEntry, opsets: tuple[int, int | None], opset: int | None) -> str | None:
    first, last = opsets
    span = f"opsets {first} to {last}" if last is not None else f"opsets from {first}"
    if opset is not None:
        is_within = first <= opset and (last is None or opset <= last)
        return None if is_within else f"it implements {span}, not {opset}"
    if last is None or not op.builtin:
        return None
    newest = providers.installed.newest_version(op.key)
    if newest is None or newest <= last:
        return None
    return f"it implements {span}, and this is {op.key} as of opset {newest}"
