"""A node as a coder sees it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

from ms_dispatch import dispatch
from ms_dispatch.dispatch.places import ANY
from ms_dispatch.fusion.pipeline import FUSED_OP
from ms_dispatch.graph import Node, Spec
from ms_dispatch.lowering.window import window_axes_of

#: The ONNX ops under which a coder for one of our integer ops is registered.
_ONNX_NAMES = {
    "ms_dispatch::IntegerConv": ("Conv", "QLinearConv"),
    "ms_dispatch::IntegerMatMul": ("MatMul", "Gemm", "QLinearMatMul"),
    "ms_dispatch::IntegerAdd": ("Add",),
    "ms_dispatch::IntegerMul": ("Mul",),
    "ms_dispatch::IntegerAveragePool": ("AveragePool",),
    "ms_dispatch::IntegerMaxPool": ("MaxPool",),
    "ms_dispatch::IntegerSoftmax": ("Softmax",),
}
_WINDOW = ("auto_pad", "dilations", "pads", "strides")


@dataclass(frozen=True, slots=True)
class CodedNode:
    """None stands for an input or output that was left out."""

    op: str
    #: The model's names for the nodes that it stands for.
    names: tuple[str, ...]
    #: With the op's defaults filled in, and a window's padding worked out.
    attributes: Mapping[str, Any]
    inputs: tuple[Spec | None, ...]
    outputs: tuple[Spec | None, ...]


def coded_node(node: Node, results: Sequence[Spec] | None = None) -> CodedNode:
    """`results` are the specs of the outputs, for a node whose values do not have them yet."""
    inputs = tuple(value.spec if value else None for value in node.inputs)
    specs: Sequence[Spec | None] = results or [y.spec if y else None for y in node.outputs]
    outputs = tuple(spec if y else None for y, spec in zip(node.outputs, specs, strict=False))
    attributes = _defaults(node.op) | node.attributes
    if inputs and onnx_name(node.op) in ("Conv", "AveragePool", "MaxPool"):
        attributes |= _window(
            [*filter(None, inputs)], attributes, is_conv=onnx_name(node.op) == "Conv"
        )
    return CodedNode(node.op, node.names, MappingProxyType(attributes), inputs, outputs)


def onnx_name(op: str) -> str:
    return _ONNX_NAMES.get(op, (op.removeprefix("ms_dispatch::"),))[0]


def coder_names(op: str, origin: str = "") -> tuple[str, ...]:
    """The ops that an op's coders may stand under.

    A product with an epilogue belongs to the op that it was made of, which may be its `origin`.
    """
    if op.startswith(FUSED_OP) and op != FUSED_OP:
        return (origin or op.removeprefix(FUSED_OP),)
    return (op, *_ONNX_NAMES.get(op, ()))


def builtin_name(op: str) -> str:
    """The one that our own coders stand under."""
    return _ONNX_NAMES.get(op, coder_names(op))[0]


def precision_of(node: Node) -> str:
    """The type of the first input, or of the first output where there is none."""
    specs = (value.spec for value in (*node.inputs, *node.outputs) if value and value.spec)
    return next((spec.dtype.name for spec in specs), ANY)


def _defaults(op: str) -> dict[str, object]:
    entry = dispatch.find_op(op)
    defaults = entry.parameters.defaults if entry else {}
    return {name: x for name, x in defaults.items() if x is not None and name != "num_outputs"}


def _window(inputs: Sequence[Spec], attributes: Mapping[str, Any], is_conv: bool) -> dict[str, Any]:
    """A pool without a kernel_shape is global."""
    shape = inputs[0].shape
    kernel_shape = inputs[1].shape[2:] if is_conv else attributes.get("kernel_shape") or shape[2:]
    given = {name: attributes[name] for name in _WINDOW if name in attributes}
    slides = window_axes_of(shape, kernel_shape, may_overhang=True, **given)
    return {
        "auto_pad": "NOTSET",
        "kernel_shape": tuple(slide.kernel for slide in slides),
        "strides": tuple(slide.stride for slide in slides),
        "dilations": tuple(slide.dilation for slide in slides),
        "pads": (*(slide.before for slide in slides), *(slide.after for slide in slides)),
        **({"group": attributes.get("group", 1)} if is_conv else {}),
    }
