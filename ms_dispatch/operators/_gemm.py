"""Emits the GEMM kernels, for every lowering that multiplies matrices."""

from __future__ import annotations

from math import prod

from ms_dispatch.graph import same
from ms_dispatch.operators._epilogue import UNCHANGED, Epilogue
from ms_dispatch.operators._weights import kept, packed
from ms_dispatch.operators.definition import Lowering
from ms_dispatch.program import Tensor, merge_axes

#: Up to this many columns, long dot products beat a panel that is mostly padding.
_THIN_COLUMNS, _LONG_DEPTH = 3, 64


def with_dense_rows(task: Lowering, x: Tensor) -> Tensor:
    """`x` with a stride of 1 along its last axis. It is copied only if need be."""
    return x if same(x.strides[-1], 1) or same(x.shape[-1], 1) else task.dense(x)


def swap_last_axes(x: Tensor) -> Tensor:
    return x.transposed((*range(x.ndim - 2), x.ndim - 1, x.ndim - 2))


def with_axis(x: Tensor, axis: int) -> Tensor:
    """The view with an axis of size 1 before `axis`."""
    return x.view((*x.shape[:axis], 1, *x.shape[axis:]), (*x.strides[:axis], 1, *x.strides[axis:]))


def as_kept(task: Lowering, right: Tensor, op: str) -> Tensor:
    """Input 1 of a product, by way of the layout that the storage formats of `op` keep it in."""
    return kept(task, right, 1, "panels" if right.is_constant else "contiguous", op=op)


def multiply(
    task: Lowering,
    left: Tensor,
    right: Tensor,
    out: Tensor,
    scale: Tensor | None = None,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    epilogue: Epilogue = UNCHANGED,
) -> None:
    """Emits `out = epilogue(left @ right)` for batches of matrices. `out` has dense rows.

    The batches broadcast, and so does `residual`. Only float32 has an epilogue.
    """
    residual = residual and with_dense_rows(task, residual.broadcast_to(out.shape))
    left = with_dense_rows(task, left)
    macs = out.size * left.shape[-1]
    as_rows = out.reshaped((prod(out.shape[:-1]), out.shape[-1]))
    if as_rows and out.ndim > 2 and all(same(dim, 1) for dim in right.shape[:-2]):
        # One right operand for all: the batch is just more rows.
        left = task.reshape(left, (as_rows.shape[0], left.shape[-1]))
        residual = residual and task.reshape(residual, as_rows.shape)
        right, out = right.view(right.shape[-2:], right.strides[-2:]), as_rows
    operands = [left, _prepared(task, right), out, *filter(None, [residual])]
    ranks = [2, operands[1].ndim - right.ndim + 2, 2, 2]
    left, right, out, *addend = _with_merged_batch(operands, ranks, out)
    if out.dtype.itemsize == 8:
        task.call("gemm_f64", [left, right], [out], macs=macs)
        return
    vectors = [vector and task.dense(vector) for vector in (scale, bias)]
    task.call("gemm_f32", [left, right, *vectors, *addend], [out], epilogue.params, macs=macs)


def _prepared(task: Lowering, right: Tensor) -> Tensor:
    """A constant in the form that its kernel reads fastest. Kernels pack any other themselves."""
    if not right.is_constant:
        return right
    depth, columns = right.shape[-2:]
    if columns <= _THIN_COLUMNS and depth >= _LONG_DEPTH:
        task.note("so few columns are read unpacked")
        return swap_last_axes(task.dense(swap_last_axes(right)))
    return task.dense(right) if right.dtype.itemsize == 8 else packed(task, right, "panels")


def _with_merged_batch(operands: list[Tensor], ranks: list[int], out: Tensor) -> list[Tensor]:
    """Broadcasts to as few batch axes as will do. The last `ranks` axes hold one matrix."""
    if out.ndim == 2:
        return operands
    batch = out.shape[:-2]
    spread = [
        x.broadcast_to((*batch, *x.shape[-r:])) for x, r in zip(operands, ranks, strict=False)
    ]
    merged, strides = merge_axes(batch, [x.strides[: len(batch)] for x in spread])
    return [
        x.view((*merged, *x.shape[len(batch) :]), (*steps, *x.strides[len(batch) :]))
        for x, steps in zip(spread, strides, strict=True)
    ]
