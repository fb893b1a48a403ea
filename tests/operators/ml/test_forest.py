"""Both kernels of forests against the reference, on random trees with every kind of test."""

import numpy as np
import pytest

import ms_dispatch as msd
from ms_dispatch.graph.numbers import Numbers
from ms_dispatch.operators.ml import _forest, trees
from tests.support.cases import check_op, removed
from tests.support.models import (
    assert_matches_onnxruntime,
    forest_lists,
    model,
    node,
    open_session,
    random,
    run_onnxruntime,
)

FOREST, TABLES = "ms_dispatch::Forest", (1, 2, 3, 4, 5)
FEATURES, TARGETS = 5, 3
EDGES = [0.0, -0.0, 1e-45, -1e-45, 1.0, np.nextafter(np.float32(1), 2), -2.5, 3e38]
VALUES = np.float32([*EDGES, np.inf, -np.inf, np.nan, -np.nan])
#: Those that no float32 equals too.
THRESHOLDS = np.array([*VALUES, 1 + 1e-12, 1 - 1e-12, 1e-60, -1e-60, 1e300, -1e300])


def random_forest(rng, sizes, equality_takes_nan=False):
    """A tree of that many tests for each size. Some share a child, and some leaves do not vote."""
    if_true, if_false, roots = [], [], []
    for size in sizes:
        roots.append(len(if_true))
        leaves = [len(if_true)]
        for _ in range(size):
            if_true += [-1] * (leaves[-1] + 1 - len(if_true))
            if_false += [-1] * (len(if_true) - len(if_false))
            parent, first = leaves.pop(rng.integers(len(leaves))), len(if_true)
            if_true[parent], if_false[parent] = first, first + (rng.random() > 0.05)
            leaves += [first, first + 1]
        if_true += [-1] * (leaves[-1] + 1 - len(if_true))
        if_false += [-1] * (len(if_true) - len(if_false))
    count, is_leaf = len(if_true), np.array(if_true) < 0
    tests = np.where(is_leaf, _forest.Test.LEAF, rng.integers(0, 6, count))
    nan_is_true = rng.integers(0, 2, count)
    if not equality_takes_nan:
        nan_is_true[tests == _forest.Test.BRANCH_EQ] = 0
    voters = np.flatnonzero(is_leaf).repeat(rng.integers(0, 4, is_leaf.sum()))
    return _forest.Trees(
        tests,
        rng.integers(0, FEATURES, count),
        rng.choice(THRESHOLDS, count),
        np.array(if_true, int),
        np.array(if_false, int),
        nan_is_true,
        np.array(roots, int),
        voters,
        rng.integers(0, TARGETS, len(voters)),
        rng.normal(size=len(voters)),
    ).tables()


@pytest.mark.parametrize("rows", [1, 7, 8, 33, 547])
def test_small_and_deep_trees(rows):
    rng = np.random.default_rng(rows)
    tables = random_forest(rng, [0, 1, 2, 7, 31, 0, 90, 255, 256, 600, 3])
    x = rng.choice(VALUES, (rows, FEATURES + 2))
    options = {"targets": TARGETS, "aggregate": "SUM", "rtol": 1e-12, "atol": 1e-12}
    check_op(FOREST, x, *tables, constants=TABLES, runs="forest_ranges", **options)


@pytest.mark.parametrize("aggregate", ["SUM", "MIN", "MAX"])
def test_what_is_no_range(aggregate):
    rng = np.random.default_rng(0)
    tables = random_forest(rng, [40] * 9, equality_takes_nan=aggregate == "SUM")
    x = rng.choice(VALUES, (70, FEATURES))
    check_op(FOREST, x, *tables, constants=TABLES, targets=TARGETS, aggregate=aggregate)


def test_removing_the_ranges_leaves_the_general_kernel():
    tables = dict(zip("abcde", random_forest(np.random.default_rng(0), [9] * 20), strict=True))
    forest = node(FOREST, "x a b c d e", "y", targets=TARGETS, aggregate="SUM")
    source = model([forest], {"x": np.ones((3, FEATURES), "f4")}, tables)
    assert open_session(source).explain().tasks[0].kernel.startswith("forest_ranges[")
    with removed(FOREST, lambda name: name.startswith("forest_ranges")):
        assert open_session(source).explain().tasks[0].kernel.startswith("forest[")


@pytest.mark.parametrize(("spread", "first"), [(1, 0), (1, -3), (10**12, 0), (7, 5)])
def test_nodes_are_found_by_any_ids_and_the_last_of_equals_counts(spread, first):
    rng = np.random.default_rng(0)
    ids, asked = (first + spread * rng.integers(*ends, (2, 60)) for ends in ((0, 8), (-1, 10)))
    known = {pair: at for at, pair in enumerate(zip(*ids, strict=True))}
    want = [known.get(pair, -1) for pair in zip(*asked, strict=True)]
    assert _forest.NodeIndex(*ids).positions(*asked).tolist() == want


def test_long_lists_stay_arrays_and_read_as_tuples_to_a_users_kernel():
    op, lists, seen = "ai.onnx.ml::TreeEnsembleRegressor", forest_lists(1500, 1, 2), {}
    feed = {"x": random(5, 2)}
    net = model([node(op, "x", "y", n_targets=1, **lists)], feed)
    assert_matches_onnxruntime(net, feed)
    kernels = {op: lambda x, **attributes: seen.update(attributes) or x}
    msd.InferenceSession(net, kernels=kernels).run(None, feed)
    assert all(seen[name] == tuple(items) for name, items in lists.items())
    ids = seen["nodes_treeids"]
    assert (ids[-1], ids[2:4], len(ids)) == (1499, (0, 1), 4500)
    assert np.shares_memory(np.asarray(ids), np.asarray(ids))


def test_a_large_forest_is_built_and_checked_once_for_all_plans(monkeypatch):
    lists, calls = forest_lists(1500, 1, 2), []
    for owner, name in ((_forest.Trees, "tables"), (_forest.Tables, "check"), (trees, "as_ranges")):
        monkeypatch.setattr(owner, name, counted(getattr(owner, name), calls))
    nodes = [node("ai.onnx.ml::TreeEnsembleRegressor", "x", "y", n_targets=1, **lists)]
    net = model([*nodes, node("Neg", "y", "z")], {"x": (np.float32, ["n", 2])}, outputs="y z")
    session, feed = msd.InferenceSession(net), {"x": random(5, 2)}
    (y,), (z,) = session.run(["y"], feed), session.run(["z"], feed)
    assert calls == ["tables", "check", "as_ranges"]
    np.testing.assert_array_equal([y, z], run_onnxruntime(net, feed))


def counted(function, calls):
    return lambda *arguments: calls.append(function.__name__) or function(*arguments)


def test_a_long_list_with_other_attributes_is_another_forest():
    lists = forest_lists(1500, 1, 2)
    lists["nodes_treeids"] = Numbers(np.array(lists["nodes_treeids"]))
    regressor, x = trees.tree_ensemble_regressor, random(5, 2)
    once = regressor(x, n_targets=1, **lists)
    lists["target_weights"] = [2 * weight for weight in lists["target_weights"]]
    np.testing.assert_array_equal(regressor(x, n_targets=1, **lists), 2 * once)
