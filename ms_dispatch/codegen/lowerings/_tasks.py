"""The three kinds of task that the portable coder prints: a call, a loop, and an expression."""

from __future__ import annotations

import textwrap
from collections.abc import Callable, Mapping, Sequence
from math import prod
from typing import Any, TypeVar

from ms_dispatch.codegen.target_kernels import TargetKernel, target_kernels
from ms_dispatch.codegen.targets import PORTABLE
from ms_dispatch.graph import Dim
from ms_dispatch.graph.formulas import Expression, Term, literal, variable
from ms_dispatch.operators._interpreter import make_loop, overwritable
from ms_dispatch.operators._window import Slide
from ms_dispatch.operators.lowering import Lowering
from ms_dispatch.operators.rules import Array, as_tuple, broadcast_shapes
from ms_dispatch.program import KernelRef, NativeCall, Provider, Task, Tensor, merge_axes

Lower = TypeVar("Lower", bound=Callable[..., Any])

REALS = ("float32", "float64")
NUMBERS = (*REALS, "int8", "uint8", "int32", "int64")


def kernel(
    ops: str, *precisions: str, when: Callable[..., bool] | None = None, target: str = PORTABLE
) -> Callable[[Lower], Lower]:
    """Registers a lowering of each of the ops, whose names are separated by spaces."""

    def register(lower: Lower) -> Lower:
        for key in ops.split():
            for precision in precisions:
                target_kernels.add((target, precision, key), TargetKernel(lower, target, when))
        return lower

    return register


def _emit(
    task: Lowering,
    name: str,
    inputs: Sequence[Tensor | None],
    outputs: Sequence[Tensor | None],
    in_place: Sequence[int],
    macs: Dim,
    **attributes: Any,
) -> None:
    action = NativeCall(KernelRef(Provider.TARGET, name), attributes=attributes)
    task.emit(Task(action, tuple(inputs), tuple(outputs), task.provenance, tuple(in_place), macs))


def call(
    task: Lowering,
    function: str,
    struct: str,
    fields: Mapping[str, Any],
    inputs: Sequence[Tensor | None],
    outputs: Sequence[Tensor | None],
    *,
    in_place: Sequence[int] = (),
    macs: Dim = 0,
) -> None:
    """Calls `function(&struct, inputs..., outputs...)`, of csrc/embedded/`function`.h."""
    _emit(task, function, inputs, outputs, in_place, macs, struct=struct, fields=fields)


def loop(
    task: Lowering,
    body: str,
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor],
    *,
    headers: Sequence[str] = (),
    in_place: Sequence[int] = (),
    macs: Dim = 0,
) -> None:
    """Runs C statements for each element of the first output, to which all tensors broadcast.

    `$0`, `$1`... stand for the elements of the inputs and then the outputs.
    """
    order, shape = outputs[0].order, outputs[0].shape
    views = [x.broadcast_to(shape).transposed(order) for x in (*inputs, *outputs)]
    merged, strides = merge_axes(views[0].shape, [x.strides for x in views])
    views = [x.view(merged, steps) for x, steps in zip(views, strides, strict=True)]
    text, count = textwrap.dedent(body).strip(), len(inputs)
    _emit(task, "loop", views[:count], views[count:], in_place, macs, body=text, headers=headers)


def compute(task: Lowering, formula: Callable[..., Any], *inputs: Tensor | None) -> list[Tensor]:
    """The results of a formula over broadcast tensors. It may reduce the last axis."""
    shape = broadcast_shapes(*(x.shape for x in inputs if x))
    read: dict[Term, Tensor] = {}

    def term_of(x: Tensor) -> Term:
        if read and x.size == 1 and (known := x.value) is not None:
            return literal(known.flat[0], x.dtype)
        term = variable(x.dtype)
        read[term] = x
        return term

    terms = [x and term_of(x) for x in inputs]
    expression = Expression(tuple(read), as_tuple(formula(*terms)))
    made, results = make_loop(task, expression, list(read.values()), shape)
    in_place = overwritable(made, range(len(read)))
    _emit(task, "expression", made.inputs, made.outputs, in_place, 0, expression=expression)
    return results


def window_fields(
    x: Tensor, y: Tensor, rows: Slide, columns: Slide, groups: Dim, channels: Dim, filters: Dim
) -> dict[str, Any]:
    """A Window of csrc/embedded/window.h, from x to y, which are [image, row, column, ...]."""

    def axis(slide: Slide, at: int) -> dict[str, Dim]:
        sizes = {"in": x.shape[at], "out": y.shape[at], "kernel": slide.kernel}
        return sizes | {"stride": slide.stride, "dilation": slide.dilation, "pad": slide.before}

    counts = {"images": x.shape[0], "groups": groups, "channels": channels, "filters": filters}
    return counts | {"rows": axis(rows, 1), "columns": axis(columns, 2)}


def starts(x: Tensor, axis: int) -> Tensor:
    """The first element of each line along `axis`."""
    return x.sliced(axis, 0, 1)


def along(task: Lowering, table: Array, axis: int, rank: int) -> Tensor:
    """A constant that has a row for each index along `axis`, as the first elements of those."""
    shape = (len(table), *[1] * (rank - axis - 1))
    return task.constant(table).view(shape, (prod(table.shape[1:]), *[0] * (rank - axis - 1)))
