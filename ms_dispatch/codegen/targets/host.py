"""The host target: calls of the SIMD kernels that a session would run, and copies of them."""

from __future__ import annotations

import re
from dataclasses import replace

import numpy as np

from ms_dispatch import native, operators
from ms_dispatch.codegen import spelling
from ms_dispatch.codegen.coder import NodeLowering
from ms_dispatch.codegen.context import CodedTensor, Context
from ms_dispatch.codegen.nodes import builtin_name
from ms_dispatch.codegen.registry import register, register_target
from ms_dispatch.codegen.rows.cuts import RowAccess
from ms_dispatch.codegen.targets.portable.printing import MOVEMENTS, PLANNERS_OPS, PortableCoder
from ms_dispatch.codegen.writer import CWriter
from ms_dispatch.graph import Node
from ms_dispatch.program import NativeCall, Operand, Provider, Tensor

_TYPE_CODES = {0: "MSD_INT", 1: "MSD_UINT", 2: "MSD_FLOAT", 6: "MSD_BOOL"}
#: Those that take less time as plain statements than a call through the kernel ABI does.
_INLINE_ON_HOST = frozenset(MOVEMENTS) - {"copy", "gather"}

_UNIT_PREAMBLE = """\
/* The compiler drops the kernels of this file that the model does not call. */
#pragma GCC diagnostic ignored "-Wunused-function"
#pragma GCC diagnostic ignored "-Wunused-parameter"

"""

_TENSOR = """\
#define TENSOR(data, code, bits, rank, dims) \\
  {(void *)(data), {1, 0}, rank, {code, bits, 1}, dims, dims + rank, 0}"""

_RUN_LAYERS = "static int run_layers(void *arena, const MsdThreads *threads) {{\n{body}\n}}\n\n"

_RUN_ALONE = """\
int {name}_run(void *arena) {{
  const MsdThreads threads = {{1, NULL, NULL}};
  return run_layers(arena, &threads);
}}"""

_RUN_WITH_CREW = """\
int {name}_run(void *arena) {{
  Crew crew = {{.started = 0}};
  const MsdThreads threads = {{MSD_THREAD_COUNT, &crew, share_items}};
  const int status = run_layers(arena, &threads);
  dismiss(&crew);
  return status;
}}"""

_CMAKE_OPTIONS = """\
set(ARCH native CACHE STRING "The processor to compile for, as -march takes it")
add_compile_options(-march=${ARCH} -ffp-contract=off -fno-math-errno -fno-trapping-math)
"""


class HostCoder(PortableCoder):
    """Lowers a node as a session does, and prints a call of each task's kernel."""

    _workspace: CodedTensor | None = None

    @classmethod
    def lowering(cls, node: Node, native: NodeLowering | None) -> NodeLowering | None:
        return native

    def row_access(self) -> RowAccess | None:
        return None if self._kernel_call() else super().row_access()

    def prepare(self, context: Context) -> None:
        if action := self._kernel_call():
            # Built-in kernels ask for the same on every level, those that this CPU lacks included.
            kernels = (native.builtin_kernel(action.name, level) for level in native.levels())
            tasks = (replace(self.task, action=replace(action, kernel=each)) for each in kernels)
            size = max(native.workspace_bytes(task, context.threads) for task in tasks)
            self._workspace = context.workspace(size) if size else None

    def emit(self, context: Context) -> None:
        action = self._kernel_call()
        if action is None:
            return super().emit(context)
        params = [native.param_bits(param) for param in action.params]
        items = [str(n) if abs(n) < 2**31 else spelling.literal(np.int64(n)) for n in params]
        context.emit("static const int64_t params[] = {", *spelling.wrapped(items or ["0"]), "};")
        operands = (*self.task.inputs, *self.task.outputs)
        tensors = [_tensor(context, f"dims{at}", x) for at, x in enumerate(operands)]
        context.emit("const MsdTensor tensors[] = {", *(f"    {each}," for each in tensors), "};")
        count, room = len(self.inputs), self._workspace.size if self._workspace else 0
        fields = ["tensors", f"tensors + {count}", str(count), str(len(self.outputs))]
        fields += ["params", str(len(params)), context.pointer(self._workspace), "threads", "NULL"]
        _declare_runtime(context, self.writer)
        context.emit(
            f"MsdCall call = {{{', '.join(fields)}}};",
            f"if ({_declare_kernel(context, self.writer, action.name)}(&call, {room})) return 1;",
        )

    def _kernel_call(self) -> NativeCall | None:
        action = self.task.action
        if isinstance(action, NativeCall) and action.name not in _INLINE_ON_HOST:
            return action if action.kernel.provider is Provider.BUILT_IN else None
        return None


def _tensor(context: Context, dims: str, x: Operand) -> str:
    """An MsdTensor, after printing the array of its sizes and strides."""
    if not isinstance(x, Tensor):
        return "{.ndim = -1}"
    numbers = ", ".join(map(str, (*x.shape, *x.strides))) or "0"
    context.emit(f"static const int64_t {dims}[] = {{{numbers}}};")
    code = _TYPE_CODES[native.type_code(x.dtype)]
    return f"TENSOR({context.pointer(x)}, {code}, {8 * x.dtype.itemsize}, {x.ndim}, {dims})"


def _declare_runtime(context: Context, writer: CWriter) -> None:
    """What any call of a kernel needs: the ABI, and threads to share its work among."""
    context.include_source("include/ms_dispatch/kernel.h")
    context.declare(_TENSOR)
    writer.run_function, writer.cmake_options = _RUN_LAYERS + _RUN_ALONE, _CMAKE_OPTIONS
    if writer.threads > 1:
        crew = writer.copy("embedded/host_threads.h")
        context.declare(f'#define MSD_THREAD_COUNT {writer.threads}\n#include "{crew}"')
        writer.run_function, writer.libraries = _RUN_LAYERS + _RUN_WITH_CREW, "m pthread"


def _declare_kernel(context: Context, writer: CWriter, kernel: str) -> str:
    """The name of a function that calls a kernel. It is added to the copy of the kernel's file."""
    function = f"{writer.name}_kernel_{kernel}"
    head = f"int {function}(MsdCall *call, int64_t room)"
    unit = writer.copy(f"kernels/{native.kernel_source(kernel)}.c")
    text = writer.files[unit].removeprefix(_UNIT_PREAMBLE)
    if head not in text:
        listed = re.search(rf"MSD_KERNEL\(\s*{kernel},\s*(?!NULL)(\w+)\s*\)", text)
        check = f"if ({listed[1]}(NULL, call) > room) return MSD_FAILED;" if listed else ""
        writer.files[unit] = (
            f'{_UNIT_PREAMBLE}{text}\n__attribute__((visibility("hidden")))\n'
            f"{head} {{\n  {check or '(void)room;'}\n  return {kernel}(NULL, call);\n}}\n"
        )
    context.declare(f"{head};")
    return function


register_target("host", extends="portable", alignment=64, index_bits=64)
# Random numbers need a state that outlives a run, and exported code has none.
_NATIVE_OPS = [op.key for op in operators.definitions() if op.has_lowering and op.pure]
for _op in dict.fromkeys([*PLANNERS_OPS, *map(builtin_name, _NATIVE_OPS)]):
    register("host", "any", _op)(HostCoder)
