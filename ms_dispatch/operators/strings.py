"""Ops on strings, which are object arrays of str, and on n-grams."""

from __future__ import annotations

import functools
import re
import warnings
from collections.abc import Callable, Hashable, Sequence

import numpy as np

from ms_dispatch.errors import InputError, ShapeError, UnsupportedError
from ms_dispatch.operators.definition import Array, operator

_CASE_CHANGES: dict[str, Callable[[str], str]] = {
    "NONE": str,
    "LOWER": str.lower,
    "UPPER": str.upper,
}

#: RE2's classes, all of them ASCII alone.
_NAMED_CLASSES = {
    "alnum": "0-9A-Za-z",
    "alpha": "A-Za-z",
    "ascii": r"\x00-\x7f",
    "blank": r"\t ",
    "cntrl": r"\x00-\x1f\x7f",
    "digit": "0-9",
    "graph": "!-~",
    "lower": "a-z",
    "print": " -~",
    "punct": r"!-/:-@\[-`{-~",
    "space": r"\t-\r ",
    "upper": "A-Z",
    "word": "0-9A-Za-z_",
    "xdigit": "0-9A-Fa-f",
}
_ESCAPED_CLASSES = {
    r"\d": "0-9",
    r"\D": r"\x00-/:-\U0010ffff",
    r"\s": r"\t\n\f\r ",
    r"\S": r"\x00-\x08\x0b\x0e-\x1f!-\U0010ffff",
    r"\w": "0-9A-Za-z_",
    r"\W": r"\x00-/:-@\[-^`{-\U0010ffff",
}
#: What RE2 and Python spell differently outside brackets.
_RESPELLED = {r"\b": r"(?a:\b)", r"\B": r"(?a:\B)", r"\z": r"\Z", "{,": r"\{,"} | {
    escape: f"[{members}]" for escape, members in _ESCAPED_CLASSES.items()
}


def _items(x: Array) -> list[str]:
    items = x.ravel().tolist()
    if x.dtype.kind not in "OUT" or not all(isinstance(item, str) for item in items):
        raise InputError(f"strings are needed, not {x.dtype}")
    return list(items)


def _array(items: Sequence[str], *shape: int) -> Array:
    return np.array(items, object).reshape(shape)


@operator("StringConcat", shape=None)
def string_concat(x: Array, y: Array) -> Array:
    x, y = np.broadcast_arrays(x, y)
    return _array([a + b for a, b in zip(_items(x), _items(y), strict=True)], *x.shape)


@operator("StringSplit", shape=None)
def string_split(x: Array, *, delimiter: str = "", maxsplit: int = -1) -> tuple[Array, Array]:
    if delimiter:
        rows = [item.split(delimiter, maxsplit) if item else [] for item in _items(x)]
    else:
        rows = [item.strip().split(None, maxsplit) for item in _items(x)]
    width = max(map(len, rows), default=0)
    padded = [piece for row in rows for piece in row + [""] * (width - len(row))]
    counts = np.array([len(row) for row in rows], np.int64).reshape(x.shape)
    return _array(padded, *x.shape, width), counts


@operator("StringNormalizer", shape=None)
def string_normalizer(
    x: Array,
    *,
    case_change_action: str = "NONE",
    is_case_sensitive: int = 0,
    locale: str = "",
    stopwords: Sequence[str] = (),
) -> Array:
    """Case follows Unicode's rules for single characters, whatever the locale."""
    if x.ndim not in (1, 2) or x.shape[:-1] not in ((), (1,)):
        raise ShapeError(f"the shape must be [C] or [1, C], not {list(x.shape)}")
    if case_change_action not in _CASE_CHANGES:
        raise InputError(f"{case_change_action!r} is none of {list(_CASE_CHANGES)}")
    folding = "NONE" if is_case_sensitive else "LOWER"
    stopped = {_recase(word, folding) for word in stopwords}
    kept = [item for item in _items(x) if _recase(item, folding) not in stopped] or [""]
    return _array([_recase(item, case_change_action) for item in kept], *x.shape[:-1], len(kept))


def _recase(word: str, action: str) -> str:
    """Character for character, so "ß" does not become "SS"."""
    change = _CASE_CHANGES[action]
    if word.isascii():
        return change(word)
    return "".join(changed if len(changed := change(c)) == 1 else c for c in word)


