"""The order among the kernels that fit a call. Eager calls, `explain` and the planner follow it."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from ms_dispatch.dispatch.matching import (
    Match,
    allows,
    arrays_of,
    as_seen_by,
    distance,
    match_kernels,
)
from ms_dispatch.dispatch.places import (
    Place,
)
from ms_dispatch.dispatch.reasons import why_ahead, why_behind
from ms_dispatch.dispatch.signatures import Arguments, Keywords, Slot
from ms_dispatch.dispatch.traits import (
    Traits,
)

if TYPE_CHECKING:
    from ms_dispatch.dispatch.entries import KernelEntry, OpEntry
    from ms_dispatch.dispatch.pins import PinEntry


class Verdict(NamedTuple):
    """Whether a kernel can serve a call, and why it came where it did."""

    kernel: KernelEntry
    accepted: bool
    reason: str
    #: The pin that made it win, if one did.
    pin: PinEntry | None = None


def cost_groups(matches: Iterable[Match]) -> Iterator[list[Match]]:
    """Matches in the order of choice, with those together whose order is up to their costs."""

    def group(match: Match) -> Hashable:
        kernel = match.kernel
        return (match.position, kernel.priority, match.layout_rank) if kernel.cost else kernel

    return (list(members) for _, members in itertools.groupby(matches, group))


def by_cost(
    groups: Iterable[list[Match]], arguments: Arguments, attributes: Keywords
) -> Iterator[Match]:
    """The matches of `cost_groups` in the order of one call. Costs are asked as late as can be."""
    for group in groups:
        # A kernel that is registered at several places has one cost.
        rivals = {match.kernel.name: match.kernel.cost for match in group}
        if len(rivals) == 1:
            yield from group
            continue
        costs = {name: cost(*arguments, **attributes) for name, cost in rivals.items() if cost}
        for match in sorted(group, key=lambda match: costs[match.kernel.name]):
            yield match._replace(cost=costs[match.kernel.name])


def rank_kernels(
    op: OpEntry,
    kernels: Iterable[KernelEntry],
    places: Sequence[Place],
    arguments: Arguments,
    attributes: Keywords,
    *,
    opset: int | None = None,
    planning: bool = False,
    pins: Sequence[PinEntry] | None = None,
) -> list[Verdict]:
    """A verdict on each kernel: those accepted, best first, and then the others, nearest first.

    With `planning` the arguments are Specs. Layouts and targets are then no filter, nor is a
    floating precision that the scope names, as the planner can convert.
    """
    arrays = arrays_of(op, arguments, attributes, planning)
    matches = match_kernels(op, kernels, places, arrays, opset)
    accepted, refused = [], [match for match in matches if match.objections]
    fitting = (match for match in matches if not match.objections)
    for match in by_cost(cost_groups(fitting), arguments, attributes):
        seen = arguments if planning else as_seen_by(match.kernel, arguments)
        if allows(match.kernel, seen, attributes):
            accepted.append(match)
        else:
            refused.append(match._replace(objections=("its when= predicate is false",)))
    refused.sort(key=lambda match: distance(match, arrays))
    in_play = pins_in_play(op.pins if pins is None else pins, [m.kernel for m in accepted], arrays)
    verdicts = _justify(accepted, [pin for pin in in_play if pin.fits(*arguments, **attributes)])
    return verdicts + [Verdict(m.kernel, False, "; ".join(m.objections)) for m in refused]


def pins_in_play(
    pins: Iterable[PinEntry], fitting: Sequence[KernelEntry], arrays: Mapping[Slot, Traits]
) -> dict[PinEntry, KernelEntry]:
    """The pins that may decide calls of this kind, each with the fitting kernel that it names."""
    named = ((pin, next(filter(pin.names, fitting), None)) for pin in pins if pin.is_for(arrays))
    return {pin: kernel for pin, kernel in named if kernel is not None}


def first_choice(
    matches: Iterable[Match],
    pins: Sequence[PinEntry],
    specs: Arguments,
    attributes: Keywords,
) -> Verdict | None:
    """The planner's short cut to the first of `rank_kernels`, which asks few predicates.

    The `pins` are those that fit the call.
    """
    fitting = [match for match in matches if not match.objections]
    only_ours = all(match.kernel.builtin for match in fitting)
    accepted: list[Match] = []
    for match in by_cost(cost_groups(fitting), specs, attributes):
        if allows(match.kernel, specs, attributes):
            accepted.append(match)
            best = accepted[0].kernel
            # The reason names a rival, unless that is one of ours too.
            if not pins and ((only_ours and best.level) or match.kernel.name != best.name):
                break
    return next(iter(_justify(accepted, pins)), None)


def _justify(accepted: list[Match], pins: Sequence[PinEntry]) -> list[Verdict]:
    kernels = [match.kernel for match in accepted]
    for pin in pins:
        if pinned := next(filter(pin.names, kernels), None):
            others = [Verdict(k, True, "another is pinned") for k in kernels if k is not pinned]
            return [Verdict(pinned, True, pin.reason, pin), *others]
    if not accepted:
        return []
    best, *rest = accepted
    losers = [Verdict(match.kernel, True, why_behind(match, best)) for match in rest]
    # One kernel is often registered at several places, and says little as its own rival.
    rival = next((match for match in rest if match.kernel.name != best.kernel.name), None)
    return [Verdict(best.kernel, True, why_ahead(best, rival or next(iter(rest), None))), *losers]
