"""What a model declares of its values, and what the planner notes on its nodes."""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, final

import numpy as np

if TYPE_CHECKING:
    from ms_dispatch.dispatch import KernelEntry, Place


@final
@dataclass(frozen=True, slots=True)
class Declaration:
    """What a model says about an input or an output. Any part may be missing, or false."""

    #: As onnxruntime prints it: "tensor(float)", "seq(tensor(int64))".
    type_name: str = ""
    #: None for anything but a tensor; `object` for strings.
    dtype: np.dtype[Any] | None = None
    #: A dim is a size, a name that it shares with equal dims, or None.
    shape: tuple[int | str | None, ...] | None = None

    def admits(self, shape: Sequence[int]) -> bool:
        if self.shape is None:
            return True
        sizes = zip(self.shape, shape, strict=False)
        differs = any(isinstance(dim, int) and dim != size for dim, size in sizes)
        return len(self.shape) == len(shape) and not differs


def may_be_cache(shape: Sequence[int | str | None] | None) -> bool:
    """Whether a declared shape fits a decoder's [batch, heads, open positions, width]."""
    return shape is not None and len(shape) == 4 and not isinstance(shape[2], int)


class Lowerable(Protocol):
    """A kernel that emits tasks for its node. Any other is a function, which a task calls."""

    @property
    def lower(self) -> Callable[..., object]:
        """A function of the lowering's context, the node's operands and its attributes."""


@final
class Choice(NamedTuple):
    """The kernel that will run a node, and why."""

    implementation: Callable[..., object] | Lowerable
    name: str
    place: Place
    reason: str
    source: str = ""
    #: Whether the kernel is one of our native ones, which a rewrite may replace.
    fusable: bool = False
    #: The registered Kernel, unless a session or a graph builder supplied the implementation.
    kernel: KernelEntry | None = None
    #: Whether a user supplied it. Such a node is never folded, expanded or fused.
    overrides: bool = False
    #: Whether a pin chose it. A rewrite then leaves the node in a form that runs the same kernel.
    is_pinned: bool = False
    #: How NumPy computes a node that stands for a cluster, and so has no op to tell.
    reference: Callable[..., Any] | None = None


class NodeOrigin(enum.Enum):
    """Where a node comes from."""

    #: As the model wrote it, with the meaning of its opset.
    MODEL = enum.auto()
    #: One of the model's nodes, restated in its op's newest version.
    UPGRADED = enum.auto()
    #: Made by the planner, in its op's newest version.
    SYNTHETIC = enum.auto()
    #: An eager call, which comes with its kernel.
    CALLED = enum.auto()