@operator("RegexFullMatch", shape=None)
def regex_full_match(x: Array, *, pattern: str = "") -> Array:
    match = _compile_re2(pattern).fullmatch
    return np.array([match(item) is not None for item in _items(x)], bool).reshape(x.shape)


@functools.lru_cache(maxsize=64)
def _compile_re2(pattern: str) -> re.Pattern[str]:
    """Respells a pattern of RE2's for `re`, which refuses what is left over, such as \\p{L}."""

    def member(token: re.Match[str]) -> str:
        if token["name"] is not None:
            return _NAMED_CLASSES[token["name"]]
        return _ESCAPED_CLASSES.get(token[0], token[0] if token[0][0] == "\\" else "\\" + token[0])

    def outside(token: re.Match[str]) -> str:
        if token[0].startswith("["):
            return "[" + re.sub(r"\[:(?P<name>\^?\w+):\]|\\.|[\[&|~]", member, token[0][1:])
        return _RESPELLED.get(token[0], token[0])

    try:
        with warnings.catch_warnings(action="error"):
            tokens = r"\\.|\{,|\[\^?\]?(?:\[:\^?\w+:\]|\\.|[^\]\\])*+\]"
            return re.compile(re.sub(tokens, outside, pattern))
    except (re.error, KeyError, FutureWarning) as error:
        raise UnsupportedError(f"the pattern {pattern!r} is not supported: {error}") from None


@operator("TfIdfVectorizer", shape=None)
def tf_idf_vectorizer(
    x: Array,
    *,
    max_gram_length: int,
    max_skip_count: int,
    min_gram_length: int,
    mode: str,
    ngram_counts: Sequence[int],
    ngram_indexes: Sequence[int],
    pool_int64s: Sequence[int] = (),
    pool_strings: Sequence[str] = (),
    weights: Sequence[float] = (),
) -> Array:
    if x.ndim > 2:
        raise ShapeError(f"the shape must be [C] or [N, C], not {list(x.shape)}")
    if mode not in ("TF", "IDF", "TFIDF"):
        raise InputError(f"the mode {mode!r} is none of TF, IDF and TFIDF")
    if bool(pool_strings) != (x.dtype.kind in "OUT"):
        raise InputError(f"the pool does not hold {x.dtype}")
    if min(ngram_indexes, default=-1) < 0:
        raise InputError("ngram_indexes must give each n-gram a column")
    pool = tuple(pool_strings or pool_int64s)
    numbers = _number_grams(pool, tuple(ngram_counts), len(ngram_indexes))
    rows = np.atleast_2d(x).tolist()
    counts = np.zeros((len(rows), len(ngram_indexes)), np.float32)
    for tokens, row in zip(rows, counts, strict=True):
        for length in range(max(min_gram_length, 1), min(max_gram_length, len(ngram_counts)) + 1):
            steps = 1 if length == 1 else min(max_skip_count + 1, len(tokens))
            for step in range(1, steps + 1):
                grams = zip(*(tokens[at * step :] for at in range(length)), strict=False)
                np.add.at(row, [numbers[gram] for gram in grams if gram in numbers], 1)
    if mode == "IDF":
        counts = np.minimum(counts, 1)
    if mode != "TF" and len(weights):
        counts *= np.array(weights, np.float32)
    y = np.zeros((len(rows), max(ngram_indexes) + 1), np.float32)
    np.add.at(y.T, list(ngram_indexes), counts.T)
    return y if x.ndim == 2 else y[0]


@functools.lru_cache(maxsize=16)
def _number_grams(
    pool: tuple[Hashable, ...], starts: tuple[int, ...], count: int
) -> dict[tuple[Hashable, ...], int]:
    """The position of each n-gram among the pool's `count`."""
    grams = []
    for length, (start, end) in enumerate(zip(starts, (*starts[1:], len(pool)), strict=True), 1):
        if not 0 <= start <= end <= len(pool) or (end - start) % length:
            raise InputError(f"ngram_counts {starts} do not fit a pool of {len(pool)}")
        grams += [pool[at : at + length] for at in range(start, end, length)]
    if len(grams) != count:
        raise InputError(f"the pool has {len(grams)} n-grams, and ngram_indexes {count}")
    return {gram: number for number, gram in enumerate(grams)}
