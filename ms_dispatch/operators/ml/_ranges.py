"""A forest whose tests are ranges of integer keys, as csrc/kernels/ml/forest_ranges.c reads it."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ms_dispatch.graph import Array
from ms_dispatch.operators.ml._forest import Column, Tables

#: NaN has the key 0. This one, which no value has, lies between it and those of the numbers.
_BELOW_NUMBERS = 1
_ALL_KEYS = 2**32 - 1
#: The most tests that a tree lists. A larger one is quicker to walk.
_MAX_LISTED = 255
_VOTE = np.dtype([("weight", np.float64), ("target", np.int32), ("is_last", np.int32)])


class Ranges(NamedTuple):
    """The kernel's structs, as rows of 32-bit words."""

    nodes: Array
    trees: Array
    listed: Array
    votes: Array


def are_ranges(nodes: Array) -> bool:
    """Whether NaN goes with the numbers of one child, and with the unequal ones if those differ."""
    if_nan = nodes[:, Column.IF_NAN]
    goes_with_true = (if_nan == nodes[:, Column.IF_TRUE]) & (nodes[:, Column.TESTS_EQUALITY] == 0)
    stays = nodes[:, Column.IF_FALSE : Column.IF_NAN] == np.arange(len(nodes))[:, None]
    is_leaf_or_moves = stays[:, 0] == stays[:, 1]
    return bool(np.all(is_leaf_or_moves & (goes_with_true | (if_nan == nodes[:, Column.IF_FALSE]))))


def as_ranges(tables: Tables) -> Ranges:
    """The roots come first, and then for each test a copy of each of its two children."""
    nodes = tables.nodes
    is_leaf = nodes[:, Column.IF_TRUE] == np.arange(len(nodes))
    children = nodes[~is_leaf][:, [Column.IF_TRUE, Column.IF_FALSE]]
    originals = np.append(tables.roots, children)
    first_child = len(tables.roots) + 2 * (np.cumsum(~is_leaf) - 1)

    low, span = _key_ranges(tables)
    votes, first_vote = _votes(tables, is_leaf)
    columns = (
        np.where(is_leaf, first_vote, low),
        np.where(is_leaf, _ALL_KEYS, span),
        nodes[:, Column.FEATURE],
        first_child,
    )
    placed = np.stack(columns, axis=1).astype(np.uint32)[originals]
    leaves = np.flatnonzero(is_leaf[originals])
    placed[leaves, -1] = leaves
    return Ranges(placed, *_small_trees(placed, len(tables.roots)), votes)


def _key_ranges(tables: Tables) -> tuple[Array, Array]:
    """For each node, the first key for which its test holds, and how many more it holds for."""
    thresholds, nodes = tables.thresholds, tables.nodes
    with np.errstate(over="ignore", under="ignore"):
        nearest = thresholds.astype(np.float32)
    bits = nearest.view(np.int32).astype(np.int64)
    keys = 2**31 + np.where(bits < 0, -(bits & 0x7FFFFFFF), bits)
    highest = np.where(np.isnan(thresholds), _BELOW_NUMBERS, keys - (nearest > thresholds))
    lowest = np.where(nodes[:, Column.IF_NAN] == nodes[:, Column.IF_TRUE], 0, _BELOW_NUMBERS)
    equal = np.where(nearest == thresholds, keys, _BELOW_NUMBERS)
    tests_equality = nodes[:, Column.TESTS_EQUALITY] != 0
    return np.where(tests_equality, equal, lowest), np.where(tests_equality, 0, highest - lowest)


def _votes(tables: Tables, is_leaf: Array) -> tuple[Array, Array]:
    """The leaves' votes, and where each node's begin. A leaf that has none votes with 0."""
    given = tables.nodes[:, Column.VOTE_COUNT] * is_leaf
    counts = np.maximum(given, is_leaf)
    ends = np.cumsum(counts)
    starts = ends - counts
    votes = np.zeros(counts.sum(), _VOTE)
    is_given = (given > 0).repeat(counts)
    sources = (tables.nodes[:, Column.FIRST_VOTE] - starts).repeat(counts) + np.arange(len(votes))
    votes["weight"][is_given] = tables.weights[sources[is_given]]
    votes["target"][is_given] = tables.votes[sources[is_given]]
    votes["is_last"][ends[is_leaf] - 1] = 1
    return votes.view(np.uint32), starts


def _small_trees(placed: Array, count: int) -> tuple[Array, Array]:
    """Each tree's record, and the tests of the small ones, level by level."""
    sizes, depths = np.zeros(count, np.int64), np.zeros(count, np.int64)
    owners = places = np.arange(count)
    levels = [np.zeros((2, 0), np.int64)]
    while len(places):
        is_test = placed[places, 1] != _ALL_KEYS
        sizes += np.bincount(owners[is_test], minlength=count)
        goes_on = is_test & (sizes[owners] <= _MAX_LISTED)
        owners, places = owners[goes_on], places[goes_on]
        levels.append(np.stack([owners, places]))
        depths[owners] += 1
        owners, places = owners.repeat(2), (placed[places, -1:] + np.arange(2)).ravel()
    owners, places = np.concatenate(levels, axis=1)
    is_small = sizes <= _MAX_LISTED
    order = np.argsort(owners, kind="stable")
    starts = np.cumsum(sizes * is_small) - sizes * is_small
    trees = np.stack([np.arange(count), starts, np.where(is_small, sizes, -1), depths], axis=1)
    return trees.astype(np.int32), places[order[is_small[owners[order]]]].astype(np.uint32)
