from collections.abc import Callable, Sequence
from typing import Any

class RowWriter:
    def __init__(
        self,
        take_apart: Callable[[object], tuple[str, Sequence[object]]],
        records: dict[type, Callable[[Any], Sequence[object]]],
        values: tuple[type, ...],
    ) -> None: ...
    def text(self) -> bytes: ...
    def add(self, root: object) -> None: ...
