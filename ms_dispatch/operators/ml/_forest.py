"""Decision trees as flat tables, the one form that every tree ensemble op is brought to."""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from ms_dispatch.errors import InputError
from ms_dispatch.graph import Array


class Test(IntEnum):
    """How a node compares a feature with its threshold, numbered as in TreeEnsemble."""

    BRANCH_LEQ = 0
    BRANCH_LT = 1
    BRANCH_GTE = 2
    BRANCH_GT = 3
    BRANCH_EQ = 4
    BRANCH_NEQ = 5
    BRANCH_MEMBER = 6
    LEAF = 7


class Column(IntEnum):
    """The columns of `Tables.nodes`; csrc/kernels/ml/forest.c has them as a struct."""

    FEATURE = 0
    TESTS_EQUALITY = 1
    IF_FALSE = 2
    IF_TRUE = 3
    IF_NAN = 4
    FIRST_VOTE = 5
    VOTE_COUNT = 6


CHILDREN = slice(Column.IF_FALSE, Column.IF_NAN + 1)
#: Ids index a table, unless that would be this many times as long as they are.
_MAX_SPREAD = 4


class Tables(NamedTuple):
    """A node tests `x <= threshold` or `x == threshold`. A leaf is its own child."""

    nodes: Array
    thresholds: Array
    roots: Array
    #: The target that each vote is for, and its weight. A leaf's votes stand together.
    votes: Array
    weights: Array

    def check(self, targets: int) -> int:
        """Raises unless each walk stays in the tables and ends. Returns the features needed."""
        count = len(self.thresholds)
        kinds = [(table.dtype.name, table.shape[1:], table.ndim) for table in self]
        integers, reals = ("int32", (), 1), ("float64", (), 1)
        if kinds != [("int32", (len(Column),), 2), reals, integers, integers, reals]:
            raise InputError("the tables of a forest have the wrong types or shapes")
        nodes = self.nodes
        last_vote = nodes[:, Column.FIRST_VOTE].astype(np.int64) + nodes[:, Column.VOTE_COUNT]
        if len(nodes) != count or len(self.votes) != len(self.weights) or np.any(nodes < 0):
            raise InputError("the trees' lists differ in length, or hold a negative index")
        _require_below(nodes[:, Column.TESTS_EQUALITY], 2, "test")
        children = nodes[:, CHILDREN].T.copy()
        _require_below(children, count, "node")
        _require_below(self.roots, count, "node")
        _require_below(last_vote, len(self.votes) + 1, "vote")
        _require_below(self.votes, targets, "target")
        _require_no_cycle(children.T)
        return features_read(nodes)


def features_read(nodes: Array) -> int:
    return int(nodes[:, Column.FEATURE].max(initial=0)) + 1


def _require_below(indices: Array, limit: int, kind: str) -> None:
    if indices.size and not 0 <= indices.min() <= indices.max() < limit:
        wrong = indices[(indices < 0) | (indices >= limit)]
        raise InputError(f"a tree refers to {kind} {wrong[0]}, and there are {limit}")


def _require_no_cycle(children: Array) -> None:
    """Takes away the nodes that nothing leads to, level by level; a cycle would stay."""
    own = np.arange(len(children), dtype=children.dtype)[:, None]
    if (children >= own).all():  # Exporters list a node before its children.
        return
    leads_on = children != own
    parents = np.bincount(children[leads_on], minlength=len(children))
    free = np.flatnonzero(parents == 0)
    while free.size:
        below = children[free][leads_on[free]]
        np.subtract.at(parents, below, 1)
        free = np.unique(below[parents[below] == 0])
    if parents.any():
        raise InputError("a tree has a cycle")


