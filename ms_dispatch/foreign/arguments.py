"""Reads the list of a C function's arguments, and holds it against an op and the C types."""

from __future__ import annotations

import enum
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ms_dispatch import system
from ms_dispatch.dispatch import OpEntry
from ms_dispatch.errors import RegistrationError
from ms_dispatch.foreign.functions import CFunction, CType

#: As in csrc/python/c_function.cpp.
MAX_ARGUMENTS = 24
_TERM = re.compile(
    r"(?P<name>[^\W\d]\w*)(\[(?P<result>\d+)\])?(\.(?P<part>size|ndim|shape\[(?P<axis>-?\d+)\]))?"
)
_INT64, _FLOAT64 = np.dtype(np.int64), np.dtype(np.float64)


class Kind(enum.Enum):
    DATA = enum.auto()
    SIZE = enum.auto()
    RANK = enum.auto()
    DIM = enum.auto()
    NUMBER = enum.auto()
    USER_DATA = enum.auto()


class Argument(NamedTuple):
    """What one parameter of the C function is given."""

    text: str
    kind: Kind
    #: The op's parameter, or "out".
    name: str
    #: Which result it is about, if any.
    result: int | None = None
    axis: int = 0
    #: The C type of a number, or that of the elements of data where the function declares it.
    dtype: np.dtype[np.generic] | None = None


def parse(listing: str) -> list[Argument]:
    """The arguments as far as their spelling tells, which takes any name for an array's."""
    if not isinstance(listing, str):
        raise RegistrationError(
            f'the arguments are a string like "x, out, x.size", not {listing!r}'
        )
    arguments = []
    for text in map(str.strip, listing.split(",")):
        term = _TERM.fullmatch(text)
        if term is None or (term["result"] and term["name"] != "out"):
            raise RegistrationError(
                f"cannot read {text!r} in {listing!r}: an argument is a name, out, out[1], "
                "or one of those with .size, .ndim or .shape[0]"
            )
        kind = {None: Kind.DATA, "size": Kind.SIZE, "ndim": Kind.RANK}.get(term["part"], Kind.DIM)
        result = int(term["result"] or 0) if term["name"] == "out" else None
        arguments.append(Argument(text, kind, term["name"], result, int(term["axis"] or 0)))
    if len(arguments) > MAX_ARGUMENTS:
        raise RegistrationError(f"a C function may have {MAX_ARGUMENTS} arguments at most")
    return arguments


def fitted(op: OpEntry, function: CFunction, listed: Sequence[Argument]) -> list[Argument]:
    """The arguments with their kinds and types. Raises ValueError with what does not fit."""
    types = function.parameters
    if types is not None and len(types) != len(listed):
        raise ValueError(f"it declares {len(types)} arguments, but {len(listed)} are listed")
    arguments = [
        _typed(op, _classified(op, function, argument), types[at] if types else None)
        for at, argument in enumerate(listed)
    ]
    named = {argument.name for argument in arguments}
    needed = [name for name in op.parameters.names if name not in op.parameters.defaults]
    if function.user_data is not None:
        needed.append("user_data")
    if missing := [name for name in needed if name not in named]:
        raise ValueError(f"the arguments leave out {', '.join(missing)}")
    written = written_results(arguments)
    if not written or written != list(range(len(written))):
        raise ValueError("the arguments must hold `out`, or else out[0], out[1] and so on")
    if any(each.result is not None and each.result not in written for each in arguments):
        raise ValueError("the arguments hold the size of a result, but not its data")
    if system.PACKS_STACK_ARGUMENTS:
        _require_whole_stack_slots(arguments)
    return arguments


def written_results(arguments: Sequence[Argument]) -> list[int]:
    results = (each.result for each in arguments if each.kind is Kind.DATA)
    return sorted({result for result in results if result is not None})


