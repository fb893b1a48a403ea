"""The C of compiled pointwise kernels. It holds nothing of a model but numbers."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from ms_dispatch.graph.formulas import BOOL, Expression, Term
from ms_dispatch.graph.formulas_c import c_type, spell_read, spell_value

#: The primitives that csrc/simd has for whole vectors.
VECTOR_FUNCTIONS = frozenset(
    ("exp", "expm1", "log", "log1p", "tanh", "sigmoid", "erf", "gelu", "gelu_tanh", "sin", "cos")
) | {"log2", "log10"}

_PREAMBLE = """\
#include "kernels/elementwise/pointwise_tiles.h"
#include "simd/half.h"
#include "simd/logarithms.h"
#include "simd/math.h"
#include "simd/math64.h"

/* Unrolled before it is vectorised, a loop over lanes would stay scalar. */
#define FIRST_LANES(count) _Pragma("GCC unroll 1") for (int lane = 0; lane < count; lane++)

/* Copies `count` elements of 4 or 8 bytes. GCC would move a whole vector in halves, and reading
 * that back as one stalls the processor. */
MSD_INLINE void copy_lanes(void *to, const void *from, int count, int size) {
  if (count < LANES) {
    memcpy(to, from, count * size);
    return;
  }
  vf_store(to, vf_load(from));
  if (size == 8) vf_store((float *)to + LANES, vf_load((const float *)from + LANES));
}
"""

_KERNEL = """
MSD_INLINE void lanes_{index}(char *const *slots, int64_t at, int count) {{
{body}
}}

static const char *tile_{index}(const Code *code, char *const *slots, int64_t rows,
                                int64_t columns) {{
  const int64_t count = rows * columns;
  int64_t at = 0;
  for (; at + LANES <= count; at += LANES) lanes_{index}(slots, at, LANES);
  if (at < count) lanes_{index}(slots, at, count - at);
  return NULL;
}}

static int kernel_{index}(void *state, MsdCall *call) {{
  return compute_in_tiles(call, tile_{index}, ((const Header *)call->params)->block, NULL);
}}
"""

_ENTRY = """\
    {{MSD_ABI_VERSION, sizeof(MsdKernel), "fused_{index}", kernel_{index}, .op = "Fused"}},
"""

_TABLE = """
static const MsdKernel kernels[] = {{
{entries}}};

const MsdKernel *msd_plugin_kernels(int32_t *count) {{
  *count = sizeof kernels / sizeof *kernels;
  return kernels;
}}
"""


def can_spell(expression: Expression) -> bool:
    """Whether it needs no rows, and may be run on the zeros that pad its last vector."""
    return not any(
        term.per_row
        or (term.dtype.kind != "f" and term.operation in ("divide", "remainder", "power"))
        for term in expression.terms()
    )


def library(bodies: Sequence[str]) -> str:
    """A plugin with one kernel for each body, in that order."""
    kernels = [_KERNEL.format(index=index, body=text) for index, text in enumerate(bodies)]
    entries = "".join(_ENTRY.format(index=index) for index in range(len(bodies)))
    return "".join([_PREAMBLE, *kernels, _TABLE.format(entries=entries)])


def body(expression: Expression) -> str:
    """Statements for `count` elements from `at` on. Each Term is an array of one vector's lanes."""
    terms = [*expression.inputs, *(x for x in expression.terms() if x.operation != "input")]
    names = {term.serial: f"t{index}" for index, term in enumerate(terms)}
    lines = [f"{_lane_type(term)} {names[term.serial]}[LANES] = {{0}};" for term in terms]
    for slot, term in enumerate(expression.inputs):
        lines.append(
            _load(term, names[term.serial], f"(const {c_type(term.dtype)} *)slots[{slot}]")
        )
    computed = terms[len(expression.inputs) :]
    for is_vector, run in itertools.groupby(computed, lambda x: x.operation in VECTOR_FUNCTIONS):
        if is_vector:
            lines += [_vector_call(term, names) for term in run]
        else:
            lines += ["FIRST_LANES(LANES) {", *(_lane_statement(term, names) for term in run), "}"]
    for slot, term in enumerate(expression.outputs, len(expression.inputs)):
        lines.append(_store(term, names[term.serial], f"({c_type(term.dtype)} *)slots[{slot}]"))
    return "\n".join(f"  {line}" for line in lines)


def _load(term: Term, lanes: str, slot: str) -> str:
    if term.dtype.itemsize >= 4:
        return f"copy_lanes({lanes}, {slot} + at, count, {term.dtype.itemsize});"
    return f"FIRST_LANES(count) {lanes}[lane] = {spell_read(term, f'({slot})[at + lane]')};"


def _store(term: Term, lanes: str, slot: str) -> str:
    if term.dtype.itemsize >= 4:
        return f"copy_lanes({slot} + at, {lanes}, count, {term.dtype.itemsize});"
    return f"FIRST_LANES(count) ({slot})[at + lane] = {lanes}[lane];"


def _lane_type(term: Term) -> str:
    """A truth is as wide as a float, since the narrowest type in a loop limits its vectors."""
    return "int32_t" if term.dtype == BOOL else c_type(term.dtype)


def _lane_statement(term: Term, names: dict[int, str]) -> str:
    arguments = [f"{names[x.serial]}[lane]" for x in term.arguments]
    return f"  {names[term.serial]}[lane] = {spell_value(term, arguments)};"


def _vector_call(term: Term, names: dict[int, str]) -> str:
    y, x = names[term.serial], names[term.arguments[0].serial]
    prefix, starts = ("vf", ["0"]) if term.dtype.itemsize == 4 else ("vd", ["0", "DOUBLE_LANES"])
    function = f"{prefix}_{term.operation}"
    return " ".join(
        f"{prefix}_store({y} + {at}, {function}({prefix}_load({x} + {at})));" for at in starts
    )
