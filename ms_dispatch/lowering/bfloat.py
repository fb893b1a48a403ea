"""What the kernels that multiply in bfloat16 pieces share: who may have them, and what they cost.

Only a planner's `matmul_precision` allows them, so no eager call, export or tuning meets one.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import NamedTuple

from ms_dispatch.graph import Dim
from ms_dispatch.lowering.context import LoweringContext
from ms_dispatch.program import Tensor
from ms_dispatch.storage.bfloat_tiles import LAYOUT_NAMES, SQUARE, BfloatTiles
from ms_dispatch.storage.builtin import PANEL
from ms_dispatch.storage.layout import DEFAULT_BLOCK

#: With fewer rows the tiles are mostly empty, and reading the weights takes all the time.
MIN_ROWS = 8
#: An open size is judged as the first of these that it reaches, so that plans stay few.
_SIZE_CLASSES = (256, 64, 32)


class Split(NamedTuple):
    """One way to multiply float32 in bfloat16. Its times are shares of those of AVX-512."""

    #: What the names of its kernels end in.
    name: str
    pieces: int
    #: The values of `matmul_precision` that allow it.
    precisions: tuple[str, ...]
    multiplying: float
    #: Storing a sum takes as long as so much depth, and splitting an input as so many columns.
    storing: float
    splitting: float

    @property
    def layout(self) -> str:
        return LAYOUT_NAMES[self.pieces]

    @property
    def is_allowed(self) -> bool:
        return _precision.get() in self.precisions

    def cost(self, depth: Dim, columns: Dim, taps: int = 1) -> float:
        """Of a product with enough rows, whose depth is `taps` runs that share their inputs."""
        k, n = _judged(depth), _judged(columns)
        padding = _padded(k, SQUARE) / k * _padded(n, SQUARE) / _padded(n, PANEL)
        return self.multiplying * padding + (self.storing / k + self.splitting / n) / taps


SPLITS = (
    Split("split_bfloat16", 2, ("high", "medium"), multiplying=0.33, storing=28, splitting=16),
    Split("bfloat16", 1, ("medium",), multiplying=0.1, storing=20, splitting=8),
)

_precision = ContextVar("matmul_precision", default="highest")


@contextlib.contextmanager
def allowing(precision: str) -> Iterator[None]:
    """Within the block, this thread may pick the kernels of that `matmul_precision`."""
    token = _precision.set(precision)
    try:
        yield
    finally:
        _precision.reset(token)


def in_tiles(ctx: LoweringContext, matrices: Tensor) -> Tensor:
    """The pieces of a constant, for the kernel that was picked."""
    layout, name = BfloatTiles(ctx.pieces), LAYOUT_NAMES[ctx.pieces]
    return ctx.derive(matrices, layout, lambda array: layout.pack(array, DEFAULT_BLOCK), name)


def _judged(size: Dim) -> int:
    if isinstance(size, int):
        return max(size, 1)
    return next((start for start in _SIZE_CLASSES if size >= start), 1)


def _padded(size: int, unit: int) -> int:
    return -(-size // unit) * unit
