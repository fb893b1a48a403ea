"""The text of `explain`, and of a miss."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ms_dispatch.dispatch.places import Place
from ms_dispatch.dispatch.ranking import Verdict
from ms_dispatch.dispatch.signatures import Arguments, Keywords
from ms_dispatch.dispatch.traits import describe
from ms_dispatch.errors import DispatchError
from ms_dispatch.text import printable

if TYPE_CHECKING:
    from ms_dispatch.dispatch.entries import KernelEntry, OpEntry

_NEAREST_KERNELS = 6

#: Outcome, name, place, priority, reason and source.
Row = tuple[str, ...]


class Explanation(str):
    """Text that a prompt or a notebook shows as it would be printed."""

    def __repr__(self) -> str:
        return str(self)


def spell_scope(places: Sequence[Place]) -> str:
    return ", ".join(p.target if p == Place(p.target) else str(p) for p in places)


def spell_call(op: OpEntry, arguments: Arguments, attributes: Keywords) -> str:
    parts = [_spell_value(argument) for argument in arguments]
    parts += [f"{name}={_spell_value(value)}" for name, value in attributes.items()]
    return f"{op.key}({', '.join(parts)})"


def explanation(call: str, places: Sequence[Place], verdicts: Sequence[Verdict]) -> Explanation:
    outcome = f"runs {verdicts[0].kernel.name}" if verdicts[0].accepted else "has no kernel"
    lines = [f"{call} {outcome} in the scope {spell_scope(places)}", *_table(_rows(verdicts))]
    return Explanation("\n".join(map(printable, lines)))


def miss(call: str, places: Sequence[Place], verdicts: Sequence[Verdict]) -> DispatchError:
    rows = _rows(verdicts)
    lines = [f"no kernel for {call} in the scope {spell_scope(places)}"]
    if rows:
        lines += ["The nearest kernels:", *_table(rows[:_NEAREST_KERNELS])]
    if len(rows) > _NEAREST_KERNELS:
        lines.append(f"  and {len(rows) - _NEAREST_KERNELS} more, which explain() lists")
    return DispatchError("\n".join(map(printable, lines)))


def _rows(verdicts: Sequence[Verdict]) -> list[Row]:
    """A row for each kernel, but one for all the rejected places of a built-in one."""
    groups: dict[object, list[Verdict]] = {}
    for verdict in verdicts:
        is_shared = verdict.kernel.level and not verdict.accepted
        groups.setdefault(verdict.kernel.name if is_shared else verdict.kernel, []).append(verdict)
    rows: list[Row] = []
    for (kernel, accepted, reason, _), *others in groups.values():
        outcome = "rejected" if not accepted else "shadowed" if rows else "chosen"
        version = "" if kernel.version is None else f" (version {kernel.version})"
        priority = "" if kernel is kernel.op.reference else f"priority {kernel.priority}"
        if others:
            reason += f"; nor does it fit at {_spell_places([each.kernel for each in others])}"
        source = f"[{kernel.source}]"
        rows.append((outcome, kernel.name + version, str(kernel.place), priority, reason, source))
    return rows


def _spell_places(kernels: Sequence[KernelEntry]) -> str:
    """Such as "cpu/{float32,float64}/any"."""
    parts = [sorted(set(names)) for names in zip(*(each.place for each in kernels), strict=True)]
    return "/".join(names[0] if len(names) == 1 else f"{{{','.join(names)}}}" for names in parts)


def _table(rows: Sequence[Row]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    widths[-2:] = 0, 0
    return ["  " + "  ".join(map(str.ljust, row, widths)) for row in rows]


def _spell_value(value: Any) -> str:
    if traits := describe(value):
        return f"{traits} {tuple(getattr(value, 'shape', ()))}"
    is_short = value is None or isinstance(value, bool | int | float | str)
    return repr(value)[:40] if is_short else type(value).__name__
