"""Emits the kernels that read weights in `code_panels`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from ms_dispatch.graph import Array, Constant, same
from ms_dispatch.lowering.context import LoweringContext
from ms_dispatch.lowering.epilogue import UNCHANGED, Epilogue
from ms_dispatch.program import Tensor
from ms_dispatch.storage.builtin import CODE_PANELS
from ms_dispatch.storage.code_panels import Codes, Coding, from_panels, to_panels
from ms_dispatch.storage.weights import in_layout

#: `Element` in csrc/kernels/quantized/packed_matrix.h.
_ELEMENTS = ("4 bits", "8 bits", "codebook", "float16", "bfloat16", "float32")
#: The `accuracy_level` at which activations may be rounded to 8 bits.
INT8_LEVEL = 4
#: The builds of the integer kernel, and the share of the float kernel's time that each takes.
ROUNDING_COSTS = {"": 0.4, "vnni": 0.25, "dotprod": 0.25}


@dataclass(frozen=True, slots=True)
class PackedWeights:
    """The inputs and params by which a kernel knows its weights."""

    #: Codes, scales, zero points, codebook and order.
    parts: tuple[Tensor | None, ...]
    params: tuple[int, ...]


def packed_weights(
    ctx: LoweringContext,
    coding: Coding,
    weights: Tensor,
    scales: Tensor | None = None,
    zeros: Tensor | None = None,
    groups: Tensor | None = None,
) -> PackedWeights:
    """Packs constants once for all plans, and releases the originals that can be restored."""
    source, grouping = _whole(weights), groups and _whole(groups)
    order: Constant | None = None
    owners: Array | slice = slice(None)
    if grouping is not None:
        sort = partial(_sorted_by_group, coding, grouping)
        order, owners = grouping.derive((CODE_PANELS, coding), sort)
    steps = order and order.array

    def kept(
        constant: Constant,
        part: str,
        arrange: Callable[[Array], Array],
        restore: Callable[[Array], Array] | None = None,
    ) -> Tensor:
        tag = (part, coding, grouping)
        packed = in_layout(constant, CODE_PANELS, lambda: {part: arrange(constant.array)}, tag)
        if restore is not None:
            constant.release(partial(_restored, restore, packed[part], constant.dtype))
        return ctx.constant(packed[part])

    restore = (
        None if coding.has_padding(int(weights.size)) else partial(coding.restored, order=steps)
    )
    parts: list[Tensor | None] = [None] * 5
    parts[0] = kept(source, "codes", partial(coding.code_panels, order=steps), restore)
    if scales is not None:
        is_all_kept = not grouping and scales.size == coding.scale_count
        parts[1] = kept(
            _whole(scales),
            "scales",
            lambda given: to_panels(coding.scales_by_block(given)[..., owners]),
            partial(_restored_scales, coding) if is_all_kept else None,
        )
    if zeros is not None:
        parts[2] = kept(
            _whole(zeros),
            "zeros",
            lambda given: to_panels(coding.zeros_by_block(given)[..., owners]),
        )
    element = weights.dtype.name if coding.codes is Codes.FLOATS else f"{coding.panel_bits} bits"
    if (codebook := coding.codebook) is not None:
        parts[3], element = ctx.constant(codebook), "codebook"
    parts[4] = order and ctx.constant(order)
    ctx.note(f"its weights are kept as {CODE_PANELS} of {element}")
    params = (_ELEMENTS.index(element), coding.padded_block, coding.centre)
    return PackedWeights(tuple(parts), params)


def _whole(tensor: Tensor) -> Constant:
    constant = tensor.buffer.constant
    assert constant is not None and constant.shape == tensor.shape
    return constant


def _sorted_by_group(coding: Coding, groups: Constant) -> tuple[Constant | None, Array | slice]:
    order, owners = coding.sorted_by_group(groups.array)
    is_plain = np.array_equal(order[: coding.depth], np.arange(coding.depth))
    return (None if is_plain else Constant(order)), owners


def _restored(
    restore: Callable[[Array], Array], packed: Constant, dtype: np.dtype[np.generic]
) -> Array:
    return restore(packed.array).view(dtype)


def _restored_scales(coding: Coding, panels: Array) -> Array:
    return coding.as_given(from_panels(panels, coding.columns))


def multiply_packed(
    ctx: LoweringContext,
    x: Tensor,
    weights: PackedWeights,
    out: Tensor,
    addends: tuple[Tensor | None, Tensor | None, Tensor | None] = (None, None, None),
    epilogue: Epilogue = UNCHANGED,
    starts: Tensor | None = None,
    rounding: str | None = None,
) -> None:
    """Emits `out = epilogue(x @ weights)`, with the epilogue's scale, bias and residual.

    Of several matrices, each takes the rows from its entry of `starts` to the next.
    `rounding` names a build of the kernel that rounds `x` to 8 bits.
    """

    def with_dense_rows(matrix: Tensor) -> Tensor:
        return matrix if same(matrix.strides[-1], 1) else ctx.dense(matrix)

    if ctx.for_coders:
        rounding = None  # An export's self-test holds it to the unrounded reference.
    scale, bias, residual = addends
    inputs = [with_dense_rows(x), *weights.parts, starts]
    inputs += [scale and ctx.dense(scale), bias and ctx.dense(bias)]
    inputs += [residual and with_dense_rows(residual)]
    ctx.call(
        "packed_matmul_f32" if rounding is None else "packed_matmul_int8",
        inputs,
        [out],
        (*weights.params, *epilogue.params),
        macs=out.size * x.shape[1],
        extension=rounding or "",
    )
