"""The built-in coder of the portable and Cortex-M targets."""

from __future__ import annotations

from collections.abc import Callable
from string import Template
from typing import Any

import numpy as np

from ms_dispatch.codegen import spelling
from ms_dispatch.codegen.context import Context
from ms_dispatch.codegen.loops import ExpressionPrinter, bind, element, nested
from ms_dispatch.codegen.registry import ANY, CORTEX_M, PORTABLE, OperatorCoder, register
from ms_dispatch.errors import ExportError
from ms_dispatch.program import NativeCall
from ms_dispatch.program.tasks import Jump, Label, Switch


@register(PORTABLE, ANY, ANY)
class PortableCoder(OperatorCoder):
    """Prints a task in C99: as a call of a kernel of csrc/embedded, or as loops."""

    prints_lowered_tasks = True

    def emit(self, context: Context) -> None:
        action = self.task.action
        if isinstance(action, Label):
            return
        if isinstance(action, Jump):
            context.emit(f"goto {context.printout.label(action.label)};")
        elif isinstance(action, Switch):
            self._switch(context, action)
        elif isinstance(action, NativeCall):
            self.emit_call(context, action)
        else:
            raise ExportError("it needs Python, or memory whose size depends on data")

    def emit_call(self, context: Context, action: NativeCall) -> None:
        given = action.attributes
        if "expression" in given:
            ExpressionPrinter(context, given["expression"], self.inputs, self.outputs).print()
        elif "body" in given:
            self._loop(context, given["body"], given["headers"])
        elif "struct" in given:
            context.include(context.printout.sources.header(f"embedded/{action.name}.h"))
            layer = context.parameters(given["struct"], given["fields"])
            pointers = map(context.pointer, (*self.inputs, *self.outputs))
            context.emit(*spelling.call(action.name, [f"&{layer}", *pointers]))
        elif action.name in MOVEMENTS:
            MOVEMENTS[action.name](self, context, action)
        else:
            raise ExportError(f"its kernel {action.name} exists only for the host")

    def _switch(self, context: Context, action: Switch) -> None:
        selector = f"*{context.pointer(self.inputs[0])}"
        if self.inputs[0].dtype == np.bool_:
            selector = f"({selector} != 0)"
        for index, label in enumerate(action.labels):
            context.emit(f"if ({selector} == {index}) goto {context.printout.label(label)};")
        context.emit("return 1;")

    def _loop(self, context: Context, body: str, headers: tuple[str, ...] = ()) -> None:
        """`body` names the elements of the task's tensors, which have one shape, as $0, $1..."""
        for header in headers:
            context.include(context.printout.sources.header(f"embedded/{header}.h"))
        tensors = (*self.inputs, *self.outputs)
        elements = map(element, bind(context, self.inputs, self.outputs), tensors)
        text = _Numbered(body).substitute({str(at): each for at, each in enumerate(elements)})
        context.emit(*nested(self.outputs[0].shape, text.split("\n")))

    def _copy(self, context: Context, action: NativeCall) -> None:
        (x,), (y,) = self.inputs, self.outputs
        if action.name == "copy" and not (x.is_dense() and y.is_dense()):
            self._loop(context, "$1 = $0;")
            return
        size = str(y.size * y.dtype.itemsize)
        context.emit(*spelling.call("memmove", [context.pointer(y), context.pointer(x), size]))

    def _store(self, context: Context, action: NativeCall) -> None:
        (y,) = self.outputs
        values: Any = action.params
        if action.name == "range":
            values = y.dtype.type(values[0]) + np.arange(y.size, dtype=y.dtype) * values[1]
        table, size = context.constant(np.array(values, y.dtype)), y.size * y.dtype.itemsize
        context.emit(f"memcpy({context.pointer(y)}, {table}, {size});")

    def _gather(self, context: Context, action: NativeCall) -> None:
        table, indices = self.inputs
        (outer, size, inner), count = table.shape, indices.size
        bind(context, self.inputs, self.outputs)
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

    def _copy_to_row(self, context: Context, action: NativeCall) -> None:
        (item, row), (table,) = self.inputs, self.outputs
        context.emit(
            f"const int64_t row = *{context.pointer(row)};",
            f"if (row < 0 || row >= {table.shape[0]}) return 1;",
            f"memcpy({context.pointer(table)} + row * {item.size}, {context.pointer(item)}, "
            f"{item.size * item.dtype.itemsize});",
        )

    def _next_trip(self, context: Context, action: NativeCall) -> None:
        counter, limit, condition = (x and f"*{context.pointer(x)}" for x in self.inputs)
        tests = " && ".join(filter(None, [limit and f"trip < {limit}", condition])) or "1"
        context.emit(
            f"const int64_t trip = {counter} + 1;",
            f"*{context.pointer(self.outputs[1])} = {tests};",
            f"*{context.pointer(self.outputs[0])} = trip;",
        )

    def _refuse_branch(self, context: Context, action: NativeCall) -> None:
        context.emit("return 1; /* this branch does not fit the shapes of the inputs */")


class _Numbered(Template):
    idpattern = r"\d+"


#: The host's kernels that the planner itself and the target-neutral ops call.
MOVEMENTS: dict[str, Callable[[PortableCoder, Context, NativeCall], None]] = {
    "copy": PortableCoder._copy,
    "copy_memory": PortableCoder._copy,
    "store_params": PortableCoder._store,
    "range": PortableCoder._store,
    "gather": PortableCoder._gather,
    "copy_to_row": PortableCoder._copy_to_row,
    "next_trip": PortableCoder._next_trip,
    "refuse_branch": PortableCoder._refuse_branch,
}

# The DSP kernels are called as the portable ones are, and outrank users' portable coders.
for _precision in ("int8", "uint8"):
    for _op in ("Conv", "MatMul", "Gemm"):
        register(CORTEX_M, _precision, _op)(PortableCoder)
