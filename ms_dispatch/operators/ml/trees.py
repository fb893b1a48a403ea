"""The tree ensembles of ai.onnx.ml, all computed by one op over flat tables."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from itertools import repeat
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ms_dispatch.errors import InputError, ShapeError
from ms_dispatch.graph import Array, Constant, Dim, Spec, Value
from ms_dispatch.graph.numbers import Numbers
from ms_dispatch.lowering.context import LoweringContext
from ms_dispatch.opdef.definition import Builder, operator, weights_of
from ms_dispatch.opdef.rules import constant
from ms_dispatch.operators.ml import _ml as ml
from ms_dispatch.operators.ml._forest import Column, NodeIndex, Tables, Test, Trees, features_read
from ms_dispatch.operators.ml._ml import ml_op
from ms_dispatch.operators.ml._ranges import are_ranges, as_ranges
from ms_dispatch.program import Tensor

Derived = TypeVar("Derived")

#: In the order of their numbers in the kernel, and in TreeEnsemble.
_KERNEL_AGGREGATES = ("SUM", "MIN", "MAX")
_AGGREGATES = ("AVERAGE", *_KERNEL_AGGREGATES)
#: The reference walks this many pairs of a row and a tree at once.
_WALKS_AT_ONCE = 1 << 16
#: How many features become keys in the time that the general kernel walks one tree.
_KEYS_PER_WALK = 60


class _Forest(NamedTuple):
    """What the attributes of a node come to. All its plans share the tables."""

    tables: tuple[Constant, ...]
    targets: int
    aggregate: str
    #: Whether no vote is negative.
    is_positive: bool


def _derived(given: Sequence[Any], key: Hashable, compute: Callable[[Tables], Derived]) -> Derived:
    """What `compute` makes of the tables, which for constants is worked out once."""
    first, *others = constants = [*map(weights_of, given)]

    def of_tables() -> Derived:
        return compute(Tables(*map(constant, given)))

    return first.derive((key, *others), of_tables) if first and all(constants) else of_tables()


def _require_features(shape: Sequence[Dim], needed: int) -> None:
    if len(shape) != 2 or shape[1] < needed:
        raise ShapeError(f"the trees need rows of {needed} features")


def _forest_shape(x: Spec, *tables: Spec, targets: int, aggregate: str) -> Spec:
    needed = _derived(tables, ("check", targets), lambda trees: trees.check(targets))
    _require_features(x.shape, needed)
    return Spec(np.float64, (x.shape[0], targets))


@operator("ms_dispatch::Forest", shape=_forest_shape, operands=(1, 2, 3, 4, 5))
def forest(x: Array, *tables: Array, targets: int, aggregate: str) -> Array:
    """For each row and target, the sum, minimum or maximum of its leaves' votes; 0 for none."""
    trees = Tables(*tables)
    _require_features(x.shape, trees.check(targets))
    combine = {"SUM": np.add, "MIN": np.fmin, "MAX": np.fmax}[aggregate]
    scores = np.full((len(x), targets), 0.0 if aggregate == "SUM" else np.nan)
    step = max(1, _WALKS_AT_ONCE // max(1, len(trees.roots)))
    for start in range(0, len(x), step):
        rows = np.arange(start, min(start + step, len(x))).repeat(len(trees.roots))
        leaves = trees.nodes[_descend(x, rows, trees)]
        counts = leaves[:, Column.VOTE_COUNT]
        offsets = leaves[:, Column.FIRST_VOTE] - (np.cumsum(counts) - counts)
        votes = offsets.repeat(counts) + np.arange(counts.sum())
        combine.at(scores, (rows.repeat(counts), trees.votes[votes]), trees.weights[votes])
    return scores if aggregate == "SUM" else np.where(np.isnan(scores), 0, scores)


def _rounded_shape(x: Spec, *tables: Spec, **attributes: Any) -> Spec:
    return Spec(np.float32, _forest_shape(x, *tables[:-1], **attributes).shape)


@operator("ms_dispatch::RoundedForest", shape=_rounded_shape, operands=(1, 2, 3, 4, 5, 6))
def rounded_forest(x: Array, *tables: Array, targets: int, aggregate: str) -> Array:
    """Forest plus the base values that follow its tables, as float32. Exports make it."""
    scores = forest(x, *tables[:-1], targets=targets, aggregate=aggregate)
    return np.asarray(scores + tables[-1], np.float32)


def _descend(x: Array, rows: Array, trees: Tables) -> Array:
    """The leaf that each walk reaches. Walks take the trees in turn, one level at a time."""
    at = np.resize(trees.roots, len(rows))
    walking = np.arange(len(rows))
    while walking.size:
        here = at[walking]
        value = x[rows[walking], trees.nodes[here, Column.FEATURE]]
        threshold = trees.thresholds[here]
        holds = np.where(
            trees.nodes[here, Column.TESTS_EQUALITY], value == threshold, value <= threshold
        )
        way = np.where(np.isnan(value), Column.IF_NAN, Column.IF_FALSE + holds)
        at[walking] = trees.nodes[here, way]
        walking = walking[at[walking] != here]
    return at


@forest.native("float32", "float64", cost=lambda *_, **__: 1.0)
def lower_forest(ctx: LoweringContext, *inputs: Tensor, targets: int, aggregate: str) -> Tensor:
    y = ctx.output(0)
    ctx.call("forest", [ctx.dense(x) for x in inputs], [y], [_KERNEL_AGGREGATES.index(aggregate)])
    return y


def _table(given: object) -> Constant:
    weights = weights_of(given)
    assert weights is not None
    return weights


def _of_nodes(nodes: object, compute: Callable[[Array], Derived]) -> Derived:
    table = _table(nodes)
    return table.derive(compute, lambda: compute(table.array))


def _sums_ranges(x: Spec, nodes: Spec, *_: Spec, targets: int, aggregate: str) -> bool:
    return aggregate == "SUM" and _of_nodes(nodes, are_ranges)


def _cost_of_ranges(level: str, x: Spec, *tables: Spec, targets: int, aggregate: str) -> float:
    """A walk is several times as quick, but each feature is converted whether it is read or not."""
    nodes, _, roots, *_ = tables
    walks = max(1, len(_table(roots).array))
    return 0.2 + _of_nodes(nodes, features_read) / (_KEYS_PER_WALK * walks)


@forest.native("float32", when=_sums_ranges, cost=_cost_of_ranges, weights=(1, 2, 3, 4, 5))
def lower_forest_ranges(
    ctx: LoweringContext, x: Tensor, *_: Tensor, targets: int, aggregate: str
) -> Tensor:
    ranges, features = _derived(ctx.node.input_specs[1:], "ranges", _ranges_and_features)
    y = ctx.output(0)
    ctx.call("forest_ranges", [ctx.dense(x), *map(ctx.constant, ranges)], [y], [features])
    return y


def _ranges_and_features(tables: Tables) -> tuple[list[Constant], int]:
    return [*map(Constant, as_ranges(tables))], features_read(tables.nodes)


def _forest(trees: Trees, targets: int, aggregate: str) -> _Forest:
    if aggregate not in _AGGREGATES:
        raise InputError(f"the aggregate_function {aggregate!r} is none of {_AGGREGATES}")
    if aggregate == "AVERAGE":
        trees.weights, aggregate = trees.weights / max(1, len(trees.roots)), "SUM"
    tables = tuple(map(Constant, trees.tables()))
    return _Forest(tables, targets, aggregate, bool(np.all(trees.weights >= 0)))


def _once(make: Callable[[], _Forest], *attributes: object) -> _Forest:
    """A large forest is built for a node's first plan, and kept with its long lists."""
    for anchor in attributes:
        if isinstance(anchor, Numbers):
            return anchor.derive([each for each in attributes if each is not anchor], make)
    return make()


def _scores(g: Builder, x: Value, trees: _Forest, base: Array) -> Value:
    """Float64 scores, with `base` added."""
    targets, tables = trees.targets, map(g.constant, trees.tables)
    if targets < 1 or len(base) not in (0, targets):
        raise InputError(f"there are {len(base)} base values for {targets} targets")
    x = ml.rows(g, x, np.float32 if ml.spec_of(x).dtype == np.float32 else np.float64)
    scores = g.add("ms_dispatch::Forest", x, *tables, targets=targets, aggregate=trees.aggregate)
    return g.add("Add", scores, base) if base.any() else scores


def _integers(values: Any) -> Array:
    return np.asarray(values, np.int64).ravel()


def _reals(lists: dict[str, Any], name: str) -> Array:
    return np.array(lists.get(f"{name}_as_tensor", lists.get(name, ())), np.float64).ravel()


def _trees_by_id(lists: dict[str, Any], vote: str) -> Trees:
    """Reads the older ops' attributes, which name a node by its tree's id and its own."""
    tree_ids, node_ids = (_integers(lists.get(f"nodes_{x}ids", ())) for x in ("tree", "node"))
    index = NodeIndex(tree_ids, node_ids)

    def positions(trees: Array, name: str) -> Array:
        return index.positions(trees, _integers(lists.get(name, ())))

    numbers = {test.name: test.value for test in Test if test != Test.BRANCH_MEMBER}
    return Trees(
        tests=np.fromiter(map(numbers.get, lists.get("nodes_modes", ()), repeat(-1)), np.int8),
        features=_integers(lists.get("nodes_featureids", ())),
        thresholds=_reals(lists, "nodes_values"),
        if_true=positions(tree_ids, "nodes_truenodeids"),
        if_false=positions(tree_ids, "nodes_falsenodeids"),
        nan_is_true=_integers(lists.get("nodes_missing_value_tracks_true") or 0 * tree_ids),
        roots=np.unique(tree_ids, return_index=True)[1],
        voters=positions(_integers(lists.get(f"{vote}_treeids", ())), f"{vote}_nodeids"),
        targets=_integers(lists.get(f"{vote}_ids", ())),
        weights=_reals(lists, f"{vote}_weights"),
    )


@ml_op("ai.onnx.ml::TreeEnsembleRegressor")
def tree_ensemble_regressor(
    g: Builder,
    x: Value,
    *,
    n_targets: int,
    aggregate_function: str = "SUM",
    post_transform: str = "NONE",
    **lists: Any,
) -> Value:
    def make() -> _Forest:
        trees = _trees_by_id(lists, "target")
        if n_targets == 1:
            # To report a classifier's leaves, sklearn-onnx repeats their numbers for every class.
            trees.drop_repeated_votes()
        return _forest(trees, n_targets, aggregate_function)

    trees = _once(make, *lists.values(), n_targets, aggregate_function)
    scores = _scores(g, x, trees, _reals(lists, "base_values"))
    return ml.transform(g, ml.cast(g, scores, np.float32), post_transform)


@ml_op("ai.onnx.ml::TreeEnsembleClassifier")
def tree_ensemble_classifier(
    g: Builder,
    x: Value,
    *,
    classlabels_int64s: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    post_transform: str = "NONE",
    **lists: Any,
) -> tuple[Value, Value]:
    labels = ml.class_labels(classlabels_int64s, classlabels_strings)

    def make() -> _Forest:
        trees = _trees_by_id(lists, "class")
        if len(labels) == 2 and len(trees.targets) and not np.ptp(trees.targets):
            # Exporters write a binary model's one score, its second class's, under either class id.
            trees.targets = 0 * trees.targets
            return _forest(trees, 1, "SUM")
        return _forest(trees, len(labels), "SUM")

    trees = _once(make, *lists.values(), classlabels_int64s, classlabels_strings)
    base = _reals(lists, "base_values")
    if trees.targets < len(labels):
        score = ml.cast(g, _scores(g, x, trees, base[-1:]), np.float32)
        is_probability = post_transform in ("NONE", "PROBIT") and trees.is_positive
        scores = ml.both_classes(g, score, is_probability=is_probability)
    else:
        scores = ml.cast(g, _scores(g, x, trees, base), np.float32)
    return ml.best_label(g, scores, labels), ml.transform(g, scores, post_transform)


@ml_op("ai.onnx.ml::TreeEnsemble")
def tree_ensemble(
    g: Builder,
    x: Value,
    *,
    n_targets: int,
    tree_roots: Sequence[int],
    nodes_modes: Array,
    nodes_featureids: Sequence[int],
    nodes_splits: Array,
    nodes_truenodeids: Sequence[int],
    nodes_trueleafs: Sequence[int],
    nodes_falsenodeids: Sequence[int],
    nodes_falseleafs: Sequence[int],
    leaf_targetids: Sequence[int],
    leaf_weights: Array,
    nodes_missing_value_tracks_true: Sequence[int] = (),
    nodes_hitrates: Array | None = None,
    membership_values: Array | None = None,
    aggregate_function: int = 1,
    post_transform: int = 0,
) -> Value:
    if aggregate_function not in range(len(_AGGREGATES)):
        raise InputError(f"{aggregate_function} is no aggregate_function")
    if post_transform not in range(len(ml.TRANSFORMS)):
        raise InputError(f"{post_transform} is no post_transform")
    branches, leaves = len(nodes_featureids), len(leaf_targetids)

    def then_leaves(column: Any, fill: int = 0) -> Array:
        return np.append(column, np.full(leaves, fill))

    def make() -> _Forest:
        trees = Trees(
            tests=then_leaves(_integers(nodes_modes), Test.LEAF),
            features=then_leaves(_integers(nodes_featureids)),
            thresholds=then_leaves(nodes_splits.astype(np.float64)),
            if_true=then_leaves(
                _integers(nodes_truenodeids) + branches * _integers(nodes_trueleafs)
            ),
            if_false=then_leaves(
                _integers(nodes_falsenodeids) + branches * _integers(nodes_falseleafs)
            ),
            nan_is_true=then_leaves(_integers(nodes_missing_value_tracks_true or [0] * branches)),
            roots=_integers(tree_roots),
            voters=branches + np.arange(leaves),
            targets=_integers(leaf_targetids),
            weights=leaf_weights.astype(np.float64).ravel(),
        )
        _chain_memberships(trees, [] if membership_values is None else membership_values.tolist())
        return _forest(trees, n_targets, _AGGREGATES[aggregate_function])

    tests = nodes_featureids, nodes_modes, nodes_splits, membership_values
    ways = nodes_truenodeids, nodes_trueleafs, nodes_falsenodeids, nodes_falseleafs
    votes = leaf_targetids, leaf_weights, n_targets, aggregate_function
    trees = _once(make, *tests, *ways, nodes_missing_value_tracks_true, *votes, tree_roots)
    scores = _scores(g, x, trees, np.zeros(0))
    return ml.cast(g, ml.transform(g, scores, ml.TRANSFORMS[post_transform]), ml.spec_of(x).dtype)


def _chain_memberships(trees: Trees, values: list[float]) -> None:
    """Turns each test for membership into a chain of tests for equality. NaNs end the sets."""
    askers = np.flatnonzero(trees.tests == Test.BRANCH_MEMBER)
    ends = np.flatnonzero(np.isnan(values))
    if len(ends) < len(askers):
        raise InputError(f"{len(askers)} nodes test for membership, of only {len(ends)} sets")
    if not len(askers):
        return
    # One more node for each value, a copy of its asker. The NaN at the end equals nothing.
    ends = ends[: len(askers)]
    starts, first = np.append(0, ends[:-1] + 1), len(trees.tests)
    owners = askers.repeat(ends + 1 - starts)
    trees.tests[askers], trees.thresholds[askers] = Test.BRANCH_EQ, np.nan
    for name in ("tests", "features", "if_true", "nan_is_true"):
        setattr(trees, name, np.append(getattr(trees, name), getattr(trees, name)[owners]))
    following = first + 1 + np.arange(len(owners))
    following[ends] = trees.if_false[askers]
    trees.if_false[askers] = first + starts
    trees.if_false = np.append(trees.if_false, following)
    trees.thresholds = np.append(trees.thresholds, values[: len(owners)])
