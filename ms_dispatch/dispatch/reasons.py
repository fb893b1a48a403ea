"""Says why one kernel that fits a call comes before or after another."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ms_dispatch.dispatch.places import ANY

if TYPE_CHECKING:
    from ms_dispatch.dispatch.entries import KernelEntry
    from ms_dispatch.dispatch.ranking import Match

#: The rules of the order of choice, as positions in `Match.order`.
_SCOPE, _PRIORITY, _SPECIFICITY = range(3)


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
    other, rule = rival.kernel, _deciding_rule(best, rival)
    if rule == _SCOPE:
        return f"it fits, and the scope puts its place before that of {_called(other)}"
    if rule == _PRIORITY:
        return f"it fits, and has a higher priority than {_called(other)}"
    if rule == _SPECIFICITY:
        return f"it fits, and its place is more specific than that of {_called(other)}"
    return f"it fits, and is newer than {_called(other)}"


def why_behind(match: Match, best: Match) -> str:
    """Why a kernel that fits lost to `best`."""
    kernel, winner, rule = match.kernel, best.kernel, _deciding_rule(best, match)
    if rule == _SCOPE:
        return f"the scope puts its place after that of {_called(winner)}"
    if kernel.level and _stem(kernel) == _stem(winner):
        if kernel.level == winner.level:
            return "the chosen kernel again, registered for other layouts"
        return "the chosen kernel again, compiled for an older instruction set"
    if rule == _PRIORITY:
        return f"lower priority than {_called(winner)}"
    if rule == _SPECIFICITY:
        return f"its place is less specific than that of {_called(winner)}"
    return f"older than {_called(winner)}"


def _deciding_rule(a: Match, b: Match) -> int:
    return next(rule for rule, (x, y) in enumerate(zip(a.order, b.order, strict=True)) if x != y)


def _called(kernel: KernelEntry) -> str:
    if kernel is kernel.op.reference:
        return "the reference"
    return f"the built-in {kernel.name}" if kernel.builtin else kernel.name


def _stem(kernel: KernelEntry) -> str:
    return kernel.name.removesuffix(f"[{kernel.level}]")
