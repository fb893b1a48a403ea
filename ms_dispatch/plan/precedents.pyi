from collections.abc import Sequence
from typing import final

from ms_dispatch.graph import Assumptions, Choice, Node, Spec

@final
class Precedent:
    choice: Choice | None
    stays: bool
    def specs(self) -> Sequence[Spec] | None: ...
    def keep_specs(self, specs: Sequence[Spec]) -> None: ...

@final
class Precedents:
    def __init__(self, assumptions: Assumptions) -> None: ...
    def of(self, node: Node) -> Precedent: ...

def count_looks(node: Node) -> int: ...
