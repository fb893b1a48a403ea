"""Where a value is kept while a graph is lowered."""

from __future__ import annotations

from typing import NamedTuple, final

from ms_dispatch.dispatch import Place
from ms_dispatch.dispatch.places import ANY, ARRAY_LAYOUTS, precision_of, rank_of_layout
from ms_dispatch.graph import Spec
from ms_dispatch.plan.conversions import NHWC
from ms_dispatch.program import ObjectSlot, Tensor

HOST = "cpu"


@final
class PlacedValue(NamedTuple):
    """A value as it is kept somewhere. On the host, in a layout of ndarrays, it is a Tensor."""

    operand: Tensor | ObjectSlot
    place: Place
    #: Its dtype there and its logical shape, where those are known.
    spec: Spec | None

    @classmethod
    def on_host(cls, operand: Tensor | ObjectSlot) -> PlacedValue:
        if isinstance(operand, ObjectSlot):
            return cls(operand, Place(HOST), None)
        is_nhwc = operand.ndim == len(NHWC) and operand.is_dense(NHWC)
        layout = "contiguous" if operand.is_dense() else "nhwc" if is_nhwc else "strided"
        place = Place(HOST, precision_of(operand.dtype), layout)
        return cls(operand, place, Spec(operand.dtype, operand.shape))

    @property
    def is_constant(self) -> bool:
        operand = self.operand
        return operand.is_constant if isinstance(operand, Tensor) else operand.constant is not None

    def has_layout(self, layout: str) -> bool:
        if layout in (ANY, "strided"):
            return self.place.target != HOST or self.place.layout in (ANY, *ARRAY_LAYOUTS)
        if isinstance(self.operand, Tensor) and layout in ARRAY_LAYOUTS:
            return self.operand.is_dense(order_of(layout))
        return self.place.layout == layout


def order_of(layout: str) -> tuple[int, ...] | None:
    return NHWC if layout == "nhwc" else None


def layout_for(layout: str, spec: Spec | None) -> str:
    """A layout of one rank asks only contiguity of the others."""
    if spec is None or layout in (ANY, "contiguous", "strided"):
        return layout
    rank = rank_of_layout(layout)
    return layout if spec.ndim == rank or (rank is None and spec.ndim > 1) else "contiguous"
