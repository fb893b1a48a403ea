"""The registry of the embedded targets' kernels.

They cannot run in this process, so they are kept apart from the ops' own, which eager calls,
`check` and `tune` would try.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ms_dispatch.codegen.registry import ANY, precision_of
from ms_dispatch.codegen.targets import PORTABLE
from ms_dispatch.dispatch import Place, Registry
from ms_dispatch.graph import Choice, Node

target_kernels = Registry("target kernels", ("target", "precision", "op"))


@dataclass(frozen=True, slots=True)
class TargetKernel:
    """A lowering to tasks that the portable coder prints. Its `level` is its target."""

    lower: Callable[..., Any]
    level: str
    when: Callable[..., bool] | None

    def __call__(self) -> None:
        raise NotImplementedError("an embedded kernel is printed, and never run")


def embedded_choice(target: str, node: Node) -> Choice | None:
    """The target's own kernel for a typed node, and else the portable one."""
    importlib.import_module("ms_dispatch.codegen.lowerings")
    specs = [value and value.spec for value in node.inputs]
    for place in (Place(t, p) for t in (target, PORTABLE) for p in (precision_of(node), ANY)):
        for kernel in target_kernels.lookup(place.target, place.precision, node.op):
            if kernel.when is None or kernel.when(*specs, **node.attributes):
                name = f"{kernel.lower.__name__.removeprefix('lower_')}[{kernel.level}]"
                return Choice(kernel, name, place, "the target's kernel", fusable=True)
    return None
