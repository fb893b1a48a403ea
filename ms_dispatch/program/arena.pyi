from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from ms_dispatch.program.tasks import Task
from ms_dispatch.program.tensors import Buffer

ALIGNMENT: int
Lifetime: TypeAlias = tuple[int, int]

class Lead(NamedTuple):
    result: Buffer
    source: Buffer
    size: int
    stretch: Lifetime

def lay_out(tasks: Sequence[Task]) -> list[Buffer]: ...
def fixed_offsets(tasks: Sequence[Task], leads: Sequence[Lead] = ()) -> dict[Buffer, int]: ...
def find_lifetimes(tasks: Sequence[Task]) -> dict[Buffer, Lifetime]: ...
