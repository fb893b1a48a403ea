"""Python values as C text."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from ms_dispatch.graph import Array
from ms_dispatch.graph.formulas_c import c_type, spell_literal

#: A struct's initial values: numbers, C text, sequences for arrays and mappings for structs.
Fields: TypeAlias = Mapping[str, object]

WIDTH = 100
#: Without these three, no text can end a comment, splice a line or form a trigraph.
_UNSAFE_IN_COMMENTS = re.compile(r"[^ -~]|[*?\\]")
_UNSAFE_IN_STRINGS = re.compile(r'[^ -~]|["?\\]')


def has_c_type(dtype: np.dtype[np.generic]) -> bool:
    return dtype.kind in "biuf" and dtype.type.__module__ == "numpy" and dtype.itemsize <= 8


def literal(value: np.generic | Array) -> str:
    """A NumPy scalar as an exact C constant. A float gets the fewest digits that do."""
    (text,) = literals(np.asarray(value))
    return text


def operand(value: Array) -> str:
    """A literal that may follow any operator, even a minus."""
    text = literal(value)
    return f"({text})" if text.startswith("-") else text


def literals(array: Array) -> list[str]:
    flat = array.ravel()
    if flat.dtype.kind in "iu" and flat.itemsize < 4:
        return list(map(str, flat.tolist()))
    if flat.dtype not in (np.float32, np.float64):
        return list(map(spell_literal, flat))
    suffix = "f" if flat.dtype == np.float32 else ""
    with np.printoptions(legacy=False):
        texts = [f"{x!s}{suffix}" for x in flat]
    for at in np.flatnonzero(~np.isfinite(flat)):
        texts[at] = spell_literal(flat[at])
    return texts


def wrapped(items: Iterable[str], indent: int = 4) -> list[str]:
    """Items with commas, in as few lines as fit."""
    lines, line = [], " " * (indent - 1)
    for item in items:
        if len(line) + len(item) + 2 > WIDTH - 4 and line.strip():
            lines.append(line)
            line = " " * (indent - 1)
        line += f" {item},"
    return [*lines, line]


def array_definition(name: str, array: Array, alignment: int = 1) -> list[str]:
    """C has no empty arrays, so one without elements gets a zero."""
    items = literals(array) if array.size else ["0"]
    qualifier = f" __attribute__((aligned({alignment})))" if alignment > array.itemsize else ""
    head = f"static const {c_type(array.dtype)} {name}[{max(1, array.size)}]{qualifier} = {{"
    lines = wrapped(items)
    if len(lines) == 1 and len(head) + len(lines[0]) < WIDTH:
        return [f"{head}{lines[0].strip(' ,')}}};"]
    return [head, *lines, "};"]


def initializer(fields: Fields) -> list[str]:
    """The lines within the braces of a struct. A mapping among the values is a struct too."""
    plain = {name: x for name, x in fields.items() if not isinstance(x, Mapping)}
    lines = wrapped(f".{name} = {_initial_value(x)}" for name, x in plain.items())
    lines = [line for line in lines if line.strip()]
    for name, value in fields.items():
        if isinstance(value, Mapping):
            inner = initializer(value)
            if len(inner) == 1:
                lines.append(f"    .{name} = {{{inner[0].strip(' ,')}}},")
            else:
                lines += [f"    .{name} = {{", *indented(inner, 4), "    },"]
    return lines


def _initial_value(value: object) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, Iterable) and np.shape(np.asarray(value)):
        return f"{{{', '.join(map(_initial_value, value))}}}"
    number = np.asarray(value)[()]
    if number.dtype.kind != "f":
        return str(int(number))
    return literal(np.float32(number) if np.float32(number) == number else number)


def harmless(text: str) -> str:
    """Text for a comment. What could escape from one is replaced by its code point."""
    return _UNSAFE_IN_COMMENTS.sub(lambda found: f"<{ord(found[0]):02X}>", text)


def string(text: str) -> str:
    """A C string of the text's UTF-8. Octal escapes, unlike hexadecimal ones, end by themselves."""
    return f'"{_UNSAFE_IN_STRINGS.sub(_octal, text)}"'


def _octal(found: re.Match[str]) -> str:
    return "".join(f"\\{byte:03o}" for byte in found[0].encode("utf-8", "surrogateescape"))


def comment(text: str) -> list[str]:
    safe = harmless(text)
    lines = textwrap.wrap(safe, WIDTH - 10, break_long_words=False, break_on_hyphens=False) or [""]
    lines = [f"/* {lines[0]}", *(f" * {line}" for line in lines[1:])]
    return [*lines[:-1], f"{lines[-1]} */"]


def indented(lines: Sequence[str], by: int = 2) -> list[str]:
    return [" " * by + line if line else line for line in lines]


def call(function: str, arguments: Sequence[str]) -> list[str]:
    line = f"{function}({', '.join(arguments)});"
    if len(line) <= WIDTH - 4:
        return [line]
    *lines, last = wrapped(arguments)
    return [f"{function}(", *lines, f"{last[:-1]});"]
