"""The built-in coder of the portable and Cortex-M targets."""

from __future__ import annotations

from collections.abc import Callable
from string import Template
from typing import Any

import numpy as np

from ms_dispatch.codegen import spelling
from ms_dispatch.codegen.coder import TaskCoder
from ms_dispatch.codegen.context import TaskContext
from ms_dispatch.codegen.loops import ExpressionPrinter, bind, element, nested
from ms_dispatch.codegen.registry import ANY, register
from ms_dispatch.codegen.targets import CORTEX_M, PORTABLE
from ms_dispatch.errors import ExportError
from ms_dispatch.program import NativeCall
from ms_dispatch.program.tasks import Jump, Label, Switch


@register(PORTABLE, ANY, ANY)
class PortableCoder(TaskCoder):
    """Prints a task in C99: as a call of a kernel of csrc/embedded, or as loops."""

    def emit(self, context: Any) -> None:
        action = context.action
        if isinstance(action, NativeCall):
            _native_call(context, action)
        elif isinstance(action, Jump):
            context.emit(f"goto {context.label(action.label)};")
        elif isinstance(action, Switch):
            _switch(context, action)
        elif not isinstance(action, Label):
            raise ExportError("it needs Python, or memory whose size depends on data")


# The DSP kernels are called as the portable ones are, and outrank users' portable coders.
for _precision in ("int8", "uint8"):
    for _op in ("Conv", "MatMul", "Gemm"):
        register(CORTEX_M, _precision, _op)(PortableCoder)


def _native_call(context: TaskContext, action: NativeCall) -> None:
    given = action.attributes
    if "expression" in given:
        ExpressionPrinter(context, given["expression"]).print()
    elif "body" in given:
        _loop(context, given["body"], given["headers"])
    elif "struct" in given:
        context.include_source(f"embedded/{action.name}.h")
        layer = context.parameters(given["struct"], given["fields"])
        pointers = map(context.pointer, (*context.inputs, *context.outputs))
        context.emit(*spelling.call(action.name, [f"&{layer}", *pointers]))
    elif action.name in MOVEMENTS:
        MOVEMENTS[action.name](context)
    else:
        raise ExportError(f"its kernel {action.name} exists only for the host")


def _switch(context: TaskContext, action: Switch) -> None:
    selector = f"*{context.pointer(context.inputs[0])}"
    if context.inputs[0].dtype == np.bool_:
        selector = f"({selector} != 0)"
    for index, label in enumerate(action.labels):
        context.emit(f"if ({selector} == {index}) goto {context.label(label)};")
    context.emit("return 1;")


class _Numbered(Template):
    idpattern = r"\d+"


def _loop(context: TaskContext, body: str, headers: tuple[str, ...] = ()) -> None:
    """`body` names the elements of the task's tensors, which have one shape, as $0, $1..."""
    for header in headers:
        context.include_source(f"embedded/{header}.h")
    inputs, outputs = context.inputs, context.outputs
    elements = map(element, bind(context, inputs, outputs), (*inputs, *outputs))
    text = _Numbered(body).substitute({str(at): each for at, each in enumerate(elements)})
    context.emit(*nested(outputs[0].shape, text.split("\n")))


def _copy(context: TaskContext) -> None:
    (x,), (y,) = context.inputs, context.outputs
    if x.is_dense() and y.is_dense():
        _copy_memory(context)
    else:
        _loop(context, "$1 = $0;")


def _copy_memory(context: TaskContext) -> None:
    (x,), (y,) = context.inputs, context.outputs
    size = str(y.size * y.dtype.itemsize)
    context.emit(*spelling.call("memmove", [context.pointer(y), context.pointer(x), size]))


def _store(context: TaskContext, values: Any) -> None:
    (y,) = context.outputs
    table, size = context.constant(np.array(values, y.dtype)), y.size * y.dtype.itemsize
    context.emit(f"memcpy({context.pointer(y)}, {table}, {size});")


def _range(context: TaskContext) -> None:
    (y,), (start, step, *_) = context.outputs, context.action.params
    _store(context, y.dtype.type(start) + np.arange(y.size, dtype=y.dtype) * step)


def _gather(context: TaskContext) -> None:
    table, indices = context.inputs
    (outer, size, inner), count = table.shape, indices.size
    bind(context, context.inputs, context.outputs)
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


def _copy_to_row(context: TaskContext) -> None:
    (item, row), (table,) = context.inputs, context.outputs
    context.emit(
        f"const int64_t row = *{context.pointer(row)};",
        f"if (row < 0 || row >= {table.shape[0]}) return 1;",
        f"memcpy({context.pointer(table)} + row * {item.size}, {context.pointer(item)}, "
        f"{item.size * item.dtype.itemsize});",
    )


def _next_trip(context: TaskContext) -> None:
    counter, limit, condition = (x and f"*{context.pointer(x)}" for x in context.inputs)
    tests = " && ".join(filter(None, [limit and f"trip < {limit}", condition])) or "1"
    context.emit(
        f"const int64_t trip = {counter} + 1;",
        f"*{context.pointer(context.outputs[1])} = {tests};",
        f"*{context.pointer(context.outputs[0])} = trip;",
    )


def _refuse_branch(context: TaskContext) -> None:
    context.emit("return 1; /* this branch does not fit the shapes of the inputs */")


#: The host's kernels that the planner itself and the target-neutral ops call.
MOVEMENTS: dict[str, Callable[[TaskContext], None]] = {
    "copy": _copy,
    "copy_memory": _copy_memory,
    "store_params": lambda context: _store(context, context.action.params),
    "range": _range,
    "gather": _gather,
    "copy_to_row": _copy_to_row,
    "next_trip": _next_trip,
    "refuse_branch": _refuse_branch,
}
