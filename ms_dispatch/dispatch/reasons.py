"""Says why one kernel that fits a call comes before or after another."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ms_dispatch.dispatch.matching import Match
from ms_dispatch.dispatch.places import ANY

if TYPE_CHECKING:
    from ms_dispatch.dispatch.entries import KernelEntry

#: How a kernel wins, and loses, by each rule of the order of choice, as in `Match.order`.
_AHEAD = (
    "the scope puts its place before that of",
    "has a higher priority than",
    "needs fewer inputs converted than",
    "reads more inputs as they are kept than",
    "its place is more specific than that of",
    "is newer than",
)
_BEHIND = (
    "the scope puts its place after that of",
    "lower priority than",
    "needs more inputs converted than",
    "reads fewer inputs as they are kept than",
    "its place is less specific than that of",
    "older than",
)


def why_ahead(best: Match, rival: Match | None) -> str:
    """Why `best` won, where `rival` is the next kernel of another name that fits."""
    kernel = best.kernel
    if kernel.level and (rival is None or rival.kernel.builtin):
        precision = "" if kernel.place.precision == ANY else f" for {kernel.place.precision}"
        return f"the best built-in kernel{precision}, compiled for {kernel.level}"
    if kernel.declared.eager_only:
        return "built in: it runs the native kernels of the ops that this one is made of"
    if rival is None:
        return "the only kernel that fits"
    return f"it fits, and {_AHEAD[_deciding_rule(best, rival)]} {_called(rival.kernel)}"


def why_behind(match: Match, best: Match) -> str:
    """Why a kernel that fits lost to `best`."""
    kernel, winner = match.kernel, best.kernel
    if match.cost and best.cost and match.cost > best.cost and kernel.priority == winner.priority:
        return f"estimated to cost {match.cost / best.cost:.2g} times as much as {winner.name}"
    if kernel.level and _stem(kernel) == _stem(winner):
        if kernel.level == winner.level:
            return "the chosen kernel again, registered at another place"
        return "the chosen kernel again, compiled for an older instruction set"
    return f"{_BEHIND[_deciding_rule(best, match)]} {_called(winner)}"


def _deciding_rule(a: Match, b: Match) -> int:
    return next(rule for rule, (x, y) in enumerate(zip(a.order, b.order, strict=True)) if x != y)


def _called(kernel: KernelEntry) -> str:
    if kernel is kernel.op.reference:
        return "the reference"
    return f"the built-in {kernel.name}" if kernel.builtin else kernel.name


def _stem(kernel: KernelEntry) -> str:
    return kernel.name.removesuffix(f"[{kernel.level}]")
