"""What a native kernel's lowering works with: tensors to allocate and tasks to emit."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from ms_dispatch import native
from ms_dispatch.graph import Array, Constant, Dim, Node, Spec, Value, constant_of, items_of, same
from ms_dispatch.graph.dims import structure
from ms_dispatch.program import (
    Buffer,
    BufferKind,
    KernelRef,
    NativeCall,
    ObjectSlot,
    Operand,
    Program,
    Provenance,
    Provider,
    Task,
    Tensor,
    dense_strides,
    merge_axes,
)
from ms_dispatch.program.arena import lay_out
from ms_dispatch.program.inputs import Inputs
from ms_dispatch.program.tensors import allocate
from ms_dispatch.runtime import Externals, Plan
from ms_dispatch.storage.weights import in_layout

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

    from ms_dispatch.storage.configs import Format

_NO_ATTRIBUTES: Mapping[str, object] = {}


class ProgramBuilder:
    """A Program under construction, shared by the lowerings of its nodes."""

    def __init__(self, inputs: Inputs, for_coders: bool = False) -> None:
        self.inputs, self.externals = inputs, Externals()
        #: Whether it will be printed and not linked. It then keeps its constants' values.
        self.for_coders = for_coders
        self.tasks: list[Task] = []
        #: Copies that later nodes may share, by their source and order.
        self.copies: dict[Hashable, Tensor] = {}
        #: Tensors of symbolic integers, which are written only for a task that reads them.
        self.unwritten: dict[Buffer, Tensor] = {}
        #: The Concat that reads each value, and the results that have been allocated for them.
        self.concats: dict[Value, Node] = {}
        self.joined: dict[Node, Tensor] = {}
        #: How often a lowering has asked for the builder itself.
        self.consulted = 0

    def constant(self, content: Array | Constant) -> Tensor:
        constant = content if isinstance(content, Constant) else Constant(content)
        buffer = self.externals.weights.buffer(constant)
        return Tensor(buffer, constant.dtype, constant.shape, dense_strides(constant.shape))

    def allocate(
        self, dtype: DTypeLike, shape: Sequence[Dim], order: Sequence[int] | None = None
    ) -> Tensor:
        return allocate(np.dtype(dtype), shape, order)

    def known(self, spec: Spec) -> Tensor | None:
        """The tensor for a spec whose elements are constant or symbolic."""
        if constant := constant_of(spec):
            return self.constant(constant)
        if items_of(spec) is None:
            return None
        tensor = replace(self.allocate(spec.dtype, spec.shape), items=items_of(spec))
        self.unwritten[tensor.buffer] = tensor
        return tensor

    @contextlib.contextmanager
    def branch(self) -> Iterator[None]:
        """Brackets tasks that may not run, so that nothing after relies on their copies."""
        copies = dict(self.copies)
        try:
            yield
        finally:
            self.copies = copies

    def finish(self, outputs: Sequence[Tensor | ObjectSlot]) -> Plan:
        """The Program. Each tensor among `outputs` comes from `LoweringContext.hand_over`."""
        if not self.for_coders:
            self.externals.weights.hide_values()
        program = Program(
            tuple(self.inputs.operands),
            tuple(self.inputs.bindings),
            tuple(self.inputs.assumptions.guards),
            self.tasks,
            tuple(outputs),
            lay_out(self.tasks),
        )
        return Plan(program, self.externals)


class LoweringContext:
    """Turns one node into tasks. An `order` lists axes from slowest to fastest; None is C order."""

    def __init__(
        self, builder: ProgramBuilder, node: Node, level: str, provenance: Provenance
    ) -> None:
        self._builder, self.node, self.provenance = builder, node, provenance
        self.for_coders = builder.for_coders
        #: The ISA level of the kernel that was picked, or the name of its export target.
        self.level = level
        #: How the planner keeps the inputs, by position.
        self.formats: Mapping[int, Format] = {}
        #: Into how many bfloat16 the kernel that was picked splits a factor; 0 for none.
        self.pieces = 0

    @property
    def builder(self) -> ProgramBuilder:
        """A lowering that asks for it may depend on other nodes, so its tasks are not repeated."""
        self._builder.consulted += 1
        return self._builder

    @property
    def specs(self) -> list[Any]:
        """The Spec of each output, and None for one that was left out."""
        return [value and value.spec for value in self.node.outputs]

    def note(self, text: str) -> None:
        """Adds to the reason that `explain` gives for the tasks emitted from here on."""
        self.provenance = self.provenance._replace(reason=f"{self.provenance.reason}; {text}")

    def allocate(
        self, dtype: DTypeLike, shape: Sequence[Dim], order: Sequence[int] | None = None
    ) -> Tensor:
        return self._builder.allocate(dtype, shape, order)

    def output(self, index: int = 0, order: Sequence[int] | None = None) -> Tensor:
        spec = self.specs[index]
        return allocate(spec.dtype, spec.shape, order)

    def constant(self, content: Array | Constant) -> Tensor:
        return self._builder.constant(content)

    def shared(self, array: Array) -> Tensor:
        """`array` itself, for a kernel that updates it atomically. No other process can have it."""
        tensor = self.constant(array)
        tensor.buffer.kind = BufferKind.SHARED
        return tensor

    def derive(
        self, source: Tensor, key: Hashable, compute: Callable[[Array], Array], layout: str = ""
    ) -> Tensor:
        """`compute(source.value)` as a constant, worked out once for all plans that share `key`.

        Its WeightKey calls the step `layout`, or else spells out `key` in brackets.
        """
        constant, layout = source.buffer.constant, layout or f"({key})"
        assert constant is not None and source.is_constant
        view = (source.dtype, source.offset, source.shape, source.strides)
        if view != (constant.dtype, 0, constant.shape, dense_strides(constant.shape)):
            layout = f"view{(source.dtype.type.__name__, *view[1:])}/{layout}"

        def arrange() -> dict[str, Array]:
            value = source.value
            assert value is not None
            return {"": compute(value)}

        return self.constant(in_layout(constant, layout, arrange, key)[""])

    def call(
        self,
        kernel: str,
        inputs: Sequence[Operand],
        outputs: Sequence[Operand],
        params: Sequence[Dim | float] = (),
        *,
        in_place: Sequence[int] = (),
        macs: Dim = 0,
        looks_up: bool = False,
        extension: str = "",
        attributes: Mapping[str, object] | None = None,
    ) -> None:
        """Emits a call of a C kernel: a built-in one at this level, or this export target's."""
        if self.level in native.levels():
            named = native.builtin_kernel(kernel, self.level, extension)
        else:
            named = KernelRef(Provider.TARGET, kernel, library=self.level)
        action = NativeCall(named, tuple(params), attributes or _NO_ATTRIBUTES)
        operands = tuple(inputs), tuple(outputs)
        self.emit(Task(action, *operands, self.provenance, tuple(in_place), macs, looks_up))

    def python(
        self, function: Callable[..., object], inputs: Sequence[Operand], outputs: Sequence[Operand]
    ) -> None:
        """Emits a call of a Python function, whose results are copied to `outputs`."""
        call = self.builder.externals.python(function)
        self.emit(Task(call, tuple(inputs), tuple(outputs), self.provenance))

    def emit(self, task: Task) -> None:
        """Appends any task, after those that write the symbolic integers which it reads."""
        for operand in task.inputs:
            if isinstance(operand, Tensor) and operand.buffer in self._builder.unwritten:
                whole = self.builder.unwritten[operand.buffer]
                assert whole.items is not None
                with self._acting_as("store_params", "Shape", f"writes sizes for {self.node.op}"):
                    self.call("store_params", [], [whole], whole.items.ravel().tolist())
        self._builder.tasks.append(task)

    def copy(self, source: Tensor, into: Tensor) -> None:
        """Emits a copy between two views of one dtype, broadcasting `source`."""
        if any(same(dim, 0) for dim in into.shape):
            return
        order = into.order
        source, into = source.broadcast_to(into.shape).transposed(order), into.transposed(order)
        shape, (reading, writing) = merge_axes(into.shape, [source.strides, into.strides])
        if not shape:
            shape, reading, writing = (1,), (1,), (1,)
        source, into = source.view(shape, reading), into.view(shape, writing)
        if len(shape) > 2 and not same(reading[-1], 1):
            # The kernel transposes its last two axes in blocks, so those must be the dense ones.
            *outer, last = range(len(shape))
            axes = [*sorted(outer, key=lambda axis: same(reading[axis], 1)), last]
            source, into = source.transposed(axes), into.transposed(axes)
        self.call("copy", [source], [into])

    def dense(self, source: Tensor, order: Sequence[int] | None = None) -> Tensor:
        """`source` without gaps, in that order. It is copied only if need be, and only once."""
        if source.is_dense(order):
            strides = dense_strides(source.shape, order)
            return Tensor(
                source.buffer, source.dtype, source.shape, strides, source.offset, source.items
            )
        order = tuple(range(source.ndim) if order is None else order)
        if source.is_constant:
            stored = self.derive(source, ("dense", order), lambda array: array.transpose(order))
            return stored.view(source.shape, dense_strides(source.shape, order))
        geometry = map(structure, (source.offset, *source.shape, *source.strides))
        key = (source.buffer, source.dtype, order, *geometry)
        if key not in self.builder.copies:
            self.builder.copies[key] = self.relayout(source, order)
        return self.builder.copies[key]

    def relayout(self, source: Tensor, order: tuple[int, ...]) -> Tensor:
        """Emits the conversion behind `dense`."""
        result = self.allocate(source.dtype, source.shape, order)
        with self.converting(f"converts an input of {self.node.op} to the axis order {order}"):
            self.copy(source, result)
        return result

    def converting(self, reason: str) -> contextlib.AbstractContextManager[None]:
        """Within the block, `explain` shows the tasks as copies rather than as the node's op."""
        return self._acting_as("copy", "Copy", reason)

    @contextlib.contextmanager
    def _acting_as(self, kernel: str, op: str, reason: str) -> Iterator[None]:
        own = self.provenance
        self.provenance = own._replace(kernel=f"{kernel}[{self.level}]", op=op, reason=reason)
        try:
            yield
        finally:
            self.provenance = own

    def reshape(self, source: Tensor, shape: Sequence[Dim]) -> Tensor:
        """`source` in another shape: a view, unless its strides forbid that."""
        view = source.reshaped(shape)
        return view or self.dense(source).view(shape, dense_strides(shape))

    def hand_over(self, result: Tensor) -> Tensor:
        """`result` as an output of the Program. Its own buffer serves where it can."""
        buffer = result.buffer
        fills_buffer = (
            buffer.kind is BufferKind.ARENA
            and buffer not in self.builder.unwritten
            and result.is_dense()
            and same(result.offset, 0)
            and same(buffer.size, result.size * result.dtype.itemsize)
        )
        if not fills_buffer:
            source, result = result, self.allocate(result.dtype, result.shape)
            self.copy(source, result)
        result.buffer.kind = BufferKind.OUTPUT
        return result.view(result.shape, dense_strides(result.shape))
