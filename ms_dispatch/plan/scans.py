"""Restates Scan as a Loop that gathers one slice of each scanned input on each trip."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ms_dispatch.errors import ModelError, ShapeError
from ms_dispatch.graph import Graph, Node, NodeOrigin, Value, constant_spec, hint
from ms_dispatch.opdef.rules import normalize_axis
from ms_dispatch.operators.objects.control import Stacking, per_scanned
from ms_dispatch.plan.control_flow import ModelSpecializer

_BEFORE_THE_START = np.iinfo(np.int64).min


class _Sketch:
    """Untyped nodes that stand for parts of one Scan."""

    def __init__(self, names: tuple[str, ...]) -> None:
        self.nodes: list[Node] = []
        self._names = names

    def several(self, op: str, inputs: Sequence[Any], count: int, **attributes: Any) -> list[Value]:
        """An input that is not a Value or None becomes an int64 constant."""
        values = [
            x if isinstance(x, Value | None) else Value(spec=constant_spec(np.array(x, np.int64)))
            for x in inputs
        ]
        outputs = [Value() for _ in range(count)]
        node = Node(op, values, [*outputs], attributes, self._names, origin=NodeOrigin.SYNTHETIC)
        self.nodes.append(node)
        return outputs

    def add(self, op: str, *inputs: Any, **attributes: Any) -> Value:
        return self.several(op, inputs, 1, **attributes)[0]


def specialize(specializer: ModelSpecializer, node: Node) -> tuple[Value, ...]:
    specializer.await_unforeseen(node)
    is_batched = node.opset is not None and node.opset < 9
    inputs = [value for value in node.inputs[is_batched:] if value is not None]
    body, scanned = node.attributes.get("body"), node.attributes.get("num_scan_inputs", 0)
    if not isinstance(body, Graph) or not 1 <= scanned <= len(inputs):
        raise ModelError("it needs a body, and num_scan_inputs from 1 to its number of inputs")
    if len(body.inputs) != len(inputs) or len(body.outputs) < len(inputs) - scanned:
        raise ModelError(
            f"its {len(inputs)} inputs do not fit a body of {len(body.inputs)} inputs "
            f"and {len(body.outputs)} outputs"
        )
    sketch = _Sketch(node.names)
    outputs = (_as_batch_of_scans if is_batched else _as_loop)(sketch, node, body, inputs, scanned)
    return specializer.inline(Graph([], outputs, sketch.nodes))


def _as_loop(
    outer: _Sketch, node: Node, body: Graph, inputs: list[Value], scanned: int
) -> list[Value]:
    carried = len(inputs) - scanned
    stacked = len(body.outputs) - carried

    def setting(name: str, count: int) -> Sequence[int]:
        return per_scanned(node.attributes.get(name), count, name)

    sources, axes = inputs[carried:], setting("scan_input_axes", scanned)
    _require_equal_lengths(sources, axes)
    length = outer.add("Gather", outer.add("Shape", sources[0]), axes[0])
    sources = [
        outer.add("Slice", source, [-1], [_BEFORE_THE_START], [axis], [-1]) if backward else source
        for source, axis, backward in zip(
            sources, axes, setting("scan_input_directions", scanned), strict=True
        )
    ]

    trip, going, inner = Value("trip"), Value("going"), _Sketch(node.names)
    for parameter, source, axis in zip(body.inputs[carried:], sources, axes, strict=True):
        inner.add("Gather", source, trip, axis=axis)
        inner.nodes[-1].outputs = [parameter]
    loop_body = Graph(
        [trip, going, *body.inputs[:carried]],
        [going, *body.outputs],
        [*inner.nodes, *body.nodes],
        list(dict.fromkeys([*body.captures, *sources])),
    )
    directions = map(bool, setting("scan_output_directions", stacked))
    stackings = [*map(Stacking, setting("scan_output_axes", stacked), directions)]
    operands = [length, None, *inputs[:carried]]
    return outer.several("Loop", operands, len(body.outputs), body=loop_body, stackings=stackings)


def _require_equal_lengths(sources: Sequence[Value], axes: Sequence[int]) -> None:
    lengths = [
        source.spec.shape[normalize_axis(axis, source.spec.ndim)]
        for source, axis in zip(sources, axes, strict=True)
        if source.spec is not None
    ]
    if any(length != lengths[0] for length in lengths):
        raise ShapeError(f"its scanned inputs differ in length: {[*map(hint, lengths)]}")


def _as_batch_of_scans(
    outer: _Sketch, node: Node, body: Graph, inputs: list[Value], scanned: int
) -> list[Value]:
    """Opset 8 has a batch axis, and may give each of its rows a length. The rest is zeros."""
    lengths, carried = node.inputs[0], len(inputs) - scanned
    row, length, inner = [Value() for _ in inputs], Value(), _Sketch(node.names)
    operands = list(row)
    if lengths is not None:
        end = inner.add("Reshape", length, [1])
        operands[carried:] = [inner.add("Slice", whole, [0], end) for whole in row[carried:]]
    results = inner.several(
        "Scan",
        operands,
        len(body.outputs),
        body=body,
        num_scan_inputs=scanned,
        scan_input_directions=node.attributes.get("directions"),
    )
    if lengths is not None:
        missing = inner.add("Sub", inner.add("Shape", row[carried], end=1), end)
        pads = inner.add("Concat", [0], missing, axis=0)
        results[carried:] = [inner.add("Pad", part, pads, None, [0]) for part in results[carried:]]
        row, inputs = [*row, length], [*inputs, lengths]
    row_body = Graph(row, results, inner.nodes, body.captures)
    return outer.several("Scan", inputs, len(results), body=row_body, num_scan_inputs=len(inputs))
