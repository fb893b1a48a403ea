"""Products that trade a quarter of their multiplications for additions.

The method is in kernels/linalg/paired_tile.h, and the rule for its accuracy in paired_table.h.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from ms_dispatch import native
from ms_dispatch.graph import Array, Dim
from ms_dispatch.lowering.context import LoweringContext
from ms_dispatch.lowering.epilogue import Epilogue
from ms_dispatch.program import Tensor
from ms_dispatch.storage.builtin import PANEL
from ms_dispatch.storage.memory import aligned_zeros

#: As in kernels/linalg/paired_table.h.
_MEASURES, _STRIP = 4, 32
#: A strip of weights of this depth stays in the first cache.
_BLOCK_DEPTH = 256
#: Smaller products spend what they save on readying their rows, or their weights.
_FEWEST_ROWS, _LEAST_DEPTH, _FEWEST_COLUMNS = 16, 48, 80
#: So many rows repay a copy of the weights, which a panel needs unless its columns are alike.
_ROWS_FOR_COPIES = 40
#: Where the worths have a norm of less than this, hardly any row could be paired.
_LEAST_WORTH = 1.5


class Pairing(NamedTuple):
    """What a kernel needs beside the panels."""

    table: Tensor
    block_depth: int
    #: From so many rows on, pairing is the quicker.
    fewest_rows: int


def pays(level: str, rows: Dim, depth: Dim, columns: Dim) -> bool:
    """Whether pairing is the quicker. The kernel looks at an open number of rows itself."""
    if level != "avx2" or not native.has_separate_adders():
        return False
    has_rows = not isinstance(rows, int) or rows >= _FEWEST_ROWS
    return has_rows and depth >= _LEAST_DEPTH and columns >= _FEWEST_COLUMNS


def call_paired(
    ctx: LoweringContext,
    inputs: Sequence[Tensor | None],
    out: Tensor,
    epilogue: Epilogue,
    macs: Dim,
) -> None:
    """Takes the arguments of the plain kernel, and calls that where the weights do not suit."""
    panels = inputs[1]
    assert panels is not None
    if out.ndim == 2 and (pairing := pairing_of(ctx, panels)):
        params = *epilogue.params, pairing.block_depth, pairing.fewest_rows
        ctx.call("gemm_paired_f32", [*inputs, pairing.table], [out], params, macs=macs)
    else:
        ctx.call("gemm_f32", inputs, [out], epilogue.params, macs=macs)


def pairing_of(ctx: LoweringContext, panels: Tensor) -> Pairing | None:
    """For the panels of one matrix. None, with a note, where they do not suit."""
    if panels.is_constant and panels.size:
        depth = int(panels.shape[1])
        blocks = -(-depth // _BLOCK_DEPTH)
        block_depth = -(-depth // (blocks * PANEL)) * PANEL
        table = ctx.derive(panels, "pairing", partial(_table, block_depth=block_depth))
        worths, measures = np.split(np.asarray(table.value), [block_depth], 1)
        if _is_promising(worths):
            return Pairing(table, block_depth, _fewest_rows(measures))
    ctx.note("these weights cannot be paired")
    return None


def _table(panels: Array, block_depth: int) -> Array:
    count, depth, _ = panels.shape
    columns = -(-count * PANEL // _STRIP) * _STRIP
    shape = -(-depth // block_depth), block_depth + _MEASURES * columns
    table = aligned_zeros(shape, panels.dtype)
    native.call("measure_panels_f32", [panels], [table], [block_depth])
    return table


def _is_promising(worths: Array) -> bool:
    return bool(np.square(worths).sum(1).mean() >= _LEAST_WORTH**2)


def _fewest_rows(measures: Array) -> int:
    """From which on pairing pays, by the share of the columns that need a copy."""
    sizes = measures[:, : measures.shape[1] // _MEASURES]
    copied = np.count_nonzero((sizes != 0) & (sizes != 1)) / sizes.size
    return _FEWEST_ROWS if copied < 1 / 8 else _ROWS_FOR_COPIES
