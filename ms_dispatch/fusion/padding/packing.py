"""Restates the packed nodes for a batch of one long sequence, which holds the real tokens."""

from __future__ import annotations

import math
from collections.abc import Hashable
from typing import Any

import numpy as np

from ms_dispatch.fusion import axes
from ms_dispatch.fusion.axes import Factor, Flow, resized, restated
from ms_dispatch.fusion.editor import Editor, Rebuilder
from ms_dispatch.fusion.padding.attention import Attention
from ms_dispatch.fusion.padding.dependence import DYNAMIC_QUANTIZER, Dependence
from ms_dispatch.fusion.subgraph import spec_of
from ms_dispatch.graph import Dim, Node, Shape, Value
from ms_dispatch.graph.dims import structure
from ms_dispatch.opdef.rules import as_tuple
from ms_dispatch.operators.attention.attention import Undefined

_SWAP = (0, 1, 3, 2)


def pack(g: Editor, found: Dependence, count: Dim) -> bool:
    """Rewrites the graph for `count` tokens. Tells whether every new node has a native kernel."""
    return _Packer(g, found, count).run()


class _Layout:
    """Sees a tensor as five axes: its batch, its tokens, and what lies around and between them."""

    def __init__(self, shape: Shape, batch: Factor | None, token: Factor) -> None:
        size = math.prod(shape)
        # Without a batch, one of a single row lies outermost.
        parts: list[tuple[Dim, Dim]] = [(batch.stride(shape), batch.size) if batch else (size, 1)]
        parts.append((token.stride(shape), token.size))
        is_time_major = batch is not None and token.lies_outside(batch)
        (major, major_size), (minor, minor_size) = parts[::-1] if is_time_major else parts
        self.around = size // (major * major_size), major // (minor * minor_size), minor
        #: Brings the five axes into the order (batch, tokens, before, between, after).
        self.order = (3, 1, 0, 2, 4) if is_time_major else (1, 3, 0, 2, 4)

    def by_token(self, g: Editor, x: Value, rows: Dim, width: Dim) -> Any:
        sizes = rows, width, *self.around
        split = [sizes[self.order.index(axis)] for axis in range(len(sizes))]
        return g.add("Transpose", g.add("Reshape", x, split, allowzero=1), perm=self.order)

    def restored(self, g: Editor, x: Value, shape: list[Dim]) -> Any:
        x = g.add("Transpose", x, perm=tuple(np.argsort(self.order).tolist()))
        return g.add("Reshape", x, shape, allowzero=1)


