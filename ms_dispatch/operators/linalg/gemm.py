"""Emits the GEMM kernels, for every lowering that multiplies matrices."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from math import inf, prod
from typing import Any

from ms_dispatch.graph import Dim, Spec, same
from ms_dispatch.lowering.bfloat import MIN_ROWS, SPLITS, Split, in_tiles
from ms_dispatch.lowering.context import LoweringContext
from ms_dispatch.lowering.epilogue import UNCHANGED, Epilogue
from ms_dispatch.lowering.lines import ANY_LAYOUT
from ms_dispatch.lowering.weights import packed
from ms_dispatch.opdef.definition import Operator
from ms_dispatch.opdef.rules import Shaped
from ms_dispatch.operators.linalg import paired
from ms_dispatch.program import Tensor, merge_axes

#: Up to this many columns, long dot products beat a panel that is mostly padding.
_THIN_COLUMNS, _LONG_DEPTH = 3, 64

#: Gives the right operand in the form that makes the GEMM kernel use one algorithm.
Arrange = Callable[[LoweringContext, Tensor], Tensor]


def with_dense_rows(ctx: LoweringContext, x: Tensor) -> Tensor:
    """`x` with a stride of 1 along its last axis. It is copied only if need be."""
    return x if same(x.strides[-1], 1) or same(x.shape[-1], 1) else ctx.dense(x)


def swap_last_axes(x: Tensor) -> Tensor:
    return x.transposed((*range(x.ndim - 2), x.ndim - 1, x.ndim - 2))


def with_axis(x: Tensor, axis: int) -> Tensor:
    """The view with an axis of size 1 before `axis`."""
    return x.view((*x.shape[:axis], 1, *x.shape[axis:]), (*x.strides[:axis], 1, *x.strides[axis:]))


def _in_panels(ctx: LoweringContext, right: Tensor) -> Tensor:
    """For register tiles. The kernel packs what is not constant itself."""
    if not right.is_constant:
        # A lone column is a dot product once it is contiguous, and else a panel of padding.
        is_column = same(right.shape[-1], 1)
        return swap_last_axes(with_dense_rows(ctx, swap_last_axes(right))) if is_column else right
    return ctx.dense(right) if right.dtype.itemsize == 8 else packed(ctx, right, "panels")


def _by_columns(ctx: LoweringContext, right: Tensor) -> Tensor:
    """For dot products."""
    ctx.note("so few columns are read unpacked")
    return swap_last_axes(ctx.dense(swap_last_axes(right)))


def _depth_and_columns(b: Shaped, transB: int) -> tuple[Dim, Dim]:
    depth, columns = b.shape[-2:] if b.ndim > 1 else (b.shape[0] if b.ndim else 0, 1)
    return (columns, depth) if transB else (depth, columns)


def _is_thin(a: Any, b: Any, *others: Any, transB: int = 0, **attributes: Any) -> bool:
    return _depth_and_columns(b, transB)[1] <= _THIN_COLUMNS


def _dots_cost(
    level: str, a: Shaped, b: Shaped, *others: Any, transB: int = 0, **attributes: Any
) -> float:
    """As a share of what register tiles take."""
    return 0.5 if _depth_and_columns(b, transB)[0] >= _LONG_DEPTH else 1.25


def _for_pairing(ctx: LoweringContext, right: Tensor) -> Tensor:
    """The same panels, for the kernel that needs fewer multiplications."""
    return _in_panels(ctx, right)


def _has_one_matrix(a: Any, b: Any, *others: Any, **attributes: Any) -> bool:
    return bool(b.ndim == 2)


def _rows(a: Any, b: Any, transA: int) -> Dim:
    return prod(a.shape[1:] if transA else a.shape[-2:-1] if b.ndim > 2 else a.shape[:-1])


def _paired_cost(
    level: str, a: Any, b: Any, *others: Any, transA: int = 0, transB: int = 0, **_: Any
) -> float:
    """An eager call has one choice for all its shapes, so there it takes a pin."""
    rows = _rows(a, b, transA) if isinstance(b, Spec) else 1
    return 0.8 if paired.pays(level, rows, *_depth_and_columns(b, transB)) else 1.25


def _for_splitting(ctx: LoweringContext, right: Tensor) -> Tensor:
    """The kernel splits what is not constant itself. A constant's panels serve to redo rows."""
    if right.is_constant:
        return packed(ctx, right, "panels")
    return right if same(right.strides[-2], 1) else with_dense_rows(ctx, right)


def _split_cost(
    split: Split,
    level: str,
    a: Shaped,
    b: Shaped,
    *others: Any,
    transA: int = 0,
    transB: int = 0,
    **_: Any,
) -> float:
    depth, columns = _depth_and_columns(b, transB)
    rows = _rows(a, b, transA)
    cost = split.cost(depth, columns)
    # The rows are looked at last, as that may record a guard.
    return cost if cost >= 1 or (columns > _THIN_COLUMNS and rows >= MIN_ROWS) else inf


