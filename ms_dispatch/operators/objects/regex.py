"""Ops on regular expressions. RE2 defines their syntax, and matches in linear time."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

import numpy as np

from ms_dispatch.errors import InputError, ShapeError
from ms_dispatch.opdef.definition import Array
from ms_dispatch.opdef.prepared import prepared
from ms_dispatch.operators.objects.text import padded_rows, strings_of

_START_OF_TEXT, _END_OF_TEXT = "\x02", "\x03"


class _Match(Protocol):
    def span(self) -> tuple[int, int]: ...


class _Pattern(Protocol):
    """It is given UTF-8, since a search in a str would encode all of it each time."""

    def fullmatch(self, text: bytes) -> _Match | None: ...

    def search(self, text: bytes, pos: int) -> _Match | None: ...


def _compiled(pattern: str, *, longest_match: bool = False) -> _Pattern:
    import re2  # type: ignore[import-untyped]

    options = re2.Options()
    options.log_errors, options.never_capture, options.longest_match = False, True, longest_match
    try:
        compiled: _Pattern = re2.compile(pattern.encode(), options)
    except re2.error as error:
        raise InputError(f"RE2 refuses the pattern {pattern!r}: {error}") from None
    return compiled


@prepared("RegexFullMatch")
def regex_full_match(*, pattern: str = "") -> Callable[[Array], Array]:
    """Whether the pattern matches the whole of each string."""
    match = _compiled(pattern).fullmatch

    def matches(x: Array) -> Array:
        found = [match(item.encode()) is not None for item in strings_of(x)]
        return np.array(found, bool).reshape(x.shape)

    return matches


def _after_character(text: bytes, at: int) -> int:
    """Where the character after the one at `at` starts."""
    at += 1
    while at < len(text) and text[at] & 0b1100_0000 == 0b1000_0000:
        at += 1
    return at


def _matches(pattern: _Pattern, text: bytes, shortest: int) -> Iterator[str]:
    """The matches of at least `shortest` characters. A shorter one may overlap the next."""
    at = 0
    while at < len(text) and (match := pattern.search(text, at)):
        start, end = match.span()
        token = text[start:end].decode()
        if len(token) >= shortest:
            yield token
            at = end
        else:
            at = _after_character(text, start)


def _pieces(separator: _Pattern, text: bytes) -> Iterator[str]:
    """What lies between the matches. An empty match takes the next character with it."""
    at = 0
    while at < len(text) and (match := separator.search(text, at)):
        start, end = match.span()
        yield text[at:start].decode()
        at = end if end > start else _after_character(text, start)
    yield text[at:].decode()


def _splitter(
    separators: Sequence[str], tokenexp: str, shortest: int
) -> Callable[[str], list[str]]:
    if shortest < 1 or not (separators or tokenexp):
        raise InputError("a positive mincharnum, and separators or a tokenexp, are needed")
    if tuple(separators) == ("",) or (not separators and tokenexp == "."):
        if shortest > 1:
            raise InputError(f"single characters are shorter than the mincharnum of {shortest}")
        return list
    if not separators:
        pattern = _compiled(tokenexp, longest_match=True)
        return lambda text: list(_matches(pattern, text.encode(), shortest))
    patterns = [_compiled(separator, longest_match=True) for separator in separators]

    def split(text: str) -> list[str]:
        tokens = [text]
        for separator in patterns:
            pieces = (piece for token in tokens for piece in _pieces(separator, token.encode()))
            tokens = [piece for piece in pieces if len(piece) >= shortest]
        return tokens

    return split


@prepared("com.microsoft::Tokenizer")
def tokenizer(
    *,
    mark: int,
    mincharnum: int,
    pad_value: str,
    separators: Sequence[str] = (),
    tokenexp: str = "",
) -> Callable[[Array], Array]:
    """Each string's tokens along a new axis: what `separators` leave, or `tokenexp` matches."""
    split = _splitter(separators, tokenexp, mincharnum)

    def tokens_of(x: Array) -> Array:
        if x.ndim not in (1, 2):
            raise ShapeError(f"the shape must be [C] or [N, C], not {list(x.shape)}")
        if not x.size:  # onnxruntime adds no axis here.
            return np.empty((*x.shape[:-1], 0), object)
        rows = [split(text) for text in strings_of(x)]
        if mark and any(rows):
            rows = [[_START_OF_TEXT, *row, _END_OF_TEXT] for row in rows]
        return padded_rows(rows, pad_value, *x.shape)

    return tokens_of