class _Packer:
    def __init__(self, g: Editor, found: Dependence, count: Dim) -> None:
        self._g, self._found, self._count = g, found, count
        self._rebuilder = Rebuilder(g)
        #: The results of packed nodes, and what was packed for them, by where its tokens lay.
        self._packed: dict[Value, Value] = {}
        self._packed_inputs: dict[Hashable, Value] = {}
        self._unpacked: set[Value] = set()
        self._spans = g.add("ms_dispatch::TokenSpans", found.marks, **found.padding._asdict())
        self._rebuilder.take()

    def run(self) -> bool:
        for node in self._g.nodes:
            if node in self._found.packed:
                self._add_packed(node)
                self._rebuilder.take(node)
            else:
                for value in node.inputs:
                    self._padded(value)
                self._rebuilder.take(node)
                self._rebuilder.keep(node)
        for output in dict.fromkeys(self._g.outputs):
            padded = self._padded(output)
            if self._found.of(output).is_changed:
                self._rebuilder.replace(output, self._zeroed(output, padded))
        self._rebuilder.take()
        return self._rebuilder.commit()

    def _packed_shape(self, shape: Shape, batch: Factor | None, token: Factor) -> list[Dim]:
        return resized(shape, [(batch, 1), (token, self._count)])

    def _padded(self, value: Value | None) -> Any:
        """The value in the shape that the model gives it."""
        if value in self._packed and value not in self._unpacked:
            g, facts, shape = self._g, self._found.of(value), spec_of(value).shape
            layout = _Layout(shape, facts.batch, facts.tokens[0])
            x = layout.by_token(g, self._packed[value], 1, self._count)
            x = g.add("ms_dispatch::UnpackTokens", x, self._spans, [self._found.width])
            self._rebuilder.replace(value, layout.restored(g, x, list(shape)))
            self._unpacked.add(value)
        return value and self._rebuilder.current(value)

    def _operand(self, value: Value | None, batch: Factor | None, token: Factor | None) -> Any:
        """An input of a packed node. One that all rows share is repeated for each."""
        if value is None or token is None:
            return self._padded(value)
        facts = self._found.of(value)
        has_same_batch = batch.matches(facts.batch) if batch else facts.batch is None
        if value in self._packed and has_same_batch and token.matches(facts.tokens[0]):
            return self._packed[value]
        key = value, *(x and (x.axis, structure(x.inner)) for x in (batch, token))
        if key in self._packed_inputs:
            return self._packed_inputs[key]
        g, found, shape = self._g, self._found, spec_of(value).shape
        layout = _Layout(shape, batch, token)
        x = layout.by_token(g, self._padded(value), found.rows if batch else 1, found.width)
        x = g.add("Expand", x, [found.rows, found.width, *layout.around])
        x = g.add("ms_dispatch::PackTokens", x, self._spans, [self._count])
        self._packed_inputs[key] = layout.restored(g, x, self._packed_shape(shape, batch, token))
        return self._packed_inputs[key]

    def _add_packed(self, node: Node) -> None:
        facts = self._found.of(node.outputs[0])
        batch, (token,) = facts.batch, facts.tokens
        if node.op in axes.ATTENTIONS:
            results = self._ragged(Attention(node), batch, token)
        elif node.op == DYNAMIC_QUANTIZER:
            results = self._g.add(node.op, self._operand(node.inputs[0], batch, token))
        else:
            flow = Flow(node)
            inputs = map(self._operand, node.inputs, flow.backward(batch), flow.backward(token))
            shape = self._packed_shape(spec_of(node.outputs[0]).shape, batch, token)
            results = restated(self._g, node, list(inputs), shape)
        for old, new in zip(node.outputs, as_tuple(results), strict=False):
            if old and self._found.of(old).tokens:
                self._packed[old] = new
            elif old:
                self._rebuilder.replace(old, new)

    def _ragged(self, attention: Attention, batch: Factor | None, token: Factor) -> Any:
        g, (q, k, v) = self._g, attention.node.inputs[:3]
        q, v = self._operand(q, batch, token), self._operand(v, batch, token)
        if attention.has_transposed_keys:
            k = g.add("Transpose", self._operand(k, batch, token.at(3)), perm=_SWAP)
        else:
            k = self._operand(k, batch, token)
        blind = Undefined.ZERO_IF_BLIND if attention.zeroes_blind_rows else Undefined.STAYS_NAN
        return g.add(
            "ms_dispatch::RaggedAttention",
            *(q, k, v, self._spans, [self._found.width]),
            *map(self._padded, attention.masks(attention.node.inputs)),
            scale=attention.scale,
            fill=attention.fill,
            is_causal=attention.is_causal,
            undefined=int(Undefined.ZERO if attention.zeroes_nan else blind),
        )

    def _zeroed(self, output: Value, x: Value) -> Value:
        """Zeros at every padded position, those of the rows that were left whole too."""
        g, found, spec = self._g, self._found, spec_of(output)
        facts, marks = found.of(output), found.marks
        is_padded = g.add("Equal", marks, g.constant(found.padding.mark, spec_of(marks).dtype))
        is_padded = g.add("Reshape", is_padded, [found.rows, found.width, 1, 1, 1])
        for token in facts.tokens:
            layout = _Layout(spec.shape, facts.batch, token)
            x = layout.by_token(g, x, found.rows, found.width)
            x = g.add("Where", is_padded, g.constant(0, spec.dtype), x)
            x = layout.restored(g, x, list(spec.shape))
        return x
