"""From typed nodes to tasks."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from ms_dispatch import native
from ms_dispatch.dispatch import KernelEntry, Place, matching
from ms_dispatch.dispatch.locks import cached_property
from ms_dispatch.dispatch.places import ANY, ARRAY_LAYOUTS, dtype_of, precision_of
from ms_dispatch.graph import Node, NodeOrigin, Spec, Value, constant_of, items_of
from ms_dispatch.graph.dtypes import is_numeric
from ms_dispatch.lowering.context import LoweringContext, ProgramBuilder
from ms_dispatch.lowering.joins import expect_concats
from ms_dispatch.opdef.rules import as_tuple
from ms_dispatch.plan.failures import errors_naming
from ms_dispatch.plan.formats import formats_of
from ms_dispatch.plan.placed import HOST, PlacedValue, layout_for, order_of
from ms_dispatch.plan.repeats import Repeater
from ms_dispatch.plan.snapshot import Snapshot
from ms_dispatch.program import ObjectSlot, Operand, Provenance, Tensor
from ms_dispatch.runtime.externals import PlanFunction
from ms_dispatch.storage.layout import Layout, find_layout

if TYPE_CHECKING:
    from ms_dispatch.plan.convert import Converter


class _ConvertingContext(LoweringContext):
    """Lets a user's layout kernel make the copies that our kernels ask for."""

    converter: Converter

    def relayout(self, source: Tensor, order: tuple[int, ...]) -> Tensor:
        return self.converter.relayout(source, order, self.node) or super().relayout(source, order)


