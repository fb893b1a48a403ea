"""Ops on regular expressions. RE2 defines their syntax, and matches in linear time."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Protocol

import numpy as np

from ms_dispatch.errors import InputError, ShapeError, UnsupportedError
from ms_dispatch.graph import Array
from ms_dispatch.opdef.prepared import prepared
from ms_dispatch.operators.objects.text import padded_rows, strings_of
from ms_dispatch.runtime.references import Binding

_START_OF_TEXT, _END_OF_TEXT = "\x02", "\x03"
#: In RE2's syntax, what matches one character whatever stands round it.
_ONE = r"\[\^?(?:\\.|[^][\\^])(?:\\.|[^][\\])*\]|\\[dDsSwWnrt\W]|\\[pP]\{\w+\}|[^][\\.^$|()?*+{}]"
_RUN = re.compile(rf"(?P<one>{_ONE})(?P<more>(?P=one)*)(?:\+|\{{(?P<least>[1-9]\d{{0,2}}),\}})")
_SEPARATOR = re.compile(rf"(?P<one>{_ONE})\+?")


class _Match(Protocol):
    def span(self) -> tuple[int, int]: ...


class _Pattern(Protocol):
    """It is given UTF-8, since a search in a str would encode all of it each time."""

    def fullmatch(self, text: bytes) -> _Match | None: ...

    def search(self, text: bytes, pos: int) -> _Match | None: ...


def _compiled(pattern: str, *, longest_match: bool = False) -> _Pattern:
    try:
        import re2  # type: ignore[import-untyped]
    except ImportError:
        raise UnsupportedError(
            "regular expressions need the package google-re2. It has no wheel for a free-threaded "
            "Python, so there it is left to you to install"
        ) from None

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


def _as_runs(separators: Sequence[str], tokenexp: str) -> tuple[str, bool, int] | None:
    """Where the tokens are the longest runs of some characters, as they nearly always are.

    Gives a pattern for one character, whether a run's match it or do not, and the shortest run.
    """
    if separators:
        found = [_SEPARATOR.fullmatch(separator) for separator in separators]
        ones = [match["one"] for match in found if match]
        return ("|".join(ones), False, 1) if len(ones) == len(found) else None
    # The boundaries of a word are those of a run of its characters.
    if tokenexp.startswith(r"\b\w") and tokenexp.endswith(r"\b"):
        tokenexp = tokenexp[2:-2]
    if match := _RUN.fullmatch(tokenexp):
        return (
            match["one"],
            True,
            len(match["more"]) // len(match["one"]) + int(match["least"] or 1),
        )
    return None


def _tokens_are_runs(
    x: object, *, separators: Sequence[str] = (), tokenexp: str = "", **_: object
) -> bool:
    return _as_runs(separators, tokenexp) is not None


@tokenizer.on_objects(when=_tokens_are_runs)
def _bind_tokenize_runs(
    objects: ModuleType,
    *,
    mark: int,
    mincharnum: int,
    pad_value: str,
    separators: Sequence[str] = (),
    tokenexp: str = "",
) -> Binding:
    """RE2 is asked about each character once, and not about each token."""
    _splitter(separators, tokenexp, mincharnum)
    runs = _as_runs(separators, tokenexp)
    assert runs is not None
    one, is_member, shortest = runs
    match = _compiled(one).fullmatch
    members = objects.CharacterClass(lambda c: (match(c.encode()) is not None) == is_member)
    marks = (_START_OF_TEXT, _END_OF_TEXT) if mark else ()
    return objects.tokenize, members, max(shortest, mincharnum), marks, pad_value
