"""A Program: a list of tasks over buffers, valid wherever its guards hold.

It is all numbers and names. Kernels, weights, Python objects and continuations lie outside it.
Actions never change. They are not frozen, as compiling those methods would slow each first load.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ms_dispatch.dispatch import Place
from ms_dispatch.graph import Dim, Guard, Symbol
from ms_dispatch.program.kernels import KernelRef
from ms_dispatch.program.padding import Padding
from ms_dispatch.program.tensors import Buffer, ObjectSlot, Operand, Tensor
from ms_dispatch.text import printable


@dataclass(eq=False, repr=False)
class NativeCall:
    """Runs a kernel through the C ABI."""

    kernel: KernelRef
    #: A float reaches the kernel as the bits of a double.
    params: tuple[Dim | float, ...] = ()
    #: Given to the kernel's `create`, where it has one.
    attributes: Mapping[str, Any] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.kernel.name


@dataclass(eq=False, repr=False)
class PythonCall:
    """Runs `kernel(*inputs, **attributes)` on read-only views of its tensors.

    A result for a Tensor is checked and copied there, one for an ObjectSlot is kept as it is, and
    results beyond the task's outputs are dropped.
    """

    kernel: KernelRef
    attributes: Mapping[str, object] = field(default_factory=dict)


@dataclass(eq=False, repr=False)
class Deferred:
    """Ends the Program: what follows is planned from the real values of the task's inputs.

    Programs lie under `continuation` by their guards. The one that serves those values gives the
    outputs of the run.
    """

    continuation: int


@dataclass(eq=False, repr=False)
class Call:
    """Runs the Program under `continuation` that serves the task's inputs, for its outputs."""

    continuation: int


@dataclass(eq=False, repr=False)
class Label:
    """A place that jumps lead to. Labels are told apart by identity."""

    name: str = ""


@dataclass(eq=False, repr=False)
class Jump:
    """Goes on at a label."""

    label: Label


@dataclass(eq=False, repr=False)
class Switch:
    """Goes on at the label that the task's input selects: one bool, int32 or int64."""

    labels: tuple[Label, ...]


@dataclass(eq=False, repr=False)
class Assign:
    """Gives the task's output the value of its input, where either is an ObjectSlot."""


@dataclass(eq=False, repr=False)
class Store:
    """Makes the task's input the state called `name`, once the run has succeeded."""

    name: str


@dataclass(eq=False, repr=False)
class Append:
    """Adds the task's C-contiguous input to a scan buffer, which grows outside the arena."""


@dataclass(eq=False, repr=False)
class Collect:
    """Empties a scan buffer into an ObjectSlot, as one array. Its input gives an item's shape."""

    scan_buffer: Append


@dataclass(eq=False, repr=False)
class ActivateStreams:
    """Waits for the active streams, and shares the tasks that follow among `count` of them.

    Those tasks hold no jump or call, and are listed in an order that one thread could run.
    """

    count: int


@dataclass(eq=False, repr=False)
class SwitchStream:
    """The tasks that follow belong to this stream."""

    stream: int


@dataclass(eq=False, repr=False)
class Send:
    """Tells the other streams that this one has come so far."""

    event: int


@dataclass(eq=False, repr=False)
class Receive:
    """Waits until another stream has sent the event."""

    event: int


@dataclass(eq=False, repr=False)
class Mark:
    """Reads the clock: before a task, or after it with that task as `subject`."""

    subject: Task | None = None


Control = Label | Jump | Switch | ActivateStreams | SwitchStream | Send | Receive | Mark
Action = NativeCall | PythonCall | Deferred | Call | Assign | Store | Append | Collect | Control


class Provenance(NamedTuple):
    """Why a task exists, as `explain` tells it."""

    #: The name of the registered kernel that made the task, and its Place.
    kernel: str
    place: Place | None
    #: The op that the task computes, and the model's names for the nodes that it stands for.
    op: str
    nodes: tuple[str, ...]
    reason: str
    #: The file and line where the kernel was registered.
    source: str = ""


@dataclass(eq=False, repr=False, slots=True)
class Task:
    """One step. A native task whose outputs are all empty is skipped."""

    action: Action
    inputs: tuple[Operand, ...]
    outputs: tuple[Operand, ...]
    provenance: Provenance
    #: The inputs whose memory output 0 may take over, if nothing reads them later.
    in_place: tuple[int, ...] = ()
    #: Multiply-accumulates, where the task is bound by arithmetic.
    macs: Dim = 0
    #: Whether input 0 is a table, of which it reads no more than it writes to output 0.
    looks_up: bool = False


def describe(task: Task) -> str:
    """A task as the model's author knows it."""
    op, nodes = printable(task.provenance.op), [name for name in task.provenance.nodes if name]
    if not nodes:
        return op
    return f"{'node' if len(nodes) == 1 else 'nodes'} {', '.join(map(repr, nodes))} ({op})"


@dataclass(eq=False, repr=False)
class Binding:
    """Where a symbol gets its value: the size of an input's axis, or one of its elements.

    An integer or boolean element is read as its value, and any other as its bits. With `padding`,
    the symbol is the number of tokens in the input's spans.
    """

    symbol: Symbol
    input: int
    axis: int | None = None
    element: int | None = None
    padding: Padding | None = None


@dataclass(eq=False, repr=False)
class Program:
    """Serves a call whose arguments match `inputs` and for which every guard holds.

    A Tensor input is C-contiguous, and matches an array of its dtype and shape, with the symbols
    read through `bindings`. An ObjectSlot input matches anything but a numeric array. Each Tensor
    output is C-contiguous and has a buffer of its own.
    """

    inputs: tuple[Tensor | ObjectSlot, ...]
    bindings: tuple[Binding, ...]
    #: In the order in which they were made: a later one may divide by what an earlier one checks.
    guards: tuple[Guard, ...]
    tasks: list[Task]
    #: Empty where every path ends in a deferred task.
    outputs: tuple[Tensor | ObjectSlot, ...]
    #: The arena's buffers, each after those that it lies on.
    arena: list[Buffer]
