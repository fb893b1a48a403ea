"""Lowers an Expression over broadcast tensors to one task of the pointwise interpreter."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ms_dispatch.graph import Dim, Shape, hint, same, same_shape
from ms_dispatch.graph.formulas import Expression, Term, literal, variable
from ms_dispatch.operators._bytecode import compile_expression
from ms_dispatch.operators.lowering import Lowering
from ms_dispatch.program import Tensor, dense_strides, merge_axes


@dataclass(frozen=True, slots=True)
class Loop:
    """A pointwise computation, ready to be a task: its tensors have one shape, merged and in the
    order of memory. With rows, the last axis is the reduced one, and per-row outputs have size 1.
    """

    expression: Expression
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]

    @property
    def is_flat(self) -> bool:
        tensors = (*self.inputs, *self.outputs)
        return all(x.ndim == 1 and same(x.strides[0], 1) for x in tensors)


class LoopBuilder:
    """Collects the tensors that an Expression over `shape` reads, and lays out what it writes."""

    def __init__(self, task: Lowering, shape: Sequence[Dim], *, has_rows: bool = False) -> None:
        self._task, self._shape, self._has_rows = task, tuple(shape), has_rows
        self._inputs: list[Tensor] = []
        self._terms: list[Term] = []

    def read(self, x: Tensor, *, per_row: bool = False, may_fold: bool = True) -> Term:
        """The Term for `x`, which broadcasts to the loop; a literal, if it is one known number."""
        if may_fold and x.is_constant and x.size == 1 and x.value is not None:
            return literal(x.value.flat[0], x.dtype)
        x = x.broadcast_to(self._shape)
        for seen, term in zip(self._inputs, self._terms, strict=True):
            if _is_same_view(seen, x) and term.per_row == per_row:
                return term
        self._inputs.append(x)
        self._terms.append(variable(x.dtype, per_row))
        return self._terms[-1]

    def finish(self, results: Sequence[Term]) -> tuple[Loop, list[Tensor]]:
        """The Loop, and its outputs in the builder's shape (less the columns, where per row)."""
        order = self._order()
        shape, rows = self._shape, (*self._shape[:-1], 1)
        outputs = [
            self._task.allocate(term.dtype, rows if term.per_row else shape, order)
            for term in results
        ]
        inputs = [self._stored_in(order, x) for x in self._inputs]
        tensors = [x.transposed(order) for x in (*inputs, *outputs)]
        merged = _merged(tensors, self._has_rows)
        expression = Expression(tuple(self._terms), tuple(results))
        return Loop(expression, merged[: len(inputs)], merged[len(inputs) :]), outputs

    def _order(self) -> tuple[int, ...]:
        """That of the largest input. Among equals a permuted one wins, so that layouts spread."""
        plain = tuple(range(len(self._shape)))

        def rank(x: Tensor) -> tuple[int, bool, bool]:
            moving = sum(not same(stride, 0) for stride in _moving_strides(x))
            return moving, not x.is_constant, x.order != plain

        order = max(self._inputs, key=rank).order
        if self._has_rows:
            return (*(axis for axis in order if axis != plain[-1]), plain[-1])
        return order

    def _stored_in(self, order: tuple[int, ...], x: Tensor) -> Tensor:
        """A constant is rearranged once, so that no run has to read it across its grain."""
        strides = [abs(hint(s)) for s in _moving_strides(x.transposed(order)) if not same(s, 0)]
        if x.buffer.constant is None or strides == sorted(strides, reverse=True):
            return x
        own = [1 if same(s, 0) else dim for dim, s in zip(x.shape, x.strides, strict=True)]
        source = x.view(own, x.strides)
        return self._task.dense(source, order).broadcast_to(x.shape) if source.is_constant else x


def emit_interpreted(task: Lowering, loop: Loop) -> None:
    """Emits the task. It carries the Expression too, for coders."""
    code = compile_expression(loop.expression)
    kernel = "pointwise_flat" if loop.is_flat else "pointwise"
    kernel = "pointwise_rows" if code.reduces_rows else kernel
    in_place = overwritable(loop, code.spent_inputs)
    task.call(kernel, loop.inputs, loop.outputs, code.params, in_place=in_place)
    emitted = task.assembly.tasks[-1]
    emitted.action = replace(emitted.action, attributes={"expression": loop.expression})


def overwritable(loop: Loop, candidates: Sequence[int]) -> tuple[int, ...]:
    """The inputs that lie element for element as the first output does, and are read only so."""
    output, buffers = loop.outputs[0], [x.buffer for x in loop.inputs]
    return tuple(
        at
        for at in candidates
        if buffers.count((x := loop.inputs[at]).buffer) == 1
        and x.dtype.itemsize == output.dtype.itemsize
        and same(x.offset, 0)
        and same_shape((*x.shape, *x.strides), (*output.shape, *output.strides))
    )


def _merged(tensors: Sequence[Tensor], keeps_last_axis: bool) -> tuple[Tensor, ...]:
    end = tensors[0].ndim - keeps_last_axis
    shape, strides = merge_axes(tensors[0].shape[:end], [x.strides[:end] for x in tensors])
    if not shape and not keeps_last_axis:
        shape, strides = (1,), [dense_strides((1,))] * len(tensors)
    return tuple(
        x.view((*shape, *x.shape[end:]), (*own, *x.strides[end:]))
        for x, own in zip(tensors, strides, strict=True)
    )


def _moving_strides(x: Tensor) -> Shape:
    return tuple(s for dim, s in zip(x.shape, x.strides, strict=True) if not same(dim, 1))


def _is_same_view(a: Tensor, b: Tensor) -> bool:
    return (
        a.buffer is b.buffer
        and a.dtype == b.dtype
        and same_shape((a.offset, *_moving_strides(a)), (b.offset, *_moving_strides(b)))
    )
