import numpy as np
import pytest

from tests.support.models import assert_matches_onnxruntime, model, node, random

CLOSE = {"rtol": 1e-4, "atol": 1e-4}
F = np.float32
CONSTANTS = {
    "w": random(8, 20),
    "u": random(8, 5),
    "bias": random(20),
    "scale": random(1, 20),
    "per_row": random(6, 1),
    "two": F(2),
    "low": F(-1),
    "zero": F(0),
    "inf": F(np.inf),
    "deep": np.full((1, 1, 1, 1), 2, F),
    "flat": [12, 20],
    "split": [2, 6, 4, 5],
}


def chain(text):
    """Nodes from "Op inputs > output; ...", after the product "m" of x and w."""
    steps = (step.partition(">") for step in f"MatMul x w > m; {text}".split(";"))
    return [node(left.split()[0], left.split()[1:], right) for left, _, right in steps]


def ops_of(nodes, feeds, constants=CONSTANTS, outputs="y", **arguments):
    """The op of each task, once the answers have been checked."""
    net = model(nodes, feeds, constants, outputs)
    session = assert_matches_onnxruntime(net, feeds, **CLOSE, **arguments)
    return [task.op.removeprefix("ms_dispatch::") for task in session.explain().tasks]


def feeds_for_chains():
    return {"x": random(2, 6, 8), "r": random(2, 6, 20), "flipped": random(2, 20, 6)}


@pytest.mark.parametrize(
    "text",
    [
        "Add bias m > y",
        "Add m bias > a; Mul a scale > b; Sub b bias > c; Div c scale > y",
        "Sub two m > a; Add r a > b; Add b bias > c; Relu c > y",
        "Add m r > a; Mul a two > y",
        "Add m bias > a; HardSwish a > b; Mul b two > c; Add c low > y",
        "Max m low > a; Min two a > y",
        "Relu m > a; Min a low > y",
        "Clip m low two > y",
        "PRelu m two > y",
        "Reshape m flat > a; Add a bias > b; Tanh b > y",
        "Reshape m split > a; Mul a two > b; Sigmoid b > y",
        *(f"{op} m > y" for op in ("LeakyRelu", "Gelu", "HardSigmoid")),
    ],
)
def test_what_joins_the_epilogue(text):
    nodes = chain(text)
    assert ops_of(nodes, feeds_for_chains()) == ["FusedGemm"]


@pytest.mark.parametrize(
    "text",
    [
        "Add m per_row > y",
        "Add m m > y",
        "Mul m deep > y",
        "Div two m > y",
        "Div m zero > y",
        "Add m bias > a; Mul a inf > y",
        "Sub m r > y",
        "Add m r > a; Mul a scale > y",
        "Add m r > a; Add a r > y",
        "Relu m > a; Add a bias > y",
        "Relu m > a; Add a r > y",
        "Relu m > a; Tanh a > y",
        "Relu m > a; Add a m > y",
        "PRelu m bias > y",
    ],
)
def test_what_only_looks_like_an_epilogue(text):
    assert len(ops_of(chain(text), feeds_for_chains())) == 2


def test_an_epilogue_reaches_through_a_transpose():
    nodes = [
        node("MatMul", "x w", "m"),
        node("Transpose", "m", "t", perm=[0, 2, 1]),
        node("Add", "t column", "a"),
        node("Add", "a flipped", "b"),
        node("Relu", "b", "y"),
    ]
    ops = ops_of(nodes, feeds_for_chains(), CONSTANTS | {"column": random(20, 1)})
    assert [op for op in ops if op != "Copy"] == ["FusedGemm"]


def test_a_product_that_is_also_an_output_keeps_its_value():
    assert len(ops_of(chain("Relu m > y"), feeds_for_chains(), outputs="y m")) == 2


def test_an_overridden_node_stays_out():
    nodes, kernels = chain("Relu m > y"), {"Relu": lambda x: np.maximum(x, 0)}
    assert ops_of(nodes, feeds_for_chains(), kernels=kernels) == ["MatMul", "Relu"]


def test_products_of_one_input_merge():
    nodes = chain("Add m bias > y; MatMul x u > n; Mul n two > z")
    ops = ops_of(nodes, feeds_for_chains(), outputs="y z")
    assert [op for op in ops if op != "Copy"] == ["FusedGemm"]


def test_products_with_different_activations_do_not_merge():
    nodes = chain("Relu m > y; MatMul x u > z")
    assert ops_of(nodes, feeds_for_chains(), outputs="y z") == ["FusedGemm", "MatMul"]


def test_merged_weights_still_serve_other_nodes_and_later_plans():
    nodes = chain("MatMul x u > z; MatMul other u > t; Add other_w w > s")
    feeds = {"x": random(3, 8), "other": random(4, 8), "other_w": random(8, 20)}
    net = model(nodes, feeds | {"x": (F, None)}, CONSTANTS, "m z t s")
    assert_matches_onnxruntime(net, feeds, feeds | {"x": random(2, 3, 8)}, **CLOSE)


def one_hot_nodes(spelling):
    if spelling == "OneHot":
        hot = [node("OneHot", "ids depth levels", "hot")]
    else:
        hot = [
            node("Unsqueeze", "ids last", "column"),
            node("Equal", "column classes", "same"),
            node("Cast", "same", "hot", to=1),
        ]
    return [*hot, node("MatMul", "hot w", "m"), node("Add", "m bias", "a"), node("Tanh", "a", "y")]


ONE_HOT = CONSTANTS | {"depth": 8, "levels": F([0, 1]), "last": [-1], "classes": np.arange(8)}
IDS = {"ids": np.array([[0, 7, 3, 8], [-1, -8, -9, 2**40]])}


@pytest.mark.parametrize("spelling", ["OneHot", "Equal"])
def test_a_one_hot_product_is_a_gather_even_for_indices_out_of_range(spelling):
    assert ops_of(one_hot_nodes(spelling), IDS, ONE_HOT) == ["Fused", "Gather"]


@pytest.mark.parametrize(
    ("spelling", "changes"),
    [
        ("Equal", {"w": np.where(np.eye(8, 20), np.inf, 1).astype(F)}),
        ("Equal", {"classes": np.arange(8)[::-1]}),
        ("OneHot", {"levels": F([0.1, 0.9])}),
    ],
)
def test_what_only_looks_like_a_one_hot_product(spelling, changes):
    assert "Gather" not in ops_of(one_hot_nodes(spelling), IDS, ONE_HOT | changes)
