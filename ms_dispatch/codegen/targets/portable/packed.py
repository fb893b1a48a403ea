"""float32 layers whose quantised weights stay packed in flash."""

from __future__ import annotations

from math import prod
from typing import Any, NamedTuple

import numpy as np

from ms_dispatch.codegen.narrow_weights import PackedRows, rows_of
from ms_dispatch.codegen.rows.cuts import RowWindow
from ms_dispatch.codegen.targets.portable.lowering import (
    call,
    coder,
    loop,
    row_window,
    whole,
    window_fields,
)
from ms_dispatch.codegen.targets.portable.windows import two_axes
from ms_dispatch.graph import Spec
from ms_dispatch.lowering.context import LoweringContext
from ms_dispatch.lowering.window import WindowAxis, has_one_or_two_axes
from ms_dispatch.operators.conv.conv import conv_axes
from ms_dispatch.operators.quantized.integer_pool import pooled_images
from ms_dispatch.program import Tensor


class Convolution(NamedTuple):
    """A Conv, a MatMul or a Gemm. `source` and `into` are [image, row, column, channel]."""

    y: Tensor
    source: Tensor
    into: Tensor
    window: dict[str, object]
    rows: RowWindow

    @classmethod
    def of(
        cls, ctx: LoweringContext, op: str, x: Tensor, w: Tensor, **attributes: Any
    ) -> Convolution:
        slides, groups = (WindowAxis(1), WindowAxis(1)), attributes.get("group", 1)
        if op == "Conv":
            slides = two_axes(conv_axes(x, w, **attributes))
            y, source, into = pooled_images(ctx, x)
        else:
            x, y = x.transposed((1, 0)) if attributes.get("transA") else x, ctx.output()
            count = prod(x.shape[:-1])
            source, into = (ctx.reshape(ctx.dense(t), (1, count, 1, t.shape[-1])) for t in (x, y))
        counts = groups, source.shape[3] // groups, into.shape[3] // groups
        window = window_fields(source, into, *slides, *counts)
        return cls(y, source, into, window, row_window(source, into, slides[0]))


def packed_filters(
    op: str, x: Spec, w: Spec, bias: Spec | None = None, **attributes: Any
) -> PackedRows | None:
    """The weights of a product that is a plain convolution, with at most a bias for each filter."""
    if op == "Conv" and not has_one_or_two_axes(x):
        return None
    rows = rows_of(op, w, attributes.get("transB", 0))
    if rows is None or (attributes.get("alpha", 1), attributes.get("beta", 1)) != (1, 1):
        return None
    return rows if bias is None or bias.size == len(rows.codes) == (1, *bias.shape)[-1] else None


def tables_of(ctx: LoweringContext, rows: PackedRows) -> list[Tensor | None]:
    """The codes, the scales and the zero points."""
    return [None if x is None else ctx.constant(x) for x in (rows.codes, rows.scales, rows.zeros)]


def _register_product(op: str) -> None:
    def is_packed(*inputs: Any, **attributes: Any) -> bool:
        return packed_filters(op, *inputs, **attributes) is not None

    @coder(op, "any", when=is_packed, keeps_weights=True)
    def lower_packed_product(
        ctx: LoweringContext, x: Tensor, w: Tensor, bias: Tensor | None = None, **attributes: Any
    ) -> Tensor:
        weights = rows_of(op, ctx.node.input_specs[1], attributes.get("transB", 0))
        assert weights is not None
        y, source, into, window, rows = Convolution.of(ctx, op, x, w, **attributes)
        fields = {"window": window, "packing": weights.fields}
        inputs = [source, *tables_of(ctx, weights), bias and ctx.dense(bias)]
        outputs, macs = [into, ctx.allocate(np.float32, (weights.depth,))], y.size * weights.depth
        call(ctx, "conv_packed", "PackedLayer", fields, inputs, outputs, macs=macs, rows=rows)
        return y


for _op in ("Conv", "MatMul", "Gemm"):
    _register_product(_op)


def _reads_packed_rows(table: Spec, indices: Spec, *, axis: int = 0) -> bool:
    return axis in (0, -table.ndim) and rows_of("Gather", table) is not None


@coder("Gather", "float32", when=_reads_packed_rows, keeps_weights=True)
def lower_packed_gather(
    ctx: LoweringContext, table: Tensor, indices: Tensor, *, axis: int = 0
) -> Tensor:
    rows, y, count = rows_of("Gather", ctx.node.input_specs[0]), ctx.output(), table.shape[0]
    assert rows is not None
    tables = [whole(each) for each in tables_of(ctx, rows) if each]
    packing = ", ".join(f".{name} = {int(value)}" for name, value in rows.fields.items())
    body = f"""
        static const Packing packing = {{{packing}}};
        const PackedRows rows = {{&packing, &$1, &$2, {"&$3" if tables[2:] else "NULL"}}};
        if ($0 < -{count} || $0 >= {count}) return 1;
        unpack_row(&rows, (int32_t)($0 < 0 ? $0 + {count} : $0), &${1 + len(tables)});"""
    firsts = y.view(indices.shape, y.strides[: indices.ndim])
    loop(ctx, body, [indices, *tables], [firsts], headers=["packed_rows"])
    return y
