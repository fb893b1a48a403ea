"""Programs: plain data that the executor, the coders, `explain` and the profiler read."""

from ms_dispatch.program.kernels import KernelRef, Provider
from ms_dispatch.program.memory import BufferKind, WeightKey
from ms_dispatch.program.tasks import (
    Binding,
    Call,
    Deferred,
    NativeCall,
    Program,
    Provenance,
    PythonCall,
    Task,
)
from ms_dispatch.program.tensors import (
    Buffer,
    ObjectSlot,
    Operand,
    Tensor,
    dense_strides,
    merge_axes,
)

__all__ = [
    "Binding",
    "Buffer",
    "BufferKind",
    "Call",
    "Deferred",
    "KernelRef",
    "NativeCall",
    "ObjectSlot",
    "Operand",
    "Program",
    "Provenance",
    "Provider",
    "PythonCall",
    "Task",
    "Tensor",
    "WeightKey",
    "dense_strides",
    "merge_axes",
]
