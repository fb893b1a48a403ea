from collections.abc import Sequence
from typing import final

from ms_dispatch.graph import Dim
from ms_dispatch.program import Buffer, ObjectSlot, Operand, Task, Tensor
from ms_dispatch.runtime.externals import Plan
from ms_dispatch.runtime.image import BufferRow, OperandRow
from ms_dispatch.runtime.shape_code import ShapeCode
from ms_dispatch.storage.weights import WeightStore

@final
class OperandTables:
    buffers: list[BufferRow]
    operands: list[OperandRow]
    object_slots: dict[ObjectSlot, int]
    allocated: dict[Buffer, Tensor]
    weights: WeightStore
    def __init__(self, plan: Plan, code: ShapeCode, guard_bytes: bool) -> None: ...
    def object_slot(self, object_slot: ObjectSlot) -> int: ...
    def buffer(self, buffer: Buffer) -> int: ...
    def add(self, operands: Sequence[Operand]) -> int: ...
    def add_task(
        self, task: Task, params: Sequence[Dim | float]
    ) -> tuple[int, int, int, int, int, int]: ...
