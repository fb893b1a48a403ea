"""Inserts conversions where a value's producer and consumer differ in Place."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np

from ms_dispatch.dispatch import (
    KernelEntry,
    OpEntry,
    Place,
    entry_of,
    matching,
    rank_kernels,
)
from ms_dispatch.dispatch.places import ANY, ARRAY_LAYOUTS, dtype_of
from ms_dispatch.dispatch.traits import as_ndarray
from ms_dispatch.errors import DispatchError
from ms_dispatch.graph import Constant, Node, Spec, Value
from ms_dispatch.graph.dtypes import number_of
from ms_dispatch.lowering.context import LoweringContext, ProgramBuilder
from ms_dispatch.plan import conversions
from ms_dispatch.plan.conversions import NHWC
from ms_dispatch.plan.placed import HOST, PlacedValue, layout_for, order_of
from ms_dispatch.plan.snapshot import Snapshot
from ms_dispatch.program import ObjectSlot, Provenance, Tensor, dense_strides
from ms_dispatch.storage.layout import find_layout
from ms_dispatch.storage.packed import pack_as

_IO_COPY = entry_of(conversions.io_copy)
_CALIB, _LAYOUT = entry_of(conversions.calib), entry_of(conversions.layout)


class Converter:
    """Converts by registered kernels. Consumers share each result, and constants are done once."""

    def __init__(self, builder: ProgramBuilder, snapshot: Snapshot, level: str) -> None:
        self._assembly, self._snapshot, self._level = builder, snapshot, level
        #: For the slot of each converted constant, the Constant that keeps what follows from it.
        self._origins: dict[ObjectSlot, tuple[Constant, Hashable]] = {}

    def target_of(self, target: str, kernel: KernelEntry | None = None) -> str:
        """All the targets that work on the host's arrays count as one."""
        is_ours = kernel is not None and (kernel.builtin or kernel.native)
        return (
            HOST if is_ours or matching.takes_ndarrays(target, self._snapshot.targets) else target
        )

    def convert(
        self, value: Value, held: PlacedValue, wanted: Place, names: tuple[str, ...]
    ) -> PlacedValue:
        """`value` at the `wanted` Place, for the nodes of these names."""
        wanted = wanted._replace(layout=layout_for(wanted.layout, held.spec))
        step = functools.partial(self._step, value, names, (held.place, wanted))
        if held.place.target != HOST:
            if held.place.target == wanted.target:
                if there := self._on_target(step, held, wanted):
                    return there
            elif wanted.target != HOST and self._fits(held, wanted):
                moved = held.place._replace(target=wanted.target)
                if self._find(_IO_COPY, held, moved):
                    return step(_IO_COPY, held, moved)
            held = step(_IO_COPY, held, Place(HOST, held.place.precision))
        if wanted.precision not in (ANY, held.place.precision) and held.place.precision != ANY:
            if not held.has_layout(ANY):
                held = step(_LAYOUT, held, held.place._replace(layout="contiguous"))
            held = step(_CALIB, held, held.place._replace(precision=wanted.precision))
        if not held.has_layout(wanted.layout) and held.place.layout != ANY:
            layout = "contiguous" if wanted.layout in (ANY, "strided") else wanted.layout
            held = step(_LAYOUT, held, held.place._replace(layout=layout))
        if wanted.target != HOST:
            held = step(_IO_COPY, held, held.place._replace(target=wanted.target))
        return held

    def restore(
        self,
        value: Value,
        object_slot: ObjectSlot,
        changed: Mapping[Any, str],
        names: tuple[str, ...],
    ) -> ObjectSlot:
        """Takes a result of unforeseen type back to the model's precision, if it has the kernel's.

        `changed` gives the precision to which each of the model's dtypes was converted.
        """
        ways_back = {}
        for dtype, precision in changed.items():
            held, to = PlacedValue(object_slot, Place(HOST, precision), None), Place(HOST, dtype)
            kernel = self._need(_CALIB, held, to, value, (held.place, to))
            ways_back[dtype_of(precision)] = _as_function(kernel, held, to)

        def convert(x: Any) -> tuple[Any]:
            way_back = ways_back.get(x.dtype) if isinstance(x, np.ndarray) else None
            return (x if way_back is None else way_back(x),)

        reason = f"calib converts {value.name!r} from {held.place} to {to}"
        provenance = Provenance(kernel.name, to, "calib", names, reason, kernel.source)
        ctx = LoweringContext(self._assembly, Node(kernel.op.key, [], []), self._level, provenance)
        result = ObjectSlot()
        ctx.python(convert, [object_slot], [result])
        return result

    def relayout(self, source: Tensor, order: tuple[int, ...], node: Node) -> Tensor | None:
        """`source` in that order by a user's kernel, or None where there is none for this."""
        if order not in (NHWC, tuple(range(source.ndim))):
            return None
        held = PlacedValue.on_host(source)
        to = held.place._replace(layout="nhwc" if order == NHWC else "contiguous")
        kernel = self._find(_LAYOUT, held, to)
        if kernel is None or kernel.builtin:
            return None
        result = self._emit(kernel, held, to, f"an input of {node.op}", node.names).operand
        assert isinstance(result, Tensor)
        return result

    def _fits(self, held: PlacedValue, wanted: Place) -> bool:
        return wanted.precision in (ANY, held.place.precision) and held.has_layout(wanted.layout)

    def _on_target(
        self, step: Callable[..., PlacedValue], held: PlacedValue, wanted: Place
    ) -> PlacedValue | None:
        """Converts without leaving a target, if it has the kernels for that."""
        steps, planned = [], held
        for op, field in ((_CALIB, "precision"), (_LAYOUT, "layout")):
            part = getattr(wanted, field)
            if part not in (ANY, "strided", getattr(planned.place, field)):
                to = planned.place._replace(**{field: part})
                if self._find(op, planned, to) is None:
                    return None
                steps.append((op, to))
                planned = PlacedValue(planned.operand, to, planned.spec)
        for op, to in steps:
            held = step(op, held, to)
        return held

    def _step(
        self,
        value: Value,
        names: tuple[str, ...],
        ends: tuple[Place, Place],
        op: OpEntry,
        held: PlacedValue,
        to: Place,
    ) -> PlacedValue:
        key = (value, held.place, to)
        shared: dict[Hashable, Any] = self._assembly.copies
        if key not in shared:
            kernel = self._need(op, held, to, value, ends)
            shared[key] = self._emit(kernel, held, to, repr(value.name), names)
        result: PlacedValue = shared[key]
        return result

    def _need(
        self, op: OpEntry, held: PlacedValue, to: Place, value: Value, ends: tuple[Place, Place]
    ) -> KernelEntry:
        kernel = self._find(op, held, to)
        if kernel is None:
            raise DispatchError(
                f"{value.name!r} is at {ends[0]} and is needed at {ends[1]}, but no {op.name} "
                f"kernel converts from {held.place} to {to}; "
                f"register one with msd.conversions.{op.name}.register"
            )
        return kernel

    def _find(self, op: OpEntry, held: PlacedValue, to: Place) -> KernelEntry | None:
        found = self._snapshot.builtin(op.key)
        assert found is not None
        described = held.spec or Spec(_dtype(held.place, np.dtype(object)), ())
        for kernel in sorted(found.kernels, key=lambda kernel: kernel.precedence):
            if (
                kernel is not op.reference
                and self._covers(kernel.inputs.get(0, kernel.place), held.place)
                and self._covers(kernel.outputs.get(0, kernel.place), to, is_open=True)
                and (
                    kernel.when is None
                    or _aimed(kernel.when, kernel.when_parameters, to)(described)
                )
            ):
                return kernel
        return None

    def _covers(self, declared: Place, place: Place, is_open: bool = False) -> bool:
        """With `is_open`, a layout of "any" in `place` leaves the kernel its choice."""
        return (
            self.target_of(declared.target) == place.target
            and declared.precision in (ANY, place.precision)
            and (declared.layout in (ANY, place.layout) or (is_open and place.layout == ANY))
        )

    def _emit(
        self,
        kernel: KernelEntry,
        held: PlacedValue,
        to: Place,
        subject: str,
        names: tuple[str, ...],
    ) -> PlacedValue:
        spec = held.spec and Spec(_dtype(to, held.spec.dtype), held.spec.shape)
        function = _as_function(kernel, held, to)
        if kernel is conversions.copy and to.layout not in ARRAY_LAYOUTS:
            layout = find_layout(to.layout, self._snapshot.layouts)
            function = functools.partial(pack_as, to.layout, layout)
        is_tensor = spec is not None and to.target == HOST and to.layout in (ANY, *ARRAY_LAYOUTS)
        if held.is_constant and spec is not None:
            return self._once(kernel, function, held, to, spec, is_tensor)
        reason = f"{kernel.op.name} converts {subject} from {held.place} to {to}"
        provenance = Provenance(kernel.name, to, kernel.op.name, names, reason, kernel.source)
        node = Node(kernel.op.key, [], [Value(spec=spec)], names=names)
        ctx = LoweringContext(self._assembly, node, self._level, provenance)
        if kernel.builtin and is_tensor and isinstance(held.operand, Tensor):
            native = self._lower_natively(ctx, kernel, held.operand, to)
            if native is not None:
                return PlacedValue.on_host(native)
        if is_tensor:
            result = ctx.output(0, order_of(to.layout))
            ctx.python(function, [held.operand], [result])
            return PlacedValue.on_host(result)
        object_slot = ObjectSlot()
        ctx.python(function, [held.operand], [object_slot])
        return PlacedValue(object_slot, to, spec)

    def _lower_natively(
        self, ctx: LoweringContext, kernel: KernelEntry, source: Tensor, to: Place
    ) -> Tensor | None:
        if kernel is conversions.copy:
            result = ctx.output(0, order_of(to.layout))
            ctx.copy(source, result)
            return result
        found = self._snapshot.builtin("Cast")
        assert found is not None
        spec, attributes = Spec(source.dtype, source.shape), {"to": number_of(ctx.specs[0].dtype)}
        kernels = [each for each in found.kernels if each.builtin and each.native]
        places = [Place(place.target) for place in self._snapshot.places]
        verdicts = rank_kernels(
            found.op, kernels, places, [spec], attributes, planning=True, pins=()
        )
        if not verdicts or not verdicts[0].accepted:
            return None
        cast: Any = verdicts[0].kernel.function
        ctx.level, ctx.node.op = cast.level, "Cast"
        ctx.node.inputs, ctx.node.attributes = [Value(spec=spec)], attributes
        converted: Tensor = cast.lower(ctx, source, **attributes)
        return converted

    def _once(
        self,
        kernel: KernelEntry,
        function: Callable[[Any], Any],
        held: PlacedValue,
        to: Place,
        spec: Spec,
        is_tensor: bool,
    ) -> PlacedValue:
        """Converts a constant while planning. All the plans of a session share the result."""
        source = held.operand
        if isinstance(source, Tensor):
            assert source.buffer.constant is not None
            origin = source.buffer.constant
            path: Hashable = (source.dtype, source.offset, source.shape, source.strides)
        else:
            origin, path = self._origins[source]
        path = (path, kernel, to)
        order = order_of(to.layout) or tuple(range(spec.ndim))

        def compute() -> Any:
            if isinstance(source, Tensor):
                result = function(source.value)
            else:
                assert source.constant is not None
                result = function(self._assembly.externals.objects[source.constant])
            if not is_tensor:
                return result
            array = as_ndarray(result)
            if Spec(array.dtype, array.shape) != spec:
                found = f"{array.dtype} {array.shape}"
                raise DispatchError(
                    f"{kernel.op.name} kernel {kernel.name} gave {found}, not {spec}"
                )
            return Constant(array.transpose(order).copy())

        converted = origin.derive(path, compute)
        if is_tensor:
            stored = self._assembly.constant(converted)
            return PlacedValue.on_host(stored.view(spec.shape, dense_strides(spec.shape, order)))
        object_slot = self._assembly.externals.object_slot(converted)
        self._origins[object_slot] = origin, path
        return PlacedValue(object_slot, to, spec)


def _dtype(place: Place, otherwise: np.dtype[Any]) -> np.dtype[Any]:
    return otherwise if place.precision == ANY else dtype_of(place.precision)


def _aimed(function: Callable[..., Any], parameters: Any, to: Place) -> Callable[[Any], Any]:
    return functools.partial(function, to=to) if "to" in parameters.names else function


def _as_function(kernel: KernelEntry, held: PlacedValue, to: Place) -> Callable[[Any], Any]:
    function = _aimed(kernel.callable, kernel.parameters, to)
    if held.place.target == HOST != to.target:
        # The result may well alias its argument, and the arena is about to reuse that memory.
        return lambda x: function(x.copy("K") if isinstance(x, np.ndarray) else x)
    if held.place.target != HOST == to.target:
        return lambda x: as_ndarray(function(x))
    return function