class Lowerer:
    """Lowers nodes in order, and knows where each value is kept."""

    def __init__(self, builder: ProgramBuilder, snapshot: Snapshot) -> None:
        self.builder, self.snapshot = builder, snapshot
        self.operands: dict[Value, Tensor | ObjectSlot] = {}
        #: The level of the tasks that no node's kernel makes.
        self.level = native.levels()[-1]
        #: The values that their kernels left on another target, or in another precision or packed.
        self._elsewhere: dict[Value, PlacedValue] = {}
        self._reader: tuple[str, ...] = ()
        self._lowering = _ConvertingContext if snapshot.has_users_layout_kernel else LoweringContext
        # Users' formats and layout kernels are asked about each node, and coders print each.
        asks_users = snapshot.has_users_layout_kernel or snapshot.has_users_formats
        self._repeater = None if asks_users or builder.for_coders else Repeater(builder)

    @cached_property
    def _converter(self) -> Converter:
        from ms_dispatch.plan.convert import Converter

        return Converter(self.builder, self.snapshot, self.level)

    def operand(self, value: Value) -> Tensor | ObjectSlot:
        """The value on the host, in the model's precision."""
        if value in self._elsewhere:
            wanted = Place(HOST, value.spec.dtype if value.spec else ANY)
            held = self._elsewhere[value]
            return self._converter.convert(value, held, wanted, self._reader).operand
        spec, operand = value.spec, self.operands.get(value)
        if constant := constant_of(spec):
            if not is_numeric(constant.dtype):
                return self.builder.externals.object_slot(constant.array)
            return self.builder.constant(constant)
        if spec is not None and operand is None:
            operand = self.operands[value] = self.builder.known(spec) or self.operands[value]
        elif isinstance(operand, Tensor) and spec is not None and items_of(spec) is not None:
            operand = replace(operand, items=items_of(spec))
        assert operand is not None, f"{value.name!r} is read before it is written"
        return operand

    def lower_all(self, nodes: Sequence[Node]) -> None:
        expect_concats(self.builder, nodes)
        for node in nodes:
            with errors_naming(node):
                self.lower(node)
            if self.snapshot.observer is not None:
                self._observe(node, self.snapshot.observer)

    def lower(self, node: Node) -> None:
        """A kernel with a `lower` function emits its own tasks; any other is called in Python."""
        choice = node.choice
        assert choice is not None
        self._reader = node.names
        kernel = choice.kernel
        if kernel is None or choice.fusable or (kernel.builtin and not kernel.native):
            inputs = [value and self.operand(value) for value in node.inputs]
            if choice.fusable and self._repeater is not None:
                results = self._repeater.lower(node, inputs, self._emit)
            else:
                results = self._emit(node, inputs)
            for value, result in zip(node.outputs, results, strict=False):
                if value is not None and result is not None:
                    self.operands[value] = result
        else:
            self._lower_at_place(node, kernel)
        self._reader = ()

    def _lower_at_place(self, node: Node, kernel: KernelEntry) -> None:
        """Brings the inputs to the Places that the kernel asks for, and notes the results'."""
        held = [value and self._fetch(value, kernel, at) for at, value in enumerate(node.inputs)]
        changed = {
            value.spec.dtype: each.place.precision
            for value, each in zip(node.inputs, held, strict=True)
            if value and each and value.spec and each.spec and each.spec.dtype != value.spec.dtype
        }
        places = [
            self._result_place(kernel, at, value and value.spec, changed)
            for at, value in enumerate(node.outputs)
        ]
        specs = [
            value and value.spec and Spec(dtype_of(place.precision), value.spec.shape)
            for value, place in zip(node.outputs, places, strict=True)
        ]
        placed = replace(
            node,
            inputs=[each and Value(spec=each.spec) for each in held] if changed else node.inputs,
            outputs=[Value(spec=spec) for spec in specs],
        )
        results = self._emit(placed, [each and each.operand for each in held], places)
        for value, result, place, spec in zip(node.outputs, results, places, specs, strict=False):
            if value is None or result is None:
                continue
            if isinstance(result, Tensor) and value.spec and result.dtype == value.spec.dtype:
                self.operands[value] = result
            elif isinstance(result, Tensor):
                self._elsewhere[value] = PlacedValue.on_host(result)
            elif place.target != HOST or place.layout not in (ANY, *ARRAY_LAYOUTS):
                self._elsewhere[value] = PlacedValue(result, place, spec)
            elif changed:
                self.operands[value] = self._converter.restore(value, result, changed, node.names)
            else:
                self.operands[value] = result

    def _fetch(self, value: Value, kernel: KernelEntry, position: int) -> PlacedValue:
        wanted = matching.wanted_place(kernel, position)
        if wanted.precision == ANY and value.spec:
            wanted = Place(wanted.target, value.spec.dtype, wanted.layout)
        target = self._converter.target_of(wanted.target, kernel)
        # Our own lowerings take any strides.
        wanted = wanted._replace(target=target, layout=ANY if kernel.builtin else wanted.layout)
        held = self._elsewhere.get(value) or PlacedValue.on_host(self.operand(value))
        return self._converter.convert(value, held, wanted, self._reader)

    def _result_place(
        self,
        kernel: KernelEntry,
        position: int,
        spec: Spec | None,
        changed: Mapping[np.dtype[Any], str],
    ) -> Place:
        """By default a result has its kernel's target and layout, and its data's precision."""
        place = kernel.outputs.get(position, kernel.place._replace(precision=ANY))
        precision = place.precision
        if precision == ANY and spec is not None:
            precision = changed.get(spec.dtype) or precision_of(spec.dtype)
        target = self._converter.target_of(place.target, kernel)
        return Place(target, precision, layout_for(place.layout, spec))

    def _emit(
        self, node: Node, inputs: Sequence[Operand], places: Sequence[Place] = ()
    ) -> Sequence[Operand]:
        """Emits the node's own tasks. A Python kernel's results are at `places`, or on the host."""
        choice = node.choice
        assert choice is not None
        provenance = Provenance(
            choice.name, choice.place, node.op, node.names, choice.reason, choice.source
        )
        level = getattr(choice.implementation, "level", self.level)
        if node.origin is NodeOrigin.CALLED:
            self.level = level  # Copying out a view may be all that the kernel does.
        ctx = self._lowering(self.builder, node, level, provenance)
        if isinstance(ctx, _ConvertingContext):
            ctx.converter = self._converter
        if hasattr(choice.implementation, "lower"):
            ctx.formats = formats_of(node, self.snapshot.formats)
            return as_tuple(choice.implementation.lower(ctx, *inputs, **node.attributes))
        from ms_dispatch.plan import callbacks

        places = places or [Place(HOST)] * len(node.outputs)
        outputs: list[Operand] = []
        packed: dict[int, tuple[str, Layout]] = {}
        for at, (spec, place) in enumerate(zip(ctx.specs, places, strict=True)):
            is_plain = place.layout in (ANY, *ARRAY_LAYOUTS)
            is_tensor = spec is not None and place.target == HOST and is_plain
            outputs.append(ctx.output(at, order_of(place.layout)) if is_tensor else ObjectSlot())
            if spec is not None and place.target == HOST and not is_plain:
                packed[at] = place.layout, find_layout(place.layout, self.snapshot.layouts)
        callbacks.lower_callback(ctx, inputs, outputs, packed)
        return outputs

    def _observe(self, node: Node, observer: Callable[[Node, str, object], None]) -> None:
        for value in node.writes():
            if value.name:
                ctx = self.helper("Observe", "shows a result to msd.compare", node.names)
                ctx.python(functools.partial(observer, node, value.name), [self.operand(value)], [])

    def helper(self, op: str, reason: str, names: tuple[str, ...] = ()) -> LoweringContext:
        """A LoweringContext for tasks that the planner adds by itself."""
        provenance = Provenance(f"{op.lower()}[{self.level}]", Place("cpu"), op, names, reason)
        return LoweringContext(self.builder, Node(op, [], [], names=names), self.level, provenance)

    def hand_over(self, outputs: Sequence[Value]) -> list[Tensor | ObjectSlot]:
        """The outputs, each in memory of its own."""
        results: list[Tensor | ObjectSlot] = []
        for value in outputs:
            ctx = self.helper("Copy", f"gives the caller the output {value.name!r} as its own")
            operand = self.operand(value)
            results.append(operand if isinstance(operand, ObjectSlot) else ctx.hand_over(operand))
        return results

    def defer(self, values: Sequence[Value], plan: PlanFunction, cause: Node) -> None:
        """Ends the Program with a task that plans the rest from these values."""
        reason = f"{cause} is planned from run-time values"
        emit = Emitter(self.snapshot, self.helper("Deferred", reason, cause.names))
        inputs = [emit.dense(self.operand(value)) for value in values]
        emit("deferred", reason, inputs, continuation=self.builder.externals.continuation(plan))


class Emitter:
    """Emits the runtime kernels of one node."""

    def __init__(self, snapshot: Snapshot, ctx: LoweringContext) -> None:
        from ms_dispatch.runtime.kernel import TaskMaker

        self.ctx, externals = ctx, ctx.builder.externals
        self._make = TaskMaker(snapshot.runtime_kernels, externals, ctx.node.op, ctx.node.names)

    def __call__(
        self, kernel: str, reason: str, /, *operands: Sequence[Operand], **attributes: object
    ) -> None:
        """Emits a runtime kernel, given its inputs and its outputs."""
        for made in self._make(kernel, reason, *operands, **attributes):
            self.ctx.emit(made)

    def dense(self, operand: Operand, order: Sequence[int] | None = None) -> Operand:
        return self.ctx.dense(operand, order) if isinstance(operand, Tensor) else operand
