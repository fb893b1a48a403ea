from collections.abc import Callable, Sequence
from typing import final

from ms_dispatch.graph import Node
from ms_dispatch.lowering.context import ProgramBuilder
from ms_dispatch.program import Operand

@final
class Repeater:
    def __init__(self, builder: ProgramBuilder) -> None: ...
    def lower(
        self,
        node: Node,
        inputs: list[Operand],
        emit: Callable[[Node, Sequence[Operand]], Sequence[Operand]],
    ) -> Sequence[Operand]: ...
