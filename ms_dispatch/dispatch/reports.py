"""The text of `explain`, and of a miss."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ms_dispatch.dispatch.places import Place
from ms_dispatch.dispatch.ranking import Verdict
from ms_dispatch.dispatch.traits import describe
from ms_dispatch.errors import DispatchError

if TYPE_CHECKING:
    from ms_dispatch.dispatch.entries import OpEntry

_NEAREST_KERNELS = 6


class Explanation(str):
    """Text that a prompt or a notebook shows as it would be printed."""

    def __repr__(self) -> str:
        return str(self)


def spell_scope(places: Sequence[Place]) -> str:
    return ", ".join(p.target if p == Place(p.target) else str(p) for p in places)


def spell_call(op: OpEntry, arguments: Sequence[Any], attributes: Mapping[str, Any]) -> str:
    parts = [_spell_value(argument) for argument in arguments]
    parts += [f"{name}={_spell_value(value)}" for name, value in attributes.items()]
    return f"{op.key}({', '.join(parts)})"


def explanation(call: str, places: Sequence[Place], verdicts: Sequence[Verdict]) -> Explanation:
    lines = [f"{call} in the scope {spell_scope(places)}"]
    if not any(verdict.accepted for verdict in verdicts):
        lines.append("  no kernel fits")
    return Explanation("\n".join(lines + table(verdicts)))


def miss(call: str, places: Sequence[Place], verdicts: Sequence[Verdict]) -> DispatchError:
    lines = [f"no kernel for {call} in the scope {spell_scope(places)}"]
    if verdicts:
        lines += ["The nearest kernels:", *table(verdicts[:_NEAREST_KERNELS])]
    if len(verdicts) > _NEAREST_KERNELS:
        lines.append(f"  and {len(verdicts) - _NEAREST_KERNELS} more, which explain() lists")
    return DispatchError("\n".join(lines))


def table(verdicts: Sequence[Verdict]) -> list[str]:
    rows = []
    for index, (kernel, accepted, reason) in enumerate(verdicts):
        outcome = "rejected" if not accepted else "shadowed" if index else "chosen"
        name = (
            kernel.name if kernel.version is None else f"{kernel.name} (version {kernel.version})"
        )
        priority = "" if kernel is kernel.op.reference else f"priority {kernel.priority}"
        rows.append((outcome, name, str(kernel.place), priority, reason, f"[{kernel.source}]"))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    widths[-2:] = 0, 0
    return ["  " + "  ".join(map(str.ljust, row, widths)) for row in rows]


def _spell_value(value: Any) -> str:
    if traits := describe(value):
        return f"{traits} {tuple(getattr(value, 'shape', ()))}"
    is_short = value is None or isinstance(value, bool | int | float | str)
    return repr(value)[:40] if is_short else type(value).__name__
