"""Prints tasks in C99: as calls of the kernels of csrc/embedded, or as loops."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from string import Template

import numpy as np
from numpy.typing import ArrayLike

from ms_dispatch.codegen import spelling
from ms_dispatch.codegen.coder import NodeLowering, TaskCoder
from ms_dispatch.codegen.context import Context
from ms_dispatch.codegen.rows.cuts import Pointwise, RowAccess, RowWindow
from ms_dispatch.codegen.rows.turns import BandTask
from ms_dispatch.codegen.targets.portable.loops import ExpressionPrinter, bind, element, nested
from ms_dispatch.errors import ExportError
from ms_dispatch.fusion.pipeline import FUSED_OP
from ms_dispatch.graph import Node
from ms_dispatch.program import NativeCall, Tensor
from ms_dispatch.program.tasks import Jump, Label, Switch

#: The ops of the tasks that the planner adds by itself, and of clusters.
PLANNERS_OPS = ("Copy", "Shape", "Assign", "If", "Loop", "Scan", FUSED_OP)
#: Ops of ours that may share the key of an Add or a Mul, but call a kernel.
_NO_EXPRESSIONS = ("ms_dispatch::Integer", FUSED_OP)


class PortableCoder(TaskCoder):
    """Lowers a node as a session does, to expressions and copies, and prints those as loops."""

    @classmethod
    def lowering(cls, node: Node, native: NodeLowering | None) -> NodeLowering | None:
        return None if node.op.startswith(_NO_EXPRESSIONS) else native

    def row_access(self) -> RowAccess | None:
        action = self.task.action
        if not isinstance(action, NativeCall):
            return None
        if expression := action.attributes.get("expression"):
            return None if expression.has_rows else Pointwise()
        if action.name == "copy":
            return None if self.task.inputs == self.task.outputs else Pointwise()
        return action.attributes.get("rows")

    def emit(self, context: Context) -> None:
        action = self.task.action
        inputs, outputs = (
            [x if isinstance(x, Tensor) else None for x in operands]
            for operands in (self.task.inputs, self.task.outputs)
        )
        if isinstance(action, NativeCall):
            for template in action.attributes.get("templates", ()):
                real = inputs[0] and context.c_type(inputs[0])
                context.declare(
                    self.writer.fill(f"{template}.h", real=real, f="f" * (real == "float"))
                )
            _native_call(context, action, inputs, outputs, self.band)
        elif isinstance(action, Jump):
            context.emit(f"goto {self.writer.label(action.label)};")
        elif isinstance(action, Switch) and inputs[0]:
            _switch(context, inputs[0], [*map(self.writer.label, action.labels)])
        elif not isinstance(action, Label):
            raise ExportError("it needs Python, or memory whose size depends on data")


def _native_call(
    context: Context,
    action: NativeCall,
    inputs: Sequence[Tensor | None],
    outputs: Sequence[Tensor | None],
    band: BandTask | None,
) -> None:
    given, read, written = action.attributes, [*filter(None, inputs)], [*filter(None, outputs)]
    if "expression" in given:
        ExpressionPrinter(context, given["expression"], read, written).print()
    elif "body" in given:
        for header in given["headers"]:
            context.include_source(f"embedded/{header}.h")
        _loop(context, given["body"], read, written)
    elif "struct" in given:
        context.include_source(f"embedded/{action.name}.h")
        fields = given["fields"](*read, *written) if callable(given["fields"]) else given["fields"]
        structs = [f"&{context.parameters(given['struct'], fields)}"]
        if isinstance(window := given["rows"], RowWindow):
            if band:
                context.emit(f"const Band band = {{band_first, band_count, {band.x_row}}};")
            else:
                context.emit(f"static const Band band = {{0, {window.images * window.rows}, 0}};")
            structs.append("&band")
        pointers = map(context.pointer, (*inputs, *outputs))
        context.emit(*spelling.call(action.name, [*structs, *pointers]))
    elif action.name in MOVEMENTS:
        MOVEMENTS[action.name](context, *inputs, *outputs, *action.params)
    else:
        raise ExportError(f"its kernel {action.name} exists only for the host")


def _switch(context: Context, x: Tensor, labels: Sequence[str]) -> None:
    selector = f"(*{context.pointer(x)} != 0)" if x.dtype == np.bool_ else f"*{context.pointer(x)}"
    context.emit(*(f"if ({selector} == {at}) goto {label};" for at, label in enumerate(labels)))
    context.emit("return 1;")


class _Numbered(Template):
    idpattern = r"\d+"


def _loop(context: Context, body: str, inputs: list[Tensor], outputs: list[Tensor]) -> None:
    """`body` names the elements of the tensors, which have one shape, as $0, $1..."""
    elements = map(element, bind(context, inputs, outputs), (*inputs, *outputs))
    text = _Numbered(body).substitute({str(at): each for at, each in enumerate(elements)})
    context.emit(*nested(outputs[0].shape, text.split("\n")))


def _copy(context: Context, x: Tensor, y: Tensor) -> None:
    if x.is_dense() and y.is_dense():
        _copy_memory(context, x, y)
    else:
        _loop(context, "$1 = $0;", [x], [y])


def _copy_memory(context: Context, x: Tensor, y: Tensor) -> None:
    if x.buffer is not y.buffer or x.offset != y.offset:
        size = str(y.size * y.dtype.itemsize)
        context.emit(*spelling.call("memmove", [context.pointer(y), context.pointer(x), size]))


def _store(context: Context, y: Tensor, values: ArrayLike) -> None:
    table, size = context.constant(np.array(values, y.dtype)), y.size * y.dtype.itemsize
    context.emit(f"memcpy({context.pointer(y)}, {table}, {size});")


def _range(context: Context, y: Tensor, start: float, step: float, *_: float) -> None:
    _store(context, y, y.dtype.type(start) + np.arange(int(y.size), dtype=y.dtype) * step)


def _gather(context: Context, table: Tensor, indices: Tensor, y: Tensor, *_: int) -> None:
    (outer, size, inner), count = table.shape, indices.size
    bind(context, [table, indices], [y])
    outer_step, step = table.strides[:2]
    row = f"x0 + i * {outer_step} + (index < 0 ? index + {size} : index) * {step}"
    context.emit(
        f"for (int32_t i = 0; i < {outer}; i++) {{",
        f"  for (int32_t j = 0; j < {count}; j++, y += {inner}) {{",
        f"    const {context.c_type(indices)} index = x1[j];",
        f"    if (index < -{size} || index >= {size}) return 1;",
        f"    memcpy(y, {row}, {inner} * sizeof *y);",
        "  }",
        "}",
    )


def _copy_to_row(context: Context, item: Tensor, row: Tensor, table: Tensor) -> None:
    context.emit(
        f"const int64_t row = *{context.pointer(row)};",
        f"if (row < 0 || row >= {table.shape[0]}) return 1;",
        f"memcpy({context.pointer(table)} + row * {item.size}, {context.pointer(item)}, "
        f"{item.size * item.dtype.itemsize});",
    )


def _next_trip(context: Context, *operands: Tensor | None) -> None:
    counter, limit, condition, trip, goes_on = (x and f"*{context.pointer(x)}" for x in operands)
    tests = " && ".join(filter(None, [limit and f"trip < {limit}", condition])) or "1"
    context.emit(f"const int64_t trip = {counter} + 1;", f"{goes_on} = {tests};", f"{trip} = trip;")


def _locate(context: Context, starts: Sequence[Tensor], rank: int, params: Sequence[int]) -> None:
    """Declares `at`, the offset of a window, or fails the run. windows.c describes the params."""
    context.emit(f"int32_t at = {params[0]};")
    for index, start in enumerate(starts):
        size, stride, step, length = params[1 + rank + 4 * index :][:4]
        if length:
            name, reach = f"start{index}", step * (length - 1)
            low, end = max(0, -reach) if step else -size, size - max(0, reach)
            first = name if step else f"({name} < 0 ? {name} + {size} : {name})"
            context.emit(
                f"const int64_t {name} = *{context.pointer(start)};",
                f"if ({name} < {low} || {name} >= {end}) return 1;",
                f"at += (int32_t){first} * {stride};",
            )


def _split(operands: Sequence[Tensor | int]) -> tuple[list[Tensor], list[int]]:
    tensors = [x for x in operands if isinstance(x, Tensor)]
    return tensors, [int(x) for x in operands[len(tensors) :] if not isinstance(x, Tensor)]


def _load_window(context: Context, x: Tensor, *operands: Tensor | int) -> None:
    tensors, params = _split(operands)
    # An empty window is followed by a flag, which only keeps its task from being skipped.
    *starts, y = tensors[:-1] if tensors[1:] and tensors[-2].size == 0 else tensors
    _locate(context, starts, y.ndim, params)
    _loop(context, "$1 = (&$0)[at];", [x.view(y.shape, params[1 : 1 + y.ndim])], [y])


def _store_window(
    context: Context, x: Tensor, content: Tensor, journal: None, *operands: Tensor | int
) -> None:
    tensors, params = _split(operands)
    *starts, y = tensors[:-1] if x.size == 0 else tensors
    _locate(context, starts, content.ndim, params)
    _copy_memory(context, x, y)
    window = y.view(content.shape, params[1 : 1 + content.ndim])
    _loop(context, "(&$1)[at] = $0;", [content], [window])


def _require(context: Context, condition: Tensor, y: Tensor) -> None:
    context.emit(f"if (!*{context.pointer(condition)}) return 1;", f"*{context.pointer(y)} = 1;")


def _refuse_branch(context: Context, *_: object) -> None:
    context.emit("return 1; /* this branch does not fit the shapes of the inputs */")


#: Printers of the kernels that only move data or count. Each takes the inputs, outputs and params.
MOVEMENTS: dict[str, Callable[..., None]] = {
    "copy": _copy,
    "copy_memory": _copy_memory,
    "store_params": lambda context, y, *params: _store(context, y, params),
    "range": _range,
    "gather": _gather,
    "copy_to_row": _copy_to_row,
    "next_trip": _next_trip,
    "refuse_branch": _refuse_branch,
    "load_window": _load_window,
    "store_window": _store_window,
    "require_true": _require,
}
