"""Picks a kernel under a lowered `matmul_precision`, and says what became of that."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from ms_dispatch import native, operators
from ms_dispatch.dispatch import KernelEntry, Verdict, matching, ranking
from ms_dispatch.graph import Node
from ms_dispatch.lowering.bfloat import Split, allowing
from ms_dispatch.opdef.kernels import NativeKernel

if TYPE_CHECKING:
    from ms_dispatch.dispatch.pins import PinEntry


def first_choice(
    asked: str, node: Node, matches: list[matching.Match], pins: Sequence[PinEntry]
) -> Verdict | None:
    """As `ranking.first_choice`. Tuning times only float32, so its pins hold no bfloat16 back."""
    by_hand = [pin for pin in pins if pin.is_by_hand]
    with allowing(asked):
        verdict = ranking.first_choice(matches, by_hand, node.input_specs, node.attributes)
        if verdict and len(by_hand) < len(pins) and not _split_of(verdict.kernel):
            verdict = ranking.first_choice(matches, pins, node.input_specs, node.attributes)
        return verdict and _explained(verdict, node, matches, asked)


def _split_of(kernel: KernelEntry) -> Split | None:
    return kernel.function.split if isinstance(kernel.function, NativeKernel) else None


def _explained(verdict: Verdict, node: Node, matches: list[matching.Match], asked: str) -> Verdict:
    """The verdict, whose reason says how a float32 product is multiplied, and why."""
    definition, kernel = operators.load(node.op), verdict.kernel
    if split := _split_of(kernel):
        how = "one product" if split.pieces == 1 else "three products"
        note = f"{how} in bfloat16, as matmul_precision is {asked}"
    elif definition and definition.has_splits and kernel.place.precision == "float32":
        note = (
            f"float32 although matmul_precision is {asked}, as {_why_not(verdict, node, matches)}"
        )
    else:
        return verdict
    return verdict._replace(reason=f"{verdict.reason}; {note}")


def _why_not(verdict: Verdict, node: Node, matches: list[matching.Match]) -> str:
    if "amx" not in native.cpu_features():
        return "AMX is not available here"
    if (verdict.pin and verdict.pin.is_by_hand) or not verdict.kernel.builtin:
        return "this kernel comes first"
    rivals = [each for each in matches if (split := _split_of(each.kernel)) and split.is_allowed]
    fitting = [each.kernel for each in rivals if not each.objections]
    if not fitting:
        return rivals[0].objections[0] if rivals else "its kernels for bfloat16 were removed"
    arguments = node.input_specs
    costs = [
        kernel.cost(*arguments, **node.attributes)
        for kernel in (verdict.kernel, *fitting)
        if kernel.cost
    ]
    if min(costs) < costs[0] and not native.is_permitted("amx"):
        return "the system refuses this process the tiles of AMX"
    return "bfloat16 would be no faster for these shapes"