def product_kernels(op: Operator, *precisions: str) -> Callable[[Callable[..., Tensor]], None]:
    """Registers a lowering that takes an `Arrange` first, once for each algorithm."""

    def register(lower: Callable[..., Tensor]) -> None:
        native = partial(op.native, layouts=ANY_LAYOUT, reads_only_weights=True)
        for precision in precisions:
            reads = {1: ("panels", "contiguous") if precision == "float32" else ("contiguous",)}
            tiles = native(precision, name="matmul", cost=lambda *_, **__: 1.0, reads=reads)
            tiles(partial(lower, _in_panels))
        native(
            *precisions,
            name="matmul_dots",
            when=_is_thin,
            cost=_dots_cost,
            reads={1: ("columns",)},
            weights=(1,),
        )(partial(lower, _by_columns))
        native(
            "float32",
            name="matmul_paired",
            when=_has_one_matrix,
            cost=_paired_cost,
            reads={1: ("panels",)},
            weights=(1,),
        )(partial(lower, _for_pairing))
        # These costs read the rows, but `reads_only_weights` is for eager calls, which never ask.
        for split in SPLITS:
            native(
                "float32",
                name=f"matmul_{split.name}",
                cost=partial(_split_cost, split),
                reads={1: (split.layout,)},
                split=split,
            )(partial(lower, _for_splitting))

    return register


def multiply(
    ctx: LoweringContext,
    left: Tensor,
    right: Tensor,
    out: Tensor,
    scale: Tensor | None = None,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    epilogue: Epilogue = UNCHANGED,
    arrange: Arrange = _in_panels,
) -> None:
    """Emits `out = epilogue(left @ right)` for batches of matrices. `out` has dense rows.

    The batches broadcast, and so does `residual`. Only float32 has an epilogue.
    """
    residual = residual and with_dense_rows(ctx, residual.broadcast_to(out.shape))
    left = with_dense_rows(ctx, left)
    macs = out.size * left.shape[-1]
    as_rows = out.reshaped((prod(out.shape[:-1]), out.shape[-1]))
    if as_rows and out.ndim > 2 and all(same(dim, 1) for dim in right.shape[:-2]):
        # One right operand for all: the batch is just more rows.
        left = ctx.reshape(left, (as_rows.shape[0], left.shape[-1]))
        residual = residual and ctx.reshape(residual, as_rows.shape)
        right, out = right.view(right.shape[-2:], right.strides[-2:]), as_rows
    tiles = [in_tiles(ctx, right)] if ctx.pieces and right.is_constant else []
    forms = [arrange(ctx, right), *tiles]
    matrices = [left, out, *filter(None, [residual])]
    ranks = [*(form.ndim - right.ndim + 2 for form in forms), *[2] * len(matrices)]
    merged = _with_merged_batch([*forms, *matrices], ranks, out)
    (right, *tiles), (left, out, *addend) = merged[: len(forms)], merged[len(forms) :]
    if out.dtype.itemsize == 8:
        ctx.call("gemm_f64", [left, right], [out], macs=macs)
        return
    vectors = [vector and ctx.dense(vector) for vector in (scale, bias)]
    residual = addend[0] if addend else None
    call = paired.call_paired if arrange is _for_pairing else call_gemm
    call(ctx, [left, right, *vectors, residual, *tiles], out, epilogue, macs)


def call_gemm(
    ctx: LoweringContext,
    inputs: Sequence[Tensor | None],
    out: Tensor,
    epilogue: Epilogue,
    macs: Dim,
) -> None:
    """Calls the C kernel for float32, or that for bfloat16 if such a kernel was picked."""
    if ctx.pieces:
        params = *epilogue.params, ctx.pieces
        ctx.call("gemm_bfloat", inputs, [out], params, macs=macs, extension="amx")
    else:
        ctx.call("gemm_f32", inputs, [out], epilogue.params, macs=macs)


def _with_merged_batch(operands: list[Tensor], ranks: list[int], out: Tensor) -> list[Tensor]:
    """Broadcasts to as few batch axes as will do. The last `ranks` axes hold one matrix."""
    if out.ndim == 2:
        return operands
    batch = out.shape[:-2]
    spread = [x.broadcast_to((*batch, *x.shape[-r:])) for x, r in zip(operands, ranks, strict=True)]
    merged, strides = merge_axes(batch, [x.strides[: len(batch)] for x in spread])
    return [
        x.view((*merged, *x.shape[len(batch) :]), (*steps, *x.strides[len(batch) :]))
        for x, steps in zip(spread, strides, strict=True)
    ]
