"""The built-in coder of the host target, and the sources of the kernels that it calls."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any

import numpy as np

from ms_dispatch import native
from ms_dispatch.codegen import spelling
from ms_dispatch.codegen.context import CodedTensor, Context, Printout, TaskContext
from ms_dispatch.codegen.portable import MOVEMENTS, PortableCoder
from ms_dispatch.codegen.registry import ANY, register
from ms_dispatch.codegen.sources import read_source
from ms_dispatch.codegen.targets import HOST
from ms_dispatch.program import NativeCall, Provider, Tensor

_TYPE_CODES = {0: "MSD_INT", 1: "MSD_UINT", 2: "MSD_FLOAT", 6: "MSD_BOOL"}
#: Those that take less time as plain statements than a call through the kernel ABI does.
_INLINE_ON_HOST = frozenset(MOVEMENTS) - {"copy", "gather"}


_UNIT_PREAMBLE = """\
/* The compiler drops the kernels of this file that the model does not call. */
#pragma GCC diagnostic ignored "-Wunused-function"
#pragma GCC diagnostic ignored "-Wunused-parameter"

"""


@register(HOST, ANY, ANY)
class HostCoder(PortableCoder):
    """Prints a task as a call of the SIMD kernel that a session would run, where it has one."""

    _workspace: CodedTensor | None = None

    def prepare(self, context: Any) -> None:
        if _calls_a_kernel(context.action):
            # Built-in kernels ask for the same on every level, those that this CPU lacks included.
            size = max(_workspace_at(level, context) for level in native.levels())
            self._workspace = context.workspace(size) if size else None

    def emit(self, context: Any) -> None:
        if _calls_a_kernel(context.action):
            _kernel_call(context, self._workspace)
        else:
            super().emit(context)


def _calls_a_kernel(action: object) -> bool:
    if not isinstance(action, NativeCall):
        return False
    return action.kernel.provider is Provider.BUILT_IN and action.name not in _INLINE_ON_HOST


def _workspace_at(level: str, context: TaskContext) -> int:
    action = replace(context.action, kernel=native.builtin_kernel(context.action.name, level))
    return native.workspace_bytes(replace(context.task, action=action), context.threads)


def _kernel_call(context: TaskContext, workspace: CodedTensor | None) -> None:
    params = [native.param_bits(param) for param in context.action.params]
    items = [str(n) if abs(n) < 2**31 else spelling.literal(np.int64(n)) for n in params]
    context.emit("static const int64_t params[] = {", *spelling.wrapped(items or ["0"]), "};")
    operands = (*context.inputs, *context.outputs)
    tensors = [_tensor(context, f"dims{at}", x) for at, x in enumerate(operands)]
    context.emit("const MsdTensor tensors[] = {", *(f"    {each}," for each in tensors), "};")
    count, room = len(context.inputs), workspace.size if workspace else 0
    fields = ["tensors", f"tensors + {count}", str(count), str(len(context.outputs))]
    fields += ["params", str(len(params)), context.pointer(workspace), "threads", "NULL"]
    context.emit(
        f"MsdCall call = {{{', '.join(fields)}}};",
        f"if ({context.kernel(context.action.name)}(&call, {room})) return 1;",
    )


def _tensor(context: Context, dims: str, x: Tensor | None) -> str:
    """An MsdTensor, after printing the array of its sizes and strides."""
    if x is None:
        return "{.ndim = -1}"
    numbers = ", ".join(map(str, (*x.shape, *x.strides))) or "0"
    context.emit(f"static const int64_t {dims}[] = {{{numbers}}};")
    code = _TYPE_CODES[native.type_code(x.dtype)]
    return f"TENSOR({context.pointer(x)}, {code}, {8 * x.dtype.itemsize}, {x.ndim}, {dims})"


def kernel_units(printout: Printout) -> dict[str, str]:
    """For each file of csrc/kernels in use, a copy that exports the kernels which are called."""
    units: dict[str, str] = {}
    for kernel in printout.kernels:
        path = f"kernels/{native.kernel_source(kernel)}.c"
        unit = f"{printout.name}_{path.replace('/', '_')}"
        listed = re.search(rf"MSD_KERNEL\(\s*{kernel},\s*(\w+)\s*\)", read_source(path))
        workspace = listed[1] if listed else "NULL"
        check = (
            "(void)room;"
            if workspace == "NULL"
            else f"if ({workspace}(NULL, call) > room) return MSD_FAILED;"
        )
        units[unit] = units.get(unit) or _UNIT_PREAMBLE + printout.sources.text(path)
        units[unit] += (
            f'\n__attribute__((visibility("hidden")))\n'
            f"int {printout.name}_kernel_{kernel}(MsdCall *call, int64_t room) {{\n"
            f"  {check}\n  return {kernel}(NULL, call);\n}}\n"
        )
    return units
