"""DepthToSpace and SpaceToDepth."""

from __future__ import annotations

from ms_dispatch.errors import ShapeError
from ms_dispatch.graph import Array, Shape, Spec, describe, hint
from ms_dispatch.lowering.context import LoweringContext
from ms_dispatch.lowering.lines import ANY_LAYOUT
from ms_dispatch.opdef.definition import operator
from ms_dispatch.opdef.rules import Shaped
from ms_dispatch.program import Tensor

_MAX_PICTURE_CHANNELS = 4


def _blocks(input: Shaped, blocksize: int, mode: str, to_depth: bool) -> tuple[Shape, Shape, Shape]:
    """The shape to split into, the permutation, and the shape to join into."""
    if input.ndim != 4 or blocksize < 1 or mode not in ("DCR", "CRD"):
        raise ShapeError("needs a rank of 4, a positive blocksize and a mode of DCR or CRD")
    n, c, h, w = input.shape
    b = blocksize
    if (h % b != 0 or w % b != 0) if to_depth else c % (b * b) != 0:
        raise ShapeError(f"{describe(input.shape)} does not divide into blocks of {b}")
    if to_depth:
        order = (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)
        return (n, c, h // b, b, w // b, b), order, (n, c * b * b, h // b, w // b)
    depth = c // (b * b)
    if mode == "DCR":
        return (n, b, b, depth, h, w), (0, 3, 4, 1, 5, 2), (n, depth, h * b, w * b)
    return (n, depth, b, b, h, w), (0, 1, 4, 2, 5, 3), (n, depth, h * b, w * b)


def _define_block_shuffle(key: str, to_depth: bool, summary: str) -> None:
    def shape(input: Spec, *, blocksize: int, mode: str = "DCR") -> Spec:
        return Spec(input.dtype, _blocks(input, blocksize, mode, to_depth)[2])

    def reference(input: Array, *, blocksize: int, mode: str = "DCR") -> Array:
        split, order, joined = _blocks(input, blocksize, mode, to_depth)
        return input.reshape(split).transpose(order).reshape(joined)

    def lower_shuffle(
        ctx: LoweringContext, input: Tensor, *, blocksize: int, mode: str = "DCR"
    ) -> Tensor:
        split, order, joined = _blocks(input, blocksize, mode, to_depth)
        source = ctx.reshape(input, split).transposed([int(axis) for axis in order])
        # The few channels of a finished picture are cheaper to write, and to read, as planes.
        is_picture = hint(joined[1]) <= _MAX_PICTURE_CHANNELS
        result = ctx.output(order=None if is_picture else input.order)
        into = result.reshaped(source.shape)
        if into is None:
            return ctx.reshape(source, joined)
        ctx.copy(source, into)
        return result

    reference.__doc__ = summary
    operator(key, shape=shape)(reference).native("any", layouts=ANY_LAYOUT)(lower_shuffle)


_define_block_shuffle("DepthToSpace", False, "Spreads channels over square blocks of pixels.")
_define_block_shuffle("SpaceToDepth", True, "Gathers square blocks of pixels into channels.")
