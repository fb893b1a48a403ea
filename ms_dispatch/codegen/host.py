"""The built-in coder of the host target, and the sources of the kernels that it calls."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any

import numpy as np

from ms_dispatch import native
from ms_dispatch.codegen import spelling
from ms_dispatch.codegen.context import Context, Printout
from ms_dispatch.codegen.portable import MOVEMENTS, PortableCoder
from ms_dispatch.codegen.registry import ANY, HOST, OperatorCoder, register
from ms_dispatch.codegen.sources import read_source
from ms_dispatch.program import NativeCall, Tensor

_TYPE_CODES = {0: "MSD_INT", 1: "MSD_UINT", 2: "MSD_FLOAT", 6: "MSD_BOOL"}
#: Those that take less time as plain statements than a call through the kernel ABI does.
_INLINE_ON_HOST = frozenset(MOVEMENTS) - {"copy", "gather"}


@register(HOST, ANY, ANY)
class HostCoder(PortableCoder):
    """Prints a task as a call of the SIMD kernel that a session would run."""

    def prepare(self, context: Context) -> None:
        action = self.task.action
        self._workspace: Tensor | None = None
        if isinstance(action, NativeCall) and action.name not in _INLINE_ON_HOST:
            size = max(_workspace_at(level, self, context.threads) for level in native.levels())
            self._workspace = context.workspace(size) if size else None

    def emit_call(self, context: Context, action: NativeCall) -> None:
        if action.name in _INLINE_ON_HOST:
            super().emit_call(context, action)
            return
        context.printout.kernels[action.name] = None
        params = np.array([native.param_bits(param) for param in action.params], np.int64)
        items = [
            str(n) if abs(n) < 2**31 else spelling.literal(np.int64(n)) for n in params.tolist()
        ]
        context.emit("static const int64_t params[] = {", *spelling.wrapped(items or ["0"]), "};")
        tensors = [
            _tensor(context, f"dims{at}", x) for at, x in enumerate((*self.inputs, *self.outputs))
        ]
        context.emit("const MsdTensor tensors[] = {", *(f"    {each}," for each in tensors), "};")
        count, room = len(self.inputs), self._workspace.size if self._workspace else 0
        fields = ["tensors", f"tensors + {count}", str(count), str(len(self.outputs))]
        fields += ["params", str(len(params)), context.pointer(self._workspace), "threads", "NULL"]
        context.emit(
            f"MsdCall call = {{{', '.join(fields)}}};",
            f"if ({context.name}_kernel_{action.name}(&call, {room})) return 1;",
        )


def _workspace_at(level: str, coder: OperatorCoder, threads: int) -> int:
    action: Any = coder.task.action
    action = replace(action, address=native.kernel_address(action.name, level))
    return native.workspace_bytes(replace(coder.task, action=action), threads)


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
        units[unit] = units.get(unit) or printout.sources.text(path)
        units[unit] += (
            f'\n__attribute__((visibility("hidden")))\n'
            f"int {printout.name}_kernel_{kernel}(MsdCall *call, int64_t room) {{\n"
            f"  {check}\n  return {kernel}(NULL, call);\n}}\n"
        )
    return units
