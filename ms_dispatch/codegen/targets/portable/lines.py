"""Ops that search or add up along one axis."""

from __future__ import annotations

import numpy as np

from ms_dispatch.codegen.spelling import c_type
from ms_dispatch.codegen.targets.portable.lowering import NUMBERS, REALS, coder, loop, starts
from ms_dispatch.lowering.context import LoweringContext
from ms_dispatch.opdef.rules import ints, normalize_axis
from ms_dispatch.program import Tensor


@coder("ArgMax ArgMin", *NUMBERS)
def lower_arg_extreme(
    ctx: LoweringContext, x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Tensor:
    axis, kind, y = normalize_axis(axis, x.ndim), c_type(x.dtype), ctx.output()
    beats = (">" if ctx.node.op == "ArgMax" else "<") + "=" * bool(select_last_index)
    wins = f"value {beats} best"
    if x.dtype.kind == "f":
        wins += " || isnan(value)" if select_last_index else " || (isnan(value) && !isnan(best))"
    body = f"""
        const {kind} *line = &$0;
        {kind} best = line[0];
        $1 = 0;
        for (int32_t k = 1; k < {x.shape[axis]}; k++) {{
          const {kind} value = line[k * {x.strides[axis]}];
          if ({wins}) best = value, $1 = k;
        }}"""
    loop(ctx, body, [starts(x, axis)], [ctx.reshape(y, starts(x, axis).shape)])
    return y


@coder("TopK", *NUMBERS)
def lower_top_k(
    ctx: LoweringContext, x: Tensor, k: Tensor, *, axis: int = -1, largest: int = 1, **others: int
) -> tuple[Tensor, Tensor]:
    """Inserts each element into the sorted best, behind its equals. NaN counts as the largest."""
    axis, kind = normalize_axis(axis, x.ndim), c_type(x.dtype)
    values = ctx.output()
    indices, count = ctx.allocate(np.int64, values.shape), values.shape[axis]
    step = values.strides[axis]
    high, low = ("value", "other") if largest else ("other", "value")
    wins = f"{high} > {low}" + (
        f" || (isnan({high}) && !isnan({low}))" if kind in ("float", "double") else ""
    )
    body = f"""
        {kind} *best = &$1;
        int64_t *places = &$2;
        for (int32_t k = 0; k < {x.shape[axis]}; k++) {{
          const {kind} value = (&$0)[k * {x.strides[axis]}];
          int32_t at = k < {count} ? k : {count};
          for (; at > 0; at--) {{
            const {kind} other = best[(at - 1) * {step}];
            if (!({wins})) break;
            if (at == {count}) continue;
            best[at * {step}] = other;
            places[at * {step}] = places[(at - 1) * {step}];
          }}
          if (at < {count}) best[at * {step}] = value, places[at * {step}] = k;
        }}"""
    if count:
        loop(ctx, body, [starts(x, axis)], [starts(values, axis), starts(indices, axis)])
    return values, indices


@coder("CumSum", *REALS, "int32", "int64")
def lower_cumulative_sum(
    ctx: LoweringContext, x: Tensor, axis: Tensor, *, exclusive: int = 0, reverse: int = 0
) -> Tensor:
    at, y = normalize_axis(ints(axis)[0], x.ndim), ctx.output()
    size, kind = x.shape[at], c_type(x.dtype)
    source, into = (each.sliced(at, size - 1, size, -1) if reverse else each for each in (x, y))
    body = f"""
        {kind if x.dtype.kind == "f" else f"u{kind}"} sum = 0;
        for (int32_t k = 0; k < {size}; k++) {{
          const {kind} before = sum;
          sum += (&$0)[k * {source.strides[at]}];
          (&$1)[k * {into.strides[at]}] = {exclusive} ? before : ({kind})sum;
        }}"""
    if size:
        loop(ctx, body, [starts(source, at)], [starts(into, at)])
    return y
