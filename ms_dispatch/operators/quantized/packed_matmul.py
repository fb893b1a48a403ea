"""Products with weights that stay packed, and rows that are gathered from such weights."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from math import prod
from typing import Any

import numpy as np

from ms_dispatch.errors import InputError, ShapeError
from ms_dispatch.graph import Array, Node, Spec, Value, describe
from ms_dispatch.lowering.context import LoweringContext
from ms_dispatch.lowering.epilogue import UNCHANGED, Epilogue
from ms_dispatch.lowering.packed_products import ROUNDING_COSTS, multiply_packed, packed_weights
from ms_dispatch.opdef.definition import Builder, Operator, operator
from ms_dispatch.opdef.rules import Shaped
from ms_dispatch.opdef.widening import cast, require_float
from ms_dispatch.program import Tensor
from ms_dispatch.storage.builtin import CODE_PANELS
from ms_dispatch.storage.code_panels import Codes, Coding

#: The weights, their scales, their zero points and their groups.
_WEIGHTS = (1, 5, 6, 7)
_GATHER_AS_WRITTEN = "com.microsoft::GatherBlockQuantized"
_SCALE_TYPES = ("float32", "float16", "bfloat16")


def _check_parts(
    coding: Coding,
    weights: Any,
    scales: Any,
    zeros: Any = None,
    groups: Any = None,
) -> None:
    coding.check(weights, scales, zeros)
    if scales is not None:
        require_float(scales)
    if zeros is not None and zeros.dtype != weights.dtype:
        require_float(zeros)
    if groups is not None and (groups.dtype.kind not in "iu" or groups.size < coding.depth):
        raise InputError(f"g_idx must be {coding.depth} integers, not {groups.dtype}{groups.shape}")


def _expanded_shape(*parts: Any, coding: Coding) -> Spec:
    _check_parts(coding, *parts)
    return Spec(np.float32, (coding.columns, coding.depth))


@operator("ms_dispatch::ExpandWeights", shape=_expanded_shape, operands=(1, 2, 3))
def expand_weights(
    weights: Array,
    scales: Array | None,
    zeros: Array | None = None,
    groups: Array | None = None,
    *,
    coding: Coding,
) -> Array:
    """The weights as float32, a row for each column of the product."""
    _check_parts(coding, weights, scales, zeros, groups)
    return np.asarray(coding.expanded(weights, scales, zeros, groups)[0])


def _product_shape(
    x: Shaped,
    weights: Shaped,
    scale: Shaped | None = None,
    bias: Shaped | None = None,
    residual: Shaped | None = None,
    scales: Shaped | None = None,
    *others: Any,
    coding: Coding,
    **attributes: Any,
) -> Spec:
    require_float(x)
    _check_parts(coding, weights, scales, *others)
    if not x.ndim or x.shape[-1] != coding.depth:
        raise ShapeError(f"its input of shape {describe(x.shape)} must end in {coding.depth}")
    if any(each is not None and tuple(each.shape) != (coding.columns,) for each in (scale, bias)):
        raise ShapeError(f"its bias must be a vector of {coding.columns}")
    return Spec(x.dtype, (*x.shape[:-1], coding.columns))


@operator("ms_dispatch::PackedMatMul", shape=_product_shape, operands=_WEIGHTS)
def packed_matmul(
    x: Array,
    weights: Array,
    scale: Array | None = None,
    bias: Array | None = None,
    residual: Array | None = None,
    scales: Array | None = None,
    zeros: Array | None = None,
    groups: Array | None = None,
    *,
    coding: Coding,
    may_round: bool = False,
    epilogue: Epilogue = UNCHANGED,
    origin: str = "MatMul",
) -> Array:
    """The epilogue of `x @ weights`. With `may_round`, a kernel may round `x` to 8 bits.

    The weights are kept as the storage formats of the op `origin` say.
    """
    _product_shape(x, weights, scale, bias, residual, scales, zeros, groups, coding=coding)
    matrix = coding.expanded(weights, scales, zeros, groups)[0]
    with np.errstate(all="ignore"):
        sums = x.astype(np.promote_types(np.float32, f"f{x.itemsize}"), copy=False) @ matrix.T
        return epilogue.apply(np.asarray(sums), scale, bias, residual).astype(x.dtype, copy=False)


def _as_written(places: Mapping[int, int], node: Node) -> dict[int, tuple[Node, int]]:
    plain = replace(node, op=node.attributes.get("origin", "MatMul"))
    return {position: (plain, written) for position, written in places.items()}


packed_matmul.parts = partial(_as_written, {0: 0, 1: 1})


@packed_matmul.last_resort
def _multiply_expanded(
    g: Builder,
    x: Any,
    weights: Value,
    scale: Value | None = None,
    bias: Value | None = None,
    residual: Value | None = None,
    *parts: Value | None,
    coding: Coding,
    epilogue: Epilogue = UNCHANGED,
    origin: str = "MatMul",
    may_round: bool = False,
) -> Any:
    """What a rewrite made is better left as the model has it."""
    if origin in ("MatMul", "Gemm") or scale or residual or epilogue != UNCHANGED:
        return None
    matrix = cast(g, g.add(expand_weights.key, weights, *parts, coding=coding), x.spec.dtype)
    y = g.add("MatMul", x, g.add("Transpose", matrix))
    return y if bias is None else g.add("Add", y, bias)


def suits_kernels(coding: Coding, scales: Shaped | None) -> bool:
    return coding.suits_panels and (scales is None or scales.dtype.name in _SCALE_TYPES)


def register_products(
    op: Operator,
    name: str,
    lower: Callable[..., Tensor],
    packed: tuple[int, ...],
    weights: tuple[int, ...],
    when: Callable[..., bool],
    may_round: Callable[..., bool] | None = None,
) -> None:
    """Registers `lower(rounding, ctx, ...)` for float products, and for each build of integer ones.

    The inputs at `packed` must be kept as `code_panels`, and those at `weights` be constant.
    """

    def with_rounding(*inputs: Any, **attributes: Any) -> bool:
        assert may_round is not None
        return may_round(*inputs, **attributes) and when(*inputs, **attributes)

    def costing(share: float) -> Callable[..., float]:
        return lambda *_, **__: share

    reads = dict.fromkeys(packed, (CODE_PANELS,))
    native = partial(op.native, "float32", reads=reads, weights=weights)
    native(name=name, when=when, cost=costing(1.0))(partial(lower, None))
    for build, share in ROUNDING_COSTS.items() if may_round else ():
        register = native(
            name=f"{name}_int8", when=with_rounding, cost=costing(share), extension=build
        )
        register(partial(lower, build))


def _lower_product(
    rounding: str | None,
    ctx: LoweringContext,
    x: Tensor,
    weights: Tensor,
    scale: Tensor | None = None,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    *parts: Tensor | None,
    coding: Coding,
    epilogue: Epilogue = UNCHANGED,
    **attributes: Any,
) -> Tensor:
    y = ctx.output()
    rows = prod(x.shape[:-1])
    out = ctx.reshape(y, (rows, coding.columns))
    residual = residual and ctx.reshape(residual.broadcast_to(y.shape), out.shape)
    x, packed = ctx.reshape(x, (rows, coding.depth)), packed_weights(ctx, coding, weights, *parts)
    multiply_packed(ctx, x, packed, out, (scale, bias, residual), epilogue, rounding=rounding)
    return y


def _product_suits(*inputs: Any, coding: Coding, **attributes: Any) -> bool:
    return suits_kernels(coding, inputs[5] if len(inputs) > 5 else None)


def _may_round(*inputs: Any, coding: Coding, may_round: bool = False, **attributes: Any) -> bool:
    return may_round and coding.bits <= 8 and coding.codebook is None


register_products(
    packed_matmul, "packed_matmul", _lower_product, (1,), _WEIGHTS, _product_suits, _may_round
)


def _gathered_shape(
    weights: Shaped, indices: Shaped, scales: Shaped, zeros: Shaped | None = None, *, coding: Coding
) -> Spec:
    _check_parts(coding, weights, scales, zeros)
    if indices.dtype != np.int64:
        raise InputError(f"its indices must be int64, not {indices.dtype}")
    return Spec(np.float32, (*indices.shape, coding.depth))


@operator("ms_dispatch::PackedGather", shape=_gathered_shape, operands=(1, 2, 3))
def packed_gather(
    weights: Array, indices: Array, scales: Array, zeros: Array | None = None, *, coding: Coding
) -> Array:
    """Rows of `ExpandWeights`. An index may count from the end; one out of range gives zeros."""
    y = np.zeros(_gathered_shape(weights, indices, scales, zeros, coding=coding).shape, np.float32)
    is_valid = (indices >= -coding.columns) & (indices < coding.columns)
    rows = indices[is_valid]
    picked: Any = [
        None if part is None else coding.by_column(part)[0, rows]
        for part in (weights, scales, zeros)
    ]
    y[is_valid] = coding._replace(columns=len(rows), by_rows=False).expanded(*picked)[0]
    return y


packed_gather.parts = lambda node: {0: (replace(node, op=_GATHER_AS_WRITTEN), 0)}


@packed_gather.last_resort
def _gather_then_expand(
    g: Builder, weights: Value, indices: Any, *parts: Value | None, coding: Coding
) -> Any:
    """GatherBlockQuantized is made of plain ops for any table but a matrix."""
    if coding.codes is Codes.UNSIGNED and coding.bits == 8:
        return None  # It would centre such bytes on 128.
    table, *others = (
        each and g.add("Reshape", each, [coding.columns, 1, -1]) for each in (weights, *parts)
    )
    blocks = {"bits": coding.bits, "block_size": coding.block, "quantize_axis": 2}
    rows = g.add(_GATHER_AS_WRITTEN, table, indices, *others, **blocks)
    shape = [*indices.spec.shape, coding.depth]
    return cast(g, g.add("Reshape", rows, shape, allowzero=1), np.float32)


def _gather_suits(weights: Any, indices: Any, scales: Any, *zeros: Any, coding: Coding) -> bool:
    return suits_kernels(coding, scales) and coding.codebook is None


@packed_gather.native("any", when=_gather_suits, reads={0: (CODE_PANELS,)}, weights=(0, 2, 3))
def lower_packed_gather(
    ctx: LoweringContext, weights: Tensor, indices: Tensor, *parts: Tensor | None, coding: Coding
) -> Tensor:
    y, packed = ctx.output(), packed_weights(ctx, coding, weights, *parts)
    inputs = [ctx.reshape(indices, (indices.size,)), *packed.parts]
    out = ctx.reshape(y, (indices.size, coding.depth))
    ctx.call("packed_gather_f32", inputs, [out], (*packed.params, coding.columns), looks_up=True)
    return y
