"""A node of either op of attention, in the terms that the two share."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from ms_dispatch.fusion.axes import FUSED_ATTENTION
from ms_dispatch.fusion.subgraph import spec_of
from ms_dispatch.graph import Node
from ms_dispatch.graph.dims import bounds

Item = TypeVar("Item")


@dataclass(frozen=True, slots=True)
class Attention:
    node: Node

    @property
    def has_transposed_keys(self) -> bool:
        return self.node.op == FUSED_ATTENTION

    @property
    def depth(self) -> int:
        return bounds(spec_of(self.node.inputs[0]).shape[-1])[1]

    @property
    def scale(self) -> float:
        usual = 1.0 if self.node.op == FUSED_ATTENTION else 1 / math.sqrt(max(self.depth, 1))
        scale = self.node.attributes.get("scale")
        return usual if scale is None else float(scale)

    @property
    def fill(self) -> float:
        return float(self.node.attributes.get("fill", -math.inf))

    @property
    def is_causal(self) -> bool:
        return bool(self.node.attributes.get("is_causal"))

    @property
    def zeroes_nan(self) -> bool:
        return bool(self.node.attributes.get("zeroes_nan"))

    @property
    def zeroes_blind_rows(self) -> bool:
        return self.zeroes_nan or self.node.op != FUSED_ATTENTION

    def masks(self, inputs: Sequence[Item | None]) -> tuple[Item | None, Item | None]:
        """Of what stands for the node's inputs: the booleans that keep a score, and the bias."""
        first, second = (*inputs[3:], None, None)[:2]
        is_bias = first is not None and spec_of(self.node.inputs[3]).dtype.kind != "b"
        return (None, first) if is_bias else (first, second)
