"""A forest in as few bytes as leave every walk as it is, for a microcontroller's flash."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ms_dispatch.graph import Array
from ms_dispatch.operators.ml._forest import CHILDREN, Column, Tables


class CompactForest(NamedTuple):
    """Its tests come before their children, and leaves with equal votes are one.

    A link below the number of leaves is a leaf. Any other, less that number, is how far on a test
    lies: from its parent, or for a root from the first test.
    """

    roots: Array
    #: For each test: its feature, its threshold, and the links to take if it fails and if it holds.
    features: Array
    thresholds: Array
    links: Array
    #: 1 is set where NaN takes the second link, and 2 where the test is for equality.
    modes: Array
    #: A row of votes for each leaf. Without `targets` it has one for every target, in order.
    weights: Array
    targets: Array | None


def _is_leaf(nodes: Array) -> Array:
    return np.asarray((nodes[:, CHILDREN] == np.arange(len(nodes))[:, None]).all(axis=1))


def is_binary(nodes: Array) -> bool:
    """Whether every test leads on, and takes NaN to one of the children that numbers go to."""
    children = nodes[:, CHILDREN]
    leads_on = (children != np.arange(len(nodes))[:, None]).all(axis=1)
    has_two = (children[:, :2] == children[:, 2:]).any(axis=1)
    return bool((_is_leaf(nodes) | (leads_on & has_two)).all())


def leaf_sums(tables: Sequence[Array]) -> Array:
    """The sum of each leaf's votes."""
    return np.asarray(_votes(Tables(*tables), 0.0)[0].sum(axis=1))


def with_leaves(tables: Sequence[Array], weights: Array) -> Tables:
    """The same trees, in which each leaf has one vote of that weight, for the first target."""
    trees = Tables(*tables)
    nodes, is_leaf = trees.nodes.copy(), _is_leaf(trees.nodes)
    nodes[:, Column.FIRST_VOTE], nodes[:, Column.VOTE_COUNT] = np.cumsum(is_leaf) - is_leaf, is_leaf
    votes = np.zeros(len(weights), np.int32)
    return trees._replace(nodes=nodes, votes=votes, weights=weights.astype(np.float64))


def compacted(
    tables: Sequence[Array], targets: int, aggregate: str, x_type: np.dtype, y_type: np.dtype
) -> CompactForest:
    """For binary trees, whose features have `x_type` and whose votes are counted in `y_type`."""
    trees = Tables(*tables)
    is_leaf, order = _is_leaf(trees.nodes), _parents_first(trees)
    weights, voted, leaf_numbers = _distinct_leaves(trees, targets, aggregate, y_type)
    places = np.zeros(len(is_leaf), np.int64)
    places[is_leaf], places[order] = leaf_numbers, len(weights) + np.arange(len(order))
    tests = trees.nodes[order]
    children = tests[:, [Column.IF_FALSE, Column.IF_TRUE]]
    links = places[children] - np.arange(len(order))[:, None] * ~is_leaf[children]
    is_equality = tests[:, Column.TESTS_EQUALITY] != 0
    return CompactForest(
        _narrowed(places[trees.roots]),
        _narrowed(tests[:, Column.FEATURE]),
        _thresholds(trees.thresholds[order], is_equality, x_type),
        _narrowed(links),
        _narrowed((tests[:, Column.IF_NAN] == children[:, 1]) + 2 * is_equality),
        weights,
        voted,
    )


def _narrowed(indices: Array) -> Array:
    return indices.astype(np.min_scalar_type(indices.max(initial=0)))


def _parents_first(trees: Tables) -> Array:
    """The tests that walks can reach, depth first, which keeps children near their parents."""
    children = trees.nodes[:, [Column.IF_FALSE, Column.IF_TRUE]].tolist()
    is_met, finished = _is_leaf(trees.nodes).tolist(), []
    pending = [(root, False) for root in trees.roots.tolist()]
    while pending:
        node, is_finished = pending.pop()
        if is_finished:
            finished.append(node)
        elif not is_met[node]:
            is_met[node] = True
            pending += [(node, True), *((child, False) for child in children[node])]
    return np.array(finished[::-1], np.int64)


def _thresholds(exact: Array, is_equality: Array, dtype: np.dtype) -> Array:
    """Those that divide the numbers of that type in the same way."""
    with np.errstate(over="ignore", under="ignore"):
        nearest = exact.astype(dtype)
        below = np.where(nearest > exact, np.nextafter(nearest, dtype.type(-np.inf)), nearest)
    return np.where(is_equality & (nearest != exact), np.nan, below).astype(dtype)


def _votes(trees: Tables, filler: float) -> tuple[Array, Array]:
    """The weights and the targets of each leaf's votes, as rows of one length."""
    leaves = trees.nodes[_is_leaf(trees.nodes)]
    columns = np.arange(leaves[:, Column.VOTE_COUNT].max(initial=1))
    is_cast = columns < leaves[:, Column.VOTE_COUNT, None]
    at = np.where(is_cast, leaves[:, Column.FIRST_VOTE, None] + columns, len(trees.votes))
    return np.append(trees.weights, filler)[at], np.append(trees.votes, 0)[at]


def _distinct_leaves(
    trees: Tables, targets: int, aggregate: str, dtype: np.dtype
) -> tuple[Array, Array | None, Array]:
    """Their weights, their targets unless all have all in order, and which each leaf is."""
    weights, voted = _votes(trees, 0.0 if aggregate == "SUM" else np.nan)
    weights = weights.astype(dtype)
    rows = np.concatenate([weights.view(np.uint8), voted.view(np.uint8)], axis=1)
    _, firsts, numbers = np.unique(rows, axis=0, return_index=True, return_inverse=True)
    is_dense = voted.shape[1] == targets and (voted == np.arange(targets)).all()
    return weights[firsts], None if is_dense else _narrowed(voted[firsts]), numbers.ravel()
