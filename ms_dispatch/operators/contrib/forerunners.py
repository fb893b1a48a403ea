"""The com.microsoft ops that exporters write where an opset lacks ONNX's own."""

from __future__ import annotations

from typing import Any

from ms_dispatch.opdef.rules import ints
from ms_dispatch.operators.contrib._composite import Add, Operand, composite, described, number_like

_SAMPLING_MODES = {"bilinear": "linear", "bicubic": "cubic"}


@composite("com.microsoft::Trilu")
def trilu(add: Add, x: Operand, k: Operand | None = None, *, upper: int = 1) -> Any:
    """As ONNX's own op."""
    return add("Trilu", x, k, upper=upper)


@composite("com.microsoft::GridSample")
def grid_sample(
    add: Add, x: Operand, grid: Operand, *, mode: str = "bilinear", **attributes: Any
) -> Any:
    """As ONNX's own op, with its first names for the modes."""
    return add("GridSample", x, grid, mode=_SAMPLING_MODES.get(mode, mode), **attributes)


@composite("com.microsoft::Range")
def range_(add: Add, start: Operand, limit: Operand, delta: Operand | None = None) -> Any:
    """As ONNX's own op, in steps of 1 by default."""
    return add("Range", start, limit, number_like(start, 1) if delta is None else delta)


@composite("com.microsoft::ConvTransposeWithDynamicPads")
def conv_transpose_with_dynamic_pads(
    add: Add,
    x: Operand,
    w: Operand,
    pads: Operand | None = None,
    b: Operand | None = None,
    **attributes: Any,
) -> Any:
    """ConvTranspose, with its pads as an input. Each set of them takes a plan."""
    if pads is not None:
        attributes["pads"] = tuple(map(int, ints(described(pads))))
    return add("ConvTranspose", x, w, b, **attributes)
