"""Ops on strings, which are object arrays of str, and on n-grams."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence

import numpy as np

from ms_dispatch.errors import InputError, ShapeError
from ms_dispatch.opdef.definition import Array, operator
from ms_dispatch.opdef.prepared import prepared
from ms_dispatch.operators.objects.text import padded_rows, string_array, strings_of

_CASE_CHANGES: dict[str, Callable[[str], str]] = {
    "NONE": str,
    "LOWER": str.lower,
    "UPPER": str.upper,
}


@operator("StringConcat", shape=None)
def string_concat(x: Array, y: Array) -> Array:
    x, y = np.broadcast_arrays(x, y)
    return string_array(
        [a + b for a, b in zip(strings_of(x), strings_of(y), strict=True)], *x.shape
    )


@operator("StringSplit", shape=None)
def string_split(x: Array, *, delimiter: str = "", maxsplit: int = -1) -> tuple[Array, Array]:
    if delimiter:
        rows = [item.split(delimiter, maxsplit) if item else [] for item in strings_of(x)]
    else:
        rows = [item.strip().split(None, maxsplit) for item in strings_of(x)]
    counts = np.array([len(row) for row in rows], np.int64).reshape(x.shape)
    return padded_rows(rows, "", *x.shape), counts


@prepared("StringNormalizer")
def string_normalizer(
    *,
    case_change_action: str = "NONE",
    is_case_sensitive: int = 0,
    locale: str = "",
    stopwords: Sequence[str] = (),
) -> Callable[[Array], Array]:
    """Case follows Unicode's rules for single characters, whatever the locale."""
    if case_change_action not in _CASE_CHANGES:
        raise InputError(f"{case_change_action!r} is none of {list(_CASE_CHANGES)}")
    folding = "NONE" if is_case_sensitive else "LOWER"
    stopped = {_recase(word, folding) for word in stopwords}

    def normalized(x: Array) -> Array:
        if x.ndim not in (1, 2) or x.shape[:-1] not in ((), (1,)):
            raise ShapeError(f"the shape must be [C] or [1, C], not {list(x.shape)}")
        kept = [item for item in strings_of(x) if _recase(item, folding) not in stopped] or [""]
        recased = [_recase(item, case_change_action) for item in kept]
        return string_array(recased, *x.shape[:-1], len(kept))

    return normalized


def _recase(word: str, action: str) -> str:
    """Character for character, so "ß" does not become "SS"."""
    change = _CASE_CHANGES[action]
    if word.isascii():
        return change(word)
    return "".join(changed if len(changed := change(c)) == 1 else c for c in word)


@prepared("TfIdfVectorizer")
def tf_idf_vectorizer(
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
) -> Callable[[Array], Array]:
    """For each row of tokens, how often it holds each n-gram of the pool, or whether it does."""
    if mode not in ("TF", "IDF", "TFIDF"):
        raise InputError(f"the mode {mode!r} is none of TF, IDF and TFIDF")
    if min(ngram_indexes, default=-1) < 0:
        raise InputError("ngram_indexes must give each n-gram a column")
    if len(weights) not in (0, len(ngram_indexes)):
        raise InputError(f"there are {len(weights)} weights for {len(ngram_indexes)} n-grams")
    pool = tuple(pool_strings or pool_int64s)
    numbers = _number_grams(pool, tuple(ngram_counts), len(ngram_indexes))
    lengths = range(max(min_gram_length, 1), min(max_gram_length, len(ngram_counts)) + 1)
    is_weighted, width = mode != "TF" and len(weights), max(ngram_indexes) + 1

    def frequencies(x: Array) -> Array:
        if x.ndim > 2:
            raise ShapeError(f"the shape must be [C] or [N, C], not {list(x.shape)}")
        if bool(pool_strings) != (x.dtype.kind in "OUT"):
            raise InputError(f"the pool does not hold {x.dtype}")
        y = np.zeros((*x.shape[:-1], width), np.float32)
        for tokens, row in zip(np.atleast_2d(x).tolist(), np.atleast_2d(y), strict=True):
            grams = _grams(tokens, lengths, max_skip_count)
            for number, count in Counter(numbers[g] for g in grams if g in numbers).items():
                weight = weights[number] if is_weighted else 1
                row[ngram_indexes[number]] += weight if mode == "IDF" else weight * count
        return y

    return frequencies


def _grams(tokens: list[Hashable], lengths: range, skips: int) -> Iterator[tuple[Hashable, ...]]:
    for length in lengths:
        steps = 1 if length == 1 else min(skips + 1, len(tokens))
        for step in range(1, steps + 1):
            yield from zip(*(tokens[at * step :] for at in range(length)), strict=False)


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
