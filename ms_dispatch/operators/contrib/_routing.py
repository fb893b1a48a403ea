"""The tasks of a mixture of experts: tokens are sorted by expert, and each product runs once."""

from __future__ import annotations

from math import prod

import numpy as np

from ms_dispatch.lowering.context import LoweringContext
from ms_dispatch.lowering.epilogue import UNCHANGED, Epilogue
from ms_dispatch.lowering.packed_products import PackedWeights, multiply_packed
from ms_dispatch.program import Tensor


class RoutedTokens:
    """Each token once for each of its `k` experts, with those of one expert together.

    A token's shares are the softmax of its scores unless they are given. With `normalizes`, those
    of its own experts sum to 1.
    """

    def __init__(
        self,
        ctx: LoweringContext,
        x: Tensor,
        scores: Tensor,
        given_shares: Tensor | None,
        k: int,
        normalizes: bool,
    ) -> None:
        count, width = prod(x.shape[:-1]), x.shape[-1]
        self._ctx = ctx
        self.rows = ctx.allocate(np.float32, (count * k, width))
        self._starts = ctx.allocate(np.int64, (scores.shape[1] + 1,))
        self._slots = ctx.allocate(np.int64, (count, k))
        self._shares = ctx.allocate(np.float32, (count, k))
        inputs = [ctx.reshape(x, (count, width)), scores, given_shares]
        outputs = [self.rows, self._starts, self._slots, self._shares]
        dense = [each and ctx.dense(each) for each in inputs]
        ctx.call("route_to_experts", dense, outputs, [int(normalizes)])

    def multiply(
        self,
        weights: PackedWeights,
        columns: int,
        bias: Tensor | None,
        rounding: str | None,
        epilogue: Epilogue = UNCHANGED,
    ) -> None:
        """Takes each row through its expert's layer."""
        out = self._ctx.allocate(np.float32, (self.rows.shape[0], columns))
        addends = (None, bias, None)
        multiply_packed(
            self._ctx, self.rows, weights, out, addends, epilogue, self._starts, rounding
        )
        self.rows = out

    def swiglu(self, is_interleaved: bool, alpha: float, beta: float, limit: float) -> None:
        count, width = self.rows.shape[0], self.rows.shape[1] // 2
        second, step = (1, 2) if is_interleaved else (width, 1)
        halves = [self.rows.sliced(1, start, width, step) for start in (0, second)]
        self.rows = self._ctx.allocate(np.float32, (count, width))
        self._ctx.call("swiglu_f32", halves, [self.rows], [*map(float, (alpha, beta, limit))])

    def mixed(self) -> Tensor:
        """The node's result: for each token, the sum of its rows by their shares."""
        y = self._ctx.output()
        out = self._ctx.reshape(y, (self._slots.shape[0], self.rows.shape[1]))
        self._ctx.call("mix_experts", [self.rows, self._slots, self._shares], [out])
        return y
