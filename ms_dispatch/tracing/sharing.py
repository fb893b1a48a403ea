"""Which of the arrays that come out of a branch or a loop may share memory, and with what."""

from __future__ import annotations

from collections.abc import Collection, Container, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from ms_dispatch.graph import same
from ms_dispatch.tracing.memory import Memory
from ms_dispatch.tracing.strides import Strides, common
from ms_dispatch.tracing.tracer import Tracer

Name = TypeVar("Name", bound=Hashable)
#: The array that each path leaves under one name, by the path's number.
ByPath = Mapping[int, Tracer]


@dataclass(frozen=True)
class Sharing(Generic[Name]):
    """What is known of the memory of one such array. *Older* is what was there before the paths."""

    #: An earlier name that has the very same array on every path.
    twin: Name | None
    #: The earlier names, and the older memories, that it shares with on some path.
    peers: frozenset[Name]
    older: frozenset[Memory]
    #: The peers that it shares with only on paths on which both are older arrays.
    cousins: frozenset[Name]
    #: The serial numbers of the older arrays that it may be. None if it may be a view of one.
    candidates: frozenset[int] | None
    older_arrays: Mapping[int, Tracer] = field(compare=False)
    #: None where no path has the array.
    strides: Strides | None
    has_repeats: bool
    #: For the rows of a list, the name of the array that is its last item on every path.
    last_row: Name | None


def sharing_of(
    arrays: Mapping[Name, ByPath], certain: Container[Name], born: int
) -> dict[Name, Sharing[Name]]:
    """The paths began at the tick `born`. A `certain` name has its array under no flag."""
    found: dict[Name, Sharing[Name]] = {}
    for name, own in arrays.items():
        twins = (other for other in found if other in certain and _are_same(own, arrays[other]))
        shared = {other: _overlapping(own, arrays[other]) for other in found}
        peers = frozenset(other for other in shared if shared[other])
        cousins = (
            other
            for other in peers
            if all(x.serial < born and x.identity is None for x in shared[other])
        )
        memories = (memory for x in own.values() for memory in x.memory.family)
        candidates = _candidates(own.values(), born)
        found[name] = Sharing(
            twin=next(twins, None),
            peers=peers,
            older=frozenset(memory for memory in memories if memory.slot.born < born),
            cousins=frozenset(cousins),
            candidates=None if candidates is None else frozenset(candidates),
            older_arrays=candidates or {},
            strides=common([(x.strides, x.dims) for x in own.values()]) if own else None,
            has_repeats=any(x.has_repeats for x in own.values()),
            last_row=next((other for other in arrays if _ends_in(own, arrays[other])), None),
        )
    return found


def _are_same(own: ByPath, theirs: ByPath) -> bool:
    return own.keys() == theirs.keys() and all(own[at] is theirs[at] for at in own)


def _overlapping(own: ByPath, theirs: ByPath) -> list[Tracer]:
    """The arrays of both, on the paths on which they may share memory."""
    pairs = ((own[at], theirs[at]) for at in own if at in theirs)
    return [x for a, b in pairs if a.memory in b.memory.family for x in (a, b)]


def _candidates(arrays: Collection[Tracer], born: int) -> dict[int, Tracer] | None:
    older = {}
    for array in arrays:
        is_merged = array.identity is not None
        if is_merged and array.candidates is None:
            return None
        for each in (array.candidates or {}).values() if is_merged else [array]:
            if each.serial < born:
                older[each.serial] = each
            elif any(memory.slot.born < born for memory in each.memory.family):
                return None
    return older


def _ends_in(rows: ByPath, last: ByPath) -> bool:
    """Whether each path's rows, unless there are none, end in that path's array."""
    filled = [at for at, x in rows.items() if not (x.ndim and same(x.dims[0], 0))]
    return bool(filled) and all(at in last and rows[at].last_row is last[at] for at in filled)
