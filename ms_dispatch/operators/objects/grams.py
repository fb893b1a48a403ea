"""Counts the n-grams in rows of tokens."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from types import ModuleType

import numpy as np

from ms_dispatch.errors import InputError, ShapeError
from ms_dispatch.graph import Array
from ms_dispatch.graph.dims import MAX_DIM
from ms_dispatch.opdef.prepared import prepared
from ms_dispatch.runtime.references import Binding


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
    factors = _factors(mode, weights, ngram_indexes)
    pool = tuple(pool_strings or pool_int64s)
    numbers = _number_grams(pool, tuple(ngram_counts), len(ngram_indexes))
    lengths, width = (
        _lengths(min_gram_length, max_gram_length, ngram_counts),
        max(ngram_indexes) + 1,
    )

    def frequencies(x: Array) -> Array:
        if x.ndim > 2:
            raise ShapeError(f"the shape must be [C] or [N, C], not {list(x.shape)}")
        if bool(pool_strings) != (x.dtype.kind in "OUT"):
            raise InputError(f"the pool does not hold {x.dtype}")
        y = np.zeros((*x.shape[:-1], width), np.float32)
        for tokens, row in zip(np.atleast_2d(x).tolist(), np.atleast_2d(y), strict=True):
            grams = _grams(tokens, lengths, max_skip_count)
            for number, count in Counter(numbers[g] for g in grams if g in numbers).items():
                weight = factors[number]
                row[ngram_indexes[number]] += weight if mode == "IDF" else weight * count
        return y

    return frequencies


@tf_idf_vectorizer.on_objects()
def _bind_count_grams(
    objects: ModuleType,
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
) -> Binding:
    factors, pool = _factors(mode, weights, ngram_indexes), tuple(pool_strings or pool_int64s)
    numbers = _number_grams(pool, tuple(ngram_counts), len(ngram_indexes))
    return objects.count_grams, objects.Grams(
        {gram[0] if len(gram) == 1 else gram: number for gram, number in numbers.items()},
        ngram_indexes,
        factors,
        _lengths(min_gram_length, max_gram_length, ngram_counts),
        min(max_skip_count, MAX_DIM),
        are_strings=bool(pool_strings),
        counts_once=mode == "IDF",
    )


def _factors(mode: str, weights: Sequence[float], columns: Sequence[int]) -> Sequence[float]:
    """What each n-gram of the pool counts for."""
    if mode not in ("TF", "IDF", "TFIDF"):
        raise InputError(f"the mode {mode!r} is none of TF, IDF and TFIDF")
    if min(columns, default=-1) < 0 or max(columns) >= MAX_DIM:
        raise InputError("ngram_indexes must give each n-gram a column")
    if len(weights) not in (0, len(columns)):
        raise InputError(f"there are {len(weights)} weights for {len(columns)} n-grams")
    return weights if mode != "TF" and len(weights) else [1.0] * len(columns)


def _lengths(shortest: int, longest: int, starts: Sequence[int]) -> range:
    return range(max(shortest, 1), min(longest, len(starts)) + 1)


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
