"""Control flow."""

import numpy as np

from tests.support.models import node
from tests.support.scenarios import both_ways, branch, check, f32, i64, loop_body, randoms, runs


def test_captured_values_stay_alive():
    """A value or initializer read only two subgraphs down is neither pruned nor reused."""
    k = f32([1, 2, 3])
    inner = node(
        "If",
        "flag",
        "chosen",
        then_branch=branch([node("Add", "alias k", "p")], "p"),
        else_branch=branch([node("Neg", "k", "q")], "q"),
    )
    nodes = [
        node("Exp", "x", "e"),
        node("Identity", "e", "alias"),
        node("Neg", "e", "n"),
        node("Sin", "n", "s"),
        node(
            "If",
            "flag",
            "y",
            then_branch=branch([inner, node("Mul", "chosen s", "t")], "t"),
            else_branch=branch([node("Sub", "s k", "f")], "f"),
        ),
    ]

    def oracle(flag, x):
        s = np.sin(-np.exp(x))
        return (np.exp(x) + k) * s if flag else s - k

    check(nodes, both_ways(), oracle, {"k": k})


def test_untaken_branch_would_fail():
    """Constant folding must not raise an error from a branch that never runs."""
    broken = branch([node("Gather", "table beyond", "g")], "g")
    fine = branch([node("Neg", "x", "n")], "n")
    nodes = [node("If", "flag", "y", then_branch=fine, else_branch=broken)]
    constants = {"table": f32([1, 2]), "beyond": i64([0, 1, 7])}
    check(nodes, both_ways()[:1], lambda flag, x: -x, constants)


def test_loop_runs_zero_times():
    """With no trips the state is returned as given and a scan output has length zero."""
    body = loop_body(
        [node("Add", "state state", "next"), node("Neg", "state", "item")],
        {"state": [3]},
        {"next": [3], "item": [3]},
    )
    nodes = [node("Loop", "trips start x", "y items", body=body)]
    (x,) = randoms(3)
    runs = [(2, True), (0, True), (4, False), (1, True)]
    feeds = [{"trips": i64(trips), "start": np.array(start), "x": x} for trips, start in runs]

    def oracle(trips, start, x):
        done = trips if start else 0
        return x * 2**done, -x * 2.0 ** np.arange(done)[:, None]

    check(nodes, feeds, oracle, outputs="y items")


def test_loop_state_grows():
    """A carried value may change shape on every trip."""
    body = loop_body(
        [node("Concat", "state x", "next", axis=0)],
        {"state": [None]},
        {"next": [None]},
    )
    nodes = [node("Loop", "trips start x", "y", body=body)]
    feeds = [{"trips": i64(trips), "x": f32([1, 2])} for trips in (3, 1, 40)]
    check(nodes, feeds, lambda trips, x: np.tile(x, trips + 1), {"start": np.array(True)})


def test_loop_input_shadows_outer_name():
    """A body input hides an outer value of the same name."""
    body = loop_body([node("Add", "x x", "next")], {"x": [2]}, {"next": [2]})
    nodes = [node("Loop", "trips start x", "last", body=body), node("Sub", "last x", "y")]
    constants = {"trips": i64(3), "start": np.array(True)}
    check(nodes, runs(2), lambda x: x * 7, constants)


def test_carried_values_swap():
    """Carried values are handed on all at once, so they may trade places."""
    nodes = [node("Identity", "b", "next_a"), node("Identity", "a", "next_b")]
    body = loop_body(nodes, {"a": [2], "b": [2]}, {"next_a": [2], "next_b": [2]})
    feeds = [{"trips": i64(trips), "p": f32([1, 2]), "q": f32([3, 4])} for trips in (1, 2, 5)]
    nodes = [node("Loop", "trips _ p q", "y z", body=body)]
    check(nodes, feeds, lambda trips, p, q: (q, p) if trips % 2 else (p, q), outputs="y z")


def test_branches_of_different_shapes():
    """What follows an If is right for the shape that the taken branch gave."""
    longer = branch([node("Concat", "x x", "c", axis=0)], "c")
    selected = branch([node("ReduceMax", "x", "m", keepdims=0)], "m")
    nodes = [
        node("If", "flag", "picked", then_branch=longer, else_branch=selected),
        node("Neg", "picked", "y"),
    ]
    check(nodes, both_ways(), lambda flag, x: -(np.tile(x, 2) if flag else x.max()))


def test_a_selection_inside_a_loop():
    """A shape that depends on the data may differ from one trip to the next."""
    nodes = [
        node("ReduceMin", "state", "least"),
        node("Greater", "state least", "stays"),
        node("Compress", "state stays", "next"),
    ]
    body = loop_body(nodes, {"state": [None]}, {"next": [None]})
    feeds = [{"trips": i64(trips), "x": f32([3, 1, 4, 1, 5])} for trips in (1, 3, 5)]
    nodes = [node("Loop", "trips _ x", "y", body=body)]
    check(nodes, feeds, lambda trips, x: x[x > {1: 1, 3: 4, 5: 5}[int(trips)]])
