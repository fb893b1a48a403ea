"""Tree ensembles, walked through tables of the narrowest types that hold them."""

from __future__ import annotations

import numpy as np

from ms_dispatch.codegen.spelling import c_type, indented
from ms_dispatch.codegen.targets.portable.lowering import REALS, coder, loop, starts, whole
from ms_dispatch.graph import Array, Spec, constant_of
from ms_dispatch.lowering.context import LoweringContext
from ms_dispatch.operators.ml.compact import compacted, is_binary
from ms_dispatch.program import Tensor

#: `error` gathers what rounding takes from a sum, so that classes which tie in float64 still do.
_ADD_EXACTLY = """\
const float total = scores[target] + vote, added = total - scores[target];
error[target] += (scores[target] - (total - added)) + (vote - added);
scores[target] = total;"""
_COUNTS = {
    "SUM": "scores[target] += vote;",
    "MIN": "if (isnan(scores[target]) || vote < scores[target]) scores[target] = vote;",
    "MAX": "if (isnan(scores[target]) || vote > scores[target]) scores[target] = vote;",
}


def _has_binary_trees(x: Spec, *tables: Spec, **attributes: object) -> bool:
    nodes = tables[0].value
    return nodes is not None and all(map(constant_of, tables)) and is_binary(nodes)


def _outcome(modes: Array) -> str:
    """Whether the test at `at` holds for `value`. Most forests have one mode."""
    if not modes.any():
        return "value <= thresholds[at]"
    if (modes == 1).all() and len(modes):
        return "value <= thresholds[at] || isnan(value)"
    holds = "modes[at] & 2 ? value == thresholds[at] : value <= thresholds[at]"
    return f"isnan(value) ? modes[at] & 1 : {holds}"


def _indented(text: str, by: int) -> str:
    return "\n".join(indented(text.split("\n"), by))


@coder("ms_dispatch::Forest ms_dispatch::RoundedForest", *REALS, when=_has_binary_trees)
def lower_forest(
    ctx: LoweringContext, x: Tensor, *given: Tensor, targets: int, aggregate: str
) -> Tensor:
    """A RoundedForest has its base values after the tables, and only sums."""
    y, arrays = ctx.output(), [np.asarray(each.value) for each in given]
    forest = compacted(arrays[:5], targets, aggregate, x.dtype, y.dtype)
    (leaves, width), outcome = forest.weights.shape, _outcome(forest.modes)
    tables = {name: table for name, table in forest._asdict().items() if table is not None}
    start = "0" if aggregate == "SUM" else "NAN"
    if "modes" not in outcome:
        del tables["modes"]
    if len(arrays) > 5 and arrays[5].any():
        tables["base"], start = np.broadcast_to(arrays[5], targets).astype(y.dtype), "base[i]"

    count, scratch = _COUNTS[aggregate], []
    begin = f"scores[i] = {start};"
    end = "" if aggregate == "SUM" else "scores[i] = isnan(scores[i]) ? 0 : scores[i];"
    if y.dtype == np.float32 and len(forest.roots) > 1:
        count, scratch = _ADD_EXACTLY, [whole(ctx.allocate(np.float32, (targets,)))]
        begin, end = f"scores[i] = {start}, error[i] = 0;", "scores[i] += error[i];"
    inputs = [starts(ctx.dense(x), 1), *(whole(ctx.constant(table)) for table in tables.values())]
    outputs = [starts(y, 1), *scratch]
    names = zip(["row", *tables, "scores", "error"], (*inputs, *outputs), strict=False)
    pointers = "\n".join(
        f"{'const ' if at < len(inputs) else ''}{c_type(tensor.dtype)} *{name} = &${at};"
        for at, (name, tensor) in enumerate(names)
    )
    each_target = f"for (int32_t i = 0; i < {targets}; i++)"
    body = f"""\
{pointers}
{each_target} {begin}
for (int32_t tree = 0; tree < {len(forest.roots)}; tree++) {{
  uint32_t at = 0, link = roots[tree];
  while (link >= {leaves}) {{
    at += link - {leaves};
    const {c_type(x.dtype)} value = row[features[at]];
    link = links[2 * at + ({outcome})];
  }}
  for (uint32_t i = 0; i < {width}; i++) {{
    const uint32_t target = {f"targets[link * {width} + i]" if "targets" in tables else "i"};
    const {c_type(y.dtype)} vote = weights[link * {width} + i];
{_indented(count, 4)}
  }}
}}
{end and f"{each_target} {end}"}"""
    loop(ctx, body, inputs, outputs)
    return y