def _require_whole_stack_slots(arguments: Sequence[Argument]) -> None:
    """Our call gives each argument on the stack a word, where Apple's has narrow ones share one."""
    registers = {"integer": 8, "real": 8}
    follows_narrow = False
    for argument in arguments:
        dtype = None if argument.kind in (Kind.DATA, Kind.USER_DATA) else argument.dtype
        kind = "real" if dtype is not None and dtype.kind == "f" else "integer"
        registers[kind] -= 1
        if registers[kind] < 0:
            is_narrow = dtype is not None and dtype.itemsize < 8
            if is_narrow and follows_narrow:
                raise ValueError(
                    f"{argument.text} would share a word of the stack on Apple silicon: "
                    "declare it as int64_t or double"
                )
            follows_narrow = is_narrow


def _classified(op: OpEntry, function: CFunction, argument: Argument) -> Argument:
    name, parameters = argument.name, op.parameters
    if argument.result is not None:
        return argument
    if argument.text == "user_data" and function.user_data is not None:
        return argument._replace(kind=Kind.USER_DATA)
    if name not in parameters.names:
        raise ValueError(f"the op has no parameter {name}, only {', '.join(parameters.names)}")
    if name not in parameters.keyword_only and (op.builtin or _number_type(op, name) is None):
        return argument
    if argument.kind is not Kind.DATA:
        raise ValueError(f"{name} is an attribute, so there is no {argument.text}")
    if isinstance(parameters.defaults.get(name), str | bytes | list | tuple | np.ndarray):
        raise ValueError(f"the attribute {name} is not a number")
    return argument._replace(kind=Kind.NUMBER)


def _typed(op: OpEntry, argument: Argument, declared: CType | None) -> Argument:
    text, dtype = argument.text, None if declared is None else declared.dtype
    if argument.kind in (Kind.DATA, Kind.USER_DATA):
        if declared is not None and not declared.is_pointer:
            advice = (
                "" if op.builtin else " (an op's number has a default, or `: float` or `: int`)"
            )
            raise ValueError(f"{text} is a pointer, but it declares {declared}{advice}")
        return argument._replace(dtype=dtype)
    own = _number_type(op, argument.name) if argument.kind is Kind.NUMBER else _INT64
    if declared is None:
        if own is None:
            raise ValueError(
                f"nothing says whether {text} is an integer or a double: "
                "give it a default or an annotation in the op, or declare the function's types"
            )
        return argument._replace(dtype=own)
    if argument.kind is not Kind.NUMBER:
        allowed: tuple[str, ...] = ("i8", "u8")
    else:
        is_real = own is not None and own.kind == "f"
        allowed = ("f4", "f8") if is_real else ("f4", "f8", "b", "i", "u")
    if declared.is_pointer or dtype is None or not dtype.str[1:].startswith(allowed):
        raise ValueError(
            f"{text} is {'a number' if own is None else own}, but it declares {declared}"
        )
    return argument._replace(dtype=dtype)


def _number_type(op: OpEntry, name: str) -> np.dtype[np.generic] | None:
    """What the parameter's annotation says, or else its default."""
    annotation = getattr(op.function, "__annotations__", {}).get(name)
    spelling = getattr(annotation, "__name__", str(annotation)).removesuffix(" | None")
    default = op.parameters.defaults.get(name)
    if spelling == "float" or isinstance(default, float | np.floating):
        return _FLOAT64
    return _INT64 if spelling in ("int", "bool") or isinstance(default, int | np.integer) else None


def disagreement(argument: Argument, dtype: np.dtype[np.generic]) -> str | None:
    """Why the function cannot be given data of this dtype, if it cannot."""
    if argument.dtype is None or argument.dtype == dtype or argument.dtype == _stand_in(dtype):
        return None
    return f"{argument.text} holds {dtype}, but the function declares {argument.dtype}"


def _stand_in(dtype: np.dtype[np.generic]) -> np.dtype[np.generic]:
    """How C code takes a type that it has no word for: as its parts, or as its bits."""
    if dtype.kind == "c":
        return np.dtype(f"f{dtype.itemsize // 2}")
    is_spelt = dtype.kind in "iu" or dtype.itemsize > 2
    return dtype if is_spelt else np.dtype(f"u{dtype.itemsize}")
