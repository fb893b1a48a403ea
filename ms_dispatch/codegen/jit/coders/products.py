"""The coder of matrix products. Large ones are left to the kernels, which block and use threads."""

from __future__ import annotations

import hashlib
from math import prod

from ms_dispatch.codegen.jit.arrays import Array, View, regrouped, transposed
from ms_dispatch.codegen.jit.printer import Printer, coder
from ms_dispatch.codegen.jit.source import Source, spell_dim
from ms_dispatch.graph import Dim, Node, hint, same
from ms_dispatch.graph.formulas_c import c_type

#: Up to these, in multiply-adds and in elements of an operand, a product is printed.
_MAX_WORK, _MAX_OPERAND = 1 << 18, 1 << 16
#: From this depth on, dot products cost less than to transpose the right operand.
_MIN_DOT_DEPTH = 32
_TILE_ROWS = 4

_FUNCTION = """\
static __attribute__((noinline)) void NAME({parameters}) {{
  {prefix}_multiply_by_{method}(({prefix}_Product){{{fields}}});
}}"""


@coder("MatMul")
def matmul(printer: Printer, node: Node, a: Array, b: Array) -> Array | None:
    if a.dtype.name not in ("float32", "float64"):
        return None
    source, memory, dims = printer.source, printer.memory, printer.dims(node.outputs[0])
    rows, depth = (1, *a.dims)[-2:]
    columns = b.dims[-1] if len(b.dims) > 1 else 1
    batch = dims[: max(len(a.dims), len(b.dims), 2) - 2]
    sizes = [(prod(batch) * rows * columns * depth, _MAX_WORK), (depth * columns, _MAX_OPERAND)]
    if any(isinstance(size, int) and size > limit for size, limit in sizes):
        return None
    a, b = memory.stored(a), memory.stored(b)
    result = memory.allocate(a.dtype, (*batch, rows, columns))
    shaped = View.of(result.buffer, dims)
    tests = [f"{spell_dim(size)} > {limit}" for size, limit in sizes if not isinstance(size, int)]
    if not tests or same(rows * columns, 1):
        _multiply(printer, a, b, result)
        return shaped
    with source.block(f"if ({' || '.join(tests)})"):
        memory.write(shaped, printer.call_out(node, [a, b])[0])
    with source.block("else"):
        _multiply(printer, a, b, result)
    return shaped


def _multiply(printer: Printer, a: View, b: View, result: View) -> None:
    memory, (*batch, rows, columns) = printer.memory, result.dims
    left = regrouped(a, (1, *a.dims)) if len(a.dims) == 1 else a
    right = regrouped(b, (*b.dims, 1)) if len(b.dims) == 1 else b
    assert left and right
    depth = left.dims[-1]
    printer.source.require_equal(depth, right.dims[-2])
    if same(columns, 1):
        left, right, rows, columns = _flipped(right), _flipped(left), 1, rows
    left, right = memory.stored(left), memory.stored(right)
    has_rows = same(right.strides[-1], 1) and not same(columns, 1)
    has_columns = same(right.strides[-2], 1) or same(columns, 1)
    by_dots = not has_rows and has_columns
    by_dots &= hint(rows) < _TILE_ROWS or hint(depth) >= _MIN_DOT_DEPTH
    if by_dots:
        left = left if same(left.strides[-1], 1) else memory.copy(left)
        right = right if same(right.strides[-2], 1) else memory.copy(right)
    elif not has_rows:
        right = memory.copy(right)
    left = memory.stored(memory.broadcast(left, (*batch, *left.dims[-2:])))
    right = memory.stored(memory.broadcast(right, (*batch, *right.dims[-2:])))
    printer.source.charge(prod(result.dims) * depth)
    with printer.source.nest(batch) as index:
        fields = [rows, columns, depth, left.pointer(index), *left.strides[-2:]]
        fields += [right.pointer(index), *right.strides[-2:], result.pointer(index)]
        _call(printer.source, result, "dots" if by_dots else "tiles", fields)


def _flipped(matrices: Array) -> Array:
    *batch, rows, columns = range(len(matrices.dims))
    return transposed(matrices, [*batch, columns, rows])


def _call(source: Source, result: View, method: str, fields: list[Dim | str]) -> None:
    """Products with the same constant fields share a function, which takes the others."""
    prefix, suffix = ("vf", "f32") if result.dtype.itemsize == 4 else ("vd", "f64")
    passed = {f"p{at}": field for at, field in enumerate(fields) if not isinstance(field, int)}
    kinds = [
        f"{c_type(result.dtype)} *" if isinstance(x, str) else "int64_t " for x in passed.values()
    ]
    text = _FUNCTION.format(
        parameters=", ".join(map(str.__add__, kinds, passed)),
        prefix=prefix,
        method=method,
        fields=", ".join(str(x) if isinstance(x, int) else f"p{at}" for at, x in enumerate(fields)),
    )
    name = f"product_{hashlib.sha256(text.encode()).hexdigest()[:12]}"
    source.define(f'#include "jit/products_{suffix}.h"', text.replace("NAME", name))
    arguments = (f"(void *)({x})" if isinstance(x, str) else spell_dim(x) for x in passed.values())
    source.emit(f"{name}({', '.join(arguments)});")