@dataclass(slots=True)
class Trees:
    """Trees as the ops describe them. Nodes are referred to by position."""

    tests: Array
    features: Array
    thresholds: Array
    if_true: Array
    if_false: Array
    nan_is_true: Array
    roots: Array
    #: For each vote, the leaf that casts it, its target and its weight.
    voters: Array
    targets: Array
    weights: Array

    def drop_repeated_votes(self) -> None:
        """Keeps one of the votes that agree in leaf, target and weight."""
        self._check_votes()
        if len(np.unique(self.voters)) == len(self.voters):
            return
        votes = np.stack([self.voters, self.targets, self.weights.view(np.int64)], axis=1)
        kept = np.sort(np.unique(votes, axis=0, return_index=True)[1])
        self.voters, self.targets = self.voters[kept], self.targets[kept]
        self.weights = self.weights[kept]

    def tables(self) -> Tables:
        count, tests = len(self.tests), self.tests
        per_node = (self.features, self.thresholds, self.if_true, self.if_false, self.nan_is_true)
        if any(len(column) != count for column in per_node):
            raise InputError("the lists that describe the trees' nodes differ in length")
        self._check_votes()
        _require_below(tests, len(Test), "mode")
        is_leaf = tests == Test.LEAF
        features = np.where(is_leaf, 0, self.features)
        for indices in (features, self.targets):
            _require_below(indices, 2**31, "index")
        own = np.arange(count)
        if_true, if_false = (np.where(is_leaf, own, x) for x in (self.if_true, self.if_false))
        for indices in (if_true, if_false, self.roots, self.voters):
            _require_below(indices, count, "node")
        if np.any(~is_leaf & ((if_true == own) | (if_false == own))):
            raise InputError("a tree has a cycle")

        # x < t is x <= the double before t, and the other tests are negations.
        thresholds = self.thresholds.astype(np.float64)
        strict = (tests == Test.BRANCH_LT) | (tests == Test.BRANCH_GTE)
        at = thresholds[strict]
        thresholds[strict] = np.where(at == -np.inf, np.nan, np.nextafter(at, -np.inf))
        is_reversed = (tests == Test.BRANCH_GTE) | (tests == Test.BRANCH_GT)
        negated = (is_reversed & ~np.isnan(self.thresholds)) | (tests == Test.BRANCH_NEQ)
        nan_is_true = (self.nan_is_true != 0) | (tests == Test.BRANCH_NEQ)
        vote_counts = np.bincount(self.voters, minlength=count)
        order = np.argsort(self.voters, kind="stable")
        columns = (
            features,
            (tests == Test.BRANCH_EQ) | (tests == Test.BRANCH_NEQ),
            np.where(negated, if_true, if_false),
            np.where(negated, if_false, if_true),
            np.where(nan_is_true, if_true, if_false),
            np.cumsum(vote_counts) - vote_counts,
            vote_counts,
        )
        return Tables(
            np.stack(columns, dtype=np.int32, casting="unsafe").T.copy(),
            thresholds,
            self.roots.astype(np.int32),
            self.targets[order].astype(np.int32),
            self.weights[order].astype(np.float64),
        )

    def _check_votes(self) -> None:
        if not len(self.voters) == len(self.targets) == len(self.weights):
            raise InputError("the lists that describe the trees' leaves differ in length")


class NodeIndex:
    """Finds nodes by their tree's id and their own. Of two with the same ids, the last counts."""

    def __init__(self, trees: Array, nodes: Array) -> None:
        self._trees, self._nodes = _Ranks(trees), _Ranks(nodes)
        pairs = self._paired(trees, nodes)
        self._pairs = _Ranks(pairs)
        # The last entry is for the rank -1.
        self._positions = np.full(self._pairs.count + 1, -1)
        np.maximum.at(self._positions, self._pairs.of(pairs), np.arange(len(pairs)))

    def _paired(self, trees: Array, nodes: Array) -> Array:
        if len(trees) != len(nodes):
            raise InputError("the lists that describe the trees differ in length")
        trees, nodes = self._trees.of(trees), self._nodes.of(nodes)
        pairs = trees * self._nodes.count + nodes
        pairs[(trees < 0) | (nodes < 0)] = -1
        return pairs

    def positions(self, trees: Array, nodes: Array) -> Array:
        """-1 stands for a node that does not exist."""
        return self._positions[self._pairs.of(self._paired(trees, nodes))]


class _Ranks:
    """Gives each of some ids a number below `count`. Small ones, as is usual, keep their own."""

    def __init__(self, ids: Array) -> None:
        largest = int(ids.max(initial=0))
        are_small = ids.min(initial=0) >= 0 and largest <= _MAX_SPREAD * len(ids)
        self._sorted = None if are_small else np.unique(ids)
        self.count = largest + 1 if self._sorted is None else len(self._sorted)

    def of(self, ids: Array) -> Array:
        """Any other id gets -1, or a number that none of those has."""
        if self._sorted is None:
            is_known = (ids >= 0) & (ids < self.count)
            return ids if is_known.all() else np.where(is_known, ids, -1)
        at = np.minimum(self._sorted.searchsorted(ids), self.count - 1)
        return np.where(self._sorted[at] == ids, at, -1)
