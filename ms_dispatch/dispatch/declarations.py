"""Validates what `Op.register` is told."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Container, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from ms_dispatch.dispatch import providers
from ms_dispatch.dispatch.places import ANY, Place, as_place
from ms_dispatch.dispatch.signatures import Function
from ms_dispatch.errors import RegistrationError

if TYPE_CHECKING:
    from ms_dispatch.dispatch.entries import OpEntry

PlacesOf = Mapping[Any, Place | str] | Sequence[Place | str] | Place | None


class Declarations(NamedTuple):
    """What was said of a kernel when it was registered."""

    place: Place
    name: str | None = None
    priority: int = 0
    inputs: Mapping[int | str, Place] = {}
    outputs: Mapping[int, Place] = {}
    opsets: tuple[int, int | None] | None = None
    version: Any = None
    when: Function | None = None
    #: Ranks built-in kernels of one priority for a call, the lowest first.
    cost: Callable[..., float] | None = None
    #: The inputs that must be constants, which in an eager call means packed.
    weights: tuple[int, ...] = ()
    #: Whether its `when` and cost look at no input but those.
    reads_only_weights: bool = False
    #: Whether it is compiled code behind the C ABI.
    native: bool = False
    #: Whether it came with ms_dispatch.
    builtin: bool = False
    #: The ISA level, and any extension of it, that a built-in native kernel was compiled for.
    level: str = ""
    #: Whether the planner must pass it over.
    eager_only: bool = False

    def place_of(self, slot: int | str, operands: Container[int | str]) -> Place:
        """What is asked of one argument. A precision says nothing about the op's `operands`."""
        if slot in self.inputs:
            return self.inputs[slot]
        return self.place._replace(precision=ANY) if slot in operands else self.place


def check_scalars(name: object, priority: object, version: object) -> None:
    if name is not None and not (isinstance(name, str) and name):
        raise RegistrationError(f"name= must be a string, not {name!r}")
    if not _is_integer(priority):
        raise RegistrationError(f"priority= must be an integer, not {priority!r}")
    if version is not None and not isinstance(version, str | int | float | tuple):
        raise RegistrationError(f"version= must be a string, a number or a tuple, not {version!r}")


def check_predicate(when: object) -> None:
    if when is not None and not callable(when):
        raise RegistrationError(f"when= must be a function of the arguments, not {when!r}")


def checked_opsets(opsets: object) -> tuple[int, int | None] | None:
    """The first and last version; a last of None leaves the range open."""
    if opsets is None:
        return None
    if isinstance(opsets, tuple | list) and len(opsets) == 2:
        first, last = opsets
        first = 1 if first is None else first
        is_range = _is_integer(first) and (last is None or (_is_integer(last) and first <= last))
        if is_range and first >= 0:
            return int(first), None if last is None else int(last)
    raise RegistrationError(f"opsets= must be (first, last) with first <= last, not {opsets!r}")


def checked_inputs(op: OpEntry, inputs: PlacesOf) -> dict[int | str, Place]:
    """By position, but for keyword-only parameters, which keep their names."""
    result: dict[int | str, Place] = {}
    for key, place in _items("inputs", inputs):
        slot = _input_slot(op, key)
        if slot in result:
            raise RegistrationError(f"inputs= declares input {key!r} of {op.key} twice")
        result[slot] = place
    return result


def checked_outputs(op: OpEntry, outputs: PlacesOf) -> dict[int, Place]:
    """By position. A user's op has no names for its results, so names count in their order."""
    result: dict[int, Place] = {}
    for index, (key, place) in enumerate(_items("outputs", outputs)):
        if isinstance(key, str):
            names = _schema_names(op, "outputs")
            if names and key.lower() not in (*names, "out"):
                raise RegistrationError(f"{op.key} has no output {key!r}, only {', '.join(names)}")
            key = names.index(key.lower()) if key.lower() in names else index
        if not _is_integer(key) or key < 0:
            raise RegistrationError(f"outputs= is keyed by position or name, not by {key!r}")
        result[int(key)] = place
    return result


def _items(what: str, declared: PlacesOf) -> list[tuple[Any, Place]]:
    if declared is None:
        return []
    if isinstance(declared, Place):
        return [(0, declared)]
    if isinstance(declared, Mapping):
        return [(key, as_place(place)) for key, place in declared.items()]
    if isinstance(declared, list | tuple):
        return list(enumerate(map(as_place, declared)))
    raise RegistrationError(f"{what}= maps names or positions to Places; it is not {declared!r}")


def _input_slot(op: OpEntry, key: Any) -> int | str:
    parameters = op.parameters
    if _is_integer(key):
        if 0 <= key < len(parameters.positional) or (key >= 0 and parameters.takes_any_count):
            return int(key)
    elif key in parameters.positional:
        return parameters.positional.index(key)
    elif isinstance(key, str) and op.builtin:
        names = _schema_names(op, "inputs")
        if key.lower() in names:
            return names.index(key.lower())
    elif key in parameters.keyword_only or (isinstance(key, str) and parameters.takes_any_keyword):
        return str(key)
    known = ", ".join(parameters.positional) or "given by position"
    raise RegistrationError(f"{op.key} has no input {key!r}; its inputs are {known}")


def _schema_names(op: OpEntry, which: str) -> list[str]:
    """What the standard calls a built-in op's inputs or outputs, in lower case."""
    if not op.builtin:
        return []
    names = providers.installed.operand_names(op.key, which)
    return [name.lower() for name in names]


def _is_integer(value: object) -> bool:
    return type(value) is int or (isinstance(value, numbers.Integral) and type(value) is not bool)
