"""Makes a coder of a lowering, which emits three kinds of task: calls, loops and expressions."""

from __future__ import annotations

import textwrap
from collections.abc import Callable, Sequence
from math import prod
from typing import TypeVar

from ms_dispatch.codegen.coder import NodeLowering
from ms_dispatch.codegen.nodes import builtin_name
from ms_dispatch.codegen.registry import register
from ms_dispatch.codegen.rows.cuts import Pointwise, RowAccess, RowWindow
from ms_dispatch.codegen.spelling import Fields
from ms_dispatch.codegen.target import PORTABLE
from ms_dispatch.codegen.targets.portable.printing import PortableCoder
from ms_dispatch.graph import Array, Dim, Node
from ms_dispatch.graph.formulas import Expression, Term, literal, variable
from ms_dispatch.lowering.context import LoweringContext
from ms_dispatch.lowering.interpreter import make_loop, overwritable
from ms_dispatch.lowering.window import WindowAxis
from ms_dispatch.opdef.rules import as_tuple, broadcast_shapes
from ms_dispatch.program import Tensor, merge_axes

Lower = TypeVar("Lower", bound=Callable[..., object])

REALS = ("float32", "float64")
NUMBERS = (*REALS, "int8", "uint8", "int16", "uint16", "int32", "int64")


def coder(
    ops: str,
    *precisions: str,
    when: Callable[..., bool] | None = None,
    target: str = PORTABLE,
    refines: bool = False,
    keeps_weights: bool = False,
    under: str = "",
) -> Callable[[Lower], Lower]:
    """Registers a coder with the decorated lowering, for ops whose names spaces separate.

    `when` is asked with a node's Specs and attributes. That of `lower_conv` is called ConvCoder.
    It stands `under` other names than the ops' own, if any are given.
    """

    def define(lower: Lower) -> Lower:
        class Coder(PortableCoder):
            @classmethod
            def lowering(cls, node: Node, native: NodeLowering | None) -> NodeLowering | None:
                if node.op not in ops.split():
                    return None
                fits = when is None or when(*node.input_specs, **node.attributes)
                return NodeLowering(lower, target) if fits else None

        words = lower.__name__.removeprefix("lower_").title().replace("_", "")
        Coder.__name__ = Coder.__qualname__ = f"{words}Coder"
        Coder.refines, Coder.keeps_weights = refines, keeps_weights
        for op in (under or ops).split():
            for precision in precisions:
                register(target, precision, builtin_name(op))(Coder)
        return lower

    return define


def call(
    ctx: LoweringContext,
    function: str,
    struct: str,
    fields: Fields | Callable[..., Fields],
    inputs: Sequence[Tensor | None],
    outputs: Sequence[Tensor | None],
    *,
    in_place: Sequence[int] = (),
    macs: Dim = 0,
    rows: RowAccess | None = None,
) -> None:
    """Calls `function(&struct, inputs..., outputs...)`, of csrc/embedded/`function`.h.

    With a RowWindow for `rows`, a Band follows the struct. A pointwise function may be called for
    a part of its tensors, so its `fields` are a function of those.
    """
    layer = {"struct": struct, "fields": fields, "rows": rows}
    ctx.call(function, inputs, outputs, in_place=in_place, macs=macs, attributes=layer)


def loop(
    ctx: LoweringContext,
    body: str,
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor],
    *,
    headers: Sequence[str] = (),
    templates: Sequence[str] = (),
    in_place: Sequence[int] = (),
    macs: Dim = 0,
    rows: Pointwise | None = None,
) -> None:
    """Runs C statements for each element of the first output, to which all tensors broadcast.

    `$0`, `$1`... stand for the elements of the inputs and then the outputs. `templates` are
    those of csrc/embedded/templates, filled in for the type of the first input.
    """
    order, shape = outputs[0].order, outputs[0].shape
    views = [x.broadcast_to(shape).transposed(order) for x in (*inputs, *outputs)]
    merged, strides = merge_axes(views[0].shape, [x.strides for x in views])
    views = [x.view(merged, steps) for x, steps in zip(views, strides, strict=True)]
    code: dict[str, object] = {"body": textwrap.dedent(body).strip(), "rows": rows}
    code |= {"headers": headers, "templates": templates}
    count = len(inputs)
    ctx.call("loop", views[:count], views[count:], in_place=in_place, macs=macs, attributes=code)


def compute(
    ctx: LoweringContext, formula: Callable[..., object], *inputs: Tensor | None
) -> list[Tensor]:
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
    made, results = make_loop(ctx, expression, list(read.values()), shape)
    in_place, code = overwritable(made, range(len(read))), {"expression": expression}
    ctx.call("expression", made.inputs, made.outputs, in_place=in_place, attributes=code)
    return results


def window_fields(
    x: Tensor,
    y: Tensor,
    rows: WindowAxis,
    columns: WindowAxis,
    groups: Dim,
    channels: Dim,
    filters: Dim,
) -> dict[str, object]:
    """A Window of csrc/embedded/window.h, from x to y, which are [image, row, column, ...]."""

    def axis(slide: WindowAxis, at: int) -> dict[str, Dim]:
        sizes = {"in": x.shape[at], "out": y.shape[at], "kernel": slide.kernel}
        return sizes | {"stride": slide.stride, "dilation": slide.dilation, "pad": slide.before}

    counts = {"images": x.shape[0], "groups": groups, "channels": channels, "filters": filters}
    return {**counts, "rows": axis(rows, 1), "columns": axis(columns, 2)}


def row_window(x: Tensor, y: Tensor, rows: WindowAxis) -> RowWindow:
    """How the rows of y read those of x. Both are [image, row, column, ...]."""
    (images, x_rows), (height, width) = map(int, x.shape[:2]), map(int, y.shape[1:3])
    return RowWindow(height, width, x_rows, rows.span, rows.stride, int(rows.before), images)


def starts(x: Tensor, axis: int) -> Tensor:
    """The first element of each line along `axis`."""
    return x.sliced(axis, 0, 1)


def whole(x: Tensor) -> Tensor:
    """Its first element, from which a loop's body finds the others."""
    return x.view((), ())


def along(ctx: LoweringContext, table: Array, axis: int, rank: int) -> Tensor:
    """A constant that has a row for each index along `axis`, as the first elements of those."""
    shape = (len(table), *[1] * (rank - axis - 1))
    return ctx.constant(table).view(shape, (prod(table.shape[1:]), *[0] * (rank - axis - 1)))
