"""Ops that search or add up along one axis."""

from __future__ import annotations

import numpy as np

from ms_dispatch.codegen.spelling import c_type
from ms_dispatch.codegen.targets.portable.lowering import NUMBERS, REALS, coder, loop, starts, whole
from ms_dispatch.graph import Spec
from ms_dispatch.graph.formulas import Term, variable
from ms_dispatch.graph.formulas_c import spell_value
from ms_dispatch.lowering.context import LoweringContext
from ms_dispatch.opdef.rules import ints, normalize_axis
from ms_dispatch.program import Tensor


def _precedes(first: str, second: str, dtype: np.dtype[np.generic]) -> str:
    """In NumPy's order, where NaN comes last."""
    nan_is_last = f" || (isnan({second}) && !isnan({first}))" if dtype.kind == "f" else ""
    return f"({first} < {second}{nan_is_last})"


@coder("ArgMax ArgMin", *NUMBERS)
def lower_arg_extreme(
    ctx: LoweringContext, x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Tensor:
    axis, kind, y = normalize_axis(axis, x.ndim), c_type(x.dtype), ctx.output()
    beats = (">" if ctx.node.op == "ArgMax" else "<") + ("=" if select_last_index else "")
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
    low, high = ("other", "value") if largest else ("value", "other")
    body = f"""
        {kind} *best = &$1;
        int64_t *places = &$2;
        for (int32_t k = 0; k < {x.shape[axis]}; k++) {{
          const {kind} value = (&$0)[k * {x.strides[axis]}];
          int32_t at = k < {count} ? k : {count};
          for (; at > 0; at--) {{
            const {kind} other = best[(at - 1) * {step}];
            if (!{_precedes(low, high, x.dtype)}) break;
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


def _is_running(*inputs: Spec, exclusive: int = 0, reverse: int = 0, **others: int) -> bool:
    return not (exclusive or reverse)


@coder("CumProd ms_dispatch::CumExtreme", *REALS, "int32", "int64", "bool", when=_is_running)
def lower_running(
    ctx: LoweringContext,
    x: Tensor,
    along: Tensor | None = None,
    *,
    axis: int = 0,
    largest: int = 1,
    **others: int,
) -> Tensor:
    """CumProd has its axis as the input `along`, and CumExtreme as an attribute."""
    at, y = normalize_axis(ints(along)[0] if along else axis, x.ndim), ctx.output()
    operation = "multiply" if along else "maximum" if largest else "minimum"
    dtype = np.dtype(np.uint8) if x.dtype == np.bool_ else x.dtype
    step = spell_value(Term(operation, dtype, (variable(dtype),) * 2), ["running", "value"])
    body = f"""
        {c_type(x.dtype)} running = $1 = $0;
        for (int32_t k = 1; k < {x.shape[at]}; k++) {{
          const {c_type(x.dtype)} value = (&$0)[k * {x.strides[at]}];
          (&$1)[k * {y.strides[at]}] = running = {step};
        }}"""
    if y.size:
        loop(ctx, body, [starts(x, at)], [starts(y, at)])
    return y


@coder("ms_dispatch::Sort ms_dispatch::ArgSort", *NUMBERS)
def lower_sort(ctx: LoweringContext, x: Tensor, *, axis: int = -1, stable: int = 0) -> Tensor:
    """Shell's sort. Indices break ties, which makes it stable."""
    at, y = normalize_axis(axis, x.ndim), ctx.output()
    size, item, x_step = x.shape[at], c_type(y.dtype), x.strides[at]
    first, comes_first = f"line[k * {x_step}]", _precedes("item", "other", x.dtype)
    if ctx.node.op.endswith("ArgSort"):
        own, others = f"line[item * {x_step}]", f"line[other * {x_step}]"
        is_tied = f"(item < other && !{_precedes(others, own, x.dtype)})"
        first, comes_first = "k", f"({_precedes(own, others, x.dtype)} || {is_tied})"
    step = y.strides[at]
    body = f"""
        const {c_type(x.dtype)} *line = &$0;
        {item} *sorted = &$1;
        for (int32_t k = 0; k < {size}; k++) sorted[k * {step}] = {first};
        for (int32_t gap = {size}; gap > 1;) {{
          gap = gap / 3 | 1;
          for (int32_t k = gap; k < {size}; k++) {{
            const {item} item = sorted[k * {step}];
            int32_t at = k;
            for (; at >= gap; at -= gap) {{
              const {item} other = sorted[(at - gap) * {step}];
              if (!{comes_first}) break;
              sorted[at * {step}] = other;
            }}
            sorted[at * {step}] = item;
          }}
        }}"""
    if y.size:
        loop(ctx, body, [starts(x, at)], [starts(y, at)])
    return y


def _bisection(ordered: Tensor, right: int) -> str:
    """Statements that leave in `low` how many elements from `$1` on come before the key, `$0`."""
    item = f"(&$1)[middle * {ordered.strides[0]}]"
    is_before = _precedes(item, "$0", ordered.dtype)
    is_before = f"!{_precedes('$0', item, ordered.dtype)}" if right else is_before
    return f"""
        int32_t low = 0, high = {ordered.size};
        while (low < high) {{
          const int32_t middle = low + (high - low) / 2;
          const int is_before = {is_before};
          low = is_before ? middle + 1 : low;
          high = is_before ? high : middle;
        }}"""


@coder("ms_dispatch::SearchSorted", *NUMBERS)
def lower_search_sorted(
    ctx: LoweringContext, ordered: Tensor, keys: Tensor, *, right: int = 0
) -> Tensor:
    places = ctx.output()
    body = f"""{_bisection(ordered, right)}
        $2 = low;"""
    loop(ctx, body, [keys, whole(ordered)], [places])
    return places


@coder("ms_dispatch::Interp", "float64", when=lambda x, knots, *others: knots.size > 0)
def lower_interp(
    ctx: LoweringContext,
    x: Tensor,
    knots: Tensor,
    values: Tensor,
    left: Tensor | None = None,
    right: Tensor | None = None,
) -> Tensor:
    y, knots, values, last = ctx.output(), ctx.dense(knots), ctx.dense(values), knots.size - 1
    body = f"""{_bisection(knots, right=1)}
        const double *knots = &$1, *values = &$2;
        const int32_t k = low - 1;
        if (isnan($0)) $5 = $0;
        else if (k < 0) $5 = $3;
        else if ($0 == knots[k]) $5 = values[k];
        else if (k == {last}) $5 = $4;
        else $5 = (values[low] - values[k]) / (knots[low] - knots[k]) * ($0 - knots[k]) +
                  values[k];"""
    ends = left or values, right or values.sliced(0, last, 1)
    loop(ctx, body, [x, *map(whole, (knots, values, *ends))], [y])
    return y
